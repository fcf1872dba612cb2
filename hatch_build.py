"""Builds the JupyterLab extension for the wheel and the sdist.

Run as a script, it builds the extension and puts it into the running Python's environment.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

ROOT = Path(__file__).resolve().parent
SOURCE = ROOT / "labextension"
BUNDLE = SOURCE / "dist"
BUILT_FROM = BUNDLE / "sources.sha256"
INSTALLED_FROM = SOURCE / "node_modules" / ".manifests.sha256"
DESTINATION = "share/jupyter/labextensions/gpucells"

MANIFESTS = ("package.json", "package-lock.json")
SOURCES = (*MANIFESTS, "tsconfig.json", "src/**/*", "style/**/*", "schema/**/*")
NEEDS_NODE = "building it needs Node.js 20.19+ or 22.12+ and npm"  # the bundler's requirement


class CannotBuild(Exception):
    pass


class LabExtensionHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            build(self.metadata.version)
        except CannotBuild as error:
            self.app.display_warning(
                f"gpucells: the JupyterLab extension is left out: {error}. Everything else works, "
                "%gpudash included. To get cell badges and the sidebar, fix that and install again."
            )
            return
        if self.target_name == "sdist":  # so that installing from it needs no Node.js
            build_data["force_include"][str(BUNDLE)] = BUNDLE.relative_to(ROOT).as_posix()
        else:
            build_data["shared_data"][str(BUNDLE)] = DESTINATION


def build(version: str) -> None:
    """Leave a bundle that was made from the present sources, or raise."""
    digest = _digest(SOURCES, version)
    if _holds(BUILT_FROM, digest):
        return
    install_packages()
    for folder in BUNDLE, SOURCE / "lib":  # tsc keeps the output of deleted sources
        shutil.rmtree(folder, ignore_errors=True)
    _npm("run", "build")
    # package.json holds a placeholder, so that the version is written down once.
    manifest = BUNDLE / "package.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"version": version}, indent=2))
    (BUNDLE / "install.json").write_text(json.dumps({"packageManager": "python", "packageName": "gpucells"}))
    BUILT_FROM.write_text(digest)


def install_packages() -> None:
    require_node()
    digest = _digest(MANIFESTS)
    if not _holds(INSTALLED_FROM, digest):
        _npm("ci", "--include=dev")
        INSTALLED_FROM.write_text(digest)


def require_node() -> None:
    node = shutil.which("node")
    if node is None:
        raise CannotBuild(f"{NEEDS_NODE}, and node was not found")
    answer = subprocess.run([node, "--version"], capture_output=True, text=True).stdout.strip()
    found = tuple(int(number) for number in re.findall(r"\d+", answer)[:2])
    if not ((20, 19) <= found < (21, 0) or found >= (22, 12)):
        raise CannotBuild(f"{NEEDS_NODE}, and node is {answer or 'not working'}")
    if shutil.which("npm") is None:
        raise CannotBuild(f"{NEEDS_NODE}, and npm was not found")


def _npm(*arguments: str) -> None:
    if subprocess.run([shutil.which("npm") or "npm", *arguments], cwd=SOURCE).returncode:
        raise CannotBuild(f"`npm {' '.join(arguments)}` failed in labextension/, as shown above")


def _digest(patterns: Iterable[str], version: str = "") -> str:
    digest = hashlib.sha256(version.encode())
    for path in sorted(path for pattern in patterns for path in SOURCE.glob(pattern) if path.is_file()):
        digest.update(b"\0".join([path.relative_to(SOURCE).as_posix().encode(), path.read_bytes(), b""]))
    return digest.hexdigest()


def _holds(stamp: Path, digest: str) -> bool:
    return stamp.exists() and stamp.read_text() == digest


def main(arguments: list[str]) -> None:
    try:
        if arguments == ["--packages-only"]:
            install_packages()
            return
        build(ProjectMetadata(str(ROOT), PluginManager()).version)
    except CannotBuild as error:
        sys.exit(f"gpucells: the JupyterLab extension was not built: {error}.")
    installed = Path(sys.prefix, DESTINATION)
    if not _holds(installed / BUILT_FROM.name, BUILT_FROM.read_text()):
        shutil.rmtree(installed, ignore_errors=True)
        shutil.copytree(BUNDLE, installed)


if __name__ == "__main__":
    main(sys.argv[1:])
