"""A Jupyter server on loopback that keeps all of its files in one folder and looks nothing up."""

import contextlib
import hashlib
import json
import secrets
import shutil
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
from harness.gates import Gates
from harness.kernel import PATIENCE
from harness.machines import CPU, Machine, stand_in

TWO_GPUS = stand_in("16384,16384")
MIG = stand_in("1g.5gb+2g.10gb+3g.20gb")

_CONFIG = {
    "ServerApp": {
        "ip": "127.0.0.1",
        "port": 0,
        "allow_root": True,
        "terminals_enabled": False,
    },
    "LanguageServerManager": {"autodetect": False},
    "LabApp": {
        "open_browser": False,
        "expose_app_in_browser": True,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    },
    "JupyterNotebookApp": {"expose_app_in_browser": True},
}
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    "extensionmanager-extension/plugin": {"enabled": False},
}


class Server:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpucells-"))
        self.notebooks = self.folder / "notebooks"
        self.gates = Gates(self.folder)
        self.token = secrets.token_hex(16)
        self.notebooks.mkdir()
        _write(self.folder / "config/jupyter_server_config.json", json.dumps(_CONFIG))
        _write(self.folder / "config/labconfig/page_config.json", json.dumps({"buildCheck": False}))
        _write(self.folder / "ipython/profile_default/startup/probes.py", "from probe import *\n")
        self._reset_settings()
        for machine in CPU, TWO_GPUS, MIG:
            self.kernel_for(machine)
        env = self.environment(CPU) | {"JUPYTER_TOKEN": self.token}
        del env["CUDA_VISIBLE_DEVICES"]  # each kernel's specification decides
        with open(self.folder / "log", "w") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", "jupyterlab"], cwd=self.notebooks, env=env, stdout=log, stderr=log
            )
        try:
            self.url = f"http://127.0.0.1:{self._port()}"
        except BaseException:
            self.close()
            raise

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def environment(self, machine: Machine) -> dict[str, str]:
        inherited = machine.environment(self.folder).items()
        # JUPYTER_PATH can put another build of the extension before the one that is installed.
        kept = {
            key: value for key, value in inherited if key == "JUPYTER_PATH" or not key.startswith("JUPYTER")
        }
        return kept | {
            "JUPYTER_CONFIG_DIR": str(self.folder / "config"),
            "JUPYTER_DATA_DIR": str(self.folder / "data"),
            "JUPYTER_RUNTIME_DIR": str(self.folder / "runtime"),
        }

    def kernel_for(self, machine: Machine) -> dict[str, str]:
        """Offer a kernel on this machine, and return what a notebook's metadata says to ask for it."""
        name = f"{machine.name}-{hashlib.sha256(repr(machine).encode()).hexdigest()[:8]}"
        env = machine.environment(self.folder)
        shown = {"display_name": "Python 3", "language": "python"}
        spec = {
            "argv": [
                *machine.launcher,
                sys.executable,
                "-m",
                "ipykernel_launcher",
                "-f",
                "{connection_file}",
            ],
            "env": {key: env[key] for key in env if key.startswith(("NOGPU_", "CUDA_VISIBLE_"))},
        }
        _write(self.folder / "data/kernels" / name / "kernel.json", json.dumps(spec | shown))
        return {"name": name, **shown}

    def reset(self) -> None:
        """Undo what a test did."""
        self.gates.open_all()
        for kind in "sessions", "kernels":
            for running in json.loads(self._call("GET", kind)):
                self._call("DELETE", f"{kind}/{running['id']}")
        self.gates.forget()
        self._reset_settings()
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        for notebook in self.notebooks.glob("*.ipynb"):
            notebook.unlink()

    def close(self) -> None:
        if self._process.poll() is None:
            # Kernels have process groups of their own, so they are ended one by one.
            family = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    survivor.kill()
            psutil.wait_procs(family, timeout=10)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _reset_settings(self) -> None:
        lab = self.folder / "config/lab"
        shutil.rmtree(lab, ignore_errors=True)  # the theme and the workspace too
        for plugin, values in _SETTINGS.items():
            _write(lab / f"user-settings/@jupyterlab/{plugin}.jupyterlab-settings", json.dumps(values))

    def _port(self) -> int:
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                return json.loads((self.folder / f"runtime/jpserver-{self._process.pid}.json").read_text())[
                    "port"
                ]
            time.sleep(0.05)
        raise RuntimeError(f"JupyterLab did not start:\n{self.log}")

    def _call(self, method: str, path: str) -> bytes:
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", headers=headers, method=method)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=PATIENCE) as response:
            return response.read()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
