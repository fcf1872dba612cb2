"""Admission by memory, the meters, limits, caches and the out-of-memory report, on the stand-in driver."""

import re
import textwrap

import pytest
from harness.machines import marks, stand_in
from harness.tasks import MIB, failure, finish, hold, needs_cupy, peak, start, why

from gpucells.model.free_threading import FREE_THREADED

MACHINE = stand_in("4096,4096")  # a context takes 256 MiB of each
pytestmark = marks(MACHINE)


@pytest.fixture
def kernel(kernels):
    with kernels.lend(MACHINE) as kernel:
        kernel.run("""
            import gpucells, torch
            def block(mib, device="cuda"):
                return torch.empty(mib << 20, dtype=torch.uint8, device=device)
        """)
        yield kernel


@pytest.fixture
def with_cupy(kernel):
    kernel.run("import nogpu_cupy, cupy\ndef array(mib):\n    return cupy.empty(mib << 20, 'u1')")


class TestAdmission:
    def test_variables_count_against_the_budget(self, kernel):
        kernel.run("data = block(2000)")
        hold(kernel, "a", "--mem 1GiB")
        start(kernel, "b --mem 1GiB")
        assert kernel.state("b") == "queued"
        story = why(kernel, "b")
        assert "memory on cuda:0: it reserves 1 GiB and " in story
        assert "only 1 such task fits at once" in story

        kernel.run("del data")
        assert kernel.outcome("b") == "done"
        assert kernel.state("a") == "running"

    def test_a_spent_reservation_is_not_counted_twice(self, kernel):
        hold(kernel, "a", "--mem 1800MiB", "x = block(1800)")
        finish(kernel, "b", "--mem 1800MiB", "y = block(1800)")

    def test_it_says_how_many_fit(self, kernel):
        for name in "abc":
            hold(kernel, name, "--mem 25%")
        start(kernel, "d --mem 25%")
        assert "3 such tasks fit at once" in why(kernel, "d")
        kernel.gates.open("b")
        assert kernel.outcome("d") == "done"

    def test_a_small_task_fills_the_gap(self, kernel):
        hold(kernel, "a", "--mem 2GiB")
        start(kernel, "large --mem 3GiB")
        finish(kernel, "small", "--mem 1GiB")
        assert kernel.state("large") == "queued"

    def test_alone_it_starts_though_less_is_free(self, kernel):
        kernel.run("data = block(2000)")
        finish(kernel, "a", "--mem 100%")

    def test_the_last_peak_stands_in_for_a_hint(self, kernel):
        finish(kernel, "a", body="block(2500).numel()")
        hold(kernel, "other", "--mem 2GiB")
        start(kernel, "a", "block(2500).numel()")
        assert kernel.state("a") == "queued"
        kernel.gates.open("other")
        assert kernel.outcome("a") == "done"
        assert "peaked at 2.4 GiB, and had reserved its last run's peak of 2.4 GiB" in why(kernel, "a")

    def test_a_hint_overrides_the_last_peak(self, kernel):
        finish(kernel, "a", body="block(2500).numel()")
        hold(kernel, "other", "--mem 2GiB")
        finish(kernel, "a", "--mem 0")

    def test_an_impossible_allocation_is_not_remembered(self, kernel):
        failure(kernel, "a", body="block(80_000)")
        hold(kernel, "other", "--mem 1GiB")
        finish(kernel, "a", body="block(80).numel()")

    def test_any_avoids_an_idle_gpu_that_is_full(self, kernel):
        kernel.run("data = block(3000)")
        finish(kernel, "a", "--device any --mem 2GiB", "x = block(2000)")
        assert kernel.look("x.device.index") == 1

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ("--mem 5GiB", "5 GiB, which is more than cuda:0 has"),
            ("--mem 5GiB --device any", "cuda:1: "),
            ("--mem 50% --mem-limit 1GiB", "reserves 2 GiB of cuda:0, and --mem-limit allows only 1 GiB"),
        ],
    )
    def test_what_can_never_be_met_runs_nothing(self, kernel, options, message):
        assert message in kernel.fail(f"%%gputask {options}\nran = True").error
        assert kernel.look("gpucells.tasks(), 'ran' in globals()") == ((), False)


class TestPeaks:
    def test_a_brief_peak_is_caught_and_compared_with_the_hint(self, kernel):
        finish(kernel, "a", "--mem 100MiB", "block(300).numel()")
        assert peak(kernel, "a") == 300
        assert "peaked at 300 MiB, over its --mem of 100 MiB. Reserve `--mem 304MiB`." in why(kernel, "a")

    def test_what_an_earlier_task_left_on_the_stream_is_not_counted(self, kernel):
        finish(kernel, "a", body="x = block(500)")
        finish(kernel, "b", "--mem 64MiB", "y = block(30)")
        assert "peaked at 30 MiB, and had reserved its --mem of 64 MiB." in why(kernel, "b")

    def test_a_peak_among_thousands_of_allocations(self, kernel):
        finish(kernel, "a", body="for mib in [300] + [1] * 3000:\n    block(mib)")
        assert 298 <= peak(kernel, "a") <= 300

    @pytest.mark.skipif(FREE_THREADED, reason="only the GIL makes reading and emptying the log one step")
    def test_a_brief_peak_is_never_lost_while_the_log_is_emptied(self, kernel):
        """Each sample finds the log full. The block comes from the cache, and so leaves no other trace."""
        source = """
            import threading
            from gpucells.jupyter import extension
            from gpucells.model.context import current_task

            def peaks_lost(block):
                meters, meter, lost = extension.session.runtime.core.budget.meters, current_task().meter, 0
                for _ in range(150):
                    for _ in range(200):
                        block(2)
                    meter.peak = 0
                    sampler = threading.Thread(target=meters.sample)
                    sampler.start()
                    block(10)
                    sampler.join()
                    meters.sample()
                    lost += meter.peak < 10 << 20
                return lost
        """
        (kernel.folder / "sampling.py").write_text(textwrap.dedent(source))
        kernel.run("import importlib; importlib.invalidate_caches()\nimport sampling")
        finish(kernel, "a", body="lost = sampling.peaks_lost(block)")
        assert kernel.look("lost") == 0

    def test_backward_is_counted(self, kernel):
        kernel.run("w = torch.empty(25 << 20, device='cuda', requires_grad=True)")
        finish(kernel, "a", body="w[:8].sum().backward()")
        assert peak(kernel, "a") >= 100

    @needs_cupy
    def test_torch_and_cupy_add_up(self, kernel, with_cupy):
        finish(kernel, "a", body="x = block(100)\narray(50).size")
        assert peak(kernel, "a") == 150

    @needs_cupy
    def test_cupy_is_counted_in_the_foreground(self, kernel, with_cupy):
        kernel.run("x = block(1)")
        finish(kernel, "a", body="exec(''.join(['n = array(50)', '.size']))")
        assert "in the foreground" in why(kernel, "a")
        assert peak(kernel, "a") == 50

    def test_the_user_can_take_the_allocators_log(self, kernel):
        finish(kernel, "a", body="x = block(10)")
        kernel.run("torch.cuda.memory._record_memory_history(context=None)")
        try:
            finish(kernel, "b", body="y = block(30)")
            assert peak(kernel, "b") == 30
            assert 30 * MIB in kernel.look(
                "[e['size'] for e in torch.cuda.memory._snapshot()['device_traces'][0]]"
            )
        finally:
            kernel.run("torch.cuda.memory._record_memory_history(None)")


class TestLimit:
    def test_only_the_offender_is_stopped(self, kernel):
        hold(kernel, "large", body="x = block(900)")
        hold(kernel, "within", "--mem-limit 100MiB", "y = block(100)")
        error = failure(kernel, "over", "--mem-limit 100MiB", "block(101).numel()\nwent_on = True")
        assert "went over its --mem-limit of 100 MiB" in error
        assert kernel.look("'went_on' in globals()") is False
        kernel.gates.open_all()
        assert kernel.outcome("large") == kernel.outcome("within") == "done"

    def test_it_acts_inside_a_statement(self, kernel):
        assert "--mem-limit of 1 GiB" in failure(kernel, "a", "--mem-limit 25%", "[block(1100), gate()]")

    @needs_cupy
    def test_it_covers_cupy(self, kernel, with_cupy):
        assert "--mem-limit" in failure(kernel, "a", "--mem-limit 100MiB", "array(200).size")

    @needs_cupy
    def test_peaks_that_did_not_coincide_are_not_added(self, kernel, with_cupy):
        finish(kernel, "a", "--mem-limit 100MiB", "n = block(80).numel() + array(80).size")


class TestOutOfMemory:
    def test_the_report_names_the_holders_and_a_hint_that_works(self, kernel):
        kernel.run("data = block(500)\nview = data[100:]\nelsewhere = block(50, 'cuda:1')")
        hold(kernel, "hog", body="x = block(2000)\ngate('hog')\ndel x")
        error = failure(kernel, "a", body="y = block(100)\nblock(1900)")
        for line in ("this task: 100 MiB", "task 'hog': 2 GiB", "`data` (shared with `view`): 500 MiB"):
            assert f"\n  {line}\n" in error
        assert "CUDA itself and other processes: 256 MiB" in error
        hint = re.search(r"Add `--mem (\d+)MiB`, and it will wait its turn", error)[1]
        assert 2000 <= int(hint) <= 2016  # torch rounds the size in its message
        assert "elsewhere" not in error

        start(kernel, f"a --mem {hint}MiB", "y = block(100)\nblock(1900).numel()")
        assert kernel.state("a") == "queued"
        kernel.gates.open("hog")
        assert kernel.outcome("a") == "done"

    def test_it_does_not_promise_that_waiting_helps(self, kernel):
        kernel.run("data = block(2000)")
        hold(kernel, "other", body="x = block(30)")
        assert "Waiting would not help" in failure(kernel, "a", body="block(2000)")

    def test_it_is_about_the_gpu_that_ran_out(self, kernel):
        kernel.run("first, second = block(30), block(3000, 'cuda:1')")
        report = failure(kernel, "a", "--gpus 2", "block(2000, 'cuda:1')").partition("Memory on ")[2]
        assert report.startswith("cuda:1")
        assert "`second`: 2.9 GiB" in report
        assert "first" not in report

    def test_many_variables_are_summed_up(self, kernel):
        kernel.run("\n".join(f"v{i} = block(20)" for i in range(12)))
        assert "4 more variables: 80 MiB" in failure(kernel, "a", body="block(5000)")

    @needs_cupy
    def test_storage_shared_with_cupy_is_counted_once(self, kernel, with_cupy):
        kernel.run("whole = block(600)\npart = cupy.asarray(whole[1 << 20 :])\nown = {'k': array(40)}")
        error = failure(kernel, "a", body="array(3800)")
        assert "`whole` (shared with `part`): 600 MiB" in error
        assert "`own`: 40 MiB" in error
        assert "needs at least 3.7 GiB" in error


class TestCaches:
    def test_an_idle_streams_cache_counts_as_free(self, kernel):
        hold(kernel, "other")
        finish(kernel, "a", "--priority high", "block(3000).numel()")
        finish(kernel, "b", "--mem 3000MiB", "block(3000).numel()")
        assert "idle caches were given back" in why(kernel, "b")

    def test_caches_are_kept_while_there_is_room(self, kernel):
        finish(kernel, "a", body="block(500).numel()")
        kernel.run("calls();")
        finish(kernel, "b", "--mem 500MiB", "block(500).numel()")
        assert not {"cudaFree", "cudaMalloc"} & set(kernel.look("[c['call'] for c in calls()]"))

    @needs_cupy
    @pytest.mark.parametrize("pool", ["cupy.get_default_memory_pool()", "cupy.cuda.MemoryPool()"])
    def test_cupy_gets_torchs_cache(self, kernel, with_cupy, pool):
        finish(kernel, "a", body="block(3000).numel()")
        finish(kernel, "b", "--mem 0", f"{pool}.malloc(3000 << 20).mem.size")

    @needs_cupy
    @pytest.mark.parametrize(
        "code", ["array(3000).size", "ThreadPoolExecutor().submit(array, 3000).result().size"]
    )
    def test_a_plain_cells_cupy_gets_the_cache_that_tasks_left(self, kernel, with_cupy, code):
        kernel.run("from concurrent.futures import ThreadPoolExecutor")
        finish(kernel, "a", body="block(3000).numel()")
        kernel.run(code)

    @needs_cupy
    def test_so_does_a_cupy_that_is_imported_after_the_tasks(self, kernels):
        with kernels.lend(MACHINE, fresh=True) as kernel:
            kernel.run("import gpucells, torch")
            finish(kernel, "a", body="torch.empty(3000 << 20, dtype=torch.uint8, device='cuda').numel()")
            kernel.run("import nogpu_cupy, cupy\ncupy.empty(3000 << 20, 'u1').size")

    @needs_cupy
    def test_a_plain_cell_that_asks_too_much_gets_cupys_own_error(self, kernel, with_cupy):
        finish(kernel, "a")
        cell = kernel.fail("array(5000)")
        assert "Out of memory allocating 5,242,880,000 bytes" in cell.error
        assert "During handling" not in cell.traceback and "gpucells/" not in cell.traceback

    @needs_cupy
    def test_cupys_allocator_is_put_back_on_unloading(self, kernel, with_cupy):
        finish(kernel, "a")
        assert kernel.look("cupy.cuda.get_allocator() != cupy.get_default_memory_pool().malloc")
        assert kernel.look("cupy.cuda.get_allocator().__self__ is cupy.get_default_memory_pool()")
        kernel.run("%unload_ext gpucells")
        assert kernel.look("cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc")

    @needs_cupy
    @pytest.mark.parametrize("tasks_before", [0, 1])
    def test_the_users_own_cupy_allocator_stays(self, kernels, tasks_before):
        with kernels.lend(MACHINE, fresh=True) as kernel:
            kernel.run("import gpucells, torch, nogpu_cupy, cupy\nmine = cupy.cuda.MemoryPool().malloc")
            for _ in range(tasks_before):
                finish(kernel, "a")
            kernel.run("cupy.cuda.set_allocator(mine)")
            finish(kernel, "b")
            assert kernel.look("cupy.cuda.get_allocator() is mine")
            kernel.run("%unload_ext gpucells")
            assert kernel.look("cupy.cuda.get_allocator() is mine")

    @needs_cupy
    def test_setting_cupys_default_pool_again_loses_nothing(self, kernel, with_cupy):
        finish(kernel, "a")
        kernel.run("cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)")
        finish(kernel, "b", body="block(3000).numel()")
        assert kernel.run("array(3000).size").text == str(3000 * MIB)

    @needs_cupy
    def test_a_limit_on_cupys_pool_costs_torch_no_cache(self, kernel, with_cupy):
        finish(kernel, "a", body="block(500).numel()")
        kernel.run("pool = cupy.get_default_memory_pool()\npool.set_limit(1 << 20)")
        assert "limit set to" in kernel.fail("try:\n    array(10)\nfinally:\n    pool.set_limit(0)").error
        assert kernel.look("torch.cuda.memory_reserved()") >= 500 * MIB

    def test_unloading_gives_them_back(self, kernel):
        finish(kernel, "a", body="block(500).numel()")
        kernel.run("%unload_ext gpucells")
        assert kernel.look("torch.cuda.memory_reserved()") < 500 * MIB

    @needs_cupy
    def test_looking_at_cupys_cache_makes_no_context_on_another_gpu(self, kernels):
        with kernels.lend(MACHINE, fresh=True) as kernel:
            kernel.run("import gpucells, torch, nogpu_cupy, cupy\ntorch.cuda.set_device(1)")
            finish(kernel, "a", body="torch.empty(8, device='cuda').numel()")
            assert kernel.look("[torch._C._cuda_hasPrimaryContext(at) for at in (0, 1)]") == [False, True]

    @needs_cupy
    def test_reservations_together_get_cupys_cache(self, kernel, with_cupy):
        hold(kernel, "other")  # or the next task would be alone, and get it for that reason
        finish(kernel, "a", body="array(1500).size")
        hold(kernel, "b", "--mem 1700MiB")
        finish(kernel, "c", "--mem 1700MiB")
        assert kernel.look("cupy.get_default_memory_pool().total_bytes()") == 0

    @needs_cupy
    def test_a_running_task_keeps_its_cupy_cache(self, kernel, with_cupy):
        hold(kernel, "a", body="array(3000).size")
        # The monitor goes round several times before it stops this one.
        failure(kernel, "slow", "--device cuda:1 --timeout 0.5s", "gate('slow')")
        kernel.run("plain = 1")
        assert kernel.look("cupy.get_default_memory_pool().total_bytes()") == 3000 * MIB


@needs_cupy
@pytest.mark.usefixtures("with_cupy")
class TestCupysCachesMakeWayForTorch:
    """Top to bottom, each array would have reused the memory of the one before."""

    def two_caches(self, kernel, mib=700):
        for name in "ab":
            hold(kernel, name, body=f"array({mib}).size")
        for name in "ab":
            kernel.gates.open(name)
            assert kernel.outcome(name) == "done"

    def cached(self, kernel):
        return kernel.look("cupy.get_default_memory_pool().free_bytes()") / MIB

    def test_in_a_plain_cell(self, kernel):
        self.two_caches(kernel)
        assert kernel.run("block(3000).numel()").text == str(3000 * MIB)

    def test_beside_a_task_on_another_gpu(self, kernel):
        hold(kernel, "elsewhere", "--device cuda:1")
        self.test_in_a_plain_cell(kernel)

    def test_after_a_wait_in_the_same_cell(self, kernel):
        for name in "ab":
            hold(kernel, name, body="array(700).size")
        sent = kernel.send("gate('plain')\n%gpuwait\nblock(3000).numel()")
        kernel.until_reached("plain")
        kernel.gates.open_all()
        assert not kernel.wait(sent).error

    @pytest.mark.parametrize(("first_line", "kept"), [("pass", 700), ("exec('pass')", 0)])
    def test_in_a_lone_task_which_keeps_what_it_can_reuse(self, kernel, first_line, kept):
        self.two_caches(kernel)
        finish(kernel, "c", body=f"{first_line}\nblock(3000).numel()")
        assert self.cached(kernel) == kept
        assert "idle caches were given back" in kernel.look("gpucells.task('c').why")

    def test_when_a_tasks_result_is_deleted_later(self, kernel):
        finish(kernel, "a", body="x = array(1500)")
        for cell in ("n = x.size", "del x", "y = array(1500)"):
            kernel.run(cell)
        assert kernel.run("block(1500).numel()").text == str(1500 * MIB)

    def test_small_ones_stay_until_room_is_short(self, kernel):
        self.two_caches(kernel, 160)
        kernel.run("filler = block(3000)")
        assert self.cached(kernel) == 320
        assert kernel.run("block(600).numel()").text == str(600 * MIB)

    def test_the_cache_of_plain_cells_stays(self, kernel):
        finish(kernel, "a", body="array(1).size")
        kernel.run("array(1500).size")
        kernel.run("plain = 1")
        assert self.cached(kernel) == 1500


class TestReplicas:
    @pytest.fixture(autouse=True)
    def replica(self, kernel):
        """Of 200 MiB, on a GPU that has about 600 MiB left."""
        kernel.run("x, filler = block(200), block(3000, 'cuda:1')")
        finish(kernel, "first", "--device cuda:1", "n = x[:8].sum()")

    def test_one_goes_when_a_task_reserves_its_room(self, kernel):
        finish(kernel, "a", "--device cuda:1 --mem 750MiB", "block(750).numel()")

    def test_one_that_is_in_use_is_not_counted_as_free(self, kernel):
        hold(kernel, "reader", "--device cuda:1", "m = x[:8].sum()")
        start(kernel, "a --device cuda:1 --mem 750MiB", "block(750).numel()")
        assert kernel.state("a") == "queued"
        kernel.gates.open("reader")
        assert kernel.outcome("a") == "done"

    def test_one_that_failed_a_task_is_named_and_dropped(self, kernel):
        error = failure(kernel, "a", "--device cuda:1", "block(750)")
        assert "which have now been dropped: 200 MiB" in error
        assert "Run it again" in error
        finish(kernel, "b", "--device cuda:1", "block(750).numel()")

    def test_one_cannot_fail_a_plain_cell_twice(self, kernel):
        kernel.submit("block(750, 'cuda:1').numel()")
        kernel.run("block(750, 'cuda:1').numel()")

    def test_one_goes_with_its_source(self, kernel):
        before = kernel.look("torch.cuda.memory_allocated(1)")
        kernel.run("del x")
        assert before - kernel.look("torch.cuda.memory_allocated(1)") == 200 * MIB

    def test_a_failed_task_keeps_none(self, kernel):
        before = kernel.look("torch.cuda.memory_allocated(1)")
        failure(kernel, "a", "--device cuda:1", "m = x.sum()")
        kernel.submit("del x")
        assert before - kernel.look("torch.cuda.memory_allocated(1)") == 200 * MIB
