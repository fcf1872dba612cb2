"""The graphs of `reduce-overhead`, for each task apart.

torch shares compiled code between models of one shape, and with it the graphs and their static buffers. It
also counts all threads' calls together, to tell when a step has ended and its outputs may be overwritten.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gpucells.cuda.memory import workspaces
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import TaskContext, background_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, subclass


class _Trees:
    """The names are those that torch looks up."""

    def __init__(self) -> None:
        self.tree_manager_containers: dict[int, Any] = {}
        self.tree_manager_locks: defaultdict[int, Any] = defaultdict(forks.lock)
        self.generation = self.mark_step_counter = 0
        self.functions: dict[object, Callable[..., Any]] = {}


class GraphTrees:
    def __init__(self, patches: Patches) -> None:
        self.tasks_run: Callable[[], bool] = bool
        self.before_capturing: Callable[[], object] = bool  # it may wait for an earlier task
        self.before_plain_call: Callable[[], object] = bool  # which overwrites their earlier outputs
        self._plain = _Trees()  # only for its counters: torch keeps the rest
        self._of_tasks: dict[TaskContext, _Trees] = {}
        self._pools: dict[Any, list[Any]] = {}  # the empty graph that keeps each, and its outputs
        patches.when_supported(table.TASK_TREES, lambda module: self._divide(module, patches))

    def sweep(self) -> None:
        """Free ended tasks' graphs. Outputs do not own their memory, so a pool stays while one lives."""
        for task in self._of_tasks.copy():
            if task.ended and (trees := self._of_tasks.pop(task, None)):
                for manager in _managers(trees.tree_manager_containers):
                    node = manager.current_node
                    self._pools[manager.graph] = list(node.path_live_weakrefs()) if node else []
                    manager.shutdown()
        for pool, outputs in self._pools.copy().items():
            if all(output.expired() for output in outputs):
                self._pools.pop(pool, None)

    def are_in_use(self) -> bool:
        """By the task that this thread works for."""
        task = background_task()
        return task is not None and task in self._of_tasks and bool(self._of_tasks[task].functions)

    def _own(self) -> _Trees:
        if (task := background_task()) is None:
            return self._plain
        return self._of_tasks.get(task) or self._of_tasks.setdefault(task, _Trees())

    def _divide(self, module: Any, patches: Patches) -> None:
        if module.get_obj(module.local, "tree_manager_containers"):
            return  # code that was compiled earlier has graphs, which every caller would share
        get, cudagraphify = module.get_obj, module.cudagraphify_impl

        def get_obj(local: Any, attr_name: str) -> Any:
            return getattr(self._own(), attr_name) if background_task() else get(local, attr_name)

        def for_each_task(model: Any, inputs: list[Any], *args: Any, **options: Any) -> Callable[..., Any]:
            of_plain_cells: dict[object, Callable[..., Any]] = {}
            key = object()

            @never_compiled
            def run(inputs: list[Any]) -> Any:
                if background_task():
                    functions = self._own().functions
                else:
                    functions = of_plain_cells
                    self.before_plain_call()
                if key not in functions:
                    functions[key] = cudagraphify(model, inputs, *args, **options)  # which captures later
                    self.before_capturing()  # and not then, under torch's lock, which that task may need
                    self.sweep()
                return functions[key](inputs)

            return run

        def clear_own(clear_all: Callable[[], None]) -> None:
            """Other tasks' graphs have the addresses of their workspaces."""
            if not (self.tasks_run() and workspaces.are_released_by_stream()):
                return clear_all()
            managers = _managers(get_obj(module.local, "tree_manager_containers"))
            return workspaces.release(each.stream.cuda_stream for each in managers)

        patches.set(module, "get_obj", get_obj)
        patches.set(module, "cudagraphify_impl", for_each_task)
        patches.wrap(sys.modules["torch"]._C, "_cuda_clearCublasWorkspaces", clear_own)
        self._count_by_cell(module, patches)

    def _count_by_cell(self, module: Any, patches: Patches) -> None:
        frames = sys.modules["torch._dynamo.eval_frame"]
        tag = frames.install_generation_tagging_init

        @never_compiled
        def count_call() -> Callable[[], object]:
            self._own().generation += 1
            return bool  # what to do on the way out

        @never_compiled
        def count_and_tag() -> None:
            count_call()
            tag()

        def count_runs(make: Callable[[Any], None], context: Any) -> None:
            make(context)
            context.enter_exit_hooks.append(count_call)

        for name, counter in (("GenerationTracker", "generation"), ("MarkStepBox", "mark_step_counter")):
            patches.set(module, name, _counting_by_cell(getattr(module, name), counter, self._own))
        if table.CALL_COUNT.holds():  # elsewhere, calls are counted where modules are tagged
            patches.set(frames, "GenerationTracker", _counting_too(frames.GenerationTracker, count_call))
        else:
            patches.set(frames, "install_generation_tagging_init", count_and_tag)
        patches.wrap(frames.RunOnlyContext, "__init__", count_runs)


def _managers(containers: dict[int, Any]) -> list[Any]:
    return [manager for each in list(containers.values()) if (manager := each.tree_manager)]


def _counting_by_cell(original: Any, counter: str, own: Callable[[], _Trees]) -> Any:
    by_cell = property(lambda _: getattr(own(), counter), lambda _, value: setattr(own(), counter, value))
    return _with_property(original, counter, by_cell)


def _counting_too(tracker: Any, count: Callable[[], object]) -> Any:
    def advance(_: object, generation: int) -> None:
        tracker.generation = generation
        count()

    return _with_property(tracker, "generation", property(lambda _: tracker.generation, advance))


def _with_property(original: Any, name: str, member: property) -> Any:
    """Another object like it, or a subclass if it is a class."""
    if not isinstance(original, type):
        return subclass(type(original), {name: member})()
    looks = {each: getattr(original, each) for each in ("__module__", "__qualname__", "__doc__")}
    return type("ByCell", (type,), {name: member})(original.__name__, (original,), looks)
