"""Placement, copies, shares and multiprocessors, and what `%gpuwhy` says of them, on the stand-in driver."""

import re

import pytest
from harness.machines import marks, stand_in
from harness.tasks import failure, finish, hold, needs_cupy, refusal, start, why

MACHINE = stand_in("4096,4096")
pytestmark = marks(MACHINE)
WHERE = "where = torch.zeros(1, device='cuda').device.index, str(gpucells.device())"


@pytest.fixture
def kernel(kernels):
    with kernels.lend(MACHINE) as kernel:
        kernel.run("""
            import gpucells, torch
            from unittest import mock
            torch.cuda.set_device(0)
            x = torch.arange(1 << 18, dtype=torch.int32).cuda()
        """)
        yield kernel


@pytest.fixture
def patch(kernel):
    """Takes the arguments of `mock.patch`, as source."""
    yield lambda arguments: kernel.run(f"mock.patch({arguments}).start();")
    kernel.look("mock.patch.stopall()")


def transfers(kernel, name):
    return kernel.look(f"[(t.name, t.nbytes, t.route) for t in gpucells.task({name!r}).transfers]")


class TestPlacement:
    def test_every_way_to_name_a_device(self, kernel):
        uuid = kernel.look("gpucells.devices()[1].uuid")
        for name in ("cuda:1", uuid, uuid.removeprefix("GPU-")):
            finish(kernel, "a", f"--device {name}", WHERE)
            assert kernel.look("where") == (1, "cuda:1")
        finish(kernel, "a", "--device cuda", WHERE)
        assert kernel.look("where") == (0, "cuda:0")

    def test_by_default_it_is_the_notebooks_device_and_nothing_moves(self, kernel):
        kernel.run("torch.cuda.set_device(1)")
        finish(kernel, "a", body=f"{WHERE}\ny = x.clone()")
        kernel.run("torch.cuda.set_device(0)")
        assert kernel.look("where, y.device.index") == ((1, "cuda:1"), 0)
        assert "No input was copied." in why(kernel, "a")

    def test_on_the_cpu_inputs_come_to_the_host(self, kernel):
        finish(kernel, "a", "--device cpu", "total = int(x[:4].sum()), str(gpucells.device())")
        assert kernel.look("total") == (6, "cpu")
        assert "It copied 1 MiB of `x` from cuda:0 to the CPU." in why(kernel, "a")

    def test_any_goes_to_the_larger_input(self, kernel):
        kernel.run("large = torch.zeros(1 << 20, device='cuda:1')")
        finish(kernel, "a", "--device any", "y, z = x.clone(), large.clone()")
        assert kernel.look("y.device.index, z.device.index") == (1, 1)
        assert transfers(kernel, "a") == [("x", 1 << 20, "peer")]

    def test_any_takes_the_free_gpu_unless_it_changes_an_input(self, kernel):
        hold(kernel, "busy", "--gpus 1")
        finish(kernel, "reader", "--device any", "y = x.clone()")
        start(kernel, "writer --device any", "x.zero_()")
        kernel.until(lambda: "a share of cuda:0" in why(kernel, "writer"), "the writer to queue")
        kernel.gates.open("busy")
        assert kernel.outcome("writer") == "done"
        assert kernel.look("y.device.index, gpucells.task('writer').device") == (1, "cuda:0")

    def test_a_change_on_another_gpu_is_refused_before_it_runs(self, kernel):
        error = failure(kernel, "a", "--device cuda:1", "ran = True\nx.zero_()")
        assert "`x` is on cuda:0" in error
        assert "--copy x" in error
        assert not kernel.look("'ran' in globals()")

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ("--device cuda:2", "There is no cuda:2"),
            ("--device GPU-nothing", "No device has the UUID"),
            ("--gpus 3", "needs 3 GPUs, and CUDA sees 2"),
            ("--sms 110", "more than the 108 multiprocessors"),
            ("--mig any", "There is no MIG slice"),
        ],
    )
    def test_a_refusal_lists_what_exists(self, kernel, options, message):
        error = refusal(kernel, options)
        assert message in error
        assert re.search(r"cuda:0: .*4 GiB\n  cuda:1: .*4 GiB", error)


class TestReplicas:
    READ = "--device cuda:1", "y = x.clone()"

    def test_one_is_made_once_even_by_tasks_that_start_together(self, kernel):
        hold(kernel, "busy", "--device cuda:1 --gpus 1")
        for name in "ab":
            start(kernel, f"{name} --device cuda:1", f"{name} = x.clone()\nmeet()")
        kernel.gates.open("busy")
        kernel.run("%gpuwait")
        assert transfers(kernel, "a") + transfers(kernel, "b") == [("x", 1 << 20, "peer")]
        stories = why(kernel, "a") + why(kernel, "b")
        assert "It copied 1 MiB of `x` from cuda:0 to cuda:1, directly." in stories
        assert "It reused a copy of `x` that was already on cuda:1." in stories

    @pytest.mark.parametrize(
        "changed", ["x", "x.data", "x[:]", "%%gputask\nbusy(0.2)\nx", "%%gputask\nx.data"]
    )
    def test_a_stale_one_is_replaced(self, kernel, changed):
        finish(kernel, "a", *self.READ)
        kernel.run(changed + ".copy_(torch.zeros(1 << 18, dtype=torch.int32));")
        finish(kernel, "b", *self.READ)
        assert kernel.look("int(y.cpu()[5])") == 0

    def test_changing_one_that_escaped_does_not_spoil_later_tasks(self, kernel):
        finish(kernel, "a", "--device cuda:1", "alias = x.view(-1)")
        kernel.run("alias.data.copy_(torch.zeros(1 << 18, dtype=torch.int32));")
        assert kernel.look("int(alias.cpu()[5])") == 0
        finish(kernel, "b", *self.READ)
        assert kernel.look("int(y.cpu()[5])") == 5

    def test_containers_and_frozen_modules_follow(self, kernel):
        kernel.run("bag = {'x': [x], 'net': torch.nn.Linear(4, 4).cuda().requires_grad_(False).eval()}")
        finish(kernel, "a", "--device cuda:1", "y = bag['net'](bag['x'][0][:4].float())")
        assert kernel.look("y.device.index, bag['net'].weight.device.index") == (1, 0)

    def test_without_peer_access_the_route_is_the_host(self, kernel, patch):
        patch("'torch.cuda.can_device_access_peer', return_value=False")
        finish(kernel, "a", *self.READ)
        assert "to cuda:1, through host memory." in why(kernel, "a")

    @needs_cupy
    def test_cupy_arrays_follow_and_go_stale(self, kernel):
        kernel.run("import nogpu_cupy, cupy\nc, two = cupy.asarray([1]), cupy.asarray([2])")
        read = "--device cuda:1", "seen = c.device.id, c.get().tolist()"
        finish(kernel, "a", *read)
        assert kernel.look("seen") == (1, [1])
        kernel.run("cupy.copyto(c, two)")
        finish(kernel, "b", *read)
        assert kernel.look("seen") == (1, [2])


class TestCopy:
    def test_host_data_moves_only_when_asked(self, kernel):
        kernel.run("h = torch.arange(1 << 18, dtype=torch.int32)")
        finish(kernel, "a", "--device cuda:1", "moved = h.is_cuda")
        assert kernel.look("moved") is False

        kernel.run("calls();")
        finish(kernel, "b", "--copy h", "y, stream = h.clone(), torch.cuda.current_stream().cuda_stream")
        assert kernel.look("[c['stream'] for c in calls() if c['kind'] == 'H2D'] == [stream]")
        assert kernel.look("y.is_cuda, h.is_cuda, int(y.cpu()[5])") == (True, False, 5)
        assert transfers(kernel, "b") == [("h", 1 << 20, "host")]

    def test_the_copy_is_private(self, kernel):
        finish(kernel, "a", "--copy x", "x.copy_(torch.zeros_like(x, device='cpu'))\nseen = int(x.cpu()[5])")
        assert kernel.look("seen, int(x.cpu()[5])") == (0, 5)

    @pytest.mark.parametrize("pinned", [False, True])
    def test_a_later_task_cannot_change_what_is_still_to_be_copied(self, kernel, pinned):
        kernel.run(f"h = torch.ones(8, pin_memory={pinned})\nbusy(0.5)")
        start(kernel, "a --copy h", "y = h.clone()")
        start(kernel, "b", "h.zero_();")
        assert kernel.run("y.cpu().sum().item()").result == "8.0"

    def test_a_copied_optimizer_trains_the_copied_model(self, kernel):
        kernel.run("net = torch.nn.Linear(2, 2)\nopt = torch.optim.SGD(net.parameters(), 0.1)")
        body = "same = opt.param_groups[0]['params'][0] is net.weight and net.weight.is_cuda"
        finish(kernel, "a", "--copy net,opt", body)
        assert kernel.look("same, net.weight.is_cuda") == (True, False)

    def test_it_says_when_nothing_could_move(self, kernel):
        kernel.run("import numpy\nh = numpy.ones(3)")
        finish(kernel, "a", "--copy h", "h[0] = 5")
        assert kernel.look("h.tolist()") == [1, 1, 1]
        assert "--copy left it on the host" in why(kernel, "a")


class TestShares:
    def test_a_share_limits_how_many_run(self, kernel):
        for name in "ab":
            hold(kernel, name, "--gpus 0.5")
        start(kernel, "c --gpus 0.5")
        assert "a share of cuda:0: it reserves 0.5, so 2 such tasks fit at once" in why(kernel, "c")

    @pytest.mark.parametrize("placement", ["", "--device cuda:1", "--device any"])
    def test_two_gpus_are_taken_whole_with_a_stream_on_each(self, kernel, placement):
        body = "streams = [torch.cuda.current_stream(i).cuda_stream for i in (0, 1)]"
        hold(kernel, "both", f"--gpus 2 {placement}", body)
        for index in (0, 1):
            start(kernel, f"on{index} --device cuda:{index}")
        assert kernel.state("on0") == kernel.state("on1") == "queued"
        kernel.gates.open("both")
        kernel.run("%gpuwait")
        assert all(kernel.look("streams"))
        assert "on cuda:0, cuda:1." in why(kernel, "both")

    def test_no_share_runs_beside_a_whole_gpu(self, kernel):
        hold(kernel, "whole", "--gpus 1")
        finish(kernel, "a", "--gpus 0")
        assert "on the CPU." in why(kernel, "a")
        assert "did not use" not in why(kernel, "a")
        finish(kernel, "b", "--gpus 0", WHERE)
        assert "It used the GPU, though `--gpus 0` reserved no share of it." in why(kernel, "b")

    def test_priority_orders_the_queue_and_the_streams(self, kernel):
        hold(kernel, "whole", "--gpus 1")
        kernel.run("import time")
        for name in ("low", "normal", "high"):
            body = f"{name} = time.monotonic(), torch.cuda.current_stream().priority"
            start(kernel, f"--gpus 1 --priority {name}", body)
        kernel.gates.open("whole")
        kernel.run("%gpuwait")
        times, priorities = zip(*kernel.look("high, normal, low"), strict=True)
        assert list(times) == sorted(times)
        assert priorities == (-1, 0, 0)

    def test_max_parallel_spans_the_gpus_and_can_be_raised(self, kernel):
        kernel.run("%config GPUCells.max_parallel = 1")
        hold(kernel, "a")
        start(kernel, "b --device cuda:1")
        assert "a place under max_parallel: only 1 such task fits at once" in why(kernel, "b")
        kernel.run("%config GPUCells.max_parallel = 2")
        assert kernel.outcome("b") == "done"


class TestMultiprocessors:
    def test_tasks_get_disjoint_groups_of_one_split(self, kernel, patch):
        kernel.run("from gpucells.cuda import green")
        patch("'gpucells.cuda.green.call', wraps=green.call")
        hold(kernel, "a", "--sms 53")
        hold(kernel, "b", "--sms 54")
        made = "[{id(g) for g in c.args[1]} for c in green.call.mock_calls if 'GenerateDesc' in c.args[0]]"
        first, second = kernel.look(made)
        assert len(first) == len(second) == 27
        assert not first & second
        assert "confined to 54 multiprocessors" in why(kernel, "a")

        start(kernel, "c --sms 54")
        assert "multiprocessors on cuda:0: 2 such tasks fit at once" in why(kernel, "c")
        kernel.gates.open("a")
        assert kernel.outcome("c") == "done"
        assert len(kernel.look(made)) == 2

    def test_the_task_runs_on_the_green_stream(self, kernel):
        kernel.run("calls();")
        finish(kernel, "a", "--sms 8 --device cuda:1", "stream = torch.cuda.current_stream().cuda_stream")
        made = kernel.look("[(c['device'], c['stream']) for c in calls() if 'GreenCtxStream' in c['call']]")
        assert made == [(1, kernel.look("stream"))]

    @pytest.mark.parametrize(
        ("breakage", "message"),
        [
            ("'gpucells.cuda.green.driver', side_effect=ImportError", "needs the package cuda-bindings"),
            ("'cuda.bindings.driver.cuDeviceGetDevResource', return_value=(801, None)", "green contexts"),
            ("'cuda.bindings.driver.cuDevSmResourceSplitByCount', return_value=(0, [], 0, 0)", "be split"),
        ],
    )
    def test_without_green_contexts_it_is_refused(self, kernel, patch, breakage, message):
        patch(breakage)
        assert message in refusal(kernel, "--sms 8")

    def test_a_context_that_cannot_be_made_fails_only_that_task(self, kernel, patch):
        patch("'cuda.bindings.driver.cuGreenCtxCreate', return_value=(801, None)")
        assert "--sms needs green contexts" in failure(kernel, "a", "--sms 8", "ran = True")
        finish(kernel, "b", body=WHERE)


class TestWhy:
    def test_an_idle_reservation_is_pointed_out(self, kernel):
        hold(kernel, "other", body="y = x.clone()")
        finish(kernel, "a", body="n = 1")
        assert "did not use the GPU" in why(kernel, "a")

    @pytest.mark.parametrize(
        "body",
        [
            "x.zero_();",
            "torch.zeros(4, device='cuda').numel()",
            "with torch.cuda.stream(torch.cuda.Stream(priority=-3)):\n    torch.zeros(4, device='cuda')",
        ],
    )
    def test_brief_use_is_not_taken_for_none(self, kernel, body):
        finish(kernel, "a", body=body)
        assert "did not use the GPU" not in why(kernel, "a")

    def test_device_time_is_told_from_python_time(self, kernel):
        finish(kernel, "a", body="busy(1)")
        found = re.search(r"Python ran for (\S+) s.*GPU worked on for (\S+) s after", why(kernel, "a"), re.S)
        assert float(found[1]) < float(found[2])

    def test_a_task_that_python_holds_back(self, kernel):
        finish(kernel, "a", body="import time\ny = x.clone()\ntime.sleep(2)")
        assert "Python, not the GPU, set its pace." in why(kernel, "a")


def test_without_a_gpu_hints_are_ignored_unless_one_is_required(kernels):
    with kernels.lend() as kernel:
        finish(kernel, "a", "--mem 80GiB --sms 8")
        assert "There is no GPU, so --mem, --sms had no effect." in why(kernel, "a")
        kernel.run("%config GPUCells.require_gpu = True")
        assert "require_gpu" in refusal(kernel, "")
        finish(kernel, "b", "--gpus 0")
        finish(kernel, "c", "--device cpu")


def test_tasks_run_and_overlap_when_nvml_fails(kernels):
    with kernels.lend(MACHINE, fresh=True) as kernel:
        kernel.run("""
            import gpucells, pynvml, torch
            def lost(*arguments):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            for name in dir(pynvml):
                if name.startswith("nvml"):
                    setattr(pynvml, name, lost)
        """)
        kernel.run("%config GPUCells.require_gpu = True")
        # The second GPU has no context yet, so CUDA cannot be asked what is free either.
        hold(kernel, "full", "--mem 3GiB")
        start(kernel, "a --device any --mem 1GiB", f"meet()\n{WHERE}")
        finish(kernel, "b", "--device cuda:1 --mem 1GiB", "meet()")
        assert kernel.outcome("a") == "done"
        assert kernel.look("where") == (1, "cuda:1")
        assert kernel.look("[d.utilization for d in gpucells.devices()]") == [None, None]
        assert "cuda:1" in refusal(kernel, "--mem 5GiB")
