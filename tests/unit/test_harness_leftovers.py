"""The check at the end of the suite finds what its own run left, and only that."""

import os
import subprocess
import sys
import time

import pytest
from harness.leftovers import Leftovers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_only_this_runs_process_and_file_are_blamed(tmp_path):
    leftovers = Leftovers(folder=tmp_path)
    holding = "import sys; file = open(sys.argv[1], 'w'); print(flush=True); sys.stdin.read()"

    def start(name, environment):
        command = [sys.executable, "-c", holding, tmp_path / name]
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    with start("theirs", os.environ) as theirs:
        theirs.stdout.readline()
        with start("ours", os.environ | leftovers.environment) as ours:
            while not leftovers.files:
                time.sleep(0.01)
            file, process = leftovers.close(seconds=0)
            assert file == str(tmp_path / "ours") and process.startswith(f"process {ours.pid}:")
        (tmp_path / "ours").unlink()
        assert leftovers.close(seconds=0) == []
