"""Runs each small notebook in cases/ as Run All would, with and without its %%gputask lines."""

from pathlib import Path

import pytest
from harness.cases import judge, read_cases, run_case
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


@pytest.mark.parametrize(("case", "machine"), CASES)
def test_case(case, machine, kernels):
    with kernels.lend(machine, fresh="fresh" in case.settings) as kernel:
        shown = run_case(kernel, case)
    judge(case, shown, machine, kernels)
