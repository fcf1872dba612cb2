"""What users get from a wheel, an sdist and an editable install, with and without Node.js."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from harness.outputs import without_colour

from gpucells import __version__

ROOT = Path(__file__).resolve().parents[2]
SOURCES = (
    "pyproject.toml",
    "hatch_build.py",
    "README.md",
    "LICENSE",
    ".gitignore",
    "gpucells",
    "labextension",
)
LEFT_OUT = "the JupyterLab extension is left out"
LISTED = f"gpucells v{__version__} enabled OK (python, gpucells)"

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]


def run(*command, cwd, **env):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return " ".join(without_colour(result.stdout).split())


def build(source, *kinds, **env):
    """The wheel, and what the build said. With no `kinds`, the wheel is made from the sdist."""
    shutil.rmtree(source / "dist", ignore_errors=True)
    said = run(sys.executable, "-m", "build", "--no-isolation", *kinds, cwd=source, **env)
    return next((source / "dist").glob("*.whl")), said


def bundle_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if "/labextensions/" in name)


def copy(source, folder, *ignored):
    leave = shutil.ignore_patterns("node_modules", "__pycache__", *ignored)
    for name in SOURCES:
        if (source / name).is_dir():
            shutil.copytree(source / name, folder / name, ignore=leave)
        else:
            shutil.copy(source / name, folder)
    (folder / "labextension/node_modules").symlink_to(ROOT / "labextension/node_modules")
    return folder


def path_with(folder, **scripts):
    """A PATH that holds only these shell scripts."""
    (folder / "path").mkdir()
    for name, script in scripts.items():
        (folder / "path" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "path" / name).chmod(0o755)
    return str(folder / "path")


class Environment:
    """A new virtual environment. It borrows this one's libraries, but neither gpucells nor its extension."""

    def __init__(self, folder):
        self._folder = folder
        venv.create(folder, symlinks=True)
        (libraries,) = folder.glob("lib/*/site-packages")
        (libraries / "zz_borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def python(self, *arguments, **env):
        private = {f"JUPYTER_{kind}_DIR": str(self._folder / kind) for kind in ("CONFIG", "DATA")}
        env = private | {"JUPYTER_PATH": "", "PYTHONPATH": ""} | env
        return run(self._folder / "bin/python", *arguments, cwd=self._folder, **env)

    def install(self, *what, **env):
        alone = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
        return self.python("-m", "pip", "install", "-v", "--disable-pip-version-check", *alone, *what, **env)

    def extensions(self):
        return self.python("-m", "jupyterlab.labextensions", "list")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A new checkout, after one build with Node.js."""
    packages = [sys.executable, ROOT / "hatch_build.py", "--packages-only"]
    result = subprocess.run(packages, capture_output=True, text=True)
    if result.returncode:
        (pytest.fail if os.getenv("CI") else pytest.skip)(result.stderr)
    source = copy(ROOT, tmp_path_factory.mktemp("built"), "dist", "lib")
    _, said = build(source, "--wheel")
    assert LEFT_OUT not in said
    return source


@pytest.fixture
def checkout(built, tmp_path):
    """Sources with a bundle that is up to date."""
    return copy(built, tmp_path)


def edit_the_extension(source):
    with open(source / "labextension/src/index.ts", "a") as file:
        file.write("\nconsole.log('an edit since the last build');\n")


def test_the_wheel_installs_an_extension_that_jupyterlab_accepts(built, environment):
    assert "gpucells v" not in environment.extensions()

    environment.install(*(built / "dist").glob("*.whl"))

    assert LISTED in environment.extensions()
    assert f"(extension {__version__})" in environment.python("-m", "gpucells", "doctor")


def test_an_editable_install_has_the_extension(checkout, environment):
    environment.install("--editable", checkout)

    assert LISTED in environment.extensions()


def test_the_sdist_carries_the_bundle_to_a_machine_without_node(checkout):
    wheel, said = build(checkout, PATH=path_with(checkout))

    assert LEFT_OUT not in said
    assert b"remoteEntry" in bundle_in(wheel)


def test_without_node_the_install_succeeds_and_says_what_is_missing(tmp_path, environment):
    source = copy(ROOT, tmp_path, "dist", "lib")

    said = environment.install(source, PATH=path_with(tmp_path))

    assert f"{LEFT_OUT}: building it needs Node.js 20.19+ or 22.12+ and npm, and node was not found" in said
    assert "gpucells v" not in environment.extensions()
    report = environment.python("-m", "gpucells", "doctor")
    assert "The JupyterLab extension is not installed" in report
    assert "Fix: Building it needs Node.js 20.19+ or 22.12+" in report


def test_a_stale_bundle_is_built_again(checkout):
    edit_the_extension(checkout)

    wheel, _ = build(checkout, "--wheel")

    assert b"an edit since the last build" in bundle_in(wheel)


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({"node": "echo v20.18.3", "npm": "true"}, "node is v20.18.3"),
        ({"node": "echo v22.11.0", "npm": "true"}, "node is v22.11.0"),
        ({"node": "exit 1", "npm": "true"}, "node is not working"),
        ({"node": "echo v22.12.0"}, "npm was not found"),
        ({"node": "echo v22.12.0", "npm": "exit 1"}, "`npm run build` failed"),
    ],
)
def test_a_stale_bundle_that_cannot_be_built_again_is_left_out(checkout, tools, cause):
    edit_the_extension(checkout)

    wheel, said = build(checkout, "--wheel", PATH=path_with(checkout, **tools))

    assert LEFT_OUT in said
    assert cause in said
    assert bundle_in(wheel) == b""


def test_the_lock_file_pins_hashes_and_names_no_registry():
    packages = json.loads((ROOT / "labextension/package-lock.json").read_text())["packages"]
    del packages[""]  # the extension itself

    assert packages
    assert [name for name, entry in packages.items() if "resolved" in entry or "integrity" not in entry] == []
