"""cuBLAS's workspaces: few, not counted against a task, and given back."""

import pytest
from harness.tasks import MIB, failure, finish, hold, peak, run_all

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(fresh_gpu_kernel):
    fresh_gpu_kernel.run("""
        import os
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # 32 MiB, as on an H100
        import gpucells, torch
        X = torch.zeros(8, 8, device="cuda")
        def multiply():
            return torch.nn.functional.linear(X @ X, X, X[0]).shape
        def block(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    """)
    return fresh_gpu_kernel


def test_they_are_bounded_by_the_tasks_that_run_at_once_and_then_given_back(kernel):
    hold(kernel, "other")  # so that the notebook is never idle
    kernel.run("""
        %%gputask sweep --map i=range(120) --concurrency 4 --collect shape
        shape = multiply()
        meet(parties=2)
    """)
    kernel.run("%gpuwait sweep")
    assert kernel.look("torch.cuda.memory_reserved()") <= 5 * 36 * MIB

    kernel.gates.open("other")
    kernel.run("%gpuwait")
    assert kernel.run("torch.cuda.memory_allocated() >> 20").result == "0"


def test_they_count_towards_neither_peak_nor_limit(kernel):
    finish(kernel, "a", "--mem-limit 12MiB", "multiply()\nblock(10).numel()")
    finish(kernel, "b", "--priority high", "for _ in range(500):\n    multiply()\nblock(10).numel()")

    assert [round(peak(kernel, name)) for name in "ab"] == [10, 10]
    assert "--mem-limit" in failure(kernel, "d", "--mem-limit 12MiB", "multiply()\nblock(14).numel()")


def test_that_of_a_captured_graph_stays(kernel):
    result = run_all(
        kernel,
        """
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            multiply()
        with torch.cuda.graph(graph, stream=side):
            multiply()
        def on_side():
            segments = torch.cuda.memory_snapshot()
            return sum(each["allocated_size"] for each in segments if each["stream"] == side.cuda_stream)
        before = on_side()
        """,
        "%%gputask\nmultiply();",
        "%gpuwait",
        "on_side() == before",
    )

    assert result == "True"


def test_a_tensor_of_their_size_is_still_over_the_limit(kernel):
    if kernel.look("torch.__version__ < '2.12'"):
        pytest.skip("this torch cannot release one stream's workspace, which is how the two are told apart")
    assert "--mem-limit" in failure(kernel, "a", "--mem-limit 8MiB", "kept = block(32)")


def test_their_size_can_still_be_set_after_a_task(kernel):
    finish(kernel, "a")
    kernel.run("os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':16:8'\nmultiply()")

    assert kernel.look("torch.cuda.max_memory_allocated()") < 2 * MIB
