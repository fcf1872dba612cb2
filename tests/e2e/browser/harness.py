"""What a test does in the browser."""

import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import nbformat
from harness.kernel import PATIENCE
from harness.machines import CPU, Machine
from harness.outputs import OutputArea
from playwright.sync_api import Locator, Page

from browser.harness_server import MIG, TWO_GPUS, Server

__all__ = ["CPU", "MIG", "TWO_GPUS", "FrontEnd", "Notebook"]

_PANEL = "[...window.jupyterapp.shell.widgets('main')].find(widget => widget.context?.path === path)"


class FrontEnd:
    """One browser tab, showing JupyterLab or, with `notebook7`, Notebook 7."""

    def __init__(self, server: Server, page: Page, *, notebook7: bool = False) -> None:
        self.server, self.page, self.gates = server, page, server.gates
        self.errors: list[str] = []  # uncaught exceptions, and what the page logged as an error
        self._route = "notebooks" if notebook7 else "lab/tree"
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.on("console", lambda line: self.errors.append(line.text) if line.type == "error" else None)

    def open(self, *cells: str, machine: Machine = CPU, name: str = "test.ipynb") -> "Notebook":
        """Open a new notebook of these code cells, less their indent, and wait for its kernel.

        JupyterLab opens a second notebook beside the first.
        """
        machine.require()
        content = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell).strip("\n")) for cell in cells],
            metadata={"kernelspec": self.server.kernel_for(machine)},
        )
        nbformat.write(content, self.server.notebooks / name)
        if "/lab" in self.page.url:
            self.page.evaluate("() => window.jupyterapp.serviceManager.kernelspecs.refreshSpecs()")
            self.command("docmanager:open", path=name)
        else:
            self.page.goto(f"{self.server.url}/{self._route}/{name}?token={self.server.token}")
        notebook = Notebook(self, name, machine)
        notebook.until_connected()
        return notebook

    def command(self, command: str, **arguments) -> None:
        """Run a command of the application, and wait for it."""
        script = "async ([id, args]) => { await window.jupyterapp.commands.execute(id, args); }"
        self.page.evaluate(script, [command, arguments])

    def theme(self, name: str) -> None:
        """Switch to "Dark" or "Light"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshot(self, path: str | Path) -> None:
        self.page.screenshot(path=path, animations="disabled")

    def until(self, condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                story = "\n".join([*self.errors[-10:], self.server.log[-2000:]])
                raise TimeoutError(f"waited {seconds:g} s for {what}\n{story}")
            self.page.wait_for_timeout(50)

    def until_reached(self, gate: str = "gate") -> None:
        self.until(lambda: self.gates.reached(gate), f"a cell to reach gate {gate!r}")


class Notebook:
    def __init__(self, front_end: FrontEnd, name: str, machine: Machine) -> None:
        self._front_end, self._page, self._name, self._machine = front_end, front_end.page, name, machine
        self.path = front_end.server.notebooks / name

    def evaluate(self, script: str):
        """The value of a JavaScript expression, in which `panel` is this notebook's NotebookPanel."""
        return self._page.evaluate(f"path => {{ const panel = {_PANEL}; return ({script}); }}", self._name)

    def activate(self) -> None:
        self.evaluate("window.jupyterapp.shell.activateById(panel.id)")
        self._front_end.until(
            lambda: self.evaluate("window.jupyterapp.shell.currentWidget === panel"), "focus"
        )

    def select(self, index: int) -> None:
        self.activate()
        self.evaluate(f"panel.content.activeCellIndex = {index}, panel.content.deselectAll()")

    def run_all(self) -> None:
        """Press Run All and return at once."""
        self.activate()
        self.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")

    def run(self, index: int) -> None:
        """Run one cell and return at once."""
        self.select(index)
        self.evaluate("void window.jupyterapp.commands.execute('notebook:run-cell')")

    def cell(self, index: int) -> Locator:
        """The cell on the page. JupyterLab may leave one that is out of view undrawn."""
        cells = f"[id='{self.evaluate('panel.id')}'] .jp-Cell"
        return self._page.locator(f"{cells}[data-windowed-list-index='{index}']")

    def output(self, index: int) -> OutputArea:
        """The cell's outputs, as they would be saved."""
        outputs = self.evaluate(f"panel.content.model.cells.get({index}).outputs.toJSON()")
        for output in outputs:
            if "text" in output:
                output["text"] = "".join(output["text"])
        return OutputArea([nbformat.from_dict(output) for output in outputs])

    def until_shown(self, index: int, text: str) -> None:
        try:
            self._front_end.until(lambda: text in self.output(index).text, f"{text!r} in cell {index}")
        except TimeoutError as error:
            count = self.evaluate("panel.content.model.cells.length")
            error.add_note("\n".join(f"cell {i} shows {self.output(i).text[:300]!r}" for i in range(count)))
            raise

    def until_answered(self, index: int) -> None:
        """Wait for the cell's number. A task may still be running afterwards."""
        count = f"panel.content.model.cells.get({index}).executionCount"
        self._front_end.until(lambda: self.evaluate(count), f"cell {index} to be answered")

    def until_connected(self) -> None:
        """This also holds while the kernel is busy."""
        kernel = f"window.jupyterapp && {_PANEL}?.sessionContext.session?.kernel"
        self._page.wait_for_function(f"path => ({kernel})?.connectionStatus === 'connected'", arg=self._name)
        self.evaluate("Promise.all([window.jupyterapp.restored, panel.context.ready]).then(() => {})")
        self._page.wait_for_selector("#jupyterlab-splash", state="detached")

    def restart(self) -> None:
        self.evaluate("panel.sessionContext.restartKernel()")
        self.until_connected()

    def reload(self) -> None:
        """Reload the page. What was not saved is lost."""
        self._page.reload()
        self.until_connected()

    def save(self) -> Path:
        self.evaluate("panel.context.save()")
        return self.path

    def check_with_nbval(self) -> None:
        """Save, and require strict nbval to pass. It runs one cell at a time, so `meet` does not wait."""
        self._front_end.gates.open_all()
        env = self._front_end.server.environment(self._machine) | {"PROBE_SEQUENTIAL": "1"}
        nbval = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", self.save()]
        result = subprocess.run(
            [*self._machine.launcher, *nbval], cwd=self.path.parent, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
