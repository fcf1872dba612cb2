"""The CUDA tests mean something only if the stand-in driver punishes a missing event or hold."""

import os
import subprocess
import sys

import pytest
from harness.machines import NOGPU, stand_in


@pytest.mark.slow
def test_the_stand_in_passes_its_own_checks(tmp_path):
    machine = stand_in("4096,4096,1g.5gb+-+2g.10gb+3g.20gb")
    machine.require()
    env = machine.environment(tmp_path) | {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    isolated = ["-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--rootdir", NOGPU]
    command = [*machine.launcher, sys.executable, "-m", "pytest", "-q", *isolated, NOGPU / "checks.py"]

    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    assert result.returncode == 0, result.stdout + result.stderr
