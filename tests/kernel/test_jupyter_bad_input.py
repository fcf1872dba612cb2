"""Bad input gets a clear error and loses nothing."""

import pytest


@pytest.mark.parametrize(
    ("options", "mentioned"),
    [
        ("--aftr first", ["--aftr", "--after"]),
        ("--wai", ["--wai", "--wait"]),
        ("--after", ["--after"]),
        ("--after frist", ["frist", "first"]),
        ("--after first,nobody", ["nobody"]),
        ("--reads 1x", ["1x"]),
        ("one two", ["two"]),
        ("--writes 'unclosed", []),
    ],
)
def test_a_bad_option_is_named_and_nothing_runs(kernel, options, mentioned):
    kernel.run("import gpucells")
    kernel.run("%%gputask first\npass")

    error = kernel.fail(f"%%gputask {options}\nran = True").error

    assert all(word in error for word in ["UsageError", *mentioned])
    assert kernel.run("%gpuwait\nlen(gpucells.tasks()), 'ran' in globals()").result == "(1, False)"


@pytest.mark.parametrize(
    "source",
    [
        "%gpuwait nobody",
        "%gpuwhy nobody",
        "%gpucancel nobody",
        "%gpucancel job nobody",
        "gpucells.task('nobody')",
        "gpucells.wait('nobody')",
        "gpucells.cancel('nobody')",
        "gpucells.peek('nobody')",
        "gpucells.peek('x', 'nobody')",
    ],
)
def test_an_unknown_name_is_named_and_harms_no_task(kernel, source):
    kernel.run("import gpucells")
    kernel.run("%%gputask job\ngate()")

    assert "nobody" in kernel.fail(source).error

    kernel.gates.open()
    assert kernel.outcome("job") == "done"


def test_gpucancel_needs_to_be_told_what_to_cancel(kernel):
    kernel.run("%%gputask job\ngate()")

    assert "--all" in kernel.fail("%gpucancel").error

    kernel.gates.open()
    assert kernel.outcome("job") == "done"


@pytest.mark.parametrize("bad_line", ["x = (", "return 1"])
def test_a_syntax_error_points_at_its_line_and_replaces_nothing(kernel, bad_line):
    kernel.run("%%gputask job\ngate()")

    cell = kernel.fail(f"%%gputask job --replace\nran = True\n{bad_line}")

    assert "SyntaxError" in cell.error
    assert "line 3" in cell.traceback
    kernel.gates.open()
    assert kernel.outcome("job") == "done"
    assert kernel.look("'ran' in globals()") is False


@pytest.mark.parametrize("options", ["", "--wait"])
@pytest.mark.parametrize("exception", ["SystemExit", "KeyboardInterrupt"])
def test_an_exit_ends_only_the_task(kernel, exception, options):
    cell = kernel.submit(f"%%gputask job {options}\nx = 1\nraise {exception}(3)")
    kernel.submit("%gpuwait")

    assert exception in kernel.until_failed(cell)
    kernel.run("%%gputask next\ny = x + 1")
    assert kernel.run("y").result == "2"


def test_a_task_that_waits_for_itself_fails_instead_of_hanging(kernel):
    kernel.run("import gpucells")

    kernel.run("%%gputask job\ngpucells.wait('job')")

    assert kernel.outcome("job") == "failed"


def test_loading_twice_keeps_the_running_tasks(kernel):
    cell = kernel.run("%%gputask job\ngate()\nprint('once')\nx = 1")

    kernel.run("%load_ext gpucells")
    kernel.run("import gpucells; gpucells.load_ipython_extension(get_ipython())")

    assert kernel.state("job") in ("queued", "running")
    kernel.gates.open()
    assert kernel.run("x").result == "1"
    kernel.run("%gpuwait")
    assert cell.text == "once\n"


@pytest.mark.parametrize(
    ("magic", "expected"), [("%reload_ext gpucells", 1), ("%unload_ext gpucells", 1), ("%reset -f", None)]
)
def test_it_first_waits_for_the_tasks(kernel, magic, expected):
    task = kernel.run("%%gputask job\ngate()\nprint('finished')\nx = 1")
    cell = kernel.send(magic)
    kernel.until(lambda: cell.displays or cell.answered, "the notice of waiting")
    assert not cell.answered

    kernel.gates.open()

    assert not kernel.wait(cell).error
    assert task.text == "finished\n"
    assert kernel.look("globals().get('x')") == expected


@pytest.mark.parametrize("magic", ["%reload_ext gpucells", "%reset -f"])
def test_tasks_still_overlap_after(kernel, magic):
    kernel.run("%%gputask\nx = 0")
    kernel.run(magic)
    kernel.run("from probe import meet")

    cell = kernel.run("%%gputask\nmeet()\na = 1\na")
    kernel.run("%%gputask\nmeet()\nb = 2")

    assert kernel.run("a + b").result == "3"
    assert kernel.run(f"%gpuwait\nOut[{cell.count}]").result == "1"


def test_unloading_undoes_every_patch(kernels):
    with kernels.lend(fresh=True, plain=True) as kernel:
        kernel.run("""
            import builtins, concurrent.futures, sys, threading
            def hooks():
                shell = get_ipython()
                patchable = sys.stdout, sys.stderr, shell, shell.display_pub, shell.displayhook, shell.kernel
                return [
                    *map(type, patchable),
                    threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit,
                    builtins.breakpoint, sys.breakpointhook, [*sys.meta_path], shell.transform_ast,
                    {event: list(callbacks) for event, callbacks in shell.events.callbacks.items()},
                ]
            before = hooks()
        """)
        kernel.run("%load_ext gpucells")
        kernel.run("%%gputask\nx = 1")

        kernel.run("%unload_ext gpucells")

        assert kernel.run("[(a, b) for a, b in zip(before, hooks()) if a != b]").result == "[]"
        assert "gputask" in kernel.fail("%%gputask\nx = 2").error


@pytest.mark.parametrize("probe", ["gate", "stuck"])
def test_shutting_down_with_tasks_running_does_not_hang(fresh_kernel, probe):
    fresh_kernel.run(f"%%gputask job\n{probe}()")
    fresh_kernel.run("%%gputask --after job\nopen('ran', 'w').close()")
    fresh_kernel.until_reached()

    fresh_kernel.shut_down()

    assert not (fresh_kernel.folder / "ran").exists()
