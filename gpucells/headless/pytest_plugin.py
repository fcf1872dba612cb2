"""`pytest --nbval --gpucells`. Every pytest run loads this module, so it imports the rest only on request."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpucells").addoption(
        "--gpucells",
        action="store_true",
        help="With --nbval or --nbval-lax: let a notebook's tasks overlap, as they do in JupyterLab.",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Any later, and pytest would already have rejected --nbval as an unknown argument."""
    options = early_config.known_args_namespace
    if options.gpucells and not hasattr(options, "nbval"):
        raise pytest.UsageError(
            "--gpucells needs nbval, which is not installed or is turned off. Run `pip install nbval`."
        )


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("gpucells"):
        return
    if not (config.getoption("nbval", False) or config.getoption("nbval_lax", False)):
        raise pytest.UsageError("--gpucells changes how nbval runs notebooks. Add --nbval or --nbval-lax.")
    config.pluginmanager.import_plugin("gpucells.headless.nbval_hooks")
