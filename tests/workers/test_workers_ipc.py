"""Workers on one whole GPU: memory crosses between processes by CUDA IPC.

The stand-in aborts a process that frees memory which another still maps, so every test checks that too.
"""

import re

import pytest
from harness.machines import any_gpu, marks, stand_in
from harness.sharing import one_turn
from harness.tasks import MIB, TOOLS, failure, finish, hold, needs_cupy, start, transfers, until_split, why

WORKER = "--backend process"
pytestmark = marks(stand_in())


@pytest.fixture(scope="module", params=any_gpu(), ids=lambda machine: machine.name)
def shared_kernel(kernels, request):
    with kernels.lend(request.param) as kernel:
        kernel.run(TOOLS)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    with one_turn(shared_kernel):
        yield shared_kernel


def free_mib(kernel):
    return kernel.look("torch.cuda.mem_get_info()[0]") / MIB


def slack_mib(kernel):
    """A real driver takes memory of its own as it goes, for page tables and for code that it loads."""
    return 0 if kernel.machine == stand_in() else 64


def test_an_input_is_shared_and_changed_in_place(kernel):
    kernel.run("x, small = filled(1), torch.tensor([1, 2]).int().cuda()")
    kernel.run("view, address = x[10:], x.data_ptr()")
    finish(kernel, "a", WORKER, "seen = values(x), small.tolist()\nx.copy_(filled(2))\nsmall.copy_(x[:2])")

    kernel.run("assert seen == ([1], [1, 2])")
    kernel.run("assert (values(view), small.tolist(), x.data_ptr()) == ([2], [2, 2], address)")
    assert transfers(kernel, "a") == []
    assert "It shared `x` with the kernel by CUDA IPC." in why(kernel, "a")


def test_tensors_of_one_allocation_keep_their_offsets_and_aliases(kernel):
    kernel.run("a, b = filled(1, 1), filled(2, 1)\ntail = b[-3:]")
    finish(kernel, "a", WORKER, "tail.copy_(a[:3])\nseen = values(a), b[-4:].tolist()\nhead = b[:2]")

    kernel.run("assert seen == ([1], [2, 1, 1, 1]) and head.data_ptr() == b.data_ptr()")


def test_a_worker_sees_what_the_kernel_had_only_queued(kernel):
    finish(kernel, "warm", WORKER, "x = None")
    kernel.run("x, y, two = filled(1), filled(1), filled(2)")
    kernel.run("busy(0.5)\n_ = x.copy_(two)")
    start(kernel, "thread", "busy(1)\n_ = y.copy_(two)")
    finish(kernel, "a", WORKER, "seen = values(x), values(y)")

    assert kernel.look("seen") == ([2], [2])


def test_the_kernel_sees_what_a_worker_had_only_queued(kernel):
    kernel.run("x, two = filled(1), filled(2)")
    start(kernel, WORKER, "with torch.cuda.stream(torch.cuda.Stream()):\n    busy(0.5)\n    x.copy_(two)")

    kernel.run("assert values(x) == [2]")


def test_a_result_stays_until_the_kernel_reads_it_and_is_then_shared(kernel):
    finish(kernel, "make", WORKER, "y = filled(3)\nmade = y.data_ptr()")
    finish(kernel, "use", WORKER, "same = y.data_ptr() == made")
    assert kernel.look("same")
    assert transfers(kernel, "make") == transfers(kernel, "use") == []

    kernel.run("assert y.is_cuda and values(y) == [3]")
    assert transfers(kernel, "make") == [("y", 4, "device")]

    finish(kernel, "change", WORKER, "_ = y.copy_(filled(4))")
    kernel.run("assert values(y) == [4]")
    assert transfers(kernel, "change") == []


def test_a_result_goes_from_a_busy_worker_to_another_within_the_gpu(kernel):
    finish(kernel, "make", WORKER, "y = filled(3)")
    hold(kernel, "first", WORKER, "mine = values(y)")
    finish(kernel, "second", WORKER, "theirs = values(y)")

    assert kernel.look("theirs") == [3]
    assert transfers(kernel, "second") == [("y", 4, "device")]
    assert transfers(kernel, "make") == []


def test_a_copy_is_private(kernel):
    kernel.run("x = filled(1)")
    finish(kernel, "a", f"{WORKER} --copy x", "x.copy_(filled(2))\nseen = values(x)")

    kernel.run("assert (seen, values(x)) == ([2], [1])")
    assert transfers(kernel, "a") == [("x", 4, "device")]


def test_without_ipc_data_goes_through_the_host(kernel):
    kernel.run("from unittest import mock\nx = filled(1)")
    kernel.run("_ = mock.patch('gpucells.cuda.green.driver', side_effect=ImportError).start()")
    finish(kernel, "a", WORKER, "seen = values(x)")
    kernel.look("mock.patch.stopall()")

    assert kernel.look("seen") == [1]
    assert transfers(kernel, "a") == [("x", 4, "host")]


@needs_cupy
def test_cupy_arrays_cross_too(kernel):
    kernel.run("import nogpu_cupy, cupy, numpy\nx = cupy.asarray(numpy.full(1 << 20, 5, 'i4'))")
    finish(kernel, "patch", WORKER, "import nogpu_cupy")
    finish(kernel, "a", WORKER, "y = cupy.asarray(x.get())\nx.set(numpy.full(1 << 20, 6, 'i4'))")

    kernel.run("assert (x.get()[-1], y.get()[-1]) == (6, 5)")
    assert transfers(kernel, "a") == [("y", 4, "device")]


class TestMemory:
    def test_every_mapping_is_closed_and_nothing_touches_the_host(self, kernel):
        finish(kernel, "warm", WORKER, "size = block(1).numel()")
        before = free_mib(kernel)
        kernel.run("x = block(400)\n_ = calls()")
        finish(kernel, "a", WORKER, "y = x.clone()")
        kernel.run("z = y.clone()\ndel x\ntorch.cuda.empty_cache()")
        seen = kernel.look("[(c['call'], c['kind'], c['bytes']) for c in calls()]")

        assert transfers(kernel, "a") == [("y", 400, "device")]
        if kernel.machine == stand_in():
            mappings = [call[5:9] for call, _, _ in seen if call.startswith(("cuIpcOpen", "cuIpcClose"))]
            assert mappings == ["Open", "Clos"] * 2
            assert not [size for _, kind, size in seen if kind in ("H2D", "D2H") and size >= MIB]
        # A real GPU keeps freed memory for as long as another process maps it.
        kernel.run("del y, z")
        kernel.run("torch.cuda.empty_cache()")
        kernel.until(lambda: free_mib(kernel) >= before - slack_mib(kernel), "both processes to let go")

    @pytest.mark.parametrize("ending", ["del y", "y = None", "y.cpu()[0].item()\ndel y"])
    def test_a_result_is_freed_in_its_worker(self, kernel, ending):
        finish(kernel, "make", WORKER, "y = block(200)")
        kernel.run("torch.cuda.empty_cache()")
        before = free_mib(kernel)
        kernel.run(ending)
        kernel.run("torch.cuda.empty_cache()")

        kernel.until(lambda: free_mib(kernel) >= before + 200 - slack_mib(kernel), "the worker to free it")

    def test_the_kernels_cache_makes_way_for_a_worker(self, kernel):
        finish(kernel, "warm", WORKER, "size = block(1).numel()")
        most = int(free_mib(kernel) * 0.6)
        kernel.run(f"_ = block({most}).numel()")
        finish(kernel, "a", WORKER, f"size = block({most}).numel()")

    def test_the_dashboard_counts_what_workers_hold_and_fetches_nothing(self, kernel):
        kernel.run("x = block(10)")
        finish(kernel, "make", WORKER, "y = block(30)\nalias = y[5:]")
        hold(kernel, "a", WORKER, "z = block(20)")
        until_split(kernel, 0, tasks=20, variables=40)

        assert re.search(
            r"y.*alias.* cuda:0 +30 MiB\n +x +cuda:0 +10 MiB", kernel.run("%gpudash --text").text
        )
        assert transfers(kernel, "make") == []

    def test_running_out_names_the_holders_in_every_process(self, kernel):
        kernel.run("x = block(500)")
        finish(kernel, "make", WORKER, "y = block(600)")
        hold(kernel, "other", "", "z = block(1000)")
        too_much = int(free_mib(kernel))  # beside its first 300 MiB, but not once `other` has ended
        body = f"def work():\n    mine = block(300)\n    block({too_much})\nwork()"
        error = failure(kernel, "a", WORKER, body)

        held = "this task: 300 MiB", "task 'other': 1000 MiB", "`y`: 600 MiB", "`x`: 500 MiB"
        assert "Memory on cuda:0 is held by:\n  " + "\n  ".join(held) in error
        contexts = "(512|768) MiB" if kernel.machine == stand_in() else r"[\d.]+ [MG]iB"
        assert re.search(rf"other processes: {contexts}\n", error)
        assert "it will wait its turn" in error

    def test_a_limit_stops_a_worker_task(self, kernel):
        kernel.run("x = block(300)")
        finish(kernel, "within", f"{WORKER} --mem-limit 100MiB", "size = x.numel() + block(50).numel()")
        assert "--mem-limit" in failure(kernel, "over", f"{WORKER} --mem-limit 100MiB", "y = block(200)")


def test_a_crash_spares_an_earlier_result_on_the_gpu(kernel):
    finish(kernel, "make", WORKER, "y = filled(3)")
    assert "No earlier result was lost" in failure(kernel, "crash", WORKER, "y.copy_(filled(4))\nos._exit(1)")
    kernel.fail("%gpuwait")

    kernel.run("assert y.is_cuda and values(y) == [3]\ndel y")


def test_a_sticky_error_spares_what_the_worker_shared_with_the_kernel(kernel):
    kernel.run("x = filled(1)")
    body = "size = len(x)\ntorch._assert_async(torch.tensor(False, device='cuda'))"
    assert "could no longer use CUDA" in failure(kernel, "broken", WORKER, body)
    kernel.fail("%gpuwait")

    finish(kernel, "next", WORKER, "seen = values(x)")
    kernel.run("assert seen == values(x) == [1]\ndel x\ntorch.cuda.empty_cache()")
