"""The flags of torch that a `seed_everything()` sets, as plain data."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

_MATMUL, _DETERMINISTIC = "matmul precision", "deterministic algorithms"
# In the order of setting: the older interface and a backend's own precision set the later ones too.
_IN_BACKENDS = """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 fp32_precision
    cudnn.fp32_precision cudnn.conv.fp32_precision cudnn.rnn.fp32_precision cuda.matmul.fp32_precision
    mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision""".split()
DOTTED = frozenset(f"torch.backends.{path}" for path in (*_IN_BACKENDS, "cuda.matmul.allow_tf32"))
_ALL = (_DETERMINISTIC, _MATMUL, *_IN_BACKENDS)


def read(torch: Any) -> dict[str, Any]:
    return {name: value for name in _ALL if (value := get(torch, name)) is not None}


def get(torch: Any, name: str) -> Any:
    if name == _DETERMINISTIC:
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch.are_deterministic_algorithms_enabled(), warns
    with contextlib.suppress(RuntimeError):  # the older interface has no answer once the newer has been used
        return torch.get_float32_matmul_precision() if name == _MATMUL else getattr(*_place(torch, name))
    return None


def write(torch: Any, flags: dict[str, Any]) -> None:
    for name in _ALL:
        if name not in flags or (value := flags[name]) == get(torch, name):
            continue
        if name == _DETERMINISTIC:
            torch.use_deterministic_algorithms(value[0], warn_only=value[1])
        elif name == _MATMUL:
            torch.set_float32_matmul_precision(value)
        else:
            setattr(*_place(torch, name), value)


def _place(torch: Any, path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, torch.backends), name
