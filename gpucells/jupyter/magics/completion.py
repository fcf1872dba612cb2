"""Tab completion of options and task names."""

from __future__ import annotations

import re
from typing import Any

from gpucells.core.runtime import Runtime
from gpucells.jupyter import compat
from gpucells.jupyter.magics import options
from gpucells.model.spec import BACKENDS
from gpucells.patching.patches import Patches

_MAGIC_LINE = re.compile(r"\s*%%?(gpu\w+)\s+(.*)")


def complete_magics(shell: Any, runtime: Runtime, patches: Patches) -> None:
    def candidates(magic: str, before: list[str], word: str) -> list[str]:
        if word.startswith("-"):
            return options.BY_MAGIC[magic].flags
        if before[-1:] == ["--priority"]:
            return list(options.PRIORITIES)
        if before[-1:] == ["--backend"]:
            return list(BACKENDS)
        if magic != "gputask" or before[-1:] == ["--after"]:
            return [name for name in runtime.names() if not name.startswith("[")]
        return []

    def match(text: str) -> tuple[str, list[str]]:
        line = _MAGIC_LINE.fullmatch(text)
        if line is None or line[1] not in options.BY_MAGIC:
            return "", []
        *before, word = re.split(r"\s+", line[2])
        word = word.rpartition(",")[2]
        return word, [each for each in candidates(line[1], before, word) if each.startswith(word)]

    compat.add_matcher(shell.Completer, match, patches)
