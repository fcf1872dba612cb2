"""Let cells share a tokenizer of transformers.

A call stores its padding, truncation and language in the tokenizer, and then encodes without the GIL. So
calls take turns, and so do saving a tokenizer and hashing it, for which datasets clears those settings.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.model.context import Place
from gpucells.patching import table
from gpucells.patching.patches import Patches

# One for all, since a fork must wait for it: the child could never change a tokenizer that was in use.
_lock = forks.rlock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


_REMEMBERED = 64  # cells, for each tokenizer


class _LastSettings:
    """A saved tokenizer has the padding and truncation of its last call, which must be the last in order."""

    def __init__(self, place: Callable[[], Place]) -> None:
        self._place = place
        self._left: weakref.WeakKeyDictionary[Any, dict[Place, Any]] = weakref.WeakKeyDictionary()

    def encode(self, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            result = original(tokenizer, *args, **kwargs)
            left, backend = self._left.setdefault(tokenizer, {}), tokenizer.backend_tokenizer
            left[here := self._place()] = backend.truncation, backend.padding
            if here < max(left):
                _apply(backend, *left[max(left)])
            if len(left) > _REMEMBERED:
                del left[min(left)]
            return result

    def save(self, original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _lock, contextlib.ExitStack() as undo:
            left, here = self._left.get(tokenizer, {}), self._place()
            if left and here < max(left):
                earlier = [each for each in left if each <= here]
                _apply(tokenizer.backend_tokenizer, *left[max(earlier)] if earlier else (None, None))
                undo.callback(_apply, tokenizer.backend_tokenizer, *left[max(left)])
            return original(tokenizer, *args, **kwargs)


def _apply(backend: Any, truncation: dict[str, Any] | None, padding: dict[str, Any] | None) -> None:
    backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
    backend.enable_padding(**padding) if padding else backend.no_padding()


def lock_tokenizers(patches: Patches, place: Callable[[], Place]) -> None:
    last = _LastSettings(place)

    def lock_calls(module: Any) -> None:
        for owner, name in table.TOKENIZER_CALLS.places():
            patches.wrap(owner, name, last.save if name == "save_pretrained" else _in_turn_if_stateful)

    def lock_hashes(fingerprint: Any) -> None:
        dumps = fingerprint.dumps
        patches.set(fingerprint, "dumps", lambda *args, **kwargs: _in_turn(dumps, *args, **kwargs))

    patches.when_supported(table.TOKENIZER_CALLS, lock_calls)
    patches.when_supported(
        table.FAST_TOKENIZER_CALLS,
        lambda module: patches.wrap(module.TokenizersBackend, "_encode_plus", last.encode),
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
