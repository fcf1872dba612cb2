"""`papermill --engine gpucells`, found through its entry point."""

import signal
import sys

import psutil
import pytest
from harness.projects import LOAD, Project, shown, tagged

PAPERMILL = [sys.executable, "-m", "papermill", "--engine", "gpucells"]


@pytest.fixture
def project(tmp_path):
    yield (project := Project(tmp_path))
    project.close()


def code_cells(project):
    return [cell for cell in project.saved().cells if cell.cell_type == "code"]


def test_tasks_meet_with_papermills_options(project):
    project.write(
        tagged("parameters", "word = ''"),
        LOAD,
        "%%gputask a\nmeet(); meet('again'); print(word)",
        "%%gputask b\nmeet(); import os; print(os.getcwd(), os.environ['GPUCELLS_NOTEBOOK']); meet('again')",
        kernelspec={"name": "long-gone", "display_name": "Gone", "language": "python"},
    )
    options = "-p", "word", "hello", "--cwd", "gates", "--stdout-file", project.folder / "printed"

    assert project.run("out.ipynb", *options, command=PAPERMILL) == 0, project.stderr

    *_, a, b = code_cells(project)
    assert (shown(a), shown(b)) == (["hello\n"], [f"{project.folder / 'gates'} {project.source}\n"])
    assert a.metadata.papermill.end_time > b.metadata.papermill.start_time
    assert "hello" in (project.folder / "printed").read_text()
    assert "'long-gone' is not installed" in project.stderr


def test_a_failing_last_task_fails_the_run(project):
    project.write(LOAD, "%%gputask last\ngate()\n1 / 0")
    project.start("out.ipynb", command=PAPERMILL)
    project.until_reached("gate")
    project.gates.open()

    assert project.finish() == 1
    last = code_cells(project)[-1]
    assert shown(last) == ["ZeroDivisionError"] and last.metadata.papermill.status == "failed"
    assert "PapermillExecutionError" in project.stderr


def test_sigterm_keeps_the_outputs_and_leaves_no_kernel(project):
    project.write("from probe import gate\nprint('so far', flush=True); gate()")
    project.start("out.ipynb", command=PAPERMILL)
    project.until_reached("gate")
    (kernel,) = psutil.Process(project.process.pid).children()
    project.process.send_signal(signal.SIGTERM)

    assert project.finish() == 143
    assert shown(code_cells(project)[0]) == ["so far\n", "KeyboardInterrupt"]
    assert not kernel.is_running()


def test_the_execution_timeout_stops_the_run(project):
    project.write("from probe import gate; gate()")
    assert project.run("out.ipynb", "--execution-timeout", "1", command=PAPERMILL) == 1
    assert "No cell or task ended within 1 s" in project.stderr
