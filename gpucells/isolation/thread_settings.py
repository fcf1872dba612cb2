"""Settings that belong to a thread, carried from the notebook's thread to a task's."""

from __future__ import annotations

import contextlib
import contextvars
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpucells.patching.patches import loaded

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True, slots=True)
class _TorchSettings:
    grad: bool
    inference: bool
    autocast: tuple[tuple[bool, Any], ...]
    autocast_cache: bool
    default_device: Any
    threads: int
    flush_denormals: bool

    @classmethod
    def read(cls, torch: Any) -> _TorchSettings:
        autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES]
        device = torch.get_default_device()
        if device.type == "cuda" and device.index == torch.cuda.current_device():
            device = torch.device("cuda")  # in a task, that is the device it was placed on
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple(autocast),
            torch.is_autocast_cache_enabled(),
            None if device.type == "cpu" else device,
            torch.get_num_threads(),
            _flushes_denormals(),
        )

    def apply(self, torch: Any, cleanup: contextlib.ExitStack) -> None:
        if self.inference:
            cleanup.enter_context(torch.inference_mode())
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
            if enabled:
                cleanup.callback(torch.clear_autocast_cache)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        if self.default_device is not None:
            cleanup.enter_context(self.default_device)
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        if _flushes_denormals() != self.flush_denormals:
            torch.set_flush_denormal(self.flush_denormals)


def _flushes_denormals(smallest: float = 5e-324) -> bool:
    return smallest * 1.0 == 0.0  # torch has no getter, but the mode holds for Python's floats too


def torch_modes() -> tuple[Any, ...]:
    now = _TorchSettings.read(sys.modules["torch"])
    return now.grad, now.inference, now.autocast, now.default_device, now.flush_denormals


def tied_to_this_thread() -> str | None:
    """Something that is on in the notebook's thread, and that no other thread can take over."""
    if torch := loaded("torch"):
        if torch.autograd._profiler_enabled():
            return "torch's profiler is running, and records only the thread that started it"
        if torch._C._len_torch_dispatch_stack():
            return "a torch dispatch mode is on, and holds only for the notebook's thread"
    return None


class ThreadSettings:
    """Captured on the notebook's thread, at submit."""

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        if decimal := sys.modules.get("decimal"):  # its context variable holds a mutable object
            self.context.run(decimal.setcontext, decimal.getcontext().copy())
        torch = loaded("torch")
        self._torch = torch and _TorchSettings.read(torch)
        sklearn = loaded("sklearn")
        self._sklearn = sklearn and sklearn.get_config()

    def for_worker(self) -> bytes | None:
        """torch's settings, to be unpickled and applied once the worker has torch."""
        return pickle.dumps(self._torch) if self._torch else None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            if self._torch:
                self._torch.apply(sys.modules["torch"], cleanup)
            if self._sklearn:
                sys.modules["sklearn"].set_config(**self._sklearn)
            yield
