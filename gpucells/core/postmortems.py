"""Which failure `%debug` opens, and how much of each is kept for that."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from gpucells.core.failures import Failure
from gpucells.core.task import Ending, Task
from gpucells.execute import postmortem
from gpucells.execute.namespace import ABSENT
from gpucells.execute.postmortem import Keep
from gpucells.model.snapshots import State

FROM_WORKER = "gpucells postmortem"  # on an error that was raised in one, and so has no frames here
_MOST_KEPT = 32  # failures. Only the latest keeps objects, and the others their summaries


class PostMortems:
    """It is changed under the core's lock."""

    def __init__(self, namespace: dict[str, object]) -> None:
        self.keeps_tensors: Callable[[], bool] = bool
        self.current: Failure | None = None  # None if the latest error is a plain cell's own
        self.reported: Failure | None = None  # the last that a cell raised an error for
        self._namespace = namespace
        self._recent: deque[Failure] = deque()

    def take(self, task: Task, ending: Ending, error: BaseException) -> None:
        """On the task's thread, while the error has its frames. It needs no lock."""
        assert task.body is not None
        if remote := vars(error).pop(FROM_WORKER, None):
            ending.postmortem = remote
            return
        visible = {}
        if (namespace := task.body.namespace) is not None:
            visible = {name: version.value for name, version in list(task.cell.inputs.items())}
            visible |= {name: self._namespace.get(name, ABSENT) for name in list(namespace.shared)}
            visible |= namespace.written()
        keep = Keep.NOTHING if task.spec.keep_going else Keep.ALL_BUT_TENSORS  # other items need the memory
        keep = Keep.EVERYTHING if self.keeps_tensors() else keep
        ending.postmortem = postmortem.take(error, task.body.program.filename, visible, keep)

    def add(self, task: Task) -> None:
        """A task has ended badly, and will not be tried again."""
        ending = task.body.ending if task.body and task.cell.parent is None else None
        if ending and ending.state is State.FAILED and ending.failure not in self._recent:
            self.choose(None)
            self.current = ending.failure
            ending.failure.postmortem, ending.postmortem = ending.postmortem, None
            self._recent.append(ending.failure)
            if len(self._recent) > _MOST_KEPT:
                self._recent.popleft().postmortem = None

    def choose(self, failure: Failure | None) -> None:
        """None stands for a plain cell's own error, which is then the latest failure."""
        self.current = failure
        if failure is None and self._recent and (latest := self._recent[-1].postmortem):
            latest.let_go()

    def latest_of(self, failures: list[Failure]) -> Failure:
        return next((each for each in reversed(self._recent) if each in failures), failures[-1])

    def clear(self) -> None:
        self.current = self.reported = None
        while self._recent:
            self._recent.pop().postmortem = None
