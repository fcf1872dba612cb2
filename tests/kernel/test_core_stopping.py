"""Stopping and failing: what Stop, a cancellation or an exception ends, and what it leaves."""

import pytest

FAILING = "%%gputask train\nepoch = 3\ngate()\nscore = 1 / 0"


def start(kernel, name, body=""):
    """Start a task and leave it running at the gate of its own name."""
    cell = kernel.run(f"%%gputask {name}\ngate({name!r})\n{body}")
    kernel.until_reached(name)
    return cell


def fail_unseen(kernel, cell_id=None):
    kernel.run("score = 'stale'")
    kernel.run(FAILING, cell_id=cell_id)
    kernel.gates.open()
    assert kernel.outcome("train") == "failed"


class TestStop:
    def test_in_a_running_plain_cell_it_spares_the_tasks(self, kernel):
        start(kernel, "train")
        cell = kernel.send("gate()")
        kernel.until_reached()

        kernel.interrupt()

        assert "KeyboardInterrupt" in kernel.wait(cell).error
        kernel.gates.open("train")
        assert kernel.outcome("train") == "done"

    @pytest.mark.parametrize("source", ["ran = x", "%gpuwait\nran = True"])
    def test_in_a_waiting_plain_cell_it_spares_the_tasks(self, kernel, source):
        start(kernel, "train", "x = 1")
        cell = kernel.send(source)
        kernel.until(lambda: cell.displays, "the notice of waiting")

        kernel.interrupt()

        assert kernel.wait(cell).reply["status"] == "error"
        assert cell.displays == []
        kernel.gates.open("train")
        after = kernel.run("x, 'ran' in globals()")
        assert (after.result, after.count) == ("(1, False)", cell.count + 1)

    @pytest.mark.parametrize(("options", "allow_stdin"), [("--wait", True), ("", False)])
    def test_in_a_blocking_magic_it_cancels_that_task_only(self, kernel, options, allow_stdin):
        start(kernel, "other")
        cell = kernel.send(f"%%gputask job {options}\nstep = 1\ngate()\nstep = 2", allow_stdin=allow_stdin)
        kernel.until_reached()

        kernel.interrupt()

        assert kernel.wait(cell).reply["status"] == "error"
        assert (kernel.outcome("job"), kernel.state("other")) == ("cancelled", "running")
        assert kernel.run("step").result == "1"

    def test_once_while_idle_it_only_offers_to_cancel(self, kernel):
        cell = start(kernel, "train")

        kernel.interrupt()

        kernel.until(lambda: "cancel" in cell.text.lower(), "the offer")
        kernel.gates.open("train")
        assert kernel.outcome("train") == "done"

    def test_twice_while_idle_it_cancels_every_task(self, kernel):
        cells = [start(kernel, "first"), start(kernel, "second")]
        kernel.interrupt()
        kernel.until(lambda: all("cancel" in cell.text.lower() for cell in cells), "the offers")

        kernel.interrupt()

        assert all("cancel" in kernel.until_failed(cell).lower() for cell in cells)
        assert [kernel.outcome("first"), kernel.outcome("second")] == ["cancelled", "cancelled"]

    @pytest.mark.slow
    def test_the_offer_lapses(self, kernel):
        cell = start(kernel, "train")
        kernel.interrupt()
        kernel.until(lambda: "cancel" in cell.text.lower(), "the offer")
        kernel.until(lambda: "cancel" not in cell.text.lower(), "the offer to lapse", seconds=15)

        kernel.interrupt()

        kernel.until(lambda: "cancel" in cell.text.lower(), "a new offer")
        kernel.gates.open("train")
        assert kernel.outcome("train") == "done"


class TestCancel:
    def test_a_task_is_stopping_until_its_next_instruction(self, kernel):
        kernel.run("%%gputask job\nx = 1\nstuck()\nx = 2")
        kernel.until_reached()

        kernel.run("%gpucancel job")
        assert kernel.state("job") == "stopping"
        reader = kernel.send("x")
        kernel.until(lambda: reader.displays, "the reader to wait")
        assert not reader.answered
        kernel.gates.open()

        assert kernel.outcome("job") == "cancelled"
        assert kernel.look("x") == 1

    def test_finally_runs_and_except_exception_does_not_catch_it(self, kernel):
        kernel.run("""
            %%gputask job
            try:
                gate()
            except Exception:
                caught = True
            finally:
                tidied = True
        """)
        kernel.until_reached()

        kernel.run("import gpucells; gpucells.cancel('job')")

        assert kernel.outcome("job") == "cancelled"
        assert kernel.run("tidied, 'caught' in globals()").result == "(True, False)"

    def test_a_queued_task_never_runs(self, kernel):
        start(kernel, "first")
        cell = kernel.run("%%gputask second --after first\nran = True")

        kernel.run("%gpucancel second")
        kernel.gates.open("first")
        kernel.run("%gpuwait")

        assert "cancel" in kernel.until_failed(cell).lower()
        assert (kernel.state("first"), kernel.state("second")) == ("done", "cancelled")
        assert kernel.look("'ran' in globals()") is False

    def test_queued_dependents_are_skipped_but_later_cells_run(self, kernel):
        kernel.run("x = 'old'")
        start(kernel, "maker", "x = 'new'")
        reader = kernel.run("%%gputask reader\ny = x")

        kernel.run("%gpucancel maker")

        assert "maker" in kernel.until_failed(reader)
        assert kernel.outcome("reader") == "skipped"
        assert kernel.run("x, 'y' in globals()").result == "('old', False)"

    def test_all(self, kernel):
        start(kernel, "first")
        start(kernel, "second")

        kernel.run("%gpucancel --all")

        assert [kernel.outcome("first"), kernel.outcome("second")] == ["cancelled", "cancelled"]

    def test_a_finished_task_stays_done(self, kernel):
        kernel.run("%%gputask job --wait\nx = 1")

        kernel.submit("%gpucancel job")

        assert (kernel.state("job"), kernel.look("x")) == ("done", 1)


class TestRunningAgain:
    def test_it_queues_again(self, kernel):
        kernel.run("runs = []")
        start(kernel, "job", "runs.append(1)")

        kernel.run("%%gputask job\nruns.append(2)")
        kernel.gates.open("job")

        assert kernel.run("runs").result == "[1, 2]"

    @pytest.mark.parametrize(
        ("name", "cell_ids", "edit"),
        [("job", ("a", "b"), "  # edited"), ("", ("a", "a"), "  # edited"), ("", ("", ""), "")],
        ids=["by-name", "by-cell-id", "by-source"],
    )
    def test_replace_cancels_the_earlier_run(self, kernel, name, cell_ids, edit):
        source = f"%%gputask {name} --replace\ngate()\nprint('finished')"
        start(kernel, "other")
        first = kernel.run(source, cell_id=cell_ids[0])
        kernel.until_reached()

        second = kernel.run(source + edit, cell_id=cell_ids[1])

        assert "cancel" in kernel.until_failed(first).lower()
        kernel.gates.open_all()
        kernel.run("%gpuwait")
        assert (first.stdout, second.text, kernel.state("other")) == ("", "finished\n", "done")

    def sweep(self, kernel, last_line, runs):
        kernel.run("results, listed, counts = {}, [], {'runs': 0}")
        for run in range(runs):
            for n in range(4):
                source = f"%%gputask t{n} --replace\nn = {n}\ngate()\nscore = {run}\n{last_line}"
                kernel.run(source, cell_id=f"cell {n}")

    def test_the_rest_of_a_sweep_still_store_their_results(self, kernel):
        self.sweep(kernel, "results[n] = score\nlisted.append(n)", runs=1)

        kernel.run("%gpucancel t1")
        kernel.gates.open()

        assert kernel.run("results, listed").result == "({0: 0, 2: 0, 3: 0}, [0, 2, 3])"

    def test_a_sweep_that_replaces_itself_gives_every_result(self, kernel):
        self.sweep(kernel, "results[n] = score\nlisted.append(n)", runs=2)

        kernel.gates.open()

        assert kernel.run("results, listed").result == "({0: 1, 1: 1, 2: 1, 3: 1}, [0, 1, 2, 3])"

    def test_a_task_that_is_skipped_for_a_replaced_one_stops_a_plain_cell_once(self, kernel):
        self.sweep(kernel, "counts['runs'] += 1", runs=2)

        kernel.gates.open()

        assert "was cancelled" in kernel.fail("counts").error
        assert not kernel.run("counts").error


class TestFailure:
    def test_an_unrelated_plain_cell_does_not_see_it(self, kernel):
        fail_unseen(kernel)

        kernel.run("unrelated = 1")

        assert "train" in kernel.fail("score").error

    @pytest.mark.parametrize("first", ["score", "%gpuwait", "%gpuwait train", "gpucells.wait()"])
    def test_it_is_raised_in_the_foreground_once(self, kernel, first):
        kernel.run("import gpucells")
        fail_unseen(kernel)

        assert "ZeroDivisionError" in kernel.fail(first).error

        kernel.run("%gpuwait")
        assert kernel.run("score, epoch").result == "('stale', 3)"

    def test_a_blocking_magic_raises_the_task_s_own_error_once(self, kernel):
        cell = kernel.fail("%%gputask job --wait\nx = 1\n1 / 0")

        assert cell.error == "ZeroDivisionError: division by zero"
        assert kernel.run("%gpuwait\nx").result == "1"

    def test_waiting_for_another_task_does_not_raise_it(self, kernel):
        fail_unseen(kernel)
        kernel.run("%%gputask other\nfine = True")

        kernel.run("%gpuwait other")

        assert "train" in kernel.fail("%gpuwait").error

    def test_dependents_are_skipped_down_the_chain(self, kernel):
        kernel.run(FAILING)
        cells = {
            "report": kernel.run("%%gputask report\ntext = str(score)"),
            "mail": kernel.run("%%gputask mail\nsent = text"),
            "tidy": kernel.run("%%gputask tidy --after train\ntidied = True"),
        }

        kernel.gates.open()

        assert [kernel.outcome(name) for name in cells] == ["skipped"] * 3
        assert all("train" in kernel.until_failed(cell) for cell in cells.values())
        assert kernel.look("{'text', 'sent', 'tidied'} & set(globals()) or None") is None

    def test_a_dependent_is_stopped_at_the_statement_that_needs_it(self, kernel):
        kernel.run("score = 'stale'")
        kernel.run(FAILING)
        cell = kernel.run("%%gputask report\nbefore = 1\ngate('report')\nafter = score")
        kernel.until_reached("report")

        kernel.gates.open("gate")
        kernel.gates.open("report")

        assert "train" in kernel.until_failed(cell)
        kernel.fail("%gpuwait")
        assert kernel.run("before, 'after' in globals()").result == "(1, False)"

    def test_a_dependent_is_skipped_only_while_it_is_unseen(self, kernel):
        fail_unseen(kernel)
        kernel.run("%%gputask early\na = score")
        assert kernel.outcome("early") == "skipped"
        kernel.fail("%gpuwait")

        kernel.run("%%gputask late\nb = score")

        assert kernel.run("b").result == "'stale'"

    def test_running_the_cell_again_clears_the_way(self, kernel):
        fail_unseen(kernel, cell_id="one")

        kernel.run("%%gputask train\nscore = 0.9", cell_id="one")
        kernel.run("%%gputask report --after train\ntext = f'{score}, {epoch}'")

        assert kernel.run("%gpuwait\ntext").result == "'0.9, 3'"

    def test_in_a_console_redoing_the_work_clears_the_way(self, kernel):
        fail_unseen(kernel, cell_id="")

        kernel.run("%%gputask train\nepoch = 4\nscore = 0.9", cell_id="")

        assert kernel.run("%gpuwait\nscore").result == "0.9"

    @pytest.mark.parametrize("cell_id", [None, ""])
    @pytest.mark.parametrize(
        "asking", ["score", "%gpuwait", "%gpuwait train", "%%gputask --after train --wait\n1"]
    )
    def test_another_cell_with_the_same_name_does_not_hide_it(self, kernel, asking, cell_id):
        fail_unseen(kernel, cell_id)

        kernel.run("%%gputask train --wait\nother = 2", cell_id=cell_id)

        assert "ZeroDivisionError" in kernel.fail(asking).error

    def test_nor_does_one_that_sets_the_same_names_before_it_fails(self, kernel):
        kernel.run(FAILING)
        kernel.run("%%gputask train --wait\nepoch, score = 1, 2")

        kernel.gates.open()

        assert "ZeroDivisionError" in kernel.fail("%gpuwait train").error

    def test_nor_does_the_next_task_that_one_cell_submits(self, kernel):
        kernel.run("for n in (0, 1): get_ipython().run_cell_magic('gputask', 'train', f'x = 1 / {n}')")

        assert "ZeroDivisionError" in kernel.fail("%gpuwait").error

    def test_wait_can_time_out_and_the_task_carries_on(self, kernel):
        start(kernel, "job")

        assert "Timeout" in kernel.fail("import gpucells; gpucells.wait('job', timeout=0.01)").error

        kernel.gates.open("job")
        assert kernel.outcome("job") == "done"

    def test_wait_with_pdb_on_debugs_the_failing_frame(self, kernel):
        kernel.run("%pdb on")
        cell = kernel.send("""
            %%gputask --wait
            def step():
                culprit = 6 * 7
                raise ValueError("boom")
            step()
        """)

        kernel.answer("p culprit + 1000")
        kernel.answer("continue")

        assert "boom" in kernel.wait(cell).error
        assert "1042" in cell.stdout


class TestNothingIsLeftUnfinished:
    def test_an_error_that_refuses_assignment(self, kernel):
        kernel.run("import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Odd(Exception): code: int")
        cell = kernel.run("%%gputask job\nraise Odd(3)")

        assert "Odd" in kernel.until_failed(cell)
        assert kernel.outcome("job") == "failed"

    @pytest.mark.parametrize("pause", ["gate()", "open('started', 'w').close(); await asyncio.sleep(600)"])
    def test_stop_cancels_a_foreground_task(self, kernel, pause):
        cell = kernel.send(f"%%gputask job\nimport asyncio, os\nos.chdir('.')\n{pause}")
        kernel.until(lambda: kernel.gates.reached("gate") or (kernel.folder / "started").exists(), "the task")

        kernel.interrupt()

        assert "cancel" in kernel.wait(cell).error.lower()
        assert kernel.state("job") == "cancelled"

    def test_a_task_that_cancels_itself_cancels_the_others_too(self, kernel):
        kernel.run("%%gputask a\ngate()")
        kernel.run("%%gputask b\nimport gpucells\ngpucells.cancel('a', 'b')\nprint('went on')")

        assert (kernel.outcome("a"), kernel.outcome("b")) == ("cancelled", "cancelled")

    def test_a_task_can_be_cancelled_while_it_waits_for_another(self, kernel):
        kernel.run("%%gputask a\ngate()")
        cell = kernel.run("%%gputask b\nimport gpucells\ngpucells.wait('a')")
        kernel.until(lambda: "gpucells.wait" in cell.text, "the status line")

        kernel.run("%gpucancel b")

        assert (kernel.outcome("b"), kernel.state("a")) == ("cancelled", "running")

    def test_a_task_cannot_reload_the_extension(self, kernel):
        assert "plain cell" in kernel.fail("%%gputask\n%reload_ext gpucells").error


class TestWhatClearsAFailure:
    @pytest.fixture(autouse=True)
    def _x_is_stale(self, kernel):
        kernel.run("x = 'old'")
        kernel.run("%%gputask a\nx = 1 / 0")
        assert kernel.outcome("a") == "failed"

    def test_not_being_raised_in_another_task(self, kernel):
        kernel.run("%%gputask b\nimport gpucells\ngpucells.wait('a')")
        assert kernel.outcome("b") == "failed"
        assert "ZeroDivisionError" in kernel.fail("x").error

    def test_a_foreground_task_that_sets_the_variable(self, kernel):
        kernel.run("%%gputask b\nimport os\nos.chdir('.')\nx = 2")
        assert kernel.run("x").result == "2"

    def test_reset(self, kernel):
        kernel.run("%reset -f")
        assert "NameError" in kernel.fail("x").error
