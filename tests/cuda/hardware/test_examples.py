"""The example notebooks, with their tasks overlapping, print what is stored in them."""

import importlib.util
import subprocess
from pathlib import Path

import nbformat
import pytest
from harness.machines import CPU, IN_GPU_CHECK, REAL_GPU, on
from harness.projects import COMMAND

EXAMPLES = Path(__file__).resolve().parents[3] / "example_notebooks"


def printed(path):
    outputs = [each for cell in nbformat.read(path, 4).cells for each in cell.get("outputs", [])]
    return "".join(each.text for each in outputs if each.get("name") == "stdout")


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["matplotlib", "sklearn"])), reason="needs gpucells[examples]"
)
@pytest.mark.parametrize("name", ["quick_start", "torch_cupy_pipeline", "graphed_sweep"])
@pytest.mark.parametrize("machine", on(REAL_GPU, *[CPU] * IN_GPU_CHECK))  # else nbval has the CPU's turn
def test_example(machine, name, tmp_path):
    machine.require()
    source, saved = EXAMPLES / f"{name}.ipynb", tmp_path / "out.ipynb"
    env = machine.environment(tmp_path)
    result = subprocess.run([*COMMAND, source, "-o", saved], env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr + result.stdout
    assert ("cuda:0" in result.stdout) == (machine == REAL_GPU), result.stdout
    assert printed(saved) == printed(source) != ""
