"""Tells the test run which cells have unfinished tasks. Its source is sent to the kernel and run there.

The run cannot ask, because the kernel answers nothing while a later cell runs. gpucells is not imported
here: a notebook that has no tasks may use a kernel that lacks it.
"""

import sys
import threading
import time
from typing import Any

MESSAGE = "gpucells_unfinished"  # its content maps request ids to the names of their unfinished tasks
_POLL = 0.05  # seconds


class Watcher:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._requests: dict[tuple[str, float], str] = {}  # by the name and submit time of a task
        self._lock = threading.Lock()
        shell.history_manager.enabled = False  # test runs do not belong in the user's history file
        shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, result: object) -> None:
        """This comes before the kernel reports idle, so the run never takes a task's cell for ended."""
        with self._lock:
            if new := _unfinished() - self._requests.keys():
                if not self._requests:
                    threading.Thread(target=self._follow, name="gpucells nbval", daemon=True).start()
                self._requests |= dict.fromkeys(new, self._shell.get_parent()["header"]["msg_id"])
                self._publish()

    def _follow(self) -> None:
        while True:
            time.sleep(_POLL)
            with self._lock:
                if ended := self._requests.keys() - _unfinished():
                    for task in ended:
                        del self._requests[task]
                    self._publish()
                if not self._requests:
                    return

    def _publish(self) -> None:
        names: dict[str, list[str]] = {}
        for (name, _), request in self._requests.items():
            names.setdefault(request, []).append(name)
        kernel = self._shell.kernel
        kernel.session.send(kernel.iopub_socket, MESSAGE, names, ident=MESSAGE.encode())


def _unfinished() -> set[tuple[str, float]]:
    tasks: Any = getattr(sys.modules.get("gpucells"), "tasks", tuple)()
    return {(task.name, task.submitted_at) for task in tasks if not task.state.finished}
