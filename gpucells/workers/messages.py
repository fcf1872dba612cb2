"""What a kernel and a worker say to each other, over a pipe or through Ray.

Either side sends a `Call`. One with a ticket gets a `Reply` with that ticket. A task is `Begin`, then any
number of `Deliver` and `Run`, then `Finish` and `Close`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from gpucells.analysis.program import Program
from gpucells.execute.frames import Scope
from gpucells.execute.postmortem import PostMortem
from gpucells.isolation.library_settings import Settings
from gpucells.model.context import AccessLog
from gpucells.tensors.blocks import Block
from gpucells.workers.transports.payloads import Payload

if TYPE_CHECKING:  # they import cloudpickle
    from gpucells.workers.modules.members import Address
    from gpucells.workers.modules.mentions import Mentions


@dataclass(frozen=True, slots=True)
class Call:
    request: Any
    ticket: int | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    ticket: int
    value: Any


@dataclass(frozen=True, slots=True)
class Died:
    """Made by a link, as the last thing that it passes on."""

    how: str  # completes "The worker ..."


Receiver = Callable[[Call | Reply | Died], None]


class Link(Protocol):
    """The kernel's end of the way to one worker. It is made with a `Receiver`, and starts the worker."""

    local: bool  # the worker is on the kernel's machine

    def send(self, message: Call | Reply) -> None:
        """In order. It never blocks or raises, and is safe in a finaliser."""

    def pack(self, block: Block) -> tuple[Payload, object]:
        """A `Carrier`."""

    def end(self) -> None:
        """Kill the worker. `Died` follows."""


@dataclass(frozen=True, slots=True)
class BlockInfo:
    """A block that the receiver has not yet seen in this task."""

    nbytes: int
    gpu: int | None  # in the worker's numbering
    for_torch: bool
    payload: Payload | None = None  # None if the worker has it under `key`
    key: str | None = None  # under which the worker keeps it
    shared: bool = False  # the payload is the kernel's own memory, to be used in place
    may_stay: bool = False  # only tensors look into it


@dataclass(frozen=True, slots=True)
class Batch:
    """Some variables, pickled one after another, with their memory set apart."""

    number: int
    names: list[str]
    data: bytes
    extents: list[tuple[int, int, int]]  # the number of a block, an offset and a size
    lasting: list[int]  # places in the pickle's memo of the objects whose identity matters
    block_info: dict[int, BlockInfo] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Failed:
    """An error, in a form that needs none of the worker's classes."""

    name: str
    base: type[BaseException]  # the nearest built-in class
    text: str
    traceback: list[str]
    line: int | None = None
    sticky: bool = False  # the worker cannot use CUDA again
    postmortem: PostMortem | None = None


# From the kernel. Any of these may be answered with `Failed`.


@dataclass(frozen=True, slots=True)
class Prepare:
    """Import these before a task begins. One that fails is left for the task to try."""

    modules: list[str]  # each may end in `:attribute`
    path: list[str]
    environment: dict[str, str]
    in_notebook: bool
    has_log_handlers: bool  # on the root logger


@dataclass(frozen=True, slots=True)
class Begin:
    program: Program
    source: dict[str, tuple[list[str], int | None]]  # by filename: the lines, and the execution count
    gpu: int | None  # in the worker's numbering
    needs_gpu: bool  # Ray's GPUs may be only logical
    sees_kernels_gpus: bool
    settings: Settings
    thread_settings: bytes | None
    sample_every: float  # seconds
    logs_access: bool
    mentions: Mentions
    own_modules: frozenset[str]  # the user's, which the kernel has imported
    copied_files: frozenset[str]  # a node may have old versions of these
    in_notebook: bool


@dataclass(frozen=True, slots=True)
class ModuleState:
    """Says that a batch holds attributes of modules and classes, and no variables."""

    members: dict[str, Address] = field(default_factory=dict)  # by their name in the batch
    holders: dict[Address, set[str]] = field(default_factory=dict)  # the user's own, and all their attributes
    borrowed: dict[Address, Address] = field(default_factory=dict)  # attributes that are a library's objects
    shapes: dict[Address, object] = field(default_factory=dict)  # of what the worker's import must match


@dataclass(frozen=True, slots=True)
class Deliver:
    batch: Batch
    source: dict[str, tuple[list[str], int | None]]
    modules: dict[str, str]  # globals of its functions, which unpickling may call
    constants: dict[str, dict[str, object]]  # modules to import, and their numbers and strings
    private: bool  # copies, whose changes do not come back
    moved: dict[int, int | None]  # of those, the blocks and the GPU to put each on
    state: ModuleState | None = None


@dataclass(frozen=True, slots=True)
class CatchUp:
    """Ask for the state of modules now, while the task's clock is not running."""

    settings: Settings | None  # the present ones, if libraries may have changed since it last asked


@dataclass(frozen=True, slots=True)
class Run:
    index: int
    shared: set[str]
    libraries: set[str]
    ready: set[str]  # inputs that are final


@dataclass(frozen=True, slots=True)
class Finish:
    """Answered with `Finished`."""

    exported: frozenset[str] | None
    wants_result: bool
    expected: set[int]  # blocks that the task is taken to have changed
    keep_all: bool  # the kernel has no GPU, so even small device memory stays
    strand: frozenset[str] = frozenset()  # when asked again: variables that the kernel could not rebuild


@dataclass(frozen=True, slots=True)
class Finished:
    batch: Batch
    deleted: list[str]
    changed: dict[int, Payload | None]  # by block; None if it is shared, or kept under its key
    moved: set[int]  # blocks whose memory the worker no longer has
    replaced: list[str]  # inputs that changed, and that no code can change in place
    stranded: dict[str, str]  # by variable: the type of an object in it that could not come back
    variables: dict[int, str]  # by block: the first variable that leads to it
    sizes: dict[str, int]  # of each variable's pickle
    generators: dict[str, tuple[int, Any]] = field(default_factory=dict)  # a digest, and the state
    processor: float = 0.0  # seconds
    access_log: AccessLog | None = None
    outdated: list[int] = field(default_factory=list)  # the keys of all the objects that were replaced
    is_spent: bool = False  # the task has changed a library for good, so the worker must run no other
    environment: dict[str, str | None] = field(default_factory=dict)  # what it set, or deleted
    torch_flags: dict[str, Any] = field(default_factory=dict)  # those that it changed
    accelerate: bytes | None = None  # its state, pickled, if the task has set that


@dataclass(frozen=True, slots=True)
class Close:
    pass


@dataclass(frozen=True, slots=True)
class Stop:
    pass


@dataclass(frozen=True, slots=True)
class Export:
    """Answered with a payload, which is good until `receipt` is freed."""

    key: str
    receipt: str
    by_ipc: bool


@dataclass(frozen=True, slots=True)
class MustLeaveGPU:
    """Answered with whether a block is on a GPU, and can reach another process only through the host."""

    key: str


@dataclass(frozen=True, slots=True)
class Keep:
    """Hold a copy of another worker's block. Answered with False if that would crowd the GPU."""

    block_info: BlockInfo


@dataclass(frozen=True, slots=True)
class Free:
    key: str


@dataclass(frozen=True, slots=True)
class OnDisk:
    """Call a method of the worker's `Disk`."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class BusyCores:
    """How many other cells are running on the worker's machine."""

    others: int


@dataclass(frozen=True, slots=True)
class Peek:
    """Answered with a pickle, or None."""

    name: str
    scope: Scope


# From the worker.


@dataclass(frozen=True, slots=True)
class Output:
    kind: str  # as in Jupyter's messages
    content: dict[str, Any]


@dataclass(frozen=True, slots=True)
class WidgetMessage:
    kind: str  # open, message or close
    widget: str
    data: dict[str, Any]
    buffers: list[bytes]


@dataclass(frozen=True, slots=True)
class NeedLogVersion:
    """Answered once earlier tasks' loggers have made their folders in this one."""

    folder: str


@dataclass(frozen=True, slots=True)
class TrainerSetUp:
    pass


@dataclass(frozen=True, slots=True)
class Logged:
    record: dict[str, Any]
    handled: bool  # by a handler that the task added


@dataclass(frozen=True, slots=True)
class Memory:
    current: int
    peak: int


@dataclass(frozen=True, slots=True)
class NeedVariable:
    """Answered once it has been delivered: True, False if it does not exist, or `Stop`."""

    name: str


@dataclass(frozen=True, slots=True)
class NeedModules:
    """Answered once their state has been delivered: with the modules that have some, or `Stop`."""

    own: set[str]
    libraries: set[str]


@dataclass(frozen=True, slots=True)
class NeedFile:
    """Answered once the kernel's has been copied, if it is to be."""

    path: str
    to_change: bool


@dataclass(frozen=True, slots=True)
class NeedSeed:
    """Answered with a key and a state, either of which may be None, or with `Stop`."""

    family: str


@dataclass(frozen=True, slots=True)
class Seeded:
    family: str
    digest: int


@dataclass(frozen=True, slots=True)
class SaveCheckpoint:
    """Answered with None, or with why the task can have no checkpoint."""

    parts: list[bytes]


@dataclass(frozen=True, slots=True)
class LoadCheckpoint:
    """Answered as `SaveCheckpoint` is, or with the parts."""
