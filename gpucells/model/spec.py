"""What the user asked for."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from gpucells.model.units import Size

ANY = "any"
CPU = "cpu"
BACKENDS = THREAD, PROCESS, RAY = "thread", "process", "ray"
WORKER_BACKENDS = frozenset(BACKENDS) - {THREAD}
DEFAULT_SHARE = Fraction(1, 8)
FILE_PREFIX = "file:"


@dataclass(frozen=True, slots=True)
class Hints:
    """What inference cannot see. Each is a variable, or FILE_PREFIX and a path."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    readonly: tuple[str, ...] = ()
    copied: tuple[str, ...] = ()  # read whole, before the first statement


@dataclass(frozen=True, slots=True)
class Resources:
    gpus: Fraction = DEFAULT_SHARE  # at most 1, or a whole number
    memory: Size | None = None
    memory_limit: Size | None = None
    sms: int | None = None
    priority: int = 0  # higher goes first
    device: str | None = None
    mig: str | None = None
    required: bool = False  # the CPU may not stand in


@dataclass(frozen=True, slots=True)
class Mapping:
    target: str  # as after `for`: one variable, or several that each item is unpacked into
    variables: tuple[str, ...]
    expression: str
    concurrency: int | None = None


@dataclass(frozen=True, slots=True)
class TaskSpec:
    name: str  # the user's, or the execution count in brackets
    identity: str  # recognises a later run of the same task
    count: int  # the cell's execution count
    after: tuple[str, ...] = ()
    hints: Hints = Hints()
    replace: bool = False
    exact_random: bool = False
    resources: Resources = Resources()
    copy: tuple[str, ...] = ()
    map: Mapping | None = None
    scatter: tuple[str, ...] = ()
    collect: tuple[str, ...] = ()
    timeout: float | None = None
    retries: int = 0
    backend: str | None = None
    cache: bool = False
    seed: int | None = None
    resume: bool = False  # take a checkpoint that was saved with other inputs
    keep_going: bool = False  # a failed item does not stop the others
    item_name: str = ""  # in an item of a map, the variables that hold it
    line: str = ""  # the words after the magic, as they were typed

    @property
    def fans_out(self) -> bool:
        """Whether the body runs once for each item or GPU."""
        return bool(self.map or self.scatter)

    @property
    def needs_background(self) -> str | None:
        """An option that takes private names or a stream, which a task in the foreground does not have."""
        options = {
            "--map": self.map,
            "--scatter": self.scatter,
            "--copy": self.copy,
            "--collect": self.collect,
            "--sms": self.resources.sms,
            "--backend ray": self.backend == RAY,
        }
        return next((option for option, given in options.items() if given), None)

    @property
    def is_placed(self) -> bool:
        """Whether its inputs follow it to its device."""
        return bool(self.resources.device or self.resources.mig or self.scatter)
