"""A task under `--cache`: restore its results, or watch it run and store them."""

from __future__ import annotations

import ast
import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpucells.analysis.rewrite import TEMPORARY
from gpucells.cache import key, lookups, rules
from gpucells.cache.conditions import Conditions
from gpucells.cache.generators import Generators
from gpucells.cache.key import Key
from gpucells.cache.rules import Uncacheable
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter
from gpucells.execute import file_access
from gpucells.execute.namespace import ABSENT, RESULT
from gpucells.model.errors import describe
from gpucells.model.notebooks import notebook_path
from gpucells.rng.feature import Randomness
from gpucells.serialize import archive
from gpucells.serialize.fingerprint import digest
from gpucells.serialize.pickler import TravelError
from gpucells.store.entry import Unreadable
from gpucells.store.folder import RESULTS, Store, mark_used, trouble

T = TypeVar("T")
_REST = "<rest>"  # beside the variables: the output, the deleted names and the generators


class CachedRun:
    _code: str
    _key: Key
    _generators: Generators
    _conditions: Conditions

    def __init__(self, core: Core, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._core = core
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._waits = TaskWaiter.of(task)
        self._real = core.namespace
        self._output = task.body.context.output
        self._store = Store()
        self._names: set[str] = set()
        self._inputs: dict[str, Any] = {}
        self._before: dict[str, Any] = {}  # the values of the names that it binds in the real namespace
        self._watching = False

    def restore(self) -> bool:
        """Return False if the task must run."""
        task, body = self._task, self._body
        self._waits.before_statement(len(body.program.statements) - 1, first=0)
        needs = task.cell.needs
        assert needs is not None
        rules.refuse_side_effects(needs.total)
        # Whether a doubtful name was read shows only where it is private to one task.
        unseen = needs.doubtful if task.spec.fans_out else needs.doubtful & task.cell.shared
        for_pickle = needs.total.globals - needs.total.binds  # classes that loading a file may bring in
        self._names = needs.total.reads | unseen | for_pickle
        self._before = {name: self._real.get(name, ABSENT) for name in task.cell.shared}
        try:
            found = self._exposed(self._look_up)
        except Uncacheable as reason:
            self._warn(f"--cache was not used, because {reason}.")
            return False
        if found is None:
            self._watching = True
            body.context.access_log = file_access.start()
            watching = contextlib.ExitStack()
            watching.enter_context(lookups.watched())
            body.on_exit.append(watching.close)
            self._output.record()
        else:
            self._apply(found)
        return found is not None

    def _exposed(self, work: Callable[[], T]) -> T:
        """Hashing and loading can take long, so they can be cancelled."""
        return self._body.interrupter.exposed(work)

    def _input(self, name: str) -> Any:
        if name not in self._inputs:
            self._body.interrupter.shielded(lambda: self._waits.await_whole({name}))
            self._inputs[name] = self._before.get(
                name, self._core.dependencies.version(self._task.cell, name).value
            )
        return self._inputs[name]

    def _notebook(self, under: Key) -> archive.Notebook:
        seen = under.fingerprint
        refer, filename = lambda thing: seen.numbers.get(id(thing)), self._body.program.filename
        return archive.Notebook(self._real, refer, seen.objects.__getitem__, seen.memory, filename)

    def _warn(self, message: str) -> None:
        self._task.note(message)
        print(f"gpucells: {message}", file=sys.stderr)

    # Before the run

    def _look_up(self) -> dict[str, Any] | None:
        task = self._task
        if task.foreground:
            raise Uncacheable("this cell must run in the foreground")
        if task.cell.claims.pyplot:
            raise Uncacheable("it draws on pyplot's figures, which this backend shares between cells")
        self._generators = Generators(self._randomness, task)
        self._key = Key(self._core, task, self._names, self._input)
        if self._key.must_be_exact:
            self._key = self._exact_key()
        self._conditions = Conditions(self._core, task, self._key, self._generators, self._input)
        self._code = key.of_code(task)
        try:
            runs = [each.path for each in self._store.find(RESULTS, self._code)]
        except OSError as error:
            raise Uncacheable(f"the store in {self._store.root} cannot be read ({trouble(error)})") from None
        changed = None
        for path in self._alike(runs, self._key) or runs[:1]:
            if isinstance(outcome := self._try(path, self._key), dict):
                return outcome
            changed = changed or outcome
        if runs and self._key.has_left_out:  # the first release stored every run under its exact key
            for path in self._alike(runs, exact := self._exact_key()):
                if isinstance(outcome := self._try(path, exact), dict):
                    return outcome
        why = f"{key.subject(changed)} differs from the stored run" if changed else "no run of it is stored"
        task.note(f"It ran in spite of --cache, because {why}.")
        return None

    def _exact_key(self) -> Key:
        return Key(self._core, self._task, self._names, self._input, exact=True)

    def _prefix(self, under: Key) -> str:
        return f"{self._code}-{digest(under.facts)}"

    def _alike(self, runs: list[Path], under: Key) -> list[Path]:
        prefix = self._prefix(under)
        return [path for path in runs if path.name.startswith(prefix)]

    def _try(self, path: Path, under: Key) -> dict[str, Any] | str | None:
        """Its values, or the label of what differs."""
        try:
            with self._store.open(path) as entry:
                changed = key.difference(entry.about["facts"], under.facts)
                if changed := changed or self._conditions.broken(entry.about["conditions"]):
                    return changed
                if self._conditions.may_be_incomplete(entry.about["conditions"]):
                    return None
                values = archive.unpack(entry.parts(), self._notebook(under), lambda gpu: gpu, sever=True)
        except FileNotFoundError:  # another kernel has just evicted it
            return None
        except Uncacheable:
            raise
        except Exception as error:
            what = error if isinstance(error, Unreadable) else f"cannot be loaded ({describe(error)})"
            self._warn(f"The stored result {what}, so the task runs again.")
            return None
        mark_used(path)
        return values

    def _apply(self, values: dict[str, Any]) -> None:
        rest = values.pop(_REST)
        self._import_submodules()
        self._generators.hand_on(rest["generators"])
        if RESULT in values:
            self._output.keep_result(values.pop(RESULT))
        self._core.bind(self._task, values | dict.fromkeys(rest["deleted"], ABSENT))
        self._task.cached = True
        self._task.note("Its results and output came from the cache.")
        for kind, content in rest["output"]:
            self._output.relay(kind, content)

    def _import_submodules(self) -> None:
        """After `import sklearn.metrics`, only `sklearn` is a variable."""
        imports: list[ast.AST] = [each for each in self._body.program.statements if type(each) is ast.Import]
        for name in key.imports(imports):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

    # After a run that succeeded

    def keep(self) -> None:
        if not self._watching:
            return
        try:
            self._exposed(self._keep)
        except OSError as error:
            self._warn(f"The results were not stored in {self._store.root}: {trouble(error)}.")
        except Exception as error:
            reason = error if isinstance(error, Uncacheable) else f"of an error ({describe(error)})"
            self._warn(f"The results were not stored, because {reason}.")

    def _keep(self) -> None:
        task, context = self._task, self._body.context
        seen, context.access_log = context.access_log, None
        assert seen is not None
        if (output := self._output.recorded()) is None:
            raise Uncacheable("its output is too large")
        if task.cell.is_disturbed:
            raise Uncacheable("a later cell was told to run now, and may have changed them")
        self._check_inputs()
        values, kept = self._results()
        has_figures = any(kind.startswith("image/") for _, each in output for kind in each.get("data", ()))
        conditions = self._conditions.observed(seen, kept, has_figures)
        for name in self._generators.inherited():
            task.note(
                f"It drew from the random generator of {name} before seeding it, so a hit needs the same "
                "state. To be free of that, add `--seed N` or seed at the top of the cell."
            )
            if self._generators.origin(name) is None:
                return
        deleted = [name for name, value in values.items() if value is ABSENT]
        values = {name: value for name, value in values.items() if value is not ABSENT}
        values[_REST] = {"output": output, "deleted": deleted, "generators": self._generators.handed_on()}
        about = {"task": task.spec.name, "notebook": notebook_path(self._real)}
        about_run = {**about, "facts": self._key.facts, "conditions": conditions}
        name = f"{self._prefix(self._key)}-{digest(conditions)}"
        self._store.put(RESULTS, name, about_run, self._packed(values))
        task.note("Its results were stored.")

    def _check_inputs(self) -> None:
        for name in sorted(self._task.cell.missed - self._names):
            raise Uncacheable(f"it read an earlier `{name}`, which it seemed to set. Add `--reads {name}`")
        after = Key(
            self._core,
            self._task,
            self._names,
            lambda name: self._inputs.get(name, ABSENT),
            self._key.is_exact,
        )
        if changed := key.difference(self._key.facts, after.facts):
            raise Uncacheable(f"{key.subject(changed)} changed while it ran, and a hit would skip that")

    def _results(self) -> tuple[dict[str, Any], set[str]]:
        """The variables, and those of them that may just be what was there before."""
        cell, namespace = self._task.cell, self._body.namespace
        assert namespace is not None and cell.needs is not None
        values = {
            name: value
            for name, value in namespace.written().items()
            if name != TEMPORARY and (cell.exported is None or name in cell.exported)
        }
        kept = set()
        for name in sorted(self._body.published - cell.extra_binds):
            now, before = self._real.get(name, ABSENT), self._before.get(name, ABSENT)
            is_sure = now is not before or name in self._names or cell.needs.certainly_binds(name)
            if is_sure or now is not ABSENT:
                values[name] = now
                kept |= set() if is_sure else {name}
        for name in cell.extra_binds:
            if self._real.get(name, ABSENT) is not self._before.get(name, ABSENT):
                values[RESULT] = self._real[name]
        return values, kept

    def _packed(self, values: dict[str, Any]) -> list[Any]:
        try:
            return archive.pack(values, self._notebook(self._key))
        except TravelError as error:
            what, fix = f"`{error.name}`", "Delete it at the end of the cell, or name the others in --collect"
            if error.name == RESULT:
                what, fix = "the value of its last line", "End that line with `;`"
            raise Uncacheable(
                f"{what} holds a {(error.culprit or object).__name__}, which cannot be pickled. {fix}"
            ) from None
