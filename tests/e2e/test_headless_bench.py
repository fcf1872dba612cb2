"""`gpucells bench`. These tests show that it runs and reports truly; they judge no speed."""

import re
import subprocess
import sys

import pytest
from harness.machines import CPU, REAL_GPU

from gpucells.headless.bench import report
from gpucells.headless.bench.notebook import GRAPHED, SWEEPS, WAYS


def bench(machine, folder, *options):
    machine.require()
    env = machine.environment(folder)
    machine.prepare_notebooks(folder)
    command = [*machine.launcher, sys.executable, "-m", "gpucells", "bench", *options]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_every_workload_runs_in_each_of_its_ways(gpu_machine, tmp_path):
    result = bench(gpu_machine, tmp_path, "--quick", "--rounds", "1")

    assert result.returncode == 0, result.stdout + result.stderr
    table = result.stdout.split("\n\n")[1]
    ways = dict.fromkeys(SWEEPS, 4) | {GRAPHED: 5, "Copy beside compute": 3, "torch to CuPy pipeline": 3}
    for (workload, count), rows in zip(ways.items(), re.split(r"\n(?=\S)", table)[1:], strict=True):
        assert f"{workload}: round 1" in result.stderr
        assert rows.startswith(workload)
        assert [way for way in WAYS if f"  {way}  " in rows] == list(WAYS[:count])
        assert rows.count("x (") == count - 1
    assert ("same results" if gpu_machine == REAL_GPU else "not a GPU's figures") in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"), [([], "finds no GPU"), (["--rounds", "0"], "whole number from 1 to 100")]
)
def test_what_cannot_run_is_refused(tmp_path, options, cause):
    result = bench(CPU, tmp_path, *options)

    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


def measured(seconds, last_result=1.0, workload=SWEEPS[0]):
    by_way = dict(zip(WAYS, seconds, strict=False))
    warm_up = [(workload, way, 99.0, [1.0]) for way in by_way]
    timed = [(workload, way, each, [last_result]) for way, each in by_way.items()]
    return report.Measured("card", True, warm_up + timed)


@pytest.mark.parametrize(
    ("workload", "seconds", "verdicts"),
    [
        (SWEEPS[0], (4, 2, 2, 1), ["2.00x", "1.00x", "0.50x"]),
        (SWEEPS[0], (3, 2, 1, 4), ["1.50x, misses 1.7x", "0.50x, misses 0.95x", "2.00x"]),
        (GRAPHED, (2, 1, 1, 2, 15), ["2.00x, misses 3x", "1.00x", "2.00x", "15.00x, misses 16x"]),
    ],
)
def test_the_table_judges_the_timed_rounds(workload, seconds, verdicts):
    rows = report.render(measured(seconds, workload=workload), judge=True).splitlines()[4:-2]

    assert [re.sub(r" \(.*\)", "", row.rstrip().split("  ")[-1].strip()) for row in rows] == verdicts


@pytest.mark.parametrize("result", [1.1, float("nan")])
def test_different_results_are_reported(result):
    assert f"differed: {SWEEPS[0]}" in report.render(measured((1, 1, 1), result), judge=True)
