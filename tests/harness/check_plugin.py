"""The pytest plugin of gpu_check.py: keeps the tests of a real GPU, and records each result at once."""

import json
import re

import pytest

from harness.machines import CPU, REAL_GPU, stand_in
from harness.outputs import without_colour

LONGEST_REASON = 360


def pytest_addoption(parser):
    parser.addoption("--results", help="the file that gets a JSON line for each event")
    parser.addoption("--rehearse", action="store_true", help="run the tests' twins that need no GPU")
    parser.addoption("--reused-kernels-only", action="store_true")


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: unused here, where one test has the GPU at a time")
    config.pluginmanager.register(Recorder(config))


def _twins(item, by_id):
    """The same test on the stand-in and on the CPU. With neither, it stays to be listed as skipped."""
    ids = [item.nodeid.replace(REAL_GPU.name, machine.name) for machine in (stand_in(), CPU)]
    return [by_id[each] for each in ids if each in by_id] or [item]


def _starts_a_kernel(item):
    return item.get_closest_marker("slow") or "fresh_gpu_kernel" in item.fixturenames


def _reason(report):
    if hasattr(report, "wasxfail"):
        return f"known fault: {report.wasxfail}"
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    text = re.sub(r"\s*-{4,}\s*|\s+", " ", without_colour(crash.message if crash else report.longreprtext))
    half = LONGEST_REASON // 2  # a cell's error may be at either end
    return text if len(text) <= LONGEST_REASON else f"{text[:half]} ... {text[-half:]}"


class Recorder:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        option, by_id = self._config.option, {item.nodeid: item for item in items}
        chosen = {item for item in items if REAL_GPU.name in item.name}
        if option.reused_kernels_only:
            chosen = {item for item in chosen if not _starts_a_kernel(item)}
        if option.rehearse:
            chosen = {twin for item in chosen for twin in _twins(item, by_id)}
        items[:] = [item for item in items if item in chosen]
        for item in items:
            self._record(item.nodeid, "not run")

    def pytest_collectreport(self, report):
        if not report.passed:
            self._record(report.nodeid, report.outcome, _reason(report))
            self._show(report)

    def pytest_runtest_logstart(self, nodeid):
        self._record(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self._record(report.nodeid, outcome, _reason(report), report.duration)
            self._show(report)
        else:
            self._record(report.nodeid, "passed" if report.when == "call" else None, "", report.duration)

    def _show(self, report):
        """pytest would wait until the end, which a part that is stopped does not reach."""
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\n{report.nodeid}\n{without_colour(report.longreprtext)[-4000:]}")

    def _record(self, test, outcome, reason="", seconds=0):
        with open(self._config.option.results, "a", encoding="utf-8") as file:
            print(json.dumps([test.removeprefix("tests/"), outcome, reason, seconds]), file=file)
