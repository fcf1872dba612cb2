"""Which tests `pytest --select=NAME` runs. Without that option, all do.

A row is the start of a path, then perhaps a text in the test's id, and N: one in N of its tests runs, or none
for 0. A test belongs to the first row that fits it, and is left out if none does. The sample goes by a hash
of the names, so it is the same in every run.
"""

import zlib
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]

# Only what repeats another test, on a second machine or with other values, may be sampled here.
_CI = {
    "cuda/hardware/test_arithmetic.py test_training_with_dropout": 3,
    "cuda/test_cuda_captures.py test_a_cell_that_may_capture_at_a_later_call_runs_alone_if_shared": 2,
    "cuda/test_cuda_devices_inventory.py test_doctor_says_why_torch_cannot_use_a_gpu": 2,
    "e2e/test_packaging.py test_a_stale_bundle_that_cannot_be_built_again_is_left_out": 3,
    "e2e/test_tutorials.py": 0,  # they repeat the libraries' cases with real models
    "kernel/test_cases.py -with-a-gpu": 16,
    "kernel/test_core_long_queues.py test_draining_behind_a_plain_cell": 2,
    "kernel/test_differential.py [process-": 2,
    "workers/test_workers_cases.py [definitions-": 4,
    "workers/test_workers_cases.py [notebooks-compiled-": 0,  # kernel/test_cases.py runs it in threads
    "workers/test_workers_cases.py [notebooks-": 12,
    "workers/test_workers_cases.py [same-results-": 6,
    "workers/test_workers_data.py test_dropping_a_variable_frees_it_in_the_worker": 2,
    "workers/test_workers_data.py test_no_worker_reads_a_stale_copy": 2,
    "": 1,
}

_COMPILED_ON_THE_STAND_IN = "cuda/hardware/test_compiled.py [stand-in]"

# What depends on the release of Python, torch or Jupyter. Keep it within four minutes on two cores.
_ENDS = {
    _COMPILED_ON_THE_STAND_IN: 0,
    "cuda/hardware/test_compiled.py": 1,
    "cuda/test_cuda_captures.py": 3,
    "cuda/test_cuda_events.py": 2,
    "cuda/test_cuda_graphs.py": 2,
    "cuda/test_cuda_memory.py TestLimit": 2,
    "cuda/test_cuda_memory.py TestPeaks": 2,
    "cuda/test_cuda_memory_allocators.py": 2,
    "cuda/test_cuda_memory_workspaces.py": 2,
    "cuda/test_cuda_streams.py TestStreamsThatAreFreed": 1,
    "cuda/test_cuda_streams.py test_compiled_code": 1,
    "cuda/test_cuda_streams.py": 3,
    "cuda/test_isolation_forking.py": 1,
    "e2e/test_examples.py": 2,
    "e2e/test_headless_nbval.py test_a_notebook_saved_from_a_concurrent_run_compares_equal": 1,
    "e2e/test_headless_papermill.py test_tasks_meet_with_papermills_options": 1,
    "e2e/test_headless_run.py test_tasks_meet_and_each_output_is_in_its_own_cell": 1,
    "kernel/test_cases.py -with-a-gpu": 0,
    "kernel/test_cases.py [notebooks-": 0,
    "kernel/test_cases.py [data-libraries-": 0,  # the ends lack these libraries
    "kernel/test_cases.py [trainers-in-workers-": 0,
    "kernel/test_cases.py [versions-": 1,
    "kernel/test_cases.py [random-": 2,
    "kernel/test_cases.py": 4,
    "kernel/test_core_ordering.py": 2,
    "kernel/test_core_stopping.py": 2,
    "kernel/test_jupyter_cell_behaviour.py": 1,
    "kernel/test_jupyter_dashboard.py TestMagic": 3,
    "kernel/test_jupyter_debugging.py --backend": 0,
    "kernel/test_jupyter_debugging.py": 1,
    "kernel/test_jupyter_lab_comm.py": 1,
    "kernel/test_patches.py": 1,
    "kernel/test_rng_shortcuts.py test_a_task_draws_what_a_plain_cell_does": 1,
    "kernel/test_store.py": 1,
    "unit/test_gil_suspend.py": 1,
    "unit/test_tensors_gradients.py": 1,
    "workers/test_workers_cases.py [versions-": 1,
    "workers/test_workers_data.py": 4,
}

# What may rely on the GIL, or on when objects are freed. With the campaign: three minutes on two cores.
_THREADED = {
    "cuda/test_cuda_memory.py TestPeaks": 3,
    "cuda/test_spill.py": 4,
    "kernel/test_cases.py -with-a-gpu": 0,
    "kernel/test_cases.py [core-": 1,
    "kernel/test_cases.py [random-": 2,
    "kernel/test_core_long_queues.py": 2,
    "kernel/test_core_stopping.py": 3,
    "kernel/test_differential.py [process-own_module]": 0,
    "kernel/test_differential.py": 1,
    "kernel/test_fanout_map.py": 6,
    "kernel/test_free_threading.py": 1,
    "kernel/test_jupyter_cell_behaviour.py test_no_tensor_is_kept_alive": 1,
    "kernel/test_jupyter_debugging.py test_peek_finds_the_locals_of_running_functions[]": 1,
    "kernel/test_rng.py test_a_thread_from_before": 1,
    "unit/test_cuda_memory_graphs.py": 1,
    "unit/test_model_other_threads.py": 1,
    "unit/test_tensors_gradients.py": 1,
    "workers/test_workers_data.py frees_it_in_the_worker[worker-del x]": 1,
}

# Something of every package, within a minute on two cores.
_QUICK = {
    "cuda/test_cuda_events.py TestEvents": 8,
    "e2e/test_headless_run.py test_tasks_meet_and_each_output_is_in_its_own_cell": 1,
    "kernel/test_autoreload.py": 5,
    "kernel/test_cache.py test_change_is_a_miss": 10,
    "kernel/test_cases.py -stand-in": 0,
    "kernel/test_cases.py -with-a-gpu": 0,
    "kernel/test_cases.py [core-": 1,
    "kernel/test_cases.py [random-": 4,
    "kernel/test_cases.py [same-results-": 4,
    "kernel/test_checkpoint.py test_which_values_count": 5,
    "kernel/test_core_stopping.py TestFailure": 6,
    "kernel/test_fanout_map.py TestItems": 6,
    "kernel/test_jupyter_cell_behaviour.py": 8,
    "kernel/test_jupyter_options.py": 1,
    "kernel/test_status_reasons.py": 4,
    "unit/test_analysis_libraries": 0,
    "unit/test_analysis_overlap.py": 0,
    "unit/test_analysis_hugging_face.py": 0,
    "unit/test_isolation_hugging_face.py": 0,
    "unit/test_isolation_estimators.py": 0,
    "unit/test_scheduler_properties.py": 0,
    "unit/test_tensors_gradients.py": 0,
    "unit/": 1,
    "workers/test_workers_data.py test_change_reaches_the_notebook[containers]": 1,
}

# The newest end has the same releases as the free-threaded one, which runs these.
_NOT_IN_NEWEST = [
    "cuda/test_cuda_memory.py TestPeaks",
    "kernel/test_cases.py [random-",
    "kernel/test_core_stopping.py",
]
_NEWEST = {
    "kernel/test_cases.py -with-a-gpu": 0,
    "kernel/test_cases.py [core-": 0,
    **_ENDS,
    **dict.fromkeys(_NOT_IN_NEWEST, 0),
}

SELECTIONS = {
    "ci": _CI,
    "ends": _ENDS,
    "ends-unsampled": {row: min(one_in, 1) for row, one_in in _ENDS.items()} | {_COMPILED_ON_THE_STAND_IN: 1},
    "newest": _NEWEST,
    "quick": _QUICK,
    "threaded": _THREADED,
    "threaded-unsampled": {row: min(one_in, 1) for row, one_in in _THREADED.items()},
}


def _fits(row: str, path: Path, name: str | None = None) -> bool:
    start, _, text = row.partition(" ")
    return str(path).startswith(f"{TESTS}/{start}") and (name is None or text in name)


class Selection:
    """A pytest plugin."""

    def __init__(self, rows: dict[str, int]) -> None:
        self._rows = rows

    def pytest_ignore_collect(self, collection_path):
        """Importing a file can take seconds."""
        if collection_path.match("test_*.py"):
            for row, one_in in self._rows.items():
                if _fits(row, collection_path) and (one_in or " " not in row):
                    return None if one_in else True
            return True
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config, items):
        found = {row: [] for row in self._rows}
        for item in items:
            if rows := [row for row in self._rows if _fits(row, item.path, item.nodeid)]:
                found[rows[0]].append(item)
        stale = [row for row, tests in found.items() if self._rows[row] and not tests]
        if stale and config.args_source is pytest.Config.ArgsSource.TESTPATHS:
            raise pytest.UsageError(f"no test fits these rows of tests/harness/selection.py: {stale}")
        yield  # -k and -m come first
        left, chosen = set(items), set()
        for row, tests in found.items():
            if one_in := self._rows[row]:
                tests = sorted(
                    filter(left.__contains__, tests), key=lambda test: zlib.crc32(test.name.encode())
                )
                chosen.update(tests[: -(-len(tests) // one_in)])
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]
