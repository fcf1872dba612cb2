"""Let cells share a tokenizer of transformers.

A call stores its padding, truncation and language in the tokenizer, and then encodes without the GIL. So
calls take turns, and so do saving a tokenizer and hashing it, for which datasets clears those settings.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches

# One for all, since a fork must wait for it: the child could never change a tokenizer that was in use.
_lock = forks.rlock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def lock_tokenizers(patches: Patches) -> None:
    def lock_calls(module: Any) -> None:
        for owner, name in table.TOKENIZER_CALLS.places():
            patches.wrap(owner, name, _in_turn_if_stateful)

    def lock_hashes(fingerprint: Any) -> None:
        dumps = fingerprint.dumps
        patches.set(fingerprint, "dumps", lambda *args, **kwargs: _in_turn(dumps, *args, **kwargs))

    patches.when_supported(table.TOKENIZER_CALLS, lock_calls)
    patches.when_supported(
        table.FAST_TOKENIZER_CALLS,
        lambda module: patches.wrap(module.TokenizersBackend, "_encode_plus", _in_turn),
    )
    patches.when_supported(table.TOKENIZER_HASHES, lock_hashes)


def _in_turn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        return function(*args, **kwargs)


def _in_turn_if_stateful(method: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One that is written in Python is slow, and takes its settings as arguments."""
    if getattr(tokenizer, "is_fast", False) or hasattr(tokenizer, "_switch_to_target_mode"):
        return _in_turn(method, tokenizer, *args, **kwargs)
    return method(tokenizer, *args, **kwargs)
