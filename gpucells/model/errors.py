"""Errors that users see. Their text holds no times or counts, so saved notebooks compare equal."""

from __future__ import annotations


class GPUCellsError(Exception):
    """Shown as its message alone: a traceback through gpucells would tell the user nothing."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class HiddenChange(GPUCellsError):
    """An object changed while two cells used it that were both taken only to read it."""


class BadRequest(GPUCellsError, ValueError):
    """Nothing ran, because of how it was asked for."""


class TaskFailed(GPUCellsError):
    """A task failed, and this cell waited for it or needs its results."""


class TaskSkipped(GPUCellsError):
    """This task needs the results of one that failed or was cancelled."""


class TaskCancelled(GPUCellsError):
    """This task was cancelled."""


class CannotPlace(GPUCellsError):
    """The task's inputs rule out the device that it asks for, or the device cannot give what it needs."""


class TaskTimeout(GPUCellsError, TimeoutError):
    """This task ran for longer than `--timeout`."""


class MemoryLimitExceeded(GPUCellsError, MemoryError):
    """This task was found above `--mem-limit`."""


class DeviceLost(GPUCellsError):
    """CUDA reported an error from which the process cannot recover."""


class WorkerDied(GPUCellsError):
    """The process in which this task ran has gone."""


class VariableLost(GPUCellsError):
    """This object was in a worker, and cannot be had from there."""


class Interruption(KeyboardInterrupt):
    """Unwinds a task that must stop. To its code it looks like the Stop button."""


def prompt_refusal(name: str, advice: str = "Ask in a plain cell above it.") -> RuntimeError:
    return RuntimeError(
        f"{name} cannot be used in a task: it runs in the background, where nobody can answer. {advice}"
    )


def describe(error: BaseException) -> str:
    """The type and the first line of the message."""
    try:
        lines = str(error).strip().splitlines()
    except Exception:  # the user's own __str__
        lines = []
    return type(error).__name__ + (f": {lines[0]}" if lines else "")
