"""A task behaves like a cell. The gates make its output come late, while another cell is the current one."""

import re

import IPython
import pytest


def run_late(kernel, body, options=""):
    """Run a task whose body starts only while a later plain cell is executing, and return its cell."""
    cell = kernel.run(f"%%gputask late {options}\ngate('body')\n{body}\ngate('end')")
    later = kernel.send("gate('later')")
    kernel.until_reached("later")
    kernel.gates.open("body")
    kernel.until(lambda: kernel.gates.reached("end") or cell.error, "the end of the body")
    kernel.gates.open_all()
    kernel.submit("%gpuwait")
    assert kernel.wait(later).text == "", "output went to the wrong cell"
    assert not cell.error
    return cell


def run_task(kernel, body):
    cell = kernel.run(f"%%gputask job\n{body}")
    kernel.submit("%gpuwait")
    return cell


class TestOutput:
    def test_prints_and_displays(self, kernel):
        kernel.run("import sys")

        cell = run_late(kernel, "print('out'); print('err', file=sys.stderr); display([1, 2])")

        assert (cell.stdout, cell.stderr, cell.texts) == ("out\n", "err\n", ["[1, 2]"])

    def test_display_updates_and_clears(self, kernel):
        kernel.run("from IPython.display import clear_output")

        cell = run_late(kernel, "print('old'); clear_output(); display(1, display_id=True).update(2)")

        assert (cell.stdout, cell.texts) == ("", ["2"])

    def test_a_progress_bar(self, kernel):
        kernel.run("from tqdm import tqdm")

        assert "3/3" in run_late(kernel, "for _step in tqdm(range(3)): pass").stderr

    def test_an_output_widget(self, kernel):
        kernel.run("import ipywidgets")

        cell = run_late(kernel, "with ipywidgets.Output():\n    print('inside')\nprint('outside')")

        assert (cell.in_widget.stdout, cell.stdout) == ("inside\n", "outside\n")

    def test_each_task_gets_its_own_figure(self, kernel):
        kernel.run("import matplotlib.pyplot as plt")
        body = "plt.plot([1, 2])\nmeet()\nplt.plot([2, 1])\nmeet()\nprint(len(plt.gca().lines))"

        cells = [kernel.run(f"%%gputask\n{body}") for _ in range(2)]
        waiting = kernel.run("%gpuwait")

        for cell in cells:
            assert (cell.stdout, ["image/png" in bundle for bundle in cell.displays]) == ("2\n", [True])
        assert waiting.displays == []

    @pytest.mark.slow
    def test_a_figure_from_the_task_that_first_imports_pyplot(self, fresh_kernel):
        cell = run_late(fresh_kernel, "import matplotlib.pyplot as plt\nplt.plot([1, 2])")

        assert ["image/png" in bundle for bundle in cell.displays] == [True]

    def test_a_thread_that_the_task_starts(self, kernel):
        kernel.run("import threading")

        cell = run_late(kernel, "t = threading.Thread(target=display, args=(7,)); t.start(); t.join()")

        assert cell.texts == ["7"]

    def test_a_pool_that_existed_before(self, kernel):
        owner = kernel.run("""
            from concurrent.futures import ThreadPoolExecutor
            pool = ThreadPoolExecutor(1)
            pool.submit(int).result();
        """)

        cell = run_late(kernel, "pool.submit(print, 'from the task').result()")
        kernel.run("pool.submit(print, 'from a plain cell').result(); pool.shutdown()")

        assert cell.stdout == "from the task\n"
        assert "from the task" not in owner.stdout

    def test_time_under_the_magic_line_times_the_task(self, kernel):
        cell = kernel.run("%%gputask\n%%time\ngate()\nx = 5")
        kernel.until_reached()
        assert "Wall time" not in cell.stdout

        kernel.gates.open()

        assert kernel.run("x").result == "5"
        kernel.until(lambda: "Wall time" in cell.stdout, "the timing")


class TestLastExpression:
    def test_it_sets_out_but_not_the_underscore(self, kernel):
        cell = kernel.run("%%gputask\ngate()\n6 * 7")
        kernel.run("'plain'")

        kernel.gates.open()
        kernel.run("%gpuwait")

        assert cell.result == "42"
        assert [o.execution_count for o in cell.outputs if "execution_count" in o] == [cell.count]
        assert kernel.look(f"Out[{cell.count}], _{cell.count}, _") == (42, 42, "plain")

    @pytest.mark.parametrize("body", ["6 * 7;", "6 * 7;  # quiet", "None", "x = 42"])
    def test_nothing_is_shown_or_stored_for(self, kernel, body):
        cell = run_task(kernel, body)

        assert cell.text == ""
        assert kernel.look(f"{cell.count} in Out") is False


class TestTraceback:
    @pytest.mark.parametrize("blank_lines", [0, 2])
    def test_it_has_the_lines_of_the_cell(self, kernel, blank_lines):
        cell = run_task(kernel, "\n" * blank_lines + "def ratio(n):\n    return 1 / n\nratio(0)")

        assert cell.error == "ZeroDivisionError: division by zero"
        lines = [str(4 + blank_lines), str(3 + blank_lines)]
        assert re.findall(r"-> (\d+) ", cell.traceback) == lines
        if IPython.version_info >= (8,):  # before that, a traceback names no cell
            assert re.findall(rf"In ?\[{cell.count}\], line (\d+)", cell.traceback) == lines
        assert re.search(rf"-> {3 + blank_lines} +return 1 / n", cell.traceback)

    def test_it_has_none_of_our_frames(self, kernel):
        cell = run_task(kernel, "1 / 0")

        assert "1 / 0" in cell.traceback
        assert not re.search(r"gpucells/\w+/\w+\.py|\.py:\d+", cell.traceback)


class TestStatus:
    def test_one_status_line_until_the_end(self, kernel):
        running = kernel.run("%%gputask first\ngate()\nx = 1")
        queued = kernel.run("%%gputask second --after first\ny = 2")
        kernel.until(lambda: "CPU" in running.text and queued.displays, "the status lines")
        assert (len(running.displays), len(queued.displays), running.stdout) == (1, 1, "")

        kernel.gates.open()
        kernel.run("%gpuwait")

        assert (running.text, queued.text) == ("", "")

    def test_a_waiting_plain_cell_names_the_task(self, kernel):
        kernel.run("%%gputask maker\ngate()\nx = 1")
        cell = kernel.send("print(x)")
        kernel.until(lambda: "maker" in cell.text, "the notice")
        assert (len(cell.displays), cell.stdout) == (1, "")

        kernel.gates.open()

        assert kernel.wait(cell).text == "1\n"

    def test_an_unrelated_plain_cell_gets_no_notice(self, kernel):
        kernel.run("%%gputask maker\ngate()\nx = 1")

        assert kernel.run("y = 2").outputs == []

    def test_gputasks_lists_tasks_without_waiting(self, kernel):
        kernel.run("%%gputask early --wait\na = 1")
        kernel.run("%%gputask trainer\ngate()")
        unnamed = kernel.run("%%gputask --after trainer\nb = 2")
        kernel.until_reached()

        table = kernel.run("%gputasks").text

        assert re.search(rf"early.*done.*\n.*trainer.*running.*\n.*{unnamed.count}.*queued", table)

    def test_gpuwhy_names_what_a_task_waits_for(self, kernel):
        kernel.run("%%gputask maker\ngate()\nweights = 1")
        kernel.run("%%gputask reader\ny = weights")

        kernel.until(lambda: "maker" in kernel.run("%gpuwhy reader").text, "the reason", seconds=10)
        kernel.gates.open()
        kernel.run("%gpuwait")

        assert "maker" in kernel.run("%gpuwhy reader").text
        assert "maker" in kernel.run("%gpuwhy").text


class TestBlocking:
    @pytest.mark.parametrize(
        ("setting", "allow_stdin", "options"), [(None, False, ""), (True, True, ""), (None, True, "--wait")]
    )
    def test_the_magic_blocks(self, kernel, setting, allow_stdin, options):
        if setting is not None:
            kernel.run(f"%config GPUCells.blocking = {setting}")
        cell = kernel.send(f"%%gputask job {options}\ngate()\nprint('end')", allow_stdin=allow_stdin)
        following = kernel.send("pass")
        kernel.until_reached()
        assert not cell.answered

        kernel.gates.open()
        kernel.wait(following)

        assert cell.text == "end\n"

    def test_the_setting_overrides_the_client(self, kernel):
        kernel.run("%config GPUCells.blocking = False")

        kernel.run("%%gputask job\nmeet()", allow_stdin=False)
        kernel.run("meet()", allow_stdin=False)

        assert kernel.outcome("job") == "done"


class TestBody:
    def test_top_level_await(self, kernel):
        cell = run_task(
            kernel, "import asyncio\nx = await asyncio.sleep(0, 20)\nawait asyncio.sleep(0, x + 1)"
        )

        assert (cell.result, kernel.look("x")) == ("21", 20)

    @pytest.mark.parametrize("function", ["input", "breakpoint"])
    def test_asking_the_user_is_an_error_that_says_why(self, kernel, function):
        cell = run_task(kernel, f"def ask():\n    {function}()\nask()")

        assert function in cell.error
        assert "task" in cell.error

    def test_input_still_reaches_the_kernel_in_a_plain_cell(self, kernel):
        kernel.run("%%gputask\ngate()")
        kernel.until_reached()

        assert "StdinNotImplementedError" in kernel.fail("input()", allow_stdin=False).error

    @pytest.mark.parametrize("ending", ["pass", "1 / 0", "display(y)", "gate()"])
    def test_no_tensor_is_kept_alive(self, kernel, ending):
        kernel.run("import gc, gpucells, torch, weakref\nx = torch.ones(3)")
        kernel.run(f"%%gputask job\ny = x + 1\nrefs = [weakref.ref(x), weakref.ref(y)]\n{ending}")
        if ending == "gate()":
            kernel.until_reached()
            kernel.run("%gpucancel job")
        kernel.submit("%gpuwait")
        kernel.run("snapshots = gpucells.tasks()\n%gputasks\n%gpuwhy job")

        kernel.run("del x, y")

        assert kernel.run("gc.collect(); [ref() for ref in refs]").result == "[None, None]"

    def test_peek_sees_a_running_task_without_waiting(self, kernel):
        kernel.run("import gpucells")
        for name, loss in ("small", 1), ("large", 2):
            kernel.run(
                f"%%gputask {name}\nlosses = [{loss}]\n{name}_step = 3\ngate({name!r})\nlosses.append(0)"
            )
            kernel.until_reached(name)

        cell = kernel.run("gpucells.peek('losses', 'small'), gpucells.peek('losses', task='large')")

        assert cell.result == "([1], [2])"
        assert kernel.run("gpucells.peek('small_step')").result == "3"

    @pytest.mark.parametrize("spelling", ["$label", "{label.lower()}"])
    def test_options_wait_for_a_variable_that_a_task_is_making(self, kernel, spelling):
        kernel.run("label = 'stale'")
        kernel.run("%%gputask maker\ngate()\nlabel = 'fresh'")
        cell = kernel.send(f"%%gputask {spelling}\nx = 1")
        kernel.until(lambda: cell.displays or cell.answered, "the notice of waiting")

        kernel.gates.open()

        assert not kernel.wait(cell).error
        assert kernel.outcome("fresh") == "done"


class TestHelp:
    def test_the_question_mark_lists_the_options(self, kernel):
        cell = kernel.run("%%gputask?")

        text = cell.text + "".join(page["data"]["text/plain"] for page in cell.reply["payload"])
        assert {"--after", "--reads", "--writes", "--wait", "--replace"} <= set(re.findall(r"--\w+", text))

    @pytest.mark.parametrize(
        ("typed", "completed"),
        [
            ("%%gputask job --aft", "%%gputask job --after"),
            ("%%gputask --rep", "%%gputask --replace"),
            ("%%gputask job --after tra", "%%gputask job --after trainer"),
            ("%%gputask job --after loader,tra", "%%gputask job --after loader,trainer"),
            ("%gpuwait tra", "%gpuwait trainer"),
            ("%gpuwhy tra", "%gpuwhy trainer"),
            ("%gpucancel loader tra", "%gpucancel loader trainer"),
        ],
    )
    def test_tab_completes(self, kernel, typed, completed):
        kernel.run("%%gputask loader\npass")
        kernel.run("%%gputask trainer\ngate()")

        assert completed in kernel.complete(typed)

    def test_tab_in_the_body_still_completes_python(self, kernel):
        kernel.run("learning_rate = 1")

        assert "%%gputask\nlearning_rate" in kernel.complete("%%gputask\nlearning_r")


def test_loading_is_silent_and_imports_no_heavy_library(kernels):
    with kernels.lend(fresh=True, plain=True) as kernel:
        cell = kernel.run("%load_ext gpucells")

        assert cell.outputs == []
        assert kernel.look("{'torch', 'cupy'} & set(__import__('sys').modules) or None") is None
