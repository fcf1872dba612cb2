"""Every wait names the variable, the line and the task behind it, and what would lift it."""

import pytest

SETUP = """
import numpy as np, pathlib, torch
X, log, model, scale = torch.ones(2), [], torch.nn.Linear(2, 1), 1
def scaled(v): return v * scale
"""


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("y = 1", "z = y", ["`y`", "sets"]),
        ("log.append(1)", "n = len(log)", ["`log`", "changes", "copy"]),
        ("n = X.sum()", "X.zero_()", ["`X`", "before changing", "copy"]),
        ("a = model(X)", "b = model(X)", ["`model`", "torch.no_grad()"]),
        ("a = scaled(1)", "scale = 2; b = scaled(1)", ["`scale`", "argument"]),
        ("torch.save(X, 'x.pt')", "b = torch.load('x.pt')", ["`x.pt`", "own file"]),
    ],
)
def test_the_status_line_and_gpuwhy_explain_a_wait(kernel, first, second, words):
    kernel.run(SETUP)
    kernel.run(f"%%gputask early\ngate()\n{first}")
    cell = kernel.run(f"%%gputask late\nprint('began')\n{second}")
    kernel.until(lambda: cell.stdout and "waiting" in cell.text, "the wait")
    status = cell.text

    kernel.gates.open()
    kernel.run("%gpuwait")

    for text in (status, kernel.run("%gpuwhy late").stdout):
        assert [word for word in ("'early'", "line 3", *words) if word not in text] == []


@pytest.mark.parametrize("hint", ["", "--reads limit"])
def test_a_query_from_a_file_waits_for_the_variable_that_it_names(kernel, hint):
    (kernel.folder / "filter").write_text("y > @limit")
    kernel.run("import pandas\ndf, limit = pandas.DataFrame({'y': [1, 2, 3]}), 0")
    kernel.run("%%gputask early\ngate()\nlimit = 1")
    cell = kernel.send(f"%%gputask late {hint}\nrows = len(df.query(open('filter').read()))")
    kernel.until(lambda: ("`limit`" if hint else "pandas query") in cell.text, "the reason")
    kernel.gates.open()

    assert kernel.run("limit = 2\nrows").result == "2"


def test_a_wait_for_every_variable_names_this_cell_as_the_cause(kernel):
    kernel.run("%%gputask early\ngate()")
    cell = kernel.send("from math import *")
    kernel.until(lambda: "Waiting" in cell.text, "the wait")

    assert "because this cell may read any variable: it runs `from math import *`" in cell.text
    kernel.gates.open()
    kernel.wait(cell)


@pytest.mark.parametrize(
    ("value", "reading"),
    [
        ("pandas.DataFrame({'a': [1, 2]})", "data['a'].sum(), data.describe(), data.loc[0]"),
        ("Box(); data.items = [1]", "copy.copy(data)"),
    ],
    ids=["caches inside pandas", "an attribute table that copying builds"],
)
def test_a_librarys_own_bookkeeping_is_not_reported_as_a_change(kernel, value, reading):
    kernel.run(f"import copy, pandas\nclass Box: pass\ndata = {value}")
    kernel.run(f"%%gputask reader --wait\n{reading};")
    assert "changed" not in kernel.run("%gpuwhy reader").stdout


def test_a_broken_readonly_promise_is_reported(kernel):
    kernel.run("import torch\nnorm = torch.nn.BatchNorm1d(1)")
    kernel.run("%%gputask job --wait --readonly norm\nnorm(torch.ones(2, 1));")
    assert "in place of --readonly" in kernel.run("%gpuwhy job").stdout


def test_with_no_task_unfinished_a_plain_cell_walks_nothing(kernel):
    kernel.run(SETUP)
    kernel.run("%%gputask --wait\nlog.append(1)")
    kernel.run("""
        from unittest import mock
        from gpucells.analysis.objects.inspector import LiveInspector
        spy = mock.patch.object(LiveInspector, "survey", autospec=True, side_effect=LiveInspector.survey)
        walks = spy.start()
    """)
    kernel.run("model(X)")
    idle = kernel.look("walks.call_count")
    kernel.run("%%gputask --wait\nmodel(X)")

    assert (idle, kernel.look("(spy.stop(), walks.call_count)[1] > 0")) == (0, True)
