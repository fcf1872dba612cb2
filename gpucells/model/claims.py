"""What a cell may touch, and when two cells' claims force an order on them."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace

from gpucells.model import paths
from gpucells.model.objects import Region

HIDDEN_GRAPH = "CUDA graph, which hides what it reads and writes"  # the end of several reasons


@dataclass(frozen=True, slots=True, eq=False)
class Touch:
    """Objects that a cell reaches through one variable."""

    variable: str
    region: Region
    assumed: bool = False  # counted as a change only because of what the objects are, or of `by`
    by: str = ""  # the undescribed call that is given them


class Sees(enum.Enum):
    """The settings of the process that a cell may depend on."""

    BACKENDS = enum.auto()  # torch's flags, and the variables that its libraries read
    ENVIRONMENT = enum.auto()


class Certainty(enum.IntEnum):
    """That a cell makes a setting, before it depends on it."""

    NONE = 0
    WITH_A_GPU = 1
    SURE = 2


@dataclass(frozen=True, slots=True)
class Setting:
    name: str
    value: object
    seen_by: frozenset[Sees]
    holds: Callable[[], bool]  # whether it has that value now


@dataclass(slots=True)
class Claims:
    reads: set[str] = field(default_factory=set)  # names that it takes from earlier cells
    binds: set[str] = field(default_factory=set)  # names, deletion included
    globals: set[str] = field(default_factory=set)  # names that must be in the real namespace
    imports: dict[str, str] = field(default_factory=dict)  # bound names whose value is this import
    uses: list[Touch] = field(default_factory=list)
    changes: list[Touch] = field(default_factory=list)
    files_read: set[str] = field(default_factory=set)
    files_written: set[str] = field(default_factory=set)
    files_imported: set[str] = field(default_factory=set)  # of modules that it is first to import
    folders: set[str] = field(default_factory=set)  # that it makes unless they are there
    files_assumed: dict[str, str] = field(default_factory=dict)  # perhaps written, by this undescribed call
    packages: set[str] = field(default_factory=set)  # that it uses
    states: dict[str, str] = field(default_factory=dict)  # packages and the like that it needs to itself; why
    modules: set[str] = field(default_factory=set)  # the user's own, whose code or globals it reaches
    undescribed: str = ""  # the first such call
    seeds: set[str] = field(default_factory=set)  # families of random generators
    draws: set[str] = field(default_factory=set)  # families that it may draw from, or seed unseen
    settings: list[Setting] = field(default_factory=list)  # that it changes
    presets: dict[str, Certainty] = field(default_factory=dict)  # of those, by name
    sees: set[Sees] = field(default_factory=set)
    settings_named: set[str] = field(default_factory=set)  # the environment, and flags that it reads or sets
    may_set: str = ""  # an undescribed call, which may change any of those
    pyplot: bool = False
    backward: bool = False  # it computes gradients
    evaluates: bool = False  # a trainable model, which other cells may be evaluating too
    any_name: bool = False  # looks names up in a way that cannot be followed
    alone: str | None = None  # why nothing may run beside it
    foreground: str | None = None  # why it must run on the notebook's own thread
    foreground_on_gpu: str | None = None
    exclusive: str | None = None  # why it must have the GPU to itself, and work on stream 0
    may_use_gpu: bool = False
    replays: bool = False  # an earlier cell's CUDA graph, which may use any memory and keeps none alive
    compiled_graphs: bool = False  # it may call compiled code that replays graphs into its earlier outputs
    libraries: set[str] = field(default_factory=set)  # packages that it imports, in functions too

    def absorb(self, other: Claims) -> None:
        self.reads |= other.reads
        self.binds |= other.binds
        self.globals |= other.globals
        self.imports.update(other.imports)
        self.uses += other.uses
        self.changes += other.changes
        self.files_read |= other.files_read
        self.files_written |= other.files_written
        self.files_imported |= other.files_imported
        self.files_assumed = other.files_assumed | self.files_assumed
        self.folders |= other.folders
        self.packages |= other.packages
        self.states = other.states | self.states
        self.modules |= other.modules
        self.undescribed = self.undescribed or other.undescribed
        self.seeds |= other.seeds
        self.draws |= other.draws
        self.settings += other.settings
        self.presets = other.presets | self.presets
        self.sees |= other.sees
        self.settings_named |= other.settings_named
        self.may_set = self.may_set or other.may_set
        self.libraries |= other.libraries
        self.foreground_on_gpu = self.foreground_on_gpu or other.foreground_on_gpu
        self.exclusive = self.exclusive or other.exclusive
        self.may_use_gpu |= other.may_use_gpu
        self.replays |= other.replays
        self.compiled_graphs |= other.compiled_graphs
        self.pyplot |= other.pyplot
        self.backward |= other.backward
        self.evaluates |= other.evaluates
        self.any_name |= other.any_name
        self.alone = self.alone or other.alone
        self.foreground = self.foreground or other.foreground

    def covers(self, other: Claims) -> bool:
        """Whether whatever had to wait for the other claims must still wait for these."""
        return all(map(operator.ge, self._extent(), other._extent()))

    def _extent(self) -> list[Set[object]]:
        names = self.reads, self.binds, self.globals, self.states.keys(), self.draws, self.settings_named
        files = self.files_read, self.files_written, self.files_assumed.keys()
        reasons = {self.undescribed, self.exclusive or "", self.alone or "", ""}
        return [*names, *files, reasons, {self.replays, False}, _reach(self.uses), _reach(self.changes)]

    def without_guesses(self) -> Claims:
        """Less what it claims only because some code was not known."""
        changes = [touch for touch in self.changes if not touch.by]
        return replace(
            self, changes=changes, files_assumed={}, states={}, draws=set(), undescribed="", may_set=""
        )


def _reach(touches: list[Touch]) -> set[object]:
    return set[object]().union(
        *(part for each in touches for part in (each.region.objects, each.region.spans))
    )


class Cause(enum.Enum):
    """Why a cell comes after an earlier one, which..."""

    SETS = enum.auto()  # sets a variable that this one reads
    GLOBAL = enum.auto()  # has a function that reads a variable that this one sets
    BOTH_SET = enum.auto()  # sets a variable that this one must set in the real namespace
    CHANGES = enum.auto()  # changes an object that this one uses
    USES = enum.auto()  # uses an object that this one changes
    WRITES_FILE = enum.auto()
    READS_FILE = enum.auto()
    MAY_MAKE_FILE = enum.auto()  # runs undescribed code, and this one reads a file that is not there
    FOLDER = enum.auto()  # makes a folder that this one uses, or the other way round
    STATE = enum.auto()  # uses a package or other state that one of the two needs to itself
    SETTING = enum.auto()  # depends on a setting of the process that this one changes, or the reverse
    MAY_SET = enum.auto()  # runs undescribed code while this one names a setting, or the other way round
    PYPLOT = enum.auto()
    LOG_VERSION = enum.auto()  # may yet number a Lightning logger's folder where this one is about to
    ANY_NAME = enum.auto()
    ALONE = enum.auto()
    EXCLUSIVE = enum.auto()
    REPLAYS = enum.auto()  # may replay a CUDA graph over memory that this one would free
    COMPILED_OUTPUT = enum.auto()  # may read an output of compiled code, which this plain cell overwrites
    AFTER = enum.auto()
    WAIT = enum.auto()  # `gpucells.wait` in a task
    RANDOM = enum.auto()
    EDITED = enum.auto()  # runs the code of a module that is to be reloaded


_NEEDS_RESULT = {Cause.SETS, Cause.CHANGES, Cause.WRITES_FILE, Cause.ANY_NAME, Cause.AFTER}


@dataclass(frozen=True, slots=True)
class Conflict:
    cause: Cause
    subject: str = ""  # a variable, a path, or the reason for running alone
    assumed: bool = False  # `--readonly` would lift it
    by: str = ""  # the undescribed call behind it

    @property
    def needs_result(self) -> bool:
        """Whether the later cell would see stale data if the earlier one failed."""
        return self.cause in _NEEDS_RESULT


def data_conflicts(later: Claims, earlier: Claims) -> Iterator[Conflict]:
    """Conflicts over everything but names, those that need the earlier cell's result first."""
    if later.any_name:
        yield Conflict(Cause.ANY_NAME, later.alone or "")
    for theirs in earlier.changes:
        for ours in (*later.changes, *later.uses):
            if ours.region.overlaps(theirs.region):
                yield Conflict(Cause.CHANGES, ours.variable, theirs.assumed, theirs.by)
    # Each group is skipped if it can be, since a task may be compared with hundreds before each statement.
    if later.files_read or later.files_written or later.files_assumed or later.files_imported:
        yield from _over_written_files(later, earlier)
    for ours in later.changes:
        if any(ours.region.overlaps(theirs.region) for theirs in earlier.uses):
            yield Conflict(Cause.USES, ours.variable, ours.assumed, ours.by)
    yield from _over_the_rest(later, earlier)


def _written(claims: Claims) -> dict[str, str]:
    return dict.fromkeys(claims.files_written, "") | claims.files_assumed


def _over_written_files(later: Claims, earlier: Claims) -> Iterator[Conflict]:
    used, written = (
        _written(later) | dict.fromkeys(later.files_read, ""),
        dict.fromkeys(earlier.files_written, ""),
    )
    yield from _files(Cause.WRITES_FILE, used, written)
    yield from _files(Cause.WRITES_FILE, used, earlier.files_assumed)
    yield from _files(Cause.WRITES_FILE, dict.fromkeys(later.files_imported, ""), written)


def _over_the_rest(later: Claims, earlier: Claims) -> Iterator[Conflict]:
    if earlier.files_read:
        yield from _files(Cause.READS_FILE, _written(later), dict.fromkeys(earlier.files_read, ""))
    if later.folders or earlier.folders:
        yield from _over_folders(later, earlier)
        yield from _over_folders(earlier, later)
    if later.states or earlier.states or earlier.undescribed:
        yield from _over_unseen_code(later, earlier)
    if later.settings or earlier.settings:
        yield from _over_settings(later, earlier)
        yield from _over_settings(earlier, later)
    if later.settings_named and earlier.may_set:
        yield Conflict(Cause.MAY_SET, min(later.settings_named), by=earlier.may_set)
    if earlier.settings_named and later.may_set:
        yield Conflict(Cause.MAY_SET, min(earlier.settings_named), by=later.may_set)
    if later.pyplot and earlier.pyplot:
        yield Conflict(Cause.PYPLOT)
    if reason := later.alone or earlier.alone:
        yield Conflict(Cause.ALONE, reason)


def _over_folders(one: Claims, maker: Claims) -> Iterator[Conflict]:
    """It does not matter which of two cells is the first to make one."""
    for folder in sorted(maker.folders):
        inside = os.path.join(folder, "")
        replaces = (each for each in one.files_written if not each.startswith(inside))
        is_needed = not os.path.isdir(folder) and not any(f"{f}/".startswith(inside) for f in one.folders)
        uses = one.files_read | one.files_written if is_needed else ()
        if any(paths.may_overlap(folder, pattern) for pattern in (*replaces, *uses)):
            yield Conflict(Cause.FOLDER, paths.shown(folder))


def _over_settings(setter: Claims, other: Claims) -> Iterator[Conflict]:
    for setting in setter.settings:
        name, is_seen = setting.name, bool(setting.seen_by & other.sees)
        differs = any(each.name == name and each.value != setting.value for each in other.settings)
        needed = setter.presets.get(name, Certainty.SURE)
        agrees = not differs and other.presets.get(name, Certainty.NONE) >= needed
        # What only child processes read keeps the latest cell's value by itself.
        if (differs and (is_seen or Sees.BACKENDS in setting.seen_by)) or (
            is_seen and not agrees and not setting.holds()
        ):
            yield Conflict(Cause.SETTING, name)


def _over_unseen_code(later: Claims, earlier: Claims) -> Iterator[Conflict]:
    for one, other in ((later, earlier), (earlier, later)):
        for state, call in one.states.items():
            if state in other.states or state in other.packages:
                yield Conflict(Cause.STATE, state, by=call)
    for pattern in sorted(later.files_read - later.files_written) if earlier.undescribed else ():
        if paths.WILDCARD in pattern or not os.path.isfile(pattern):
            yield Conflict(Cause.MAY_MAKE_FILE, paths.shown(pattern), by=earlier.undescribed)


def _files(cause: Cause, ours: dict[str, str], theirs: dict[str, str]) -> Iterator[Conflict]:
    for pattern in sorted(ours) if theirs else ():
        if found := next((other for other in theirs if paths.may_overlap(pattern, other)), None):
            by = theirs[found] or (ours[pattern] if cause is Cause.READS_FILE else "")
            yield Conflict(cause, paths.shown(found if pattern == paths.WILDCARD else pattern), by=by)
