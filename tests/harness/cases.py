"""Reads the small notebooks in ../cases. The format is described in ../README.md."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from harness.machines import CPU, Machine, any_gpu, stand_in

_HEADER = re.compile(r"# %%(?: task\b(?P<options>.*?))?(?: !! (?P<error>.*))?$")
_SETTINGS = {"asserts", "config", "gpus", "any-gpu", "fresh"}


@dataclass
class CaseCell:
    options: str | None  # None for a plain cell
    error: str | None
    lines: list[str] = field(default_factory=list)

    @property
    def body(self) -> str:
        return "\n".join(self.lines)

    @property
    def source(self) -> str:
        return self.body if self.options is None else f"%%gputask{self.options}\n{self.body}"


@dataclass
class Case:
    name: str
    settings: dict[str, str] = field(default_factory=dict)
    cells: list[CaseCell] = field(default_factory=list)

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
    return cases
