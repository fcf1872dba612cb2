"""What a function under `functools.cache` or `lru_cache` remembers. Python has no API to read or set it."""

from __future__ import annotations

import gc
import threading
from types import FunctionType
from typing import Any

from gpucells.model import forks

Entry = tuple[tuple[Any, ...], dict[str, Any], Any]  # the arguments, and the result
_lock = forks.lock()


def remembered(memoised: Any) -> list[Entry]:
    held = gc.get_referents(memoised)
    count, options = memoised.cache_info().currsize, memoised.cache_parameters()
    if type(memoised.__wrapped__) is not FunctionType or not count:
        return []
    mark = next(each for each in reversed(held) if type(each) is object)  # it sets keywords apart in a key
    if options["maxsize"] is None:
        pairs = list(next(each for each in held if type(each) is dict).items())
    else:  # it shows the collector each key, result and type of link in turn, oldest first
        pairs = [(held[at], held[at + 1]) for at in range(1, 3 * count, 3)]
    return [(*_arguments(key, mark, options["typed"]), result) for key, result in pairs]


def _arguments(key: Any, mark: object, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if type(key) is not tuple:
        return (key,), {}
    count = next((at for at, each in enumerate(key) if each is mark), None)
    if count is None:
        return key[: len(key) // 2] if typed else key, {}
    named = key[count + 1 :]
    named = named[: (len(named) - count) // 3 * 2] if typed else named
    return key[:count], dict(zip(named[::2], named[1::2], strict=True))


def teach(memoised: Any, entries: list[Entry]) -> None:
    """Make each call, while the function's code is swapped for code that returns the known result."""
    memoised.cache_clear()
    if not entries:
        return
    function, teacher = memoised.__wrapped__, threading.get_ident()
    with _lock:
        code = function.__code__
        real = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        real.__kwdefaults__ = function.__kwdefaults__
        results = (result for _, _, result in entries)

        def answer(*args: Any, **kwargs: Any) -> Any:
            return next(results) if threading.get_ident() == teacher else real(*args, **kwargs)

        constants = tuple((answer,) if each == ("answer",) else each for each in _relay.__code__.co_consts)
        function.__code__ = _relay.__code__.replace(co_consts=constants, co_freevars=code.co_freevars)
        try:
            for args, kwargs, _ in entries:
                memoised(*args, **kwargs)
        finally:
            function.__code__ = code


def _relay(*args: Any, **kwargs: Any) -> Any:
    target: Any = ("answer",)
    return target[0](*args, **kwargs)
