"""`gpucells run`, as a command with a real kernel."""

import codecs
import itertools
import json
import os
import signal

import nbformat
import psutil
import pytest
from harness.projects import COMMAND, LOAD, Project, notebook_of, shown, tagged
from nbformat import v3, v4

from gpucells.headless import notebooks
from gpucells.headless.cli import main
from gpucells.headless.run import parameters


@pytest.fixture
def project(tmp_path):
    yield (project := Project(tmp_path))
    project.close()


def test_tasks_meet_and_each_output_is_in_its_own_cell(project):
    project.write(
        LOAD + "\nimport ipywidgets\nfrom IPython.display import clear_output, display",
        "%%gputask a\nprint('gone'); clear_output(wait=True)\nmeet(); meet('again')\n"
        "print('a'); x = 1\nx + 1",
        "%%gputask b\nprint('kept', flush=True); meet()\nline = display('old', display_id=True)\n"
        "meet('again'); line.update('new')\nprint('10%\\r', end='', flush=True); print('100%')",
        "%%gputask c\nbox = ipywidgets.Output(); display(box)\nwith box:\n    print('boxed')",
        "print(x)",
    )
    before = project.source.read_bytes()

    assert project.run("-o", "out.ipynb") == 0, project.stdout

    saved = project.saved()
    assert list(map(shown, saved.cells)) == [
        [],
        ["a\n", "2"],
        ["kept\n", "'new'", "100%\n"],
        ["Output()"],
        ["1\n"],
    ]
    assert [cell.execution_count for cell in saved.cells] == [1, 2, 3, 4, 5]
    assert "boxed" in json.dumps(saved.metadata.widgets)
    table = [line.split()[:2] for line in project.stdout.splitlines()[-4:]]
    assert table == [["task", "state"], ["a", "done"], ["b", "done"], ["c", "done"]]
    assert "task a: done" in project.stderr and "\x1b" not in project.stderr and "TCP" not in project.stderr
    assert project.source.read_bytes() == before


def test_a_checkpoint_of_other_parameters_is_taken_only_on_request(project):
    body = "w = gpucells.checkpoint.load(0) + lr\ngpucells.checkpoint.save(w)\nassert lr < 9\nprint('w', w)"
    project.write(LOAD, tagged("parameters", "import gpucells\nlr = 0"), f"%%gputask train\n{body}")
    assert project.run("-p", "lr", "100") == 1

    assert project.run("-p", "lr", "1", "-o", "out.ipynb") == 0
    assert "w 1\n" in shown(project.saved().cells[-1]) and "`lr` differs" in project.stderr

    assert project.run("-p", "lr", "1", "--resume") == 0
    assert "w 101" in project.stdout and "resumed" in project.stderr


def test_a_failing_last_task_fails_the_run(project):
    project.write(LOAD, "%%gputask last\nprint('so far'); gate()\n1 / 0")
    project.start("-o", "out.ipynb")
    project.until_reached("gate")
    project.gates.open()

    assert project.finish() == 1
    assert shown(project.saved().cells[1]) == ["so far\n", "ZeroDivisionError"]
    assert "1 / 0" in project.stdout
    assert project.stdout.splitlines()[-1].split()[:2] == ["last", "failed"]


def test_after_a_plain_cell_fails_no_cell_starts_and_earlier_tasks_finish(project):
    stale = v4.new_code_cell("print('never')", outputs=[v4.new_output("stream", text="stale")])
    project.write(LOAD, "%%gputask\ngate(); print('finished')", "raise KeyError", stale)
    project.start("-o", "out.ipynb")
    assert any("No more cells will start" in line for line in project.process.stderr)
    project.gates.open()

    assert project.finish() == 1
    assert list(map(shown, project.saved().cells)) == [[], ["finished\n"], ["KeyError"], []]


def test_a_cancelled_task_fails_the_run(project):
    project.write(LOAD, "%%gputask a\ngate()", "%gpucancel a")
    assert project.run() == 1
    assert project.stdout.splitlines()[-1].split()[:2] == ["a", "cancelled"]


def test_tags_allow_a_failure_and_skip_a_cell(project):
    project.write(
        LOAD,
        tagged("raises-exception", "%%gputask\nx = 1\n1 / 0"),
        tagged("raises-exception", "raise KeyError"),
        tagged("skip-execution", "x = 2"),
        "%%gputask\nprint(x)",
    )
    assert project.run("-o", "out.ipynb") == 0, project.stdout
    assert list(map(shown, project.saved().cells)) == [[], ["ZeroDivisionError"], ["KeyError"], [], ["1\n"]]


@pytest.mark.parametrize(
    ("target", "number", "status", "errors"),
    [
        ("runner", signal.SIGINT, 130, ["TaskCancelled", "KeyboardInterrupt"]),
        ("runner", signal.SIGTERM, 143, ["TaskCancelled", "KeyboardInterrupt"]),
        ("kernel", signal.SIGKILL, 1, ["DeadKernelError", "DeadKernelError"]),
    ],
)
def test_an_early_end_keeps_the_outputs_and_leaves_no_kernel(project, target, number, status, errors):
    project.write(
        LOAD, "%%gputask a\nprint('a', flush=True); gate('a')", "print('b', flush=True); gate('b')", "1"
    )
    project.start("-o", "out.ipynb", "--trace", "trace.json")
    project.until_reached("a", "b")
    (kernel,) = psutil.Process(project.process.pid).children()
    (kernel if target == "kernel" else project.process).send_signal(number)

    assert project.finish() == status
    assert list(map(shown, project.saved().cells)) == [[], ["a\n", errors[0]], ["b\n", errors[1]], []]
    assert not kernel.is_running()
    assert "Traceback" not in project.stderr
    assert json.loads((project.folder / "trace.json").read_text())["traceEvents"]


def test_ctrl_c_ends_a_task_that_cannot_be_cancelled(project):
    project.write(LOAD, "%%gputask a\nstuck()")
    project.start("-o", "out.ipynb")
    project.until_reached("gate")
    (kernel,) = psutil.Process(project.process.pid).children()
    project.process.send_signal(signal.SIGINT)

    assert project.finish() == 130
    assert shown(project.saved().cells[1]) == ["Interrupted"]
    assert not kernel.is_running()


@pytest.mark.slow
def test_the_trace_has_every_run_on_rows_that_do_not_overlap(project):
    project.write(
        LOAD,
        "%%gputask a\nmeet(); meet('later'); x = 1",
        "%%gputask b\nmeet()\ny = x",
        "from gpucells import task\nwhile not (task('b').started_at and task('b').waiting_for): pass\n"
        "meet('later')",
        "for n in range(210): get_ipython().run_cell_magic('gputask', f't{n}', f'v{n} = 0')",
    )
    assert project.run("--trace", "trace.json") == 0, project.stdout

    events = json.loads((project.folder / "trace.json").read_text())["traceEvents"]
    tasks = {event["name"]: event for event in events if event.get("cat") == "task"}
    assert len(tasks) == 212
    for one, other in itertools.combinations(tasks.values(), 2):
        apart = one["ts"] + one["dur"] <= other["ts"] or other["ts"] + other["dur"] <= one["ts"]
        assert apart or one["tid"] != other["tid"]
    b = tasks["b"]
    waits = [event for event in events if event.get("cat") == "wait" and event["tid"] == b["tid"]]
    assert any("`x`" in wait["name"] and b["ts"] <= wait["ts"] <= b["ts"] + b["dur"] for wait in waits)


def test_a_notebook_without_gpucells_runs_in_its_folder_with_its_parameters(project):
    project.write(
        tagged("parameters", "rate = 1; name = ''"),
        "import os\nprint(rate, name, os.getcwd(), os.environ['GPUCELLS_NOTEBOOK'])",
        kernelspec={"name": "long-gone", "display_name": "Gone", "language": "python"},
    )
    before = project.source.read_bytes()

    assert project.run("-p", "rate", "-1e-3", "-p", "name", 'Zoë "模型"') == 0, project.stderr

    assert f'-0.001 Zoë "模型" {project.source.parent} {project.source}' in project.stdout
    assert "'long-gone' is not installed here, so the current environment is used" in project.stderr
    assert project.source.read_bytes() == before and os.listdir(project.source.parent) == ["in.ipynb"]


def test_a_terminal_gets_a_live_line(project):
    pexpect = pytest.importorskip("pexpect")
    project.write("from probe import gate; gate()")
    env = project.env | {"TERM": "xterm"}
    with pexpect.spawn(COMMAND[0], [*COMMAND[1:], str(project.source)], env=env, timeout=90) as terminal:
        terminal.expect(r"\r\x1b\[K\[\d\d:\d\d\] in cell 1/1")
        project.gates.open()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


@pytest.mark.parametrize(
    "text", ["3", "-0.5", "1e3", "1_000", "-inf", "nan", "True", "true", "None", "", "a'\\\n"]
)
def test_values_are_read_as_papermill_reads_them(text):
    from papermill.cli import _resolve_type

    notebook = notebook_of("first", tagged("parameters", "x = 0"), "last")
    parameters.inject(notebook, {"x": "earlier"}, pytest.fail)
    parameters.inject(notebook, {"x": text}, pytest.fail)

    assert list(map(notebooks.tags, notebook.cells)) == [[], ["parameters"], ["injected-parameters"], []]
    exec(notebook.cells[2].source, values := {})
    assert repr(values["x"]) == repr(_resolve_type(text))


SOURCES = ["print('é 模型')", "x = 1\ny = 2"]


def as_json(minor=5, ids=("a", "b")):
    cells = [{"cell_type": "code", "metadata": {}, "source": source} for source in SOURCES]
    for cell, cell_id in zip(cells, ids, strict=False):
        cell["id"] = cell_id
    document = {"nbformat": 4, "nbformat_minor": minor, "metadata": {}, "cells": cells}
    return json.dumps(document, indent=1, ensure_ascii=False)


def as_version_3():
    sheet = v3.new_worksheet(cells=[v3.new_code_cell(input=source) for source in SOURCES])
    return v3.writes_json(v3.new_notebook(worksheets=[sheet]))


SAVED_AS = {
    "byte-order mark": codecs.BOM_UTF8 + as_json().encode(),
    "UTF-16": as_json().encode("utf-16"),
    "CRLF": as_json().replace("\n", "\r\n").encode(),
    "no ids": as_json(ids=()).encode(),
    "duplicate ids": as_json(ids="aa").encode(),
    "4.0": as_json(0, ids=()).encode(),
    "4.4": as_json(4, ids=()).encode(),
    "3": as_version_3().encode(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED_AS)
def test_notebooks_as_people_save_them_are_read_alike(tmp_path, form):
    (path := tmp_path / "in.ipynb").write_bytes(SAVED_AS[form])
    notebook = notebooks.read(path)
    nbformat.validate(notebook)
    assert [cell.source for cell in notebook.cells] == SOURCES


UNUSABLE = {
    "it is empty": b"",
    "not in the JSON format": b"\x89PNG\r\n\x1a\n",
    "breaks at line 3": as_json().replace('"nbformat_minor"', "<<<<<<< HEAD").encode(),
    "not UTF-8": '{"a": "é"}'.encode("latin-1"),
    "no nbformat version": b'{"name": "package"}',
    "format 9": b'{"nbformat": 9}',
    "is damaged": b'{"nbformat": 4, "cells": [7]}',
    "written in R": v4.writes(notebook_of(language_info={"name": "R"})).encode(),
}


def refusal(capsys, *arguments):
    assert main(["run", *map(str, arguments)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("cause", UNUSABLE)
def test_what_is_no_notebook_gets_one_line(tmp_path, capsys, cause):
    (path := tmp_path / "in.ipynb").write_bytes(UNUSABLE[cause])
    line = refusal(capsys, path)
    assert cause in line and str(path) in line


def test_bad_paths_and_names_get_one_line_before_anything_runs(project, capsys):
    project.write("open('ran', 'w')")
    source, folder = project.source, project.folder
    with open(huge := folder / "huge.json", "wb") as file:
        file.write(b"{")
        file.truncate(2 << 30)

    assert "No such file" in refusal(capsys, folder / "missing.ipynb")
    assert "is a folder" in refusal(capsys, folder)
    assert "over 1 GiB" in refusal(capsys, huge)
    assert "there is no folder" in refusal(capsys, source, "-o", folder / "missing" / "out.ipynb")
    assert "it is a folder" in refusal(capsys, source, "--trace", folder)
    assert "would overwrite" in refusal(capsys, source, "--trace", source)
    assert "'a-b' cannot be the name" in refusal(capsys, source, "-p", "a-b", "1")
    assert not (source.parent / "ran").exists()
    huge.unlink()


def test_a_failed_save_leaves_the_earlier_file_and_prints_the_outputs(project):
    project.write("print('precious' * 2000)")
    project.out.write_text("earlier")
    limited = ["bash", "-c", 'ulimit -f 8; exec "$@"', "-", *COMMAND]

    assert project.run("-o", "out.ipynb", command=limited) == 1
    assert "cannot write out.ipynb: File too large" in project.stderr and "precious" in project.stdout
    assert project.out.read_text() == "earlier" and not list(project.folder.glob(".*.tmp"))


@pytest.mark.parametrize(("above", "named"), [("# train", "A comment"), ("ran = True", "Code")])
def test_text_above_the_magic_is_named_as_the_cause(kernel, above, named):
    cell = kernel.wait(kernel.send(f"{above}\n%%gputask a\nran = True"))
    assert f"{named} above %%gputask keeps IPython from seeing the magic" in cell.error
    kernel.run("assert 'ran' not in globals()\ntext = '''\n%%gputask\n'''")


def test_loading_the_extension_above_the_magic_is_named_as_the_cause(project):
    project.write("%load_ext gpucells\n%%gputask\nx = 1")
    assert project.run() == 1
    assert "`%load_ext gpucells` above %%gputask keeps IPython from seeing the magic" in project.stdout
