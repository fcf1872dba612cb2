"""The data behind the dashboards, and the thread that samples it."""

import json
import time

import pytest
from harness.machines import marks, stand_in
from harness.tasks import PARTS, needs_cupy, now, until_split

from gpucells.cuda.memory.variables import VariableMemory
from gpucells.model.overview import MOST_FINISHED, MOST_VARIABLES
from gpucells.model.throttle import Throttle

TWO_GPUS = stand_in("4096,4096")
PROBES = "__import__('overview_probes')"
RUNTIME = "__import__('gpucells').jupyter.extension.session.runtime"
TOOLS = """
    import torch
    def block(mib, device="cuda"):
        return torch.empty(mib << 20, dtype=torch.uint8, device=device)
"""


def runs(kernel):
    return {run["task"]["name"]: run for run in now(kernel)["runs"]}


def edges(kernel, name):
    found = runs(kernel)
    names = {run["number"]: each for each, run in found.items()}
    return {names[need["run"]]: need["subjects"] for need in found[name]["needs"]}


def start(kernel, options, body="pass", **sending):
    return kernel.run(f"%%gputask {options}\n{body}", **sending)


def hold(kernel, name, options="", body="pass", **sending):
    start(kernel, f"{name} {options}", f"{body}\ngate({name!r})", **sending)
    kernel.until_reached(name)


def finish(kernel, name, options="", body="pass"):
    cell = start(kernel, f"{name} {options}", body)
    assert kernel.outcome(name) == "done", cell.error


def release(kernel, name):
    kernel.gates.open(name)
    assert kernel.outcome(name) == "done"


def open_view(kernel):
    kernel.run(f"view = {PROBES}.View()")
    more_samples(kernel, 1)


def more_samples(kernel, count):
    wanted = kernel.look("len(view.seen)") + count
    kernel.until(lambda: kernel.look("len(view.seen)") >= wanted, "more samples")


def samplers_calls(kernel):
    threads = kernel.look("list(view.threads)")
    lines = (kernel.folder / "trace").read_text().rpartition("\n")[0].splitlines()
    return [call for call in map(json.loads, lines) if call["thread"] in threads]


def contexts(kernel):
    lines = (kernel.folder / "trace").read_text().splitlines()
    return [call["device"] for call in map(json.loads, lines) if call["call"] == "context"]


class TestRuns:
    def test_without_a_gpu_tasks_have_cells_and_the_lowest_free_row(self, kernel):
        hold(kernel, "a", cell_id="first")
        hold(kernel, "b", cell_id="")
        release(kernel, "a")
        finish(kernel, "c")
        found = runs(kernel)
        assert [run["stream"] for run in found.values()] == ["thread 1", "thread 2", "thread 1"]
        assert (found["a"]["cell_id"], found["b"]["cell_id"]) == ("first", None)
        assert found["b"]["current_bytes"] is None
        release(kernel, "b")

    def test_a_pause_is_in_wall_time_and_open_while_it_lasts(self, kernel):
        hold(kernel, "a", body="x = 1")
        before = time.time()
        start(kernel, "b", "y = x")
        (pause,) = (waiting := runs(kernel)["b"])["pauses"]
        assert before <= pause["began"] <= time.time()
        assert pause["ended"] is None
        assert "`x`" in pause["reason"]
        assert waiting["stream"] is None
        opened = time.time()
        release(kernel, "a")
        assert kernel.outcome("b") == "done"
        ended = runs(kernel)["b"]["pauses"][0]
        assert ended["began"] == pause["began"]
        assert opened - 0.01 <= ended["ended"] <= time.time()

    def test_edges_lead_to_the_last_writer_whether_or_not_it_has_finished(self, kernel):
        finish(kernel, "old", body="x = [0]; z = [0]")
        finish(kernel, "made", body="x = [1]; y = [2]")
        hold(kernel, "making", body="z = [3]")
        start(kernel, "reader --after old", "total = x + y + z")
        wanted = {"old": ["--after"], "made": ["x", "y"], "making": ["z"]}
        assert edges(kernel, "reader") == wanted
        release(kernel, "making")
        assert kernel.outcome("reader") == "done"
        assert edges(kernel, "reader") == wanted

    def test_changes_in_place_and_files_make_edges(self, kernel):
        kernel.run("log = []")
        finish(kernel, "a", body="log.append(1)\nopen('edge.txt', 'w').close()")
        hold(kernel, "b", body="log.append(2)")
        start(kernel, "c", "n = len(log)\nopen('edge.txt').close()")
        assert edges(kernel, "b") == {"a": ["log"]}
        assert edges(kernel, "c") == {"a": ["edge.txt"], "b": ["log"]}
        release(kernel, "b")

    def test_a_plain_cell_that_sets_the_variable_cuts_the_edge(self, kernel):
        finish(kernel, "a", body="x = 1; y = 1")
        kernel.run("x = 1")
        finish(kernel, "b", body="y = x + y")
        assert edges(kernel, "b") == {"a": ["y"]}

    def test_a_skipped_task_points_at_the_failure(self, kernel):
        start(kernel, "a", "x = 1 / 0")
        assert kernel.outcome("a") == "failed"
        start(kernel, "b", "y = x")
        assert kernel.outcome("b") == "skipped"
        assert edges(kernel, "b") == {"a": ["x"]}

    def test_cancelling_by_number_ignores_ended_and_unknown_runs(self, kernel):
        finish(kernel, "a")
        hold(kernel, "b")
        found = runs(kernel)
        kernel.look(f"[{RUNTIME}.cancel_run(n) for n in ({found['a']['number']}, -1, 10**9)]")
        assert (kernel.state("a"), kernel.state("b")) == ("done", "running")
        kernel.look(f"{RUNTIME}.cancel_run({found['b']['number']})")
        assert kernel.outcome("b") == "cancelled"

    def test_only_the_latest_finished_runs_are_listed(self, kernel):
        hold(kernel, "first")
        for n in range(MOST_FINISHED + 5):
            start(kernel, f"t{n} --wait")
        overview = now(kernel)
        names = [run["task"]["name"] for run in overview["runs"]]
        assert names == ["first", *(f"t{n + 5}" for n in range(MOST_FINISHED))]
        assert overview["omitted"] == 5
        release(kernel, "first")


class TestSampler:
    def test_it_runs_only_while_a_view_is_open(self, kernel):
        assert not kernel.look(f"{PROBES}.sampling()")
        for _ in range(2):
            open_view(kernel)
            assert kernel.look(f"{PROBES}.sampling()")
            kernel.run("view.close(); view.close()")
            kernel.until(lambda: not kernel.look(f"{PROBES}.sampling()"), "sampling to stop")

    def test_a_change_of_state_brings_a_sample_before_the_interval(self, kernel):
        kernel.run(
            "from gpucells.jupyter.dashboard import sampler\n"
            "usual, sampler._INTERVAL = sampler._INTERVAL, 600"
        )
        try:
            hold(kernel, "a")
            kernel.run(f"view = {PROBES}.View()")
            states = "[str(run.task.state) for each in view.seen[-1:] for run in each.runs]"
            kernel.until(lambda: kernel.look(states) == ["running"], "a first sample")
            time.sleep(0.3)  # lets the sample that the last cell asked for pass, so that it cannot stand in
            kernel.gates.open("a")
            kernel.until(lambda: kernel.look(states) == ["done"], "the end of the task")
        finally:
            kernel.run("sampler._INTERVAL = usual")

    def test_a_failing_listener_stops_no_other_and_unloading_stops_all(self, kernel):
        kernel.run(f"{PROBES}.extension.session.sampler.subscribe(lambda overview: 1 / 0)")
        open_view(kernel)
        kernel.run("%reload_ext gpucells")
        kernel.until(lambda: not kernel.look(f"{PROBES}.sampling()"), "sampling to stop")

    def test_the_pace_makes_overspending_wait(self, monkeypatch):
        clock = [0.0]
        monkeypatch.setattr(time, "monotonic", lambda: clock[0])
        throttle = Throttle(share=0.01, savings=0.1)
        assert throttle.credit(tasks_run=True) == 0.1
        throttle.spend(0.2)
        clock[0] = 9
        assert throttle.credit(tasks_run=True) == pytest.approx(-0.01)
        clock[0] = 9.5
        assert throttle.credit(tasks_run=False) == pytest.approx(0.04)

    def test_a_huge_namespace_is_walked_in_steps_and_only_once(self):
        namespace = {f"v{n}": [[n]] for n in range(5_000)}
        memory = VariableMemory(namespace)
        memory.advance("same", tasks_run=True)
        assert memory.bytes_on(0, ()) is None
        namespace.clear()
        while memory.bytes_on(0, ()) is None:
            memory.advance("same", tasks_run=False)
        spent = memory.seconds
        memory.advance("same", tasks_run=False)
        assert memory.seconds == spent


class TestOnGpus:
    pytestmark = marks(TWO_GPUS)

    @pytest.fixture
    def kernel(self, kernels):
        with kernels.lend(TWO_GPUS) as kernel:
            kernel.run(TOOLS)
            yield kernel

    def test_memory_is_split_with_nothing_counted_twice(self, kernel):
        kernel.run("""
            torch.cuda.empty_cache()
            x = block(100); alias = x[5:]; far = block(40, "cuda:1"); box = []
            block(300); None
        """)
        assert until_split(kernel, 0, tasks=0, variables=100)["cache_bytes"] >> 20 in range(300, 325)
        hold(kernel, "a", "--mem 200MiB", "own = block(64); box.append(block(32))")
        until_split(kernel, 0, tasks=96, variables=100)
        kernel.run("pass")
        kernel.until(lambda: len(now(kernel)["variables"]) == 3, "the task's tensor to be found in the list")
        assert until_split(kernel, 0, tasks=96, variables=100)["reserved_bytes"] == 104 << 20
        until_split(kernel, 1, tasks=0, variables=40)
        run = runs(kernel)["a"]
        assert (run["stream"], run["current_bytes"], run["reserved_bytes"]) == (
            "stream 1",
            96 << 20,
            200 << 20,
        )
        release(kernel, "a")
        assert until_split(kernel, 0, tasks=0, variables=196)["reserved_bytes"] == 0
        largest = [(each["name"], each["device"], each["shared_with"]) for each in now(kernel)["variables"]]
        assert largest[:3] == [("x", "cuda:0", ["alias"]), ("own", "cuda:0", []), ("far", "cuda:1", [])]

    def test_rows_are_streams_threads_or_the_notebook(self, kernel):
        hold(kernel, "a")
        finish(kernel, "b")
        finish(kernel, "c", "--device cpu")
        release(kernel, "a")
        finish(kernel, "d", body="if len([]): torch.cuda.set_device(0)")
        assert [run["stream"] for run in runs(kernel).values()] == [
            "stream 1",
            "stream 2",
            "thread 1",
            "notebook",
        ]

    def test_no_tensor_is_kept_alive(self, kernel):
        open_view(kernel)
        finish(kernel, "a", body="x = block(64)")
        finish(kernel, "b", body="y = x[1:]")
        until_split(kernel, 0, tasks=0, variables=64)
        kernel.run("before = torch.cuda.memory_allocated(); del x, y")
        kernel.until(
            lambda: kernel.look("before - torch.cuda.memory_allocated()") == 64 << 20, "the tensor to go"
        )
        until_split(kernel, 0, tasks=0, variables=0)

    def test_variables_may_change_during_a_sample(self, kernel):
        kernel.run(f"""
            import sys, threading
            table, kept, stop, usual = {{}}, block(8), threading.Event(), sys.getswitchinterval()
            def churn():
                n = 0
                while not stop.is_set():
                    table[n] = globals()[f"v{{n}}"] = [torch.empty(1, device="cuda")]
                    table.pop(n - 50, None), globals().pop(f"v{{n - 50}}", None)
                    n += 1
            thread = threading.Thread(target=churn)
            sys.setswitchinterval(1e-5)
            thread.start()
            try:
                for _ in range(200):
                    {RUNTIME}.note_cell([])
                    {RUNTIME}.overview()
            finally:
                stop.set(), thread.join(), sys.setswitchinterval(usual)
        """)
        until_split(kernel, 0, tasks=0, variables=8)
        kernel.until(lambda: now(kernel)["variables"][0]["name"] == "kept", "a walk")
        assert len(now(kernel)["variables"]) <= MOST_VARIABLES

    @needs_cupy
    def test_sampling_starts_nothing_and_counts_cupy(self, kernels):
        with kernels.lend(TWO_GPUS, fresh=True) as kernel:
            open_view(kernel)
            assert kernel.look("'torch' in __import__('sys').modules") is False
            kernel.run(TOOLS + "    import nogpu_cupy, cupy")
            more_samples(kernel, 2)
            assert not kernel.look("torch.cuda.is_initialized()")
            assert contexts(kernel) == []

            kernel.run("""
                torch.cuda.set_device(1)
                x = block(20)
                y = cupy.empty(50 << 20, "u1")
                cupy.empty(70 << 20, "u1"); None
            """)
            assert until_split(kernel, 1, tasks=0, variables=70)["cache_bytes"] == 70 << 20
            more_samples(kernel, 2)
            assert contexts(kernel) == [1]
            assert samplers_calls(kernel) == []
            hold(kernel, "a", body="z = cupy.empty(30 << 20, 'u1')")
            until_split(kernel, 1, tasks=30, variables=70)
            release(kernel, "a")
            until_split(kernel, 1, tasks=0, variables=100)

    @needs_cupy
    def test_cuda_is_not_called_beside_a_task_that_may_capture_a_graph(self, kernel):
        """The trace has no queries, so they are counted where Python makes them."""
        kernel.run("""
            import nogpu_cupy, cupy, sys, threading
            x, asked = cupy.empty(1 << 20, "u1"), []
            def spy(frame, event, argument):
                if event == "call" and frame.f_code.co_name in ("with_context", "_on_device", "enumerated"):
                    asked.append(frame.f_code.co_name)
            threading.setprofile(spy)
        """)
        try:
            open_view(kernel)
        finally:
            kernel.run("threading.setprofile(None)")
        assert "_on_device" in kernel.look("asked")
        start(
            kernel,
            "a",
            "import time\nif not asked: torch.cuda.set_device(0)\n"
            "asked.clear(); wanted = len(view.seen) + 2\n"
            "while len(view.seen) < wanted: time.sleep(0.01)\n"
            "during, cache = list(asked), view.seen[-1].devices[0].cache_bytes",
        )
        assert kernel.look("during, cache") == ([], None)

    def test_slices_that_cuda_does_not_see_are_named_by_uuid(self, kernels):
        with kernels.lend(stand_in("1g.5gb+2g.10gb")) as kernel:
            kernel.run(TOOLS + "    x = block(10)")
            hold(kernel, "a", "--mig 1g.5gb", "y = block(20)")
            assert (
                until_split(kernel, 1, tasks=20, variables=10)["label"] == runs(kernel)["a"]["task"]["device"]
            )
            whole, _, unseen = now(kernel)["devices"]
            assert [whole[part] for part in PARTS] == [None] * 4
            assert unseen["label"] == unseen["info"]["uuid"]
            assert unseen["label"].startswith("MIG-")
            assert [unseen[part] for part in PARTS] == [0, 0, 0, unseen["info"]["used_bytes"]]
            release(kernel, "a")
