"""A cell, task or plain, as the ordering of cells sees it."""

from __future__ import annotations

import ast
from collections.abc import Container, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpucells.analysis.interpreter.values import Value
from gpucells.analysis.interpreter.world import Trace
from gpucells.analysis.libraries import names
from gpucells.analysis.objects.changes import Watch
from gpucells.analysis.program import Program
from gpucells.cuda.context import Fence
from gpucells.model.claims import Cause, Claims, Conflict, Touch
from gpucells.model.objects import Inspector
from gpucells.model.spec import WORKER_BACKENDS, Hints, TaskSpec


class Version(NamedTuple):
    setter: int  # the number of the cell that set it; 0 if no unfinished task could care
    value: Any


@dataclass(slots=True)
class LaterUses:
    """What later cells have done while a cell ran, each with that cell's label. The backstop keeps it."""

    objects: dict[frozenset[str], tuple[str, list[Touch]]] = field(default_factory=dict)  # read, by variables
    files_read: dict[str, tuple[str, object]] = field(default_factory=dict)  # with the file's stamp then
    files_written: dict[str, tuple[str, object]] = field(default_factory=dict)  # with its stamp before


@dataclass(slots=True)
class Basis:
    """What a trace rests on."""

    invalidations: int = 0  # of its cell, that it takes into account
    revisions: dict[Cell, int] = field(default_factory=dict)  # of the tasks whose pending effects it assumes
    guesses: dict[str, Value] = field(default_factory=dict)  # at the inputs that some of those will set
    setters: set[Cell] = field(default_factory=set)  # of those inputs
    changers: dict[str, Cell] = field(default_factory=dict)  # by variable: the last to change what it reads
    is_rough: bool = False  # it was compared only with the nearest tasks
    quiet_since: int | None = None  # `Dependencies.changers_seen`, if no task was going to change any object

    @property
    def has_moved(self) -> bool:
        return bool(self.revisions) and any(base.revision != seen for base, seen in self.revisions.items())


@dataclass(eq=False, slots=True)
class Cell:
    # Fixed before it is queued.
    number: int
    name: str
    statements: Sequence[ast.stmt]
    displayed: Container[int] = ()
    hints: Hints = field(default_factory=Hints)
    real_globals: frozenset[str] = frozenset()
    private: frozenset[str] = frozenset()  # its functions and classes whose names an earlier task needs
    extra_binds: frozenset[str] = frozenset()
    wants_worker: bool = False  # so it shares no stream or allocator with other cells
    exported: frozenset[str] | None = None  # the only private names that other cells get
    parent: Cell | None = None  # the map that it is an item of
    index: int = 0  # among those items

    # Its latest trace, which only `Traces` sets.
    claims: Claims = field(default_factory=Claims)  # all that it may touch; also holds those objects
    footprint: Trace | None = None  # what later cells must expect of it
    needs: Trace | None = None  # what it waits for itself
    basis: Basis = field(default_factory=Basis)

    # Changed by the core, under its lock.
    invalidations: int = 0
    revision: int = 0  # goes up with each trace, and at its exit
    inputs: MutableMapping[str, Version] = field(default_factory=dict)  # as this cell must see them
    missed: set[str] = field(default_factory=set)  # doubtful names that it did read from outside
    items: dict[int, Cell] = field(default_factory=dict)  # unfinished, and able to conflict with each other
    started: bool = False
    stopping: bool = False
    exited: bool = False  # its Python has ended
    later_uses: LaterUses = field(default_factory=LaterUses)
    is_disturbed: bool = False  # the user let a later cell run that may change what this one uses
    hidden_change: str | None = None  # why it must fail: something that it uses has been changed unseen

    # Set by the thread that runs it.
    watch: Watch | None = None  # over what it has begun to read
    fence: Fence | None = None  # the end of its device work

    @classmethod
    def of_task(cls, number: int, spec: TaskSpec, program: Program) -> Cell:
        cell = cls(number, spec.name, program.statements, program.displayed, spec.hints, program.real_globals)
        cell.wants_worker = spec.backend in WORKER_BACKENDS
        if spec.collect or spec.fans_out:
            cell.exported = frozenset(spec.collect)
        if program.displayed and not spec.fans_out:
            cell.extra_binds = frozenset({f"_{spec.count}"})
        return cell

    def invalidate(self) -> None:
        """Have it traced again, even if that is under way."""
        self.invalidations += 1

    @property
    def shared(self) -> set[str]:
        """The names that it binds in the real namespace, as it goes."""
        return self.claims.binds & self.claims.globals

    @property
    def is_changer(self) -> bool:
        return bool(self.claims.changes or ((footprint := self.footprint) and footprint.stores))

    @property
    def is_stale(self) -> bool:
        return self.basis.is_rough or self.is_invalid or self.basis.has_moved

    @property
    def is_invalid(self) -> bool:
        return self.needs is None or self.basis.invalidations != self.invalidations or self.has_imported

    @property
    def is_outdated(self) -> bool:
        """Stale in a way that may make it claim far too much, as a guess at an input that now exists does."""
        return self.is_invalid or any(setter.exited for setter in self.basis.setters)

    @property
    def has_imported(self) -> bool:
        """Whether a module that its trace had to do without is now there."""
        if not (awaited := self.footprint and self.footprint.unimported):
            return False
        return any(names.imported(name) or names.is_class(names.resolve(name)) for name in awaited)

    @property
    def order(self) -> int:
        """Its place among the notebook's cells."""
        return self.parent.number if self.parent else self.number

    def keep_watch(self, wanted: Claims, inspector: Inspector) -> None:
        if wanted.uses:
            self.watch = self.watch or Watch(inspector)
            self.watch.add(wanted.uses, self.claims.changes)

    def let_go(self) -> None:
        self.statements, self.inputs, self.basis = (), {}, Basis()
        self.claims = Claims()
        self.footprint = self.needs = self.fence = self.watch = None
        self.later_uses = LaterUses()


class Obstacle(NamedTuple):
    cell: Cell
    conflict: Conflict

    def worth_watching(self) -> list[Cell]:
        """The cells whose end may clear it. Claims that rest on pending results can shrink."""
        if self.conflict.cause is Cause.SETS:
            return [self.cell]
        basis = self.cell.basis
        return [each for each in {self.cell, *basis.setters, *basis.changers.values()} if not each.exited]
