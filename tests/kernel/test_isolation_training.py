"""Trainers, boosters and studies beside each other give what they give in turn."""

import importlib.util
from pathlib import Path

import pytest
from harness.cases import judge, read_cases, run_case
from harness.machines import CPU

CASES = read_cases(Path(__file__).parents[1] / "samples" / "training-libraries.txt")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, kernels):
    if not all(map(importlib.util.find_spec, ("lightning", "optuna", "tensorboard", "xgboost"))):
        pytest.skip("its libraries are not installed")
    with kernels.lend(CPU, fresh=True) as kernel:
        shown = run_case(kernel, case)
    judge(case, shown, CPU, kernels)
