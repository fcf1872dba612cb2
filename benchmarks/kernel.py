"""A real kernel, driven as JupyterLab drives it."""

import ast
import contextlib
import os
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

STAND_IN = Path(__file__).resolve().parents[1] / "tests" / "nogpu" / "run"
FREE_THREADED = Path(sys.prefix, "ends", "threaded", "bin", "python")  # which `make bench` installs
_PATIENCE = 600  # seconds


class Kernel:
    def __init__(self, manager: KernelManager, folder: Path) -> None:
        self.folder = folder
        self._client = manager.client()
        self._client.context.setsockopt(zmq.RCVHWM, 0)
        self._client.start_channels(hb=False)
        self._client.wait_for_ready(_PATIENCE)
        self.close = self._client.stop_channels

    def run(self, *cells: str) -> float:
        """Run each once the one before has answered, and return the seconds that all took."""
        codes = [textwrap.dedent(cell).strip() for cell in cells]
        began = time.perf_counter()
        for code in codes:
            self._execute(code, {})
        return time.perf_counter() - began

    def value(self, expression: str) -> Any:
        """Once every task has succeeded."""
        answer = self._execute("", {"it": f"repr(({expression}))"})["user_expressions"]["it"]
        if answer["status"] != "ok":
            raise RuntimeError(f"{expression}: {answer['ename']}: {answer['evalue']}")
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def _execute(self, code: str, expressions: dict[str, str]) -> dict[str, Any]:
        client = self._client
        client.session.metadata = {"cellId": uuid.uuid4().hex}
        request = client.execute(code, user_expressions=expressions, allow_stdin=True)
        while True:
            message = client.get_iopub_msg(timeout=_PATIENCE)
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and message["content"].get("execution_state") == "idle":
                break
        while (reply := client.get_shell_msg(timeout=_PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        if (content := reply["content"])["status"] != "ok":
            raise RuntimeError(f"{code}\n{content['ename']}: {content['evalue']}")
        return content


@contextlib.contextmanager
def kernel(*cells: str, stand_in: bool = False, threads: int = 1, has_gil: bool = True) -> Iterator[Kernel]:
    """On the CPU, or on the stand-in driver. `threads` is how many each operator gets."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"IPYTHONDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
        env["OMP_NUM_THREADS"] = str(threads)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=ERROR"]
        if not has_gil:
            argv[0], env["PYTHON_GIL"] = str(FREE_THREADED), "0"
        if stand_in:
            del env["CUDA_VISIBLE_DEVICES"]
            argv = [sys.executable, str(STAND_IN), *argv]
        manager = KernelManager(ip="127.0.0.1", connection_file=f"{folder}/kernel.json")
        manager._kernel_spec = KernelSpec(argv=argv, language="python", display_name="benchmark")
        manager.start_kernel(cwd=folder, env=env)
        try:
            with contextlib.closing(Kernel(manager, Path(folder))) as started:
                started.run(*cells)
                yield started
        finally:
            manager.shutdown_kernel()
