"""On whose behalf a generator is being used, as far as the stack shows."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from gpucells.model.modules import is_installed
from gpucells.patching import table

_COMPILER = "torch._dynamo.convert_frame"
_GO_BETWEENS = ("torch.random", "torch.cuda", "torch.cuda.random")
_SAVERS = (_COMPILER, "torch._dynamo.utils", "torch.utils.checkpoint")
_POOLS = ("multiprocessing.pool", "concurrent.futures.thread")


def _stack() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (module := str(frame.f_globals.get("__name__"))).startswith("gpucells."):
            yield module, frame
        frame = frame.f_back


def only_saves_state() -> bool:
    """Whether the state is read or set by code that does nothing with it but put it back."""
    for module, frame in _stack():
        if module not in _GO_BETWEENS:
            is_lightnings = frame.f_back is not None and frame.f_back.f_code.co_name == "isolate_rng"
            return (
                module in _SAVERS or (is_lightnings and "lightning" in module) or _is_about_to_compile(frame)
            )
        if frame.f_code.co_name == "fork_rng":
            return True
    return False


def _is_about_to_compile(frame: FrameType) -> bool:
    """Dynamo saves the state of `random` from C++, so the caller seems to be code that never names it."""
    is_named = any(name.endswith(("etstate", "et_rng_state", "et_state")) for name in frame.f_code.co_names)
    return not is_named and any(module == "torch._dynamo.eval_frame" for module, _ in _stack())


def is_banner() -> bool:
    """IPython draws a tip for each client that connects."""
    return any(module == "IPython.core.tips" for module, _ in _stack())


def is_compiler() -> bool:
    """It holds a lock that any other task may need."""
    return any(module == _COMPILER for module, _ in _stack())


def is_import() -> bool:
    return any(frame.f_code.co_name == "_find_and_load" for _, frame in _stack())


def is_loader() -> bool:
    return any(module == "torch.utils.data.dataloader" for module, _ in _stack())


def is_users_work() -> bool:
    """As against a library's own background thread, which may draw a delay before it tries again."""
    files = ((module, frame.f_code.co_filename) for module, frame in _stack())
    return any(module in _POOLS or not (is_installed(f) or f.startswith("<frozen")) for module, f in files)


def holds_up_import_by(thread: int) -> bool:
    """Whether that thread is waiting for a module that this one is importing."""
    awaited = table.IMPORT_LOCKS.holds() and sys.modules["importlib._bootstrap"]._blocking_on.get(thread)
    locks = list(awaited) if isinstance(awaited, list) else [awaited]  # a list from Python 3.12
    return any(getattr(lock, "owner", None) == threading.get_ident() for lock in locks)
