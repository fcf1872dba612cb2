"""What the core orders or checks beyond the claims of whole cells."""

import pytest

SUBMIT = """
    def submit(body, options=""):
        get_ipython().run_cell_magic("gputask", options, body)
"""


class TestACellThatSubmits:
    @pytest.mark.parametrize(
        "source",
        [
            "for n in range(3):\n    submit(f'x = {n}')\n    seen.append(x)",
            "for n in range(3):\n    x = None\n    submit(f'x = {n}')\n    seen.append(x)",
            "for n in range(3):\n    box = []\n    submit(f'box.append({n})')\n    seen += box",
            "def each(n):\n    global x\n    x = None\n    submit(f'x = {n}')\n    return x\n"
            "seen = [each(n) for n in range(3)]",
            "shell = get_ipython()\nfor n in range(3):\n"
            "    shell.run_cell(f'%%gputask\\nx = {n}')\n    seen.append(x)",
            "for n in range(3):\n    cfg = {'n': n}\n    submit('lag(); seen += [cfg[\"n\"]]')\n"
            "    cfg['n'] = 9\nseen",
            "for n in range(3):\n    x = 0\n    submit(f'lag(); x = {n - 1}')\n    x += 1\n"
            "    submit('seen += [x]')\nseen",
            "import submitter\nsubmitter.submit('x = [0, 1, 2]'); seen = x",
        ],
        ids=["loop", "rebound", "changed", "function", "run_cell", "input", "updated", "module"],
    )
    def test_sees_the_results_in_the_same_statement(self, kernel, source):
        (kernel.folder / "submitter.py").write_text(
            "from IPython import get_ipython\n"
            "def submit(body): get_ipython().run_cell_magic('gputask', '', body)"
        )
        kernel.run(SUBMIT + "    seen = []")

        kernel.run(source)

        assert kernel.look("seen") == [0, 1, 2]

    def test_keeps_what_it_sets_afterwards(self, kernel):
        kernel.run(SUBMIT)
        kernel.run("if True:\n    submit('gate(); x = 1', 'job')\n    x = 2")

        kernel.gates.open()

        assert (kernel.outcome("job"), kernel.look("x")) == ("done", 2)

    @pytest.mark.parametrize("call", ["submit(", "shell.run_cell_magic('gputask', '', "])
    def test_overlaps_the_tasks_whose_results_it_uses_only_later(self, kernel, call):
        kernel.run(SUBMIT + "    shell = get_ipython()")

        cell = kernel.run(f"for n in range(2):\n    {call}f'meet(); x{{n}} = {{n}}')\nx0, x1")

        assert cell.result == "(0, 1)"

    def test_overlaps_tasks_that_each_get_an_object_of_the_loop(self, kernel):
        kernel.run("configs = [{'name': 'a'}, {'name': 'b'}]")

        kernel.run(
            "for cfg in configs: get_ipython().run_cell_magic('gputask', cfg['name'], 'meet(); cfg.copy()')"
        )

        assert (kernel.outcome("a"), kernel.outcome("b")) == ("done", "done")

    @pytest.mark.parametrize("source", ["submit('x = 1 / 0')\nseen = x", "submit('x = 1 / 0'), (seen := x)"])
    def test_stops_at_a_result_that_failed(self, kernel, source):
        kernel.run(SUBMIT + "    x = 'old'")

        assert "ZeroDivisionError" in kernel.fail(source).error
        assert kernel.look("'seen' in globals()") is False


class TestAFileThatOnlyAPackageNames:
    @pytest.fixture
    def kernel(self, kernel):
        package = kernel.folder / "site-packages"
        package.mkdir(exist_ok=True)
        (package / "unknown_files.py").write_text(
            "def save(): open('weights.txt', 'w').write('newer')\n"
            "def load(): return open('weights.txt').read()\n"
            "def replace(): open('new', 'w').close(), __import__('os').replace('new', 'weights.txt')\n"
            "def fit(): pass"
        )
        kernel.run(f"import sys; sys.path.append({str(package)!r})\nimport unknown_files; sys.path.pop()")
        (kernel.folder / "weights.txt").write_text("old")
        return kernel

    @pytest.mark.parametrize(
        ("call", "later"),
        [
            ("save", "open('weights.txt').read()"),
            ("load", "open('weights.txt', 'w').close()"),
            ("replace", "open('weights.txt', 'w').close()"),
        ],
    )
    def test_fails_the_task_that_a_later_cell_overtook(self, kernel, call, later):
        cell = kernel.run(f"%%gputask\ngate()\nunknown_files.{call}()")
        kernel.until_reached()
        kernel.run(later)

        kernel.gates.open()

        error = kernel.until_failed(cell)
        assert error.startswith("HiddenChange: The file `weights.txt`") and "file:weights.txt" in error

    def test_a_change_from_outside_is_named_and_fails_nothing(self, kernel):
        cell = kernel.run("%%gputask job\ngate()\nunknown_files.fit()")
        kernel.until_reached()
        kernel.run("open('weights.txt').read()")
        (kernel.folder / "weights.txt").write_text("edited")

        kernel.gates.open()

        assert kernel.outcome("job") == "done"
        kernel.until(lambda: "`weights.txt` changed after a plain cell" in cell.stderr, "the notice")

    def test_a_write_that_does_not_happen_fails_nothing(self, kernel):
        kernel.run("%%gputask job\ngate()\nunknown_files.load()")
        kernel.until_reached()
        kernel.run("import os\nif not os.path.exists('weights.txt'): open('weights.txt', 'w').close()")

        kernel.gates.open()

        assert kernel.outcome("job") == "done"

    def test_other_files_are_free(self, kernel):
        (kernel.folder / "data.txt").write_text("a")
        kernel.run("%%gputask job\ngate()\nunknown_files.save()")
        kernel.until_reached()
        kernel.run("open('data.txt').read()")
        kernel.run("with open('data.txt', 'w') as file: file.write('bc')")

        kernel.gates.open()

        assert kernel.outcome("job") == "done"


class TestAutocast:
    SETUP = "import torch\nX, layer, other = torch.ones(2, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)"
    TWICE = "for _ in range(2):\n    with torch.autocast('cpu'): other(X)"

    def test_a_block_that_records_gradients_is_waited_for_with_a_reason(self, kernel):
        kernel.run(self.SETUP)
        kernel.run(
            "%%gputask holder\nwith torch.autocast('cpu'):\n    layer(X)\n    with torch.no_grad(): gate()"
        )
        kernel.until_reached()
        kernel.run(f"%%gputask second\n{self.TWICE}")

        waiting = "__import__('gpucells').task('second').waiting_for or ''"
        kernel.until(lambda: "task 'holder' to leave `autocast`" in kernel.look(waiting), "the reason")
        kernel.gates.open()

        assert (kernel.outcome("holder"), kernel.outcome("second")) == ("done", "done")

    def test_a_block_that_the_notebook_never_leaves_holds_nobody_up(self, kernel):
        kernel.run(self.SETUP + "\nblock = torch.autocast('cpu')\nblock.__enter__()\nlayer(X);")
        try:
            kernel.run(f"%%gputask idle\n{self.TWICE}")
            assert kernel.outcome("idle") == "done"
            kernel.run(f"%%gputask --wait\n{self.TWICE}")
            kernel.run(f"%%gputask\n{self.TWICE}\nx = 1")
            kernel.run(f"%%gputask\n{self.TWICE}")
            assert kernel.run("import gpucells\ngpucells.wait(timeout=60)\nx").result == "1"
        finally:
            kernel.run("block.__exit__(None, None, None)")

    def test_casts_that_are_lost_in_a_wait_fail_the_task(self, kernel):
        kernel.run(self.SETUP + "\nimport gpucells")
        kernel.run(f"%%gputask first\ngate()\n{self.TWICE}")
        cell = kernel.run("%%gputask holder\nwith torch.autocast('cpu'): layer(X), gpucells.wait('first')")
        kernel.until(
            lambda: "gpucells.wait" in kernel.look("gpucells.task('holder').waiting_for or ''"), "it"
        )

        kernel.gates.open()

        assert "lost its cast weights" in kernel.until_failed(cell)
        assert kernel.outcome("first") == "done"


def test_tasks_can_be_seen_and_cancelled_while_a_cell_is_traced(kernel):
    kernel.run("""
        import threading, gpucells
        from unittest import mock
        from gpucells.analysis.interpreter import tracer
        def slow_trace(*args, trace=tracer.trace):
            patch.stop()
            look = lambda: seen.append(gpucells.cancel("queued") or gpucells.tasks())
            helper = threading.Thread(target=look)
            helper.start(), helper.join(30)
            seen.append(helper.is_alive())
            return trace(*args)
        patch, seen = mock.patch.object(tracer, "trace", slow_trace), []
    """)
    kernel.run("%%gputask first\ngate()")
    kernel.run("%%gputask queued --after first\nx = 1")
    kernel.look("patch.start() and None")

    kernel.run("y = 2")

    assert kernel.look("len(seen[0]), seen[1]") == (2, False)
    assert kernel.state("queued") == "cancelled"
