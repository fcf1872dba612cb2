"""Meters, admission, limits and NVML on a whole card. Large sizes are shares of what is free on it."""

import re
import subprocess
import sys

import pytest
from harness.machines import REAL_GPU, any_gpu, on
from harness.tasks import MIB, failure, finish, hold, needs_cupy, peak, start, until_split, why

TOOLS = """
    import gpucells, torch
    def block(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    def array(mib):
        import cupy
        return cupy.empty(mib << 20, "u1")
"""


@pytest.fixture(params=on(*any_gpu("81559")))  # an H100's size
def kernel(kernels, request):
    with kernels.lend(request.param) as kernel:
        kernel.run(TOOLS)
        yield kernel


@pytest.fixture
def with_cupy(kernel):
    kernel.run("import nogpu_cupy, cupy")


@pytest.fixture
def most(kernel):
    """So many MiB that they fit once, and not twice."""
    return int(kernel.look("torch.cuda.mem_get_info()[0]") * 0.6 / MIB)


def release(kernel, name):
    kernel.gates.open(name)
    assert kernel.outcome(name) == "done", kernel.look(f"gpucells.task({name!r}).error")


class TestMeters:
    def test_overlapping_tasks_each_have_their_own_peak(self, kernel):
        hold(kernel, "a", body="x = block(100)\nblock(300).numel()")
        finish(kernel, "b", body="block(700).numel()")
        release(kernel, "a")

        assert (peak(kernel, "a"), peak(kernel, "b")) == (400, 700)

    def test_the_peak_of_training_is_what_torch_counts_in_a_plain_cell(self, kernel):
        kernel.run("""
            from torch import nn
            X = torch.zeros(16384, 1024, device="cuda")
            def step():
                layers = nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024)
                nn.Sequential(*layers).cuda()(X).square().mean().backward()
            step()  # makes cuBLAS's workspaces, which are no part of a peak
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            step()
            plain = torch.cuda.max_memory_allocated() - before
        """)
        finish(kernel, "a", body="step()")

        assert kernel.look("plain") > 512 * MIB
        assert peak(kernel, "a") == pytest.approx(kernel.look("plain") / MIB, abs=6)

    @needs_cupy
    def test_torch_and_cupy_add_up(self, kernel, with_cupy):
        finish(kernel, "a", body="x = block(100)\narray(50).size")

        assert peak(kernel, "a") == 150

    def test_the_dashboard_tells_tasks_from_variables(self, kernel):
        kernel.run("x = block(300)")
        hold(kernel, "a", body="y = block(200)")

        until_split(kernel, 0, tasks=200, variables=300)


class TestAdmission:
    def test_a_task_waits_for_the_memory_that_it_reserves(self, kernel, most):
        hold(kernel, "a", f"--mem {most}MiB", f"x = block({most})\ngate('a')\ndel x")
        start(kernel, f"b --mem {most}MiB", f"block({most}).numel()")
        finish(kernel, "small", f"--mem {most // 4}MiB", f"block({most // 4}).numel()")
        assert kernel.state("b") == "queued"
        assert "only 1 such task fits at once" in why(kernel, "b")

        release(kernel, "a")
        assert kernel.outcome("b") == "done"

    def test_more_than_the_card_has_is_refused(self, kernel):
        total = kernel.look("torch.cuda.get_device_properties(0).total_memory") // MIB

        assert "more than cuda:0 has" in kernel.fail(f"%%gputask --mem {total * 2}MiB\npass").error


class TestLimit:
    def test_only_the_offender_is_stopped(self, kernel):
        hold(kernel, "large", body="x = block(900)")
        hold(kernel, "within", "--mem-limit 100MiB", "y = block(100)")
        error = failure(kernel, "over", "--mem-limit 100MiB", "block(101).numel()\nwent_on = True")

        assert "went over its --mem-limit of 100 MiB" in error
        assert kernel.look("'went_on' in globals()") is False
        release(kernel, "large")
        release(kernel, "within")

    def test_it_acts_inside_a_statement(self, kernel, most):
        assert "--mem-limit" in failure(kernel, "a", "--mem-limit 10%", f"[block({most // 2}), gate()]")

    def test_a_small_product_is_within_a_small_limit(self, kernel):
        """cuBLAS's workspace alone would be over it."""
        body = "x = torch.zeros(64, 64, device='cuda')\ny = torch.nn.functional.linear(x @ x, x, x[0])"
        finish(kernel, "a", "--mem-limit 4MiB", body)

    @needs_cupy
    def test_it_covers_cupy(self, kernel, with_cupy):
        assert "--mem-limit" in failure(kernel, "a", "--mem-limit 100MiB", "array(200).size")


class TestOutOfMemory:
    def test_the_report_names_the_holders_and_a_hint_that_works(self, kernel, most):
        kernel.run("data = block(500)")
        hold(kernel, "hog", body=f"x = block({most})\ngate('hog')\ndel x")
        body = f"y = block(100)\nblock({most}).numel()"
        error = failure(kernel, "a", body=body)

        for line in ("this task: 100 MiB", "task 'hog': ", "`data`: 500 MiB", "CUDA itself and other"):
            assert f"\n  {line}" in error
        hint = re.search(r"Add `--mem (\d+)MiB`, and it will wait its turn", error)
        assert hint, error
        assert int(hint[1]) == pytest.approx(most + 100, abs=32)  # torch's message rounds, and so do hints

        start(kernel, f"a --mem {hint[1]}MiB", body)
        assert kernel.state("a") == "queued"
        release(kernel, "hog")
        assert kernel.outcome("a") == "done"

    def test_a_retry_waits_until_it_is_alone(self, kernel, most):
        hold(kernel, "hog", body=f"x = block({most})\ngate('hog')\ndel x")
        start(kernel, "a --retries 1", f"block({most}).numel()")
        waiting = "gpucells.task('a').attempts, str(gpucells.task('a').state)"
        kernel.until(lambda: kernel.look(waiting) == (1, "queued"), "the first attempt to fail")
        release(kernel, "hog")

        assert kernel.outcome("a") == "done"
        assert kernel.look("gpucells.task('a').attempts") == 2

    def test_another_streams_cache_is_given_back(self, kernel, most):
        hold(kernel, "a", body=f"block({most}).numel()")
        finish(kernel, "b", body=f"block({most}).numel()")

    @needs_cupy
    @pytest.mark.parametrize(("first", "second"), [("block", "array"), ("array", "block")])
    def test_torch_and_cupy_get_each_others_cache(self, kernel, with_cupy, most, first, second):
        finish(kernel, "a", body=f"len({first}({most}))")
        finish(kernel, "b", f"--mem {most}MiB", f"len({second}({most}))")


class TestMultiprocessors:
    def test_two_tasks_are_confined_and_apart(self, kernel, load_extension):
        load_extension(kernel)
        kernel.run("""
            def multiprocessors():
                ids = torch.full((4096,), -1, dtype=torch.int32).cuda()
                stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
                extension("launch_note_multiprocessor", pointer(ids), len(ids), stream)
                return sorted(set(ids.tolist()))
        """)
        finish(kernel, "whole", body="everywhere = multiprocessors()")
        hold(kernel, "a", "--sms 8", "few = multiprocessors()")  # every GPU's groups divide 8
        finish(kernel, "b", "--sms 16", "more = multiprocessors()")
        release(kernel, "a")
        everywhere, few, more = kernel.look("everywhere, few, more")

        if kernel.machine != REAL_GPU:
            assert everywhere == few == more == [-1]  # its kernels write nothing
            return
        assert min(*everywhere, *few, *more) >= 0
        assert len(everywhere) > 24
        assert (len(few), len(more)) == (8, 16)
        assert not set(few) & set(more)

    def test_a_confined_task_is_ordered_and_can_use_cublas(self, kernel):
        kernel.run("x, two = torch.ones(256, 256).cuda(), torch.full((256, 256), 2.0).cuda()")
        kernel.run("_ = x @ x\nbusy(0.5)\n_ = x.copy_(two)")
        start(kernel, "a --sms 8", "product = x @ x\nbusy(0.5)\ncopy = x.clone()")

        assert kernel.run("copy.cpu().unique().tolist()").result == "[2.0]"
        assert kernel.machine != REAL_GPU or kernel.look("product.unique().tolist()") == [1024]


class TestNvml:
    @pytest.fixture(autouse=True)
    def _card(self, kernel):
        kernel.run("""
            started = block(1)
            def card():
                (found,) = (each for each in gpucells.devices() if each.index == 0)
                return found
        """)

    def test_it_describes_the_card_that_torch_uses(self, kernel):
        kernel.run("ours, theirs = card(), torch.cuda.get_device_properties(0)")

        assert kernel.look("ours.name, ours.uuid") == kernel.look("theirs.name, f'GPU-{theirs.uuid}'")
        # NVML's total includes what the driver reserves.
        assert kernel.look("ours.total_bytes") == pytest.approx(kernel.look("theirs.total_memory"), rel=0.08)

    def test_used_memory_follows_an_allocation(self, kernel):
        before = kernel.look("card().used_bytes")
        finish(kernel, "a", body="x = block(2000)")

        assert (kernel.look("card().used_bytes") - before) / MIB == pytest.approx(2000, abs=200)

    def test_utilization_follows_a_busy_task(self, kernel):
        body = "while not done.is_set():\n    busy(0.2)\n    torch.cuda.current_stream().synchronize()"
        kernel.run("import threading\ndone = threading.Event()")
        kernel.until(lambda: kernel.look("card().utilization") < 50, "an idle GPU", 20)
        start(kernel, "a", body)
        kernel.until(lambda: kernel.look("card().utilization") >= 50, "a busy GPU", 20)
        kernel.look("done.set()")

    def test_the_doctor_finds_the_card(self, kernel, tmp_path):
        machine = kernel.machine
        command = [*machine.launcher, sys.executable, "-m", "gpucells", "doctor"]
        said = subprocess.check_output(command, cwd=tmp_path, env=machine.environment(tmp_path), text=True)

        assert f"cuda:0: {kernel.look('card().name')}" in said
        assert "Tasks in the kernel can run on cuda:0" in said
        assert "NVML" not in said
