"""`--timeout` and `--retries`."""

import pytest

SPIN = "while True:\n    time.sleep(0.01)"
FOREGROUND = "os.chdir('.')\n"  # it changes process-wide state, so the task runs alone


@pytest.fixture(autouse=True)
def imports(kernel):
    kernel.run("import gpucells, os, random, time\ntries = []")


def attempts(kernel, task="job"):
    return kernel.look(f"gpucells.task({task!r}).attempts")


class TestTimeout:
    @pytest.mark.parametrize("body", [SPIN, FOREGROUND + SPIN, "import asyncio\nawait asyncio.sleep(90)"])
    def test_it_fails_the_task_and_keeps_what_was_set(self, kernel, body):
        cell = kernel.submit(f"%%gputask job --timeout 200ms\nbefore = 1\n{body}\nafter = 1")

        assert "--timeout of 0.2 s" in kernel.until_failed(cell)
        assert kernel.outcome("job") == "failed"
        assert kernel.look("before, 'after' in globals()") == (1, False)

    def test_time_in_the_queue_or_waiting_for_a_variable_does_not_count(self, kernel):
        kernel.run("%%gputask --gpus 0.25\ngate()\nx = 1")
        kernel.run("%%gputask blocked --timeout 0.5s\nmeet()\ny = x")
        kernel.run("meet()")
        kernel.run("%%gputask clock --gpus 0.25 --timeout 0.8s\n" + SPIN)
        kernel.run("%%gputask queued --gpus 1 --timeout 0.5s\npass")

        assert kernel.outcome("clock") == "failed"
        kernel.gates.open()

        assert [kernel.outcome(name) for name in ("blocked", "queued")] == ["done", "done"]

    def test_inside_a_c_call_it_is_stopping_until_that_returns(self, kernel):
        kernel.run("%%gputask job --timeout 0.3s\nstuck()")

        kernel.until(lambda: kernel.state("job") == "stopping", "the timeout")
        kernel.gates.open()

        assert kernel.outcome("job") == "failed"

    def test_each_attempt_has_the_whole_time(self, kernel):
        kernel.run(
            "%%gputask job --timeout 0.5s --retries 1\ntries.append(1)\n"
            "while len(tries) < 2: pass\ntime.sleep(0.15)"
        )

        assert (kernel.outcome("job"), attempts(kernel)) == ("done", 2)

    def test_each_item_of_a_map_has_the_whole_time(self, kernel):
        cell = kernel.run(
            "%%gputask --map i=range(9) --concurrency 1 --timeout 0.5s\ntime.sleep(0.1)\nwhile i == 7: pass"
        )

        assert "--timeout" in kernel.until_failed(cell)
        assert "item 7" in cell.traceback

    @pytest.mark.parametrize("expression", ["gate()", "iter(gate,0)"])
    def test_it_also_stops_a_map_whose_items_never_come(self, kernel, expression):
        cell = kernel.run(f"%%gputask job --map i={expression} --timeout 0.2s --retries 1\npass")

        kernel.until(lambda: "--timeout" in cell.error, "the timeout", 10)

        assert kernel.outcome("job") == "failed"


class TestRetries:
    @pytest.mark.parametrize(("options", "runs"), [("", 1), ("--retries 0", 1), ("--retries 2", 3)])
    def test_only_the_last_failure_is_an_error(self, kernel, options, runs):
        cell = kernel.run(f"%%gputask job {options}\ntries.append(1)\nraise ValueError(len(tries))")

        assert kernel.outcome("job") == "failed"
        assert kernel.until_failed(cell) == f"ValueError: {runs}"
        assert attempts(kernel) == runs

    @pytest.mark.parametrize("start", ["", FOREGROUND])
    def test_names_are_restored_and_changes_in_place_are_not(self, kernel, start):
        kernel.run("n, gone, count = 0, 1, 0\ndef bump():\n    global count\n    count += 1")

        kernel.run(
            f"%%gputask job --retries 2\n{start}n += 1\ndel gone\nbump()\ntries.append((n, count))\n"
            "if len(tries) < 3:\n    leftover = 1\n    raise OSError"
        )

        assert kernel.run("tries, n, count").result == "([(1, 1), (1, 1), (1, 1)], 1, 1)"
        assert kernel.look("'gone' in globals(), 'leftover' in globals()") == (False, False)
        assert "Attempt 2 failed (OSError" in kernel.look("gpucells.task('job').why")

    @pytest.mark.parametrize(
        ("options", "start"), [("", ""), ("", FOREGROUND), ("", "random.seed(5)\n"), ("--map i=[0]", "")]
    )
    def test_the_numbers_are_those_of_a_run_that_never_failed(self, kernel, options, start):
        def draws(failures):
            kernel.run(
                "import numpy, torch\nrandom.seed(0); numpy.random.seed(0); torch.manual_seed(0)\ntries = []"
            )
            draw = "(random.random(), numpy.random.rand(), torch.rand(1).item())"
            kernel.run(
                f"%%gputask --retries 2 {options}\n"
                f"{start}tries.append({draw})\nassert len(tries) > {failures}"
            )
            kernel.run(f"tries.append({draw})")
            return kernel.look("tries")

        inside, after = draws(0)

        assert draws(2) == [inside, inside, inside, after]

    def test_later_cells_see_only_the_attempt_that_succeeded(self, kernel):
        kernel.run("%%gputask job --retries 1\ngate()\ntries.append(1)\nx = len(tries)\nassert x == 2")
        kernel.run("%%gputask --after job\ny = x")
        later = kernel.send("x, y")

        kernel.gates.open()

        assert kernel.wait(later).result == "(2, 2)"

    def test_a_cancelled_task_is_not_retried(self, kernel):
        kernel.run("%%gputask job --retries 3\ngate()")
        kernel.until_reached()

        kernel.run("%gpucancel job")

        assert (kernel.outcome("job"), attempts(kernel)) == ("cancelled", 1)

    def test_a_skipped_task_is_not_retried(self, kernel):
        kernel.run("%%gputask\ngate()\nx = 1 / 0")
        kernel.run("%%gputask job --retries 3\ntries.append(1)\nx")

        kernel.gates.open()

        assert (kernel.outcome("job"), kernel.look("tries")) == ("skipped", [1])

    def test_only_the_failed_item_is_retried_and_keeps_its_place(self, kernel):
        kernel.run(
            "%%gputask --map i=range(4) --retries 1 --collect y\n"
            "tries.append(i)\nassert i != 1 or tries.count(1) == 2\ny = i"
        )

        assert kernel.run("y, tries").result == "([0, 1, 2, 3], [0, 1, 1, 2, 3])"


@pytest.mark.parametrize("options", ["", "--map i=[0]"])
def test_after_running_out_of_memory_the_next_attempt_runs_alone(stand_in_kernel, options):
    kernel = stand_in_kernel
    kernel.run(
        "import gpucells, torch\ndef take(): return torch.empty(2500 << 20, dtype=torch.uint8, device='cuda')"
    )
    kernel.run("%%gputask holder\nblock = take()\nmeet()\ngate()\ndel block")
    kernel.run(
        f"%%gputask job --retries 1 {options}\nif not gpucells.task('holder').ended_at: meet()\ntake();"
    )

    kernel.until(lambda: kernel.look("gpucells.task('job').waiting_for"), "the second attempt to queue")
    kernel.gates.open()

    assert (kernel.outcome("job"), attempts(kernel)) == ("done", 2)
    assert "ran alone" in kernel.look("gpucells.task('job').why")
