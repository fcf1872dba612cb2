"""torch's allocator under other settings, and with very many live tensors."""

import pytest
from harness.machines import marks, stand_in
from harness.tasks import MIB, failure, finish, hold, peak, why

pytestmark = pytest.mark.slow
TOOLS = """
    import os
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {!r}
    import gpucells, torch
    def block(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""


def test_under_cuda_malloc_async_a_limit_is_refused_in_the_kernel_and_kept_in_a_worker(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    kernel.run(TOOLS.format("backend:cudaMallocAsync"))

    refusal = kernel.fail("%%gputask --mem-limit 100MiB\nran = True").error
    assert "cudaMallocAsync" in refusal and "--backend process" in refusal
    finish(kernel, "a", "--mem 100MiB", "x = block(50)")
    assert kernel.look("'ran' in globals(), gpucells.task('a').peak_bytes") == (False, None)
    assert "did not use the GPU" not in why(kernel, "a")
    finish(kernel, "within", "--backend process --mem-limit 100MiB", "n = block(50).numel()")
    assert "--mem-limit" in failure(kernel, "over", "--backend process --mem-limit 100MiB", "y = block(200)")


@pytest.mark.parametrize("machine", [pytest.param(stand_in(), marks=marks(stand_in()))])
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_cache_beside_a_live_tensor_counts_as_free(kernels, machine, setting):
    with kernels.lend(machine, fresh=True) as kernel:
        kernel.run(TOOLS.format(setting))
        hold(kernel, "other", "--mem 100MiB")
        finish(kernel, "a", "--priority high", "kept = block(30)\nblock(3000).numel()")
        finish(kernel, "b", "--mem 3000MiB", "block(3000).numel()")


def test_limits_and_peaks_hold_with_expandable_segments(fresh_gpu_kernel):
    kernel = fresh_gpu_kernel
    kernel.run(TOOLS.format("expandable_segments:True"))

    finish(kernel, "within", "--mem-limit 100MiB", "x = block(30)\nblock(60).numel()")
    assert peak(kernel, "within") == 90
    assert "--mem-limit" in failure(kernel, "over", "--mem-limit 100MiB", "block(101).numel()")


class TestManyLiveTensors:
    @pytest.fixture
    def kernel(self, fresh_gpu_kernel):
        """`walked` has the number of blocks in each snapshot."""
        fresh_gpu_kernel.run(TOOLS.format(""))
        fresh_gpu_kernel.run("""
            many = [torch.empty(1, device="cuda") for _ in range(100_000)]
            walked, snapshot = [], torch._C._cuda_memorySnapshot
            def counted(*arguments):
                found = snapshot(*arguments)
                walked.append(sum(len(segment["blocks"]) for segment in found["segments"]))
                return found
            torch._C._cuda_memorySnapshot = counted
        """)
        finish(fresh_gpu_kernel, "first")
        fresh_gpu_kernel.run("walked.clear()")
        return fresh_gpu_kernel

    def test_small_items_are_metered_without_walking_them(self, kernel):
        finish(kernel, "a", "--map i=range(20) --concurrency 1", "block(2 + i).numel()")

        assert peak(kernel, "a") == 21
        assert kernel.look("len(walked) > 0, sum(walked)") == (True, 0)

    def test_busy_items_do_not_each_walk_them(self, kernel):
        finish(kernel, "a", "--map i=range(20)", "for _ in range(2000):\n    block(2)")

        assert kernel.look("gpucells.task('a').peak_bytes") == 2 * MIB
        assert kernel.look("sum(map(bool, walked))") < 10

    def test_a_limit_still_sees_what_the_log_has_lost(self, kernel):
        body = "kept = [block(2) for _ in range(60)], [block(2).numel() for _ in range(2000)]"
        assert "--mem-limit" in failure(kernel, "a", "--mem-limit 100MiB", body)
