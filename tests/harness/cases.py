"""Reads the small notebooks in ../cases. The format is described in ../README.md."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import IPython

from harness.machines import CPU, Machine, any_gpu, stand_in

FOLDER = Path(__file__).resolve().parents[1] / "cases"
_HEADER = re.compile(r"# %%(?: task\b(?P<options>.*?))?(?: !! (?P<error>.*))?$")
_SETTINGS = {"asserts", "config", "gpus", "any-gpu", "no-gpu", "fresh", "python", "ipython"}


@dataclass
class CaseCell:
    options: str | None  # None for a plain cell
    error: str | None
    lines: list[str] = field(default_factory=list)

    @property
    def body(self) -> str:
        return "\n".join(self.lines)

    def source(self, more_options: str = "") -> str:
        return self.body if self.options is None else f"%%gputask{self.options}{more_options}\n{self.body}"


@dataclass
class Case:
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    cells: list[CaseCell] = field(default_factory=list)

    @property
    def can_be_written(self) -> bool:
        """In these releases of Python and IPython."""
        present = {"python": sys.version_info, "ipython": IPython.version_info}
        return all(present[key] >= tuple(map(int, self.settings.get(key, "0").split("."))) for key in present)

    @property
    def machines(self) -> list[Machine]:
        if "gpus" not in self.settings:
            return [CPU]
        gpus = self.settings["gpus"]
        return any_gpu(gpus) if "any-gpu" in self.settings else [stand_in(gpus)]


def read_cases(path: Path) -> list[Case]:
    cases: list[Case] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith("#### "):
            cases.append(Case(line.removeprefix("#### ").strip()))
        elif line.startswith("#: "):
            key, _, value = line.removeprefix("#: ").partition(" ")
            if key not in _SETTINGS:
                raise ValueError(f"{path.name}: unknown setting {key!r} in case {cases[-1].name}")
            cases[-1].settings[key] = value
        elif header := _HEADER.match(line):
            cases[-1].cells.append(CaseCell(header["options"], header["error"]))
        elif cases:
            cases[-1].cells[-1].lines.append(line)
    return [case for case in cases if case.can_be_written]


def run_all(kernel, sources):
    cells = [kernel.send(source) for source in sources]
    return [kernel.wait(cell, seconds=120) for cell in cells]


def run_case(kernel, case, more_options=""):
    if "config" in case.settings:
        kernel.run(f"%config GPUCells.{case.settings['config']}")
    return run_all(kernel, [*(cell.source(more_options) for cell in case.cells), "%gpuwait"])[:-1]


def visible(cell):
    """What must not depend on gpucells: the prints, and the text and mime types of each display."""
    displays = [(bundle.get("text/plain"), sorted(bundle)) for bundle in cell.displays]
    return [re.sub(r"0x[0-9a-f]{6,}", "0x", text) for text in (cell.stdout, repr(displays))]


def judge(case, shown, machine, kernels):
    for cell, ours in zip(case.cells, shown, strict=True):
        if cell.error is None:
            assert not ours.error, f"{ours.source}\n{ours.traceback}"
        else:
            assert ours.error, f"{ours.source}\nshould have raised {cell.error}"
            assert re.search(cell.error, ours.error, re.S), ours.source

    if "asserts" not in case.settings:
        with kernels.lend(machine, fresh="fresh" in case.settings, plain=True) as kernel:
            expected = run_all(kernel, [cell.body for cell in case.cells])
        for ours, plain in zip(shown, expected, strict=True):
            assert visible(ours) == visible(plain), f"{ours.source}\n{plain.error}"
