"""`%debug` and `%pdb on` for tasks. A failed task's frames are gone, so the debugger is given new ones."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, cast

from IPython.core.error import UsageError

from gpucells.core import reasons
from gpucells.core.failures import Failure
from gpucells.core.runtime import Runtime
from gpucells.execute.postmortem import Frame, Keep, PostMortem
from gpucells.model import tracebacks
from gpucells.model.context import current_task
from gpucells.model.errors import TaskFailed
from gpucells.model.shallow import attributes
from gpucells.patching.patches import Patches


class Debugging:
    def __init__(self, shell: Any, runtime: Runtime, patches: Patches) -> None:
        self._shell = shell
        self._runtime = runtime
        runtime.core.postmortems.keeps_tensors = lambda: bool(shell.call_pdb)
        patches.wrap(shell, "showtraceback", self._show_traceback)
        patches.wrap(shell, "debugger", self._debug)
        patches.on_undo(runtime.core.postmortems.clear)

    def _show_traceback(
        self, original: Callable[..., None], exc_tuple: Any = None, *args: Any, **options: Any
    ) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()  # None for `%tb`
        if error is not None and not isinstance(error, UsageError) and not current_task():
            # A blocking `%%gputask` raises the task's own error, already formatted.
            is_of_task = isinstance(error, TaskFailed) or "_render_traceback_" in attributes(error)
            self._runtime.note_error_shown(is_of_task)
        original(exc_tuple, *args, **options)

    def _debug(self, original: Callable[..., None], force: bool = False) -> None:
        if current_task() or not (force or self._shell.call_pdb):
            return original(force)
        if (failure := self._runtime.failure_to_debug()) is None:
            return original(force)
        print(_introduction(failure))
        if failure.postmortem:
            self._open(failure.postmortem)
        return None

    def _open(self, postmortem: PostMortem) -> None:
        error: Any = None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: tracebacks.release(error))  # the debugger may keep the frames
            for raised in reversed(postmortem.chain):
                name, _, text = raised.description.partition(": ")
                cause, error = error, type(name, (Exception,), {})(text)
                error.__cause__ = cause
                for record in reversed(raised.frames):
                    frame = _rebuild(record, cleanup)
                    error.__traceback__ = TracebackType(
                        error.__traceback__, frame, frame.f_lasti, record.line
                    )
            debugger = self._shell.InteractiveTB.debugger_cls()
            debugger.reset()
            debugger.interaction(None, error if hasattr(debugger, "do_exceptions") else error.__traceback__)


def _introduction(failure: Failure) -> str:
    what = f"{reasons.called(failure.task)} {failure.what}."
    if (postmortem := failure.postmortem) is None:
        note = "There are no frames of it to debug."
    elif postmortem.in_worker:
        note = (
            "It ran in a worker, so variables are copies or descriptions. For the objects, use `%pdb on` and "
            "`--backend thread`."
        )
    elif postmortem.keep is Keep.NOTHING:
        note = "Its objects were freed, so variables are copies or descriptions."
    elif postmortem.keep is Keep.ALL_BUT_TENSORS:
        note = "Locals that held tensors are descriptions. Under `%pdb on`, the next failure keeps them."
    else:
        note = ""
    return f"{what[0].upper()}{what[1:]}\n{note}".strip()


def _rebuild(record: Frame, cleanup: contextlib.ExitStack) -> FrameType:
    module = attributes(sys.modules.get(record.module)) or {"__name__": record.module}
    variables = record.summaries | record.kept
    if record.arguments is None:
        for name, reference in record.weak.items():
            if (value := reference()) is not None and value is module.get(name):
                variables[name] = value
        scope = module | variables  # a copy, since tasks may be using the notebook's
        cleanup.callback(scope.clear)
        code = _compiled("__import__('sys')._getframe()", "eval", record)
        return cast(FrameType, eval(code.replace(co_name=record.name), scope))
    # A generator that takes the arguments, is sent the other variables, and then stays at the line.
    arguments = {name: variables.pop(name) for name in record.arguments if name in variables}
    source = f"def f({_numbered('a', arguments)}): [{_numbered('v', variables)}] = yield; yield"
    code = next(each for each in _compiled(source, "exec", record).co_consts if isinstance(each, CodeType))
    code = code.replace(co_name=record.name, co_qualname=record.name, co_varnames=(*arguments, *variables))
    generator = FunctionType(code, module)(*arguments.values())
    cleanup.callback(generator.close)
    next(generator)
    generator.send(variables.values())
    return cast(FrameType, generator.gi_frame)


def _numbered(prefix: str, names: Iterable[str]) -> str:
    """The true names need not be identifiers."""
    return ", ".join(f"{prefix}{number}" for number, _ in enumerate(names))


def _compiled(source: str, mode: str, record: Frame) -> CodeType:
    tree = ast.increment_lineno(ast.parse(source, mode=mode), record.line - 1)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.lineno = record.first_line
    code: CodeType = compile(tree, record.filename, mode, dont_inherit=True)  # type: ignore[call-overload]
    return code
