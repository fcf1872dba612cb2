"""Notebooks in the manner of each library's tutorials overlap, and print what they print without gpucells."""

import re
from pathlib import Path

import pytest
from harness.cases import read_cases, run_all, run_case
from harness.machines import CPU

CASES = read_cases(Path(__file__).parents[1] / "samples" / "tutorials.txt")
# Neither keeps two tasks from working at once: one is at a task's end, and the other ends as a fit begins.
HARMLESS = re.compile("which also sets `objective`|to take its `version_N` folders")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_tutorial(case, kernels):
    with kernels.lend(CPU, fresh=True) as kernel:
        shown = run_case(kernel, case)
        reports = kernel.look("[each.why for each in __import__('gpucells').tasks()]")
    with kernels.lend(CPU, fresh=True, plain=True) as kernel:
        expected = run_all(kernel, [cell.body for cell in case.cells])

    assert [cell.error for cell in (*shown, *expected) if cell.error] == []
    assert shown[-1].stdout and shown[-1].stdout == expected[-1].stdout
    lines = [line for report in reports for line in report.splitlines()]
    waits = [line for line in lines if "task [" in line and "waited" in line and not HARMLESS.search(line)]
    assert len(reports) == 2 and waits == []
    assert not any("foreground" in line for line in lines)
