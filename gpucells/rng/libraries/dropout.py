"""A shorter way for `F.dropout`, the draw that training makes most often.

It does what the kernels in torch.py would, without the cost of a call from C++ into Python. Whatever is
out of the ordinary is left to them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpucells.isolation.compiled import never_compiled
from gpucells.patching.patches import Patches
from gpucells.rng.libraries.family import Provider


def functions_with_own_dropout(
    torch: Any, provider: Provider, key: Any, cpu: Any, family_of: Callable[[Any], Any], patches: Patches
) -> Any:
    """To replace `_VF` in `torch.nn.functional` alone, whose dropout Dynamo and FX do not look into."""
    original, tensor, empty_like = torch._VF.dropout, torch.Tensor, torch.empty_like
    keys, exclude = torch._C.DispatchKeySet(key), torch._C._ExcludeDispatchKeyGuard
    included = torch._C._dispatch_tls_is_dispatch_key_included
    excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    modes, tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    function_modes = torch._C._is_torch_function_mode_enabled
    transforms = torch._C._are_functorch_transforms_active

    def on_cpu(input: Any, p: float, generator: Any) -> Any:
        """The steps of ATen's, which takes no generator."""
        noise = empty_like(input)
        with exclude(keys):
            noise.bernoulli_(1 - p, generator=generator)
        return input.mul(noise.div_(1 - p))

    @functools.cache
    def is_as_atens(dtype: Any) -> bool:
        """Another release of torch may take other steps, and takes others for complex numbers."""
        if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            return False
        ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
        sample = torch.linspace(1, 2, 60, dtype=dtype, device="cpu").view(6, 10).t()
        with exclude(keys):
            expected = cpu.lend(theirs, lambda: original(sample, 0.3, True))
        return bool(on_cpu(sample, 0.3, ours).equal(expected) and ours.get_state().equal(theirs.get_state()))

    def dropout(input: Any, p: float, train: bool) -> Any:
        if (
            (train is True and type(p) is float and 0.0 < p < 1.0)
            and not (modes() or function_modes() or tracing() or transforms())
            and (type(input) is tensor and not input.is_nested and input.numel())
            and (included(key) and not excluded(key))
            and (family := family_of(input))
        ):
            generator = provider.to_draw(family)
            if family is not cpu:
                with exclude(keys):
                    return family.lend(generator, lambda: original(input, p, train))
            if generator is not cpu.real and is_as_atens(input.dtype):
                return on_cpu(input, p, generator)
        return original(input, p, train)

    functions = type(torch._VF)(torch._VF.__name__)
    functions.dropout = never_compiled(dropout)
    operators = torch.jit._builtins._get_builtin_table()  # TorchScript does look into it
    operators[id(dropout)] = "aten::dropout"
    patches.on_undo(lambda: operators.pop(id(dropout)))
    return functions
