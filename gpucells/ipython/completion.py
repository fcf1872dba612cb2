"""Tab completion of options and task names."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher

from gpucells.ipython import options
from gpucells.model.patches import Patches
from gpucells.model.spec import BACKENDS
from gpucells.runtime.core import Runtime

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

    @context_matcher(priority=100)  # type: ignore[untyped-decorator]
    def gpucells_matcher(context: CompletionContext) -> dict[str, Any]:
        line = _MAGIC_LINE.fullmatch(context.text_until_cursor)
        if line is None or line[1] not in options.BY_MAGIC:
            return {"completions": []}
        *before, word = re.split(r"\s+", line[2])
        word = word.rpartition(",")[2]
        found = [
            SimpleCompletion(each) for each in candidates(line[1], before, word) if each.startswith(word)
        ]
        return {"completions": found, "suppress": bool(found), "matched_fragment": word}

    matchers = shell.Completer.custom_matchers
    matchers.append(gpucells_matcher)
    patches.on_undo(lambda: matchers.remove(gpucells_matcher))
