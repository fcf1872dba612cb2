"""Runs each small notebook in cases/ as Run All would, with and without its %%gputask lines.

Those that use no GPU run a second time with one present, since their tasks then have streams too.
"""

import pytest
from harness.cases import FOLDER, judge, read_cases, run_case
from harness.machines import CPU, marks, stand_in


def _suffix(case, machine):
    if machine not in case.machines:
        return "-with-a-gpu"
    return "" if machine == CPU else f"-{machine.name}"


CASES = [
    pytest.param(
        case,
        machine,
        id=f"{path.stem}-{case.name}" + _suffix(case, machine),
        marks=marks(machine)
        + ([pytest.mark.slow] if "fresh" in case.settings or machine not in case.machines else []),
    )
    for path in sorted(FOLDER.glob("*.txt"))
    for case in read_cases(path)
    for machine in case.machines + ([] if case.settings.keys() & {"gpus", "no-gpu"} else [stand_in()])
]


@pytest.mark.parametrize(("case", "machine"), CASES)
def test_case(case, machine, kernels):
    with kernels.lend(machine, fresh="fresh" in case.settings) as kernel:
        shown = run_case(kernel, case)
    judge(case, shown, machine, kernels)
