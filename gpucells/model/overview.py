"""Everything that the dashboards show, at one moment. Times are seconds since the epoch."""

from __future__ import annotations

from dataclasses import dataclass

from gpucells.model.devices import DeviceInfo
from gpucells.model.snapshots import Holding, TaskInfo

MOST_FINISHED = 200  # runs
MOST_UNFINISHED = 500
MOST_VARIABLES = 20
MOST_PAUSES = 50  # of one run: the latest
MOST_NEEDS = 64  # of one run
MOST_SUBJECTS = 16  # of one edge


@dataclass(frozen=True, slots=True)
class Pause:
    """A stretch in which a task waited, before it started or part-way."""

    began: float
    ended: float | None
    reason: str


@dataclass(frozen=True, slots=True)
class Need:
    """An edge of the dependency graph."""

    run: int  # the number of the earlier run, which may be one of those omitted
    subjects: tuple[str, ...]  # variables or files, or a few words such as "--after"


@dataclass(frozen=True, slots=True)
class RunView:
    number: int  # never reused while the extension is loaded
    task: TaskInfo
    cell_id: str | None
    stream: str | None  # its row in a timeline, such as "stream 2". None until it has one
    current_bytes: int | None
    reserved_bytes: int
    pauses: tuple[Pause, ...]
    needs: tuple[Need, ...]


@dataclass(frozen=True, slots=True)
class DeviceView:
    """The four parts add up to the used memory. One that cannot be told is None.

    All four are None for a GPU in MIG mode: its slices have them.
    """

    info: DeviceInfo
    label: str  # as within `TaskInfo.device` and `Holding.device`
    task_bytes: int | None
    variable_bytes: int | None  # all else that the kernel has allocated, and what workers keep for it
    cache_bytes: int | None
    other_bytes: int | None  # CUDA itself, workers' caches, and other processes
    reserved_bytes: int  # what running tasks have reserved and not yet used


@dataclass(frozen=True, slots=True)
class Overview:
    at: float
    devices: tuple[DeviceView, ...]  # each GPU followed by its slices; none where there is no GPU
    runs: tuple[RunView, ...]  # oldest first: those that run, the next queued, the latest finished
    omitted: int  # runs beyond those
    variables: tuple[Holding, ...]  # largest first
