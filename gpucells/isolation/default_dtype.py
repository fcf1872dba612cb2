"""A default dtype for one thread. torch's own is the process's, and would change other cells' tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from gpucells.isolation.thread_patches import Function, Shared, ThreadPatch
from gpucells.patching.patches import Patches

_ALWAYS_FLOAT = """empty empty_strided empty_permuted zeros ones eye rand randn linspace logspace
scalar_tensor bartlett_window blackman_window hamming_window hann_window kaiser_window""".split()
_LIKE_THEIR_NUMBERS = "tensor as_tensor asarray full arange".split()


class DefaultDtype:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._of_process = torch.get_default_dtype
        self._getter = ThreadPatch(torch, "get_default_dtype")
        self._constructor = Shared(self._converting_constructor)
        self._always_float = {getattr(torch, name) for name in _ALWAYS_FLOAT}
        self._like_their_numbers = {getattr(torch, name) for name in _LIKE_THEIR_NUMBERS}

    @contextlib.contextmanager
    def using(self, dtype: Any) -> Iterator[None]:
        if dtype == self._torch.get_default_dtype():
            yield
            return
        with (
            self._getter.using(lambda: dtype),
            self._constructor.entered(),
            function_mode(self._torch, self._call),
        ):
            yield

    def _converting_constructor(self) -> contextlib.ExitStack:
        """A mode does not see `torch.Tensor(2, 3)`."""
        torch, patches, undo = self._torch, Patches(), contextlib.ExitStack()

        def initialise(tensor: Any, *args: Any, **kwargs: Any) -> None:
            if (inherited := super(torch.Tensor, type(tensor)).__init__) is not object.__init__:
                inherited(tensor, *args, **kwargs)
            elif (dtype := torch.get_default_dtype()) != self._of_process():
                if type(tensor) is torch.Tensor and not any(map(torch.is_tensor, args)):
                    tensor.data = tensor.to(dtype)

        undo.callback(patches.undo)
        patches.set(torch.Tensor, "__init__", initialise)
        return undo

    def _call(self, function: Function, args: Any, kwargs: Any) -> Any:
        torch = self._torch
        dtype = torch.get_default_dtype()
        if kwargs.get("dtype") is not None or kwargs.get("out") is not None:
            return function(*args, **kwargs)
        if function in self._always_float or (function is torch.normal and self._are_plain(args[:2])):
            return function(*args, **kwargs | {"dtype": dtype})
        result = function(*args, **kwargs)
        took_default = (
            torch.is_tensor(result)
            and result.dtype == self._of_process() != dtype
            and function not in (torch.Tensor.float, torch.Tensor.type)
            and self._are_plain([*args, *kwargs.values()])
        )
        if not took_default:
            return result
        if function in self._like_their_numbers:
            return function(*args, **kwargs | {"dtype": dtype})
        # Integers were promoted, as by a division. torch converts them first.
        promoted = [x.to(dtype) if torch.is_tensor(x) and x.dtype != torch.bool else x for x in args]
        return function(*promoted, **kwargs).to(dtype)

    def _are_plain(self, things: Any) -> bool:
        """Whether none of them has, or is, a floating-point dtype."""
        torch = self._torch
        return all(
            self._are_plain(each)
            if isinstance(each, list | tuple)
            else not (each.is_floating_point() or each.is_complex())
            if torch.is_tensor(each)
            else not (isinstance(each, torch.dtype) or hasattr(each, "dtype"))
            for each in things
        )


def function_mode(torch: Any, call: Function) -> Any:
    """Within it, this thread's calls into torch go through `call(function, args, kwargs)`."""

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(function, args, kwargs or {})

    return Mode()
