"""`gpucells bench`. These tests show that it runs and reports truly; they judge no speed."""

import subprocess
import sys

import pytest
from harness.machines import CPU, REAL_GPU

from gpucells.headless.bench import report
from gpucells.headless.bench.notebook import SWEEPS, WAYS


def bench(machine, folder, *options):
    machine.require()
    env = machine.environment(folder)
    machine.prepare_notebooks(folder)
    command = [*machine.launcher, sys.executable, "-m", "gpucells", "bench", *options]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_every_workload_runs_in_three_ways(gpu_machine, tmp_path):
    result = bench(gpu_machine, tmp_path, "--quick", "--rounds", "1")

    assert result.returncode == 0, result.stdout + result.stderr
    for workload in (*SWEEPS, "torch to CuPy pipeline", "Copy beside compute"):
        assert f"{workload}: round 1" in result.stderr
        (row,) = (line for line in result.stdout.splitlines() if line.startswith(workload))
        assert row.count(" to ") == 5 + workload.count(" to ")
    assert ("same results" if gpu_machine == REAL_GPU else "not a GPU's figures") in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"), [([], "finds no GPU"), (["--rounds", "0"], "whole number from 1 to 100")]
)
def test_what_cannot_run_is_refused(tmp_path, options, cause):
    result = bench(CPU, tmp_path, *options)

    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


def measured(seconds, last_result=1.0):
    warm_up = [(SWEEPS[0], way, 99.0, [1.0]) for way in WAYS]
    timed = [(SWEEPS[0], way, each, [last_result]) for way, each in zip(WAYS, seconds, strict=True)]
    return report.Measured("card", True, warm_up + timed)


@pytest.mark.parametrize(
    ("seconds", "cells"),
    [
        ((4, 2, 2), ["2.00x (2.00 to 2.00)", "1.00x (1.00 to 1.00)"]),
        ((3, 2, 1), ["1.50x (1.50 to 1.50), misses 1.7x", "2.00x (2.00 to 2.00), misses 1.05x"]),
    ],
)
def test_the_table_judges_the_timed_rounds(seconds, cells):
    row = report.render(measured(seconds), judge=True).splitlines()[3]

    assert [cell.strip() for cell in row.split("  ") if cell][-2:] == cells


@pytest.mark.parametrize("result", [1.1, float("nan")])
def test_different_results_are_reported(result):
    assert f"differed: {SWEEPS[0]}" in report.render(measured((1, 1, 1), result), judge=True)
