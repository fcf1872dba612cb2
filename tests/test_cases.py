"""Runs each small notebook in cases/ as Run All would, with and without its %%gputask lines."""

import re
from pathlib import Path

import pytest
from harness.cases import read_cases
from harness.machines import CPU, marks

CASES = [
    pytest.param(
        case,
        machine,
        id=f"{path.stem}-{case.name}" + ("" if machine == CPU else f"-{machine.name}"),
        marks=marks(machine) + ([pytest.mark.slow] if "fresh" in case.settings else []),
    )
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt"))
    for case in read_cases(path)
    for machine in case.machines
]


def run_all(kernel, sources):
    cells = [kernel.send(source) for source in sources]
    return [kernel.wait(cell, seconds=120) for cell in cells]


def visible(cell):
    """What must not depend on gpucells: the prints, and the text and mime types of each display."""
    displays = [(bundle.get("text/plain"), sorted(bundle)) for bundle in cell.displays]
    return [re.sub(r"0x[0-9a-f]{6,}", "0x", text) for text in (cell.stdout, repr(displays))]


@pytest.mark.parametrize(("case", "machine"), CASES)
def test_case(case, machine, kernels):
    fresh = "fresh" in case.settings
    with kernels.lend(machine, fresh=fresh) as kernel:
        if "config" in case.settings:
            kernel.run(f"%config GPUCells.{case.settings['config']}")
        *shown, _ = run_all(kernel, [*(cell.source for cell in case.cells), "%gpuwait"])

    for cell, ours in zip(case.cells, shown, strict=True):
        if cell.error is None:
            assert not ours.error, f"{cell.source}\n{ours.traceback}"
        else:
            assert ours.error, f"{cell.source}\nshould have raised {cell.error}"
            assert re.search(cell.error, ours.error, re.S), cell.source

    if "asserts" not in case.settings:
        with kernels.lend(machine, fresh=fresh, plain=True) as kernel:
            expected = run_all(kernel, [cell.body for cell in case.cells])
        for ours, plain in zip(shown, expected, strict=True):
            assert visible(ours) == visible(plain), f"{ours.source}\n{plain.error}"
