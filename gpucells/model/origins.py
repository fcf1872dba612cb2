"""Whose code something is: the user's own, or that of Python or an installed package."""

from __future__ import annotations

import os

from gpucells.model import modules


def is_own_file(path: str) -> bool:
    return os.path.isabs(path) and not modules.is_installed(path)


def is_own_module(module: object) -> bool:
    return modules.own_file(module) is not None
