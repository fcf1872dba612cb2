"""`torch.compile` in several tasks, and CUDA graphs beside other cells."""

from importlib import metadata

import pytest
from harness.tasks import VALUES, finish, hold, run_all, start, why
from packaging.version import Version

pytestmark = pytest.mark.slow
SHARED = Version(metadata.version("torch")) < Version("2.14")
MODEL = VALUES + "\nmodel, X = torch.nn.Linear(4, 4).cuda(), torch.zeros(2, 4, device='cuda')"
CAPTURE = "graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph):\n    x.copy_(two)"


def write_module(kernel, name, source):
    (kernel.folder / f"{name}.py").write_text(source)
    kernel.run(f"import importlib; importlib.invalidate_caches()\nimport {name}")


class TestCompiling:
    def test_other_tasks_run_their_models_meanwhile(self, fresh_kernel):
        """The backend stops half-way through an FX trace, as Inductor's passes do."""
        write_module(
            fresh_kernel,
            "slow_backend",
            "import probe, torch\n"
            "class Pause(torch.nn.Module):\n"
            "    def forward(self, x):\n"
            "        probe.meet('tracing')\n"
            "        probe.meet('called')\n"
            "        return x\n"
            "def backend(graph, inputs):\n"
            "    torch.fx.symbolic_trace(Pause())\n"
            "    return graph.forward\n",
        )
        result = run_all(
            fresh_kernel,
            """
            import torch
            X, eager = torch.ones(2, 4), torch.nn.Linear(4, 4)
            double = torch.compile(lambda x: x * 2, backend="eager")
            def call():
                return double(X).tolist(), eager(X).tolist()
            """,
            "%%gputask --wait\nexpected = call()",
            "%%gputask\na = torch.compile(lambda x: x + 1, backend=slow_backend.backend)(X)",
            "%%gputask\nmeet('tracing')\ntry:\n    b = call()\nfinally:\n    meet('called')",
            "a.sum().item(), b == expected",
        )

        assert result == "(16.0, True)"

    def test_it_goes_on_working_after_the_first_compiler_s_thread_has_ended(self, fresh_kernel):
        result = run_all(
            fresh_kernel,
            """
            import threading, torch
            from torch._subclasses import FakeTensorMode
            def trace():
                with FakeTensorMode():
                    pass
            """,
            """
            %%gputask
            for _ in range(50):
                (thread := threading.Thread(target=trace)).start()
                thread.join()
                junk = [bytearray(b"x" * size) for size in range(600, 700)]
            """,
            "len(junk)",
        )

        assert result == "100"

    def test_a_map_of_compiled_models_trains_as_plain_cells_do(self, fresh_kernel):
        result = run_all(
            fresh_kernel,
            """
            import torch
            from torch import nn
            X = torch.ones(8, 4)
            def train(width):
                torch.manual_seed(width)
                model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 1))
                compiled = torch.compile(model, backend="aot_eager", dynamic=False)
                optimizer = torch.optim.SGD(model.parameters(), 0.01)
                for _ in range(200):
                    optimizer.zero_grad()
                    loss = compiled(X).square().mean()
                    loss.backward()
                    optimizer.step()
                return loss.item()
            """,
            "%%gputask --map width=range(2,8) --collect loss\nloss = train(width)",
            "loss == [train(width) for width in range(2, 8)]",
        )

        assert result == "True"


@pytest.mark.parametrize(
    "making",
    [
        "run = torch.compile(model, mode='reduce-overhead')",
        "run = torch.compile(lambda x: model(x), options={'triton.cudagraphs': True})",
        "run = torch.compile(torch.relu, backend='cudagraphs')",
        "model.compile(mode='max-autotune')\nrun = model",
        "@torch.compile(mode='reduce-overhead')\ndef run(x):\n    return x",
        "class Net(torch.nn.Module):\n    @torch.compile(mode='reduce-overhead')\n    def forward(self, x):\n"
        "        return x\nrun = Net()",
        "run = torch.nn.Sequential(torch.compile(model, backend='cudagraphs'))",
    ],
    ids=["mode", "options", "backend", "method", "decorator", "forward", "nested"],
)
def test_a_cell_that_may_capture_at_a_later_call_runs_alone_if_shared(gpu_kernel, making):
    gpu_kernel.run(MODEL)
    finish(gpu_kernel, "making", body=making)
    finish(gpu_kernel, "calling", body="if not len(X):\n    run(X)")

    for name in ("making", "calling"):
        assert ("in the foreground" in why(gpu_kernel, name)) == SHARED
        assert ("CUDA graph" in why(gpu_kernel, name)) == SHARED


def test_other_compiled_models_stay_in_the_background(gpu_kernel):
    gpu_kernel.run(MODEL)
    hold(gpu_kernel, "other")
    finish(gpu_kernel, "making", body="run = torch.compile(model, options={'triton.cudagraphs': False})")
    finish(gpu_kernel, "calling", body="if not len(X):\n    run(X)")


@pytest.mark.skipif(not SHARED, reason="each task has graphs of its own")
def test_a_mode_that_is_not_yet_known_takes_turns_in_the_background(gpu_kernel):
    gpu_kernel.run(MODEL)
    hold(gpu_kernel, "other")
    start(gpu_kernel, "sweep --map \"mode='default'.split()\"", "torch.compile(model, mode=mode);")

    gpu_kernel.until(lambda: "may capture CUDA graphs" in why(gpu_kernel, "sweep"), "the reason")
    gpu_kernel.gates.open("other")
    assert gpu_kernel.outcome("sweep") == "done"


def test_a_plain_cell_captures_at_its_later_calls_after_a_task_has_compiled(fresh_gpu_kernel):
    result = run_all(
        fresh_gpu_kernel,
        MODEL,
        "%%gputask\nimport torch._inductor.cudagraph_trees\nbusy(0.3)",
        "run = torch.compile(lambda x: x.clone(), backend='cudagraphs')",
        "%%gputask\nbusy(0.3)",
        "with torch.no_grad():\n    seen = [run(X).shape for _ in range(3)]\nlen(seen)",
    )

    assert result == "3"


def test_a_replay_is_ordered_with_the_cells_that_use_its_tensors(gpu_kernel):
    result = run_all(
        gpu_kernel,
        VALUES,
        CAPTURE,
        "%%gputask\nbusy(0.4)\ntwo.copy_(three);",
        "%%gputask\ngraph.replay()",
        "%%gputask\nseen = x.item()",
        "seen",
    )

    assert result == "3"


def test_a_capture_that_an_error_leaves_open_hangs_nothing(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    kernel.run(VALUES)
    cell = kernel.fail("""
        %%gputask --wait
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.CUDAGraph().capture_begin()
            x.clone(), 1 / 0
    """)

    assert "ZeroDivisionError" in cell.error
    assert run_all(kernel, "%%gputask\ntorch.cuda.synchronize()\nseen = two.item()", "seen") == "2"


def test_a_capture_that_waits_for_its_random_numbers_lets_the_earlier_task_synchronise(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    source = (
        "import torch\ndef run(x):\n    with torch.cuda.graph(torch.cuda.CUDAGraph()):\n        x.clone()"
    )
    write_module(kernel, "capturing", source)
    kernel.run(VALUES + "\ntorch.manual_seed(0)\n%config GPUCells.rng = 'exact'")
    start(kernel, "a", "torch.rand(1, device='cuda')\ngate()\ntorch.cuda.synchronize()")
    start(kernel, "b", "capturing.run(x)")

    kernel.until(lambda: "random numbers" in why(kernel, "b"), "it to wait")
    kernel.gates.open()
    assert kernel.outcome("a") == kernel.outcome("b") == "done"


def test_a_capture_out_of_sight_is_not_spoilt_by_other_cells(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    write_module(
        kernel,
        "capturing",
        "import probe, torch\n"
        "def copy(source):\n"
        "    graph, target = torch.cuda.CUDAGraph(), torch.zeros_like(source)\n"
        "    with torch.cuda.graph(graph):\n"
        "        target.copy_(source)\n"
        "        torch.rand(4, device='cuda')\n"
        "        probe.gate('capturing')\n"
        "    graph.replay()\n"
        "    return target.item()\n",
    )
    kernel.run(VALUES)
    start(kernel, "a", "seen = capturing.copy(two)")
    kernel.until_reached("capturing")
    finish(kernel, "b", body="busy(0.2)\nother = torch.tensor([7]).cuda().item()")
    start(kernel, "c", "meet()\ntorch.cuda.synchronize()")
    kernel.run("meet()")
    kernel.gates.open("capturing")

    assert run_all(kernel, "seen, other") == "(2, 7)"
    assert kernel.outcome("c") == "done"


@pytest.mark.parametrize(
    "message",
    ["operation not permitted when stream is capturing", "unspecified trouble"],
    ids=["capture", "other"],
)
def test_one_failed_query_does_not_lose_the_device(gpu_kernel, message):
    gpu_kernel.run(f"""
        import gpucells, torch
        from unittest import mock
        query, failures = torch.cuda.Event.query, [RuntimeError("CUDA error: {message}")]
        def failing_once(event):
            if failures:
                raise failures.pop()
            return query(event)
        _ = mock.patch.object(torch.cuda.Event, "query", failing_once).start()
    """)
    try:
        finish(gpu_kernel, "a", body="x = torch.tensor([1]).cuda()")
        finish(gpu_kernel, "b", body="y = x.item()")
        assert gpu_kernel.look("failures, y") == ([], 1)
    finally:
        gpu_kernel.look("mock.patch.stopall()")
