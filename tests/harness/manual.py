"""Reads the manual: its code, the output that it shows, and its links.

A `text` block is output of the `python` block above it. A comment on the line before a block tells more:

    <!-- test: on a GPU -->, <!-- test: on a MIG slice -->   it runs on the stand-in driver
    <!-- test: not run, REASON -->                           it is only compiled
    <!-- test: from the cell before -->                      this output is that of the last block but one
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CPU, GPU, MIG, NOT_RUN = "on the CPU", "on a GPU", "on a MIG slice", "not run"

_FENCE = re.compile(r"^(?:<!-- test: ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.M | re.S)
_LANGUAGES = "python", "text", "sh", "toml", "yaml", "pycon"  # the last is a transcript, and is not run
_TIME = re.compile(r"\d+(\.\d+)? s\b")


@dataclass
class Block:
    source: str
    place: str
    line: int
    section: int
    shown: list[tuple["Block", str]] = field(
        default_factory=list
    )  # what follows it, and whose output that is


def blocks(page: Path) -> list[Block]:
    text, found = page.read_text(), []
    for fence in _FENCE.finditer(text):
        mark, language, body = fence.groups()
        line = text.count("\n", 0, fence.start(3)) + 1
        assert language in _LANGUAGES, f"{page.name}:{line}: which language?"
        if language == "python":
            section = text.count("\n##", 0, fence.start())
            found.append(Block(body, (mark or CPU).partition(",")[0], line, section))
            assert found[-1].place in (CPU, GPU, MIG, NOT_RUN), f"{page.name}:{line}: {mark}"
        elif language == "text" and found:
            found[-1].shown.append((found[-2 if mark == "from the cell before" else -1], body))
    return found


def blocks_for(page: Path, place: str) -> list[Block]:
    return [block for block in blocks(page) if block.place == place]


def description(page: Path) -> str:
    """All of the page's `[[calls]]`, as one file."""
    fences = _FENCE.findall(page.read_text())
    return "\n".join(body for _, language, body in fences if language == "toml" and "[[calls]]" in body)


def is_shown(sample: str, output: str) -> bool:
    """Times and line breaks aside. A line of `...` in the sample stands for any text."""
    parts = re.split(r"^\.\.\.$", sample, flags=re.M)
    return bool(re.fullmatch(".*".join(re.escape(_plain(part)) for part in parts), _plain(output)))


def _plain(text: str) -> str:
    text = re.sub(r" \(as of [^)]*\)", "", text)
    text = re.sub(r"^For [\d.]+ s .*", "", text, flags=re.M)  # what %gpuwhy adds on a busy machine
    return " ".join(_TIME.sub("0 s", text).split())


def prose(page: Path) -> str:
    return _FENCE.sub("", page.read_text())


def links(page: Path) -> list[str]:
    """Those within the repository."""
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
