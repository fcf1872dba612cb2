"""The cases about results again, with `--backend process` on every task, in workers that stay warm."""

import pytest
from harness.cases import FOLDER, judge, read_cases, run_case
from harness.machines import CPU

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("workers")]

# Each is a limit that docs/workers.md states.
CANNOT_TRAVEL = {
    "name-lazy-generator-binds-late": "This generator was made in a worker",
    "mut-backward-reaches-leaf": "`loss` holds a Tensor with an autograd graph",
    "mut-shared-iterator": "`it`, of type _SingleProcessDataLoaderIter, cannot be sent",
    "logger-writes-a-file": "`log`, of type TextIOWrapper, cannot be sent",
    "logging-to-a-file": "`logger`, of type Logger, cannot be sent",
}
CASES = [
    pytest.param(case, id=f"{name}-{case.name}")
    for name in ("same-results", "notebooks", "versions", "definitions")
    for case in read_cases(FOLDER / f"{name}.txt")
    if case.machines == [CPU]
]


@pytest.mark.parametrize("case", CASES)
def test_case(case, kernels, request):
    kernel = request.getfixturevalue("fresh_kernel" if "fresh" in case.settings else "worker_kernel")
    shown = run_case(kernel, case, " --backend process")
    if reason := CANNOT_TRAVEL.get(case.name):
        assert any(reason in (cell.error or "") for cell in shown)
    else:
        judge(case, shown, CPU, kernels)
