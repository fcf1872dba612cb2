"""A notebook in a folder, and a command that runs it."""

import signal
import subprocess
import sys
import time

import nbformat
from nbformat import v4

from harness.gates import Gates
from harness.machines import CPU

LOAD = "%load_ext gpucells\nfrom probe import *"
COMMAND = [sys.executable, "-m", "gpucells", "run"]


def tagged(tag, source):
    return v4.new_code_cell(source, metadata={"tags": [tag]})


def notebook_of(*cells, **metadata):
    cells = [v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    return v4.new_notebook(cells=cells, metadata=metadata)


def shown(cell):
    return [each.get("text") or each.get("ename") or each.data.get("text/plain") for each in cell.outputs]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.source, self.out = folder / "données" / "in.ipynb", folder / "out.ipynb"
        self.source.parent.mkdir()
        self.gates = Gates(folder)
        self.env = CPU.environment(folder)
        self.process = None

    def write(self, *cells, **metadata):
        nbformat.write(notebook_of(*cells, **metadata), self.source)

    def start(self, *options, command=COMMAND):
        self.process = subprocess.Popen(
            [*command, "données/in.ipynb", *options],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
        )

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=120)
        return self.process.returncode

    def run(self, *options, **how):
        self.start(*options, **how)
        return self.finish()

    def until_reached(self, *names):
        deadline = time.monotonic() + 90
        while not all(map(self.gates.reached, names)):
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)

    def saved(self):
        notebook = nbformat.read(self.out, nbformat.NO_CONVERT)
        nbformat.validate(notebook)
        return notebook

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.finish()
