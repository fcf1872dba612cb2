"""MIG slices on the stand-in driver, where a process sees only one: the kernel's is the 1g.5gb."""

import re

import pytest
from harness.kernel import Kernel
from harness.machines import marks, stand_in
from harness.sharing import one_turn
from harness.tasks import MIB, TOOLS, failure, finish, hold, refusal, start, transfers, until_split, why

MACHINE = stand_in("1g.5gb+2g.10gb+3g.20gb")
SIZES = {"1g.5gb": 4864, "2g.10gb": 9856, "3g.20gb": 19968}  # MiB
WHERE = "size, pid, label = torch.cuda.mem_get_info()[1] >> 20, os.getpid(), str(gpucells.device())"
pytestmark = marks(MACHINE)


@pytest.fixture(scope="module")
def shared_kernel(kernels):
    with kernels.lend(MACHINE) as kernel:
        kernel.run(TOOLS)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    with one_turn(shared_kernel):
        yield shared_kernel


def uuid(kernel, profile):
    return kernel.look(f"next(d.uuid for d in gpucells.devices() if d.profile == {profile!r})")


def place(kernel, options, body=""):
    """The profile of the slice that a task ran on, and its process."""
    finish(kernel, "where", options, f"{body}\n{WHERE}")
    size, pid, label = kernel.look("size, pid, label")
    assert label == "cuda:0"
    return next(profile for profile in SIZES if SIZES[profile] == size), pid


def large_copies(kernel):
    """Since this was last called: the direction of each, and whether the kernel made it."""
    return kernel.look(
        f"[(c['kind'], c['pid'] == os.getpid()) for c in calls() if c['kind'] and c['bytes'] >= {MIB}]"
    )


class TestChoosing:
    def test_the_slice_that_the_kernel_sees_runs_a_thread(self, kernel):
        assert place(kernel, "--mig 1g.5gb") == ("1g.5gb", kernel.look("os.getpid()"))

    def test_every_name_of_another_slice_leads_to_the_same_worker(self, kernel):
        full = uuid(kernel, "2g.10gb")
        names = "2g.10gb", "nvidia.com/mig-2g.10gb", full, full[:12]
        ((profile, pid),) = {place(kernel, f"--mig {name}") for name in names}

        assert profile == "2g.10gb"
        assert pid != kernel.look("os.getpid()")
        assert kernel.look("gpucells.task('where').device") == full

    def test_any_is_the_smallest_that_fits_or_the_one_with_the_inputs(self, kernel):
        assert place(kernel, "--mig any")[0] == "1g.5gb"
        assert place(kernel, "--mig any --mem 6GiB")[0] == "2g.10gb"
        finish(kernel, "make", "--mig 3g.20gb", "x = filled(1)")
        assert place(kernel, "--mig any", "seen = values(x)")[0] == "3g.20gb"
        assert transfers(kernel, "where") == []

    def test_an_absent_profile_lists_the_present_ones(self, kernel):
        error = refusal(kernel, "--mig 7g.40gb")
        assert "no MIG slice of profile 7g.40gb" in error
        assert re.findall(r": MIG (\S+),", error) == list(SIZES)

    def test_what_keeps_a_task_in_the_kernel_is_refused_on_another_slice(self, kernel):
        assert "Only a worker can use MIG-" in refusal(kernel, "--mig 2g.10gb --backend thread")

    def test_cuda_visible_devices_is_respected(self, kernel):
        permitted = f"{uuid(kernel, '3g.20gb')},{uuid(kernel, '1g.5gb')}"
        other = Kernel(MACHINE, CUDA_VISIBLE_DEVICES=permitted)
        try:
            other.run("%load_ext gpucells")
            other.run(TOOLS)
            assert place(other, "--mig 3g.20gb") == ("3g.20gb", other.look("os.getpid()"))
            assert place(other, "--mig 1g.5gb")[0] == "1g.5gb"
            assert place(other, "--mig any --mem 6GiB")[0] == "3g.20gb"
            for name in "2g.10gb", uuid(kernel, "2g.10gb"):
                assert "does not permit it" in refusal(other, f"--mig {name}")
            assert other.run("%gpudash --text").text.count("unreachable") == 1
        finally:
            other.close()


class TestBudgets:
    def test_slices_that_are_each_taken_whole_run_together(self, kernel):
        for profile in SIZES:
            start(kernel, f"on{profile[0]} --mig {profile} --gpus 1 --mem 80%", "meet(parties=3)")
        assert [kernel.outcome(f"on{profile[0]}") for profile in SIZES] == ["done"] * 3

    def test_results_and_reservations_count_against_their_own_slice(self, kernel):
        finish(kernel, "make", "--mig 2g.10gb", "x = block(5000)")
        hold(kernel, "a", "--mig 2g.10gb --mem 3GiB")
        start(kernel, "b --mig 2g.10gb --mem 3GiB")
        finish(kernel, "c", "--mig 3g.20gb --mem 15GiB")
        assert kernel.state("b") == "queued"

        kernel.gates.open("a")
        assert kernel.outcome("b") == "done"

    def test_more_than_a_slice_has_is_refused(self, kernel):
        assert "--mem asks for 12 GiB" in refusal(kernel, "--mig 2g.10gb --mem 12GiB")

    def test_running_out_names_the_slice_and_its_holders(self, kernel):
        kernel.run("here, sent = block(700), filled(1)")
        finish(kernel, "make", "--mig 3g.20gb", "x = block(1500)\nseen = values(sent)")
        error = failure(kernel, "a", "--mig 3g.20gb", "mine = block(1000)\nmore = block(18000)")

        error = error.replace("528 MiB", "272 MiB")  # an earlier test may have started a keeper of backups
        assert error.partition("\n\nMemory on ")[2].splitlines() == [
            f"{uuid(kernel, '3g.20gb')} is held by:",
            "  this task: 1000 MiB",
            "  `x`: 1.5 GiB",
            "  copies that workers keep of variables, until those change or are deleted: 4 MiB",
            "  CUDA itself and other processes: 272 MiB",
            "This task needs at least 18.6 GiB. Waiting would not help: use less, as with a smaller batch, "
            "or delete variables.",
        ]


class TestData:
    def test_between_slices_it_goes_through_the_host_once(self, kernel):
        finish(kernel, "make", "--mig 3g.20gb", "x = filled(7)")
        large_copies(kernel)
        for name in "first", "second":
            finish(kernel, name, "--mig 2g.10gb", "seen = x.is_cuda, x[-1].item()")
            assert kernel.look("seen") == (True, 7)

        assert large_copies(kernel) == [("D2H", False), ("H2D", False), ("D2D", False)]  # and a backup
        assert (transfers(kernel, "first"), transfers(kernel, "second")) == ([("x", 4, "host")], [])

    def test_a_change_on_one_slice_reaches_the_others(self, kernel):
        kernel.run("x = filled(1)\nview = x[5:]")
        finish(kernel, "read", "--mig 2g.10gb", "before = values(x)")
        finish(kernel, "change", "--mig 3g.20gb", "_ = x.copy_(filled(2))")
        finish(kernel, "again", "--mig 2g.10gb", "after = values(x)")

        kernel.run("assert (before, after, values(view)) == ([1], [2], [2])")
        assert transfers(kernel, "change") == [("x", 4, "host")] * 2

    def test_a_thread_fetches_to_the_kernels_slice(self, kernel):
        finish(kernel, "make", "--mig 3g.20gb", "x = filled(7)")
        large_copies(kernel)
        finish(kernel, "use", "--mig 1g.5gb", "seen = x[-1].item()")

        assert kernel.look("seen") == 7
        assert large_copies(kernel) == [("D2H", False), ("H2D", True)]
        assert transfers(kernel, "use") == [("x", 4, "host")]

    def test_two_workers_on_one_slice_copy_within_it(self, kernel):
        finish(kernel, "make", "--mig 2g.10gb", "x = filled(7)")
        hold(kernel, "first", "--mig 2g.10gb", "mine = x[-1].item()")
        finish(kernel, "second", "--mig 2g.10gb", "theirs = x[-1].item()")

        assert kernel.look("theirs") == 7
        assert transfers(kernel, "second") == [("x", 4, "device")]


def test_the_dashboard_shows_a_slice_with_its_tasks_and_variables(kernel):
    name = "MIG 3g.20gb #2"
    finish(kernel, "make", "--mig 3g.20gb", "x = block(30)")
    hold(kernel, "train", "--mig 3g.20gb --mem 100MiB", "y = block(20)")

    assert until_split(kernel, 3, tasks=20, variables=30)["reserved_bytes"] == 80 * MIB
    until_split(kernel, 1, tasks=0, variables=0)
    text = kernel.run("%gpudash --text").text
    assert re.search(rf"x +{name} +30 MiB.*train +\S* ?running +{name}", text, re.S)
    assert "unreachable" not in text


def test_the_story_of_a_task_on_a_slice(kernel):
    kernel.run("x = filled(1)")
    finish(kernel, "a", "--mig 3g.20gb", "y = x.clone()\nbusy(0.1)")
    story, name = why(kernel, "a"), "MIG 3g.20gb #2"

    assert f" s in a worker on {name}." in story
    assert f"It copied 4 MiB of `x` from cuda:0 to a worker on {name}, through host memory." in story
    assert re.search(r"It peaked at 4(\.1)? MiB", story)  # a sample may catch its input's checksum
    assert "Its Python and GPU work ran for" in story
    assert "The GPU had finished" not in story


def test_a_sticky_error_fails_only_its_task_and_the_worker_is_replaced(kernel):
    _, first = place(kernel, "--mig 3g.20gb", "earlier = filled(1)")
    hold(kernel, "bystander", "--mig 2g.10gb", "kept = filled(2)")
    body = "torch._assert_async(torch.tensor(False, device='cuda'))"
    error = failure(kernel, "broken", "--mig 3g.20gb", body)
    assert "device-side assert" in error
    assert "No earlier result was lost" in error

    kernel.gates.open("bystander")
    assert kernel.outcome("bystander") == "done"
    kernel.fail("%gpuwait")
    profile, second = place(kernel, "--mig 3g.20gb", "seen = values(kept)")
    assert (profile, kernel.look("seen")) == ("3g.20gb", [2])
    assert second != first
    kernel.run("assert values(earlier) == [1]")
    kernel.run("assert values(filled(3)) == [3]")
