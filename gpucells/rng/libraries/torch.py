"""torch's default generators.

Many random operators take no generator, so the cell's state is swapped into the default one, under a
lock, for the length of each. They are caught on a dispatch key that torch itself leaves unused, which
each thread opts in to. Unlike a dispatch mode, that costs other operators nothing and leaves
torch.compile working.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.rng.libraries.dropout import functions_with_own_dropout
from gpucells.rng.libraries.family import Family, Placeholder, Provider, digest, forward

_KEY = "DeferredInit"
_LEAST_ENTROPY = 2**33  # torch's own seeds have 53 bits or more, and those that libraries set fit in 32
_swap_lock = forks.rlock()  # held for every access to a default generator
_DRAWS_NOTHING = {"dropout_p": 0.0, "dropout": 0.0, "train": False, "training": False}
_NEVER_DRAW = ("_fused_sdp_choice", "_nested_tensor_softmax_with_shape")  # though torch tags them so
# Frequent draws whose Python function takes the operator's arguments, and is quicker than the operator.
_METHODS = ("bernoulli_.float", "normal_", "uniform_")
_FUNCTIONS = ("multinomial", "rand_like", "randn_like")
_FACTORIES = ("rand", "randn", "randint", "randint.low")


class TorchFamily(Family):
    saved_by_compiler = True

    def __init__(self, torch: Any, real: Any, entropy: int | None) -> None:
        """`entropy` is the seed that torch itself gave it, if that is known."""
        self.name = "torch" if real.device.type == "cpu" else f"torch.{real.device}"
        self.real = real
        self._torch = torch
        self._entropy = entropy

    def is_seeded(self) -> bool:
        with _swap_lock:
            return bool(self.real.initial_seed() != self._entropy)

    def note_seeded(self, seeded: bool) -> None:
        with _swap_lock:
            self._entropy = None if seeded else self.real.initial_seed()

    def method(self, name: str) -> Callable[..., Any]:
        def call(generator: Any, *args: Any, **kwargs: Any) -> Any:
            with _swap_lock:
                return getattr(generator, name)(*args, **kwargs)

        return call

    def new(self) -> Any:
        generator = self._torch.Generator(self.real.device)
        generator.seed()
        return generator

    def seed(self, generator: Any, seed: int) -> None:
        with _swap_lock:
            generator.manual_seed(seed)

    def state(self, generator: Any) -> Any:
        with _swap_lock:
            return generator.clone_state()

    def restore(self, generator: Any, state: Any) -> None:
        with _swap_lock:
            generator.set_state(state.get_state())

    def digest(self, state: Any) -> int:
        return digest(self.to_plain(state))

    def to_plain(self, state: Any) -> bytes:
        return self.comparable(state.get_state())

    def exported(self, generator: Any) -> Any:
        with _swap_lock:
            return generator.get_state()

    def comparable(self, exported: Any) -> bytes:
        """Without an operator, which a tracer would see."""
        is_readable = type(exported) is self._torch.Tensor and exported.is_cpu
        return ctypes.string_at(exported.data_ptr(), exported.numel()) if is_readable else b""

    def fill(self, placeholder: Placeholder, generator: Any) -> None:
        actual = self.comparable(self.exported(generator))
        ctypes.memmove(placeholder.state.data_ptr(), actual, min(len(actual), len(placeholder.mark)))

    def from_plain(self, plain: bytes) -> Any:
        torch = self._torch
        return torch.Generator(self.real.device).set_state(
            torch.frombuffer(bytearray(plain), dtype=torch.uint8)
        )

    def lend(self, generator: Any, draw: Callable[[], Any]) -> Any:
        """Draw from the default generator as if it were this one."""
        real = self.real
        with _swap_lock:
            if generator is real:
                return draw()
            if self.name != "torch":  # `set_state` would also reset cuDNN's dropout state
                saved = real.graphsafe_get_state()
                try:
                    real.graphsafe_set_state(generator)
                    return draw()
                finally:
                    real.graphsafe_set_state(saved)
            saved = real.get_state()
            try:
                real.set_state(generator.get_state())
                result = draw()
                generator.set_state(real.get_state())
                return result
            finally:
                real.set_state(saved)  # a single call, so that a cancellation cannot come between


class TorchFamilies:
    def __init__(self, torch: Any, just_imported: bool, may_be_seeded: bool) -> None:
        """`may_be_seeded` says that an earlier cell mentions a seed, which can be any number."""
        real = torch.default_generator
        is_as_made = just_imported or not (may_be_seeded or real.initial_seed() < _LEAST_ENTROPY)
        self.cpu = TorchFamily(torch, real, real.initial_seed() if is_as_made else None)
        self._torch = torch
        self._cuda: list[TorchFamily] = []
        self._entropy: dict[int, int] = {}
        if is_as_made:
            torch.cuda._lazy_call(self._note_entropy)  # which runs before the seeds that wait for CUDA

    def _note_entropy(self) -> None:
        seeds = enumerate(each.initial_seed() for each in self._torch.cuda.default_generators)
        self._entropy.update((index, seed) for index, seed in seeds if seed >= _LEAST_ENTROPY)

    def cuda(self) -> list[TorchFamily]:
        """They exist only once it has started."""
        if not self._cuda and self._torch.cuda.is_initialized():
            reals = enumerate(self._torch.cuda.default_generators)
            self._cuda = [TorchFamily(self._torch, real, self._entropy.get(at)) for at, real in reals]
        return self._cuda

    @contextlib.contextmanager
    def cuda_seeded_once_started(self, seed: int) -> Iterator[None]:
        """Afterwards it has the seeds that were waiting for it, or none."""
        cuda = self._torch.cuda
        waiting = copy.copy(cuda._lazy_seed_tracker)
        cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            cuda._lazy_seed_tracker = waiting
            for family in self.cuda():
                family.real.seed()
                family.note_seeded(False)
            for set_seed, _ in filter(None, waiting.get_calls()) if self.cuda() else ():
                set_seed()


class _Proxy:
    """Stands in for a default generator, so that `manual_seed` and `fork_rng` follow the cell."""

    def __init__(self, provider: Provider, family: TorchFamily) -> None:
        self._provider = provider
        self._family = family
        self.device = family.real.device

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._family.real, name):
            raise AttributeError(name)
        return forward(self._provider, self._family, name)


class Torch:
    def __init__(self, provider: Provider, torch: Any, families: TorchFamilies, patches: Patches) -> None:
        """Raises if torch's private interface is not as expected."""
        table.TORCH_GENERATORS.require()
        self._provider = provider
        self._torch = torch
        self._key = torch._C._parse_dispatch_key(_KEY)
        self._keys = torch._C.DispatchKeySet(self._key)
        self._include = torch._C._dispatch_tls_set_dispatch_key_included
        self._families = families
        self.cpu = families.cpu
        self.cuda: list[TorchFamily] = []
        self._cpu_device = self.cpu.real.device
        self._defaults = {self.cpu.real._cdata}
        self._register(patches)
        self._functions = table.QUICK_DROPOUT.holds() and functions_with_own_dropout(
            torch, provider, self._key, self.cpu, self._family_of, patches
        )
        patches.when_supported(table.UNTRACED_DRAWS, _keep_compiler_out)

    def _register(self, patches: Patches) -> None:
        torch = self._torch
        everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        patches.on_undo(everything._destroy)
        patches.on_undo(aten._destroy)
        patches.on_undo(lambda: self.opt_in(False))
        everything.fallback(torch.library.fallthrough_kernel, _KEY)
        for qualified in torch._C._dispatch_get_all_op_names():
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            if not qualified.startswith("aten::") or name in _NEVER_DRAW:
                continue
            if (
                torch.Tag.nondeterministic_seeded
                not in torch._C._get_operation_overload(f"aten::{name}", overload)[2]
            ):
                continue
            # A composite operator draws only through others.
            if not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd"):
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                kernel = self._kernel(operator)
                if qualified.removeprefix("aten::") in _METHODS + _FUNCTIONS + _FACTORIES:
                    kernel = self._quick_kernel(operator, kernel)
                aten.impl(operator, kernel, _KEY)

    def _kernel(self, operator: Any) -> Callable[..., Any]:
        torch, keys, to_draw, cpu = self._torch, self._keys, self._provider.to_draw, self.cpu
        exclude, plainly = torch._C._ExcludeDispatchKeyGuard, torch._C.DisableTorchFunction
        modes, tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
        active_mode, fake = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE
        parameters = list(enumerate(operator._schema.arguments))
        switches = [(at, p.name, p.default_value) for at, p in parameters if p.name in _DRAWS_NOTHING]
        generator_at = next((at for at, p in parameters if p.name == "generator"), len(parameters))
        call, twin = operator._op, _taking_a_generator(operator)
        ordinary = {torch.Tensor, torch.nn.Parameter, int, float, list}

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with exclude(keys), plainly():
                given = args[generator_at] if generator_at < len(args) else kwargs.get("generator")
                if given is not None and given._cdata not in self._defaults:  # as `random_split` passes
                    return call(*args, **kwargs)
                if (family := self._family(args, kwargs)) is None:
                    return call(*args, **kwargs)
                for at, name, default in switches:  # attention without dropout must not take the lock
                    if (args[at] if at < len(args) else kwargs.get(name, default)) == _DRAWS_NOTHING[name]:
                        return call(*args, **kwargs)
                if modes() and active_mode(fake):  # tensors without data, as in `torch.export`
                    return call(*args, **kwargs)
                generator = to_draw(family)
                # Swapping the CPU's state is slow. But a tracer would bake a generator into its graph.
                if twin and family is cpu and generator is not cpu.real and not (modes() or tracing()):
                    if ordinary.issuperset(map(type, args)):
                        kwargs["generator"] = generator
                        return twin(*args, **kwargs)
                return family.lend(generator, lambda: call(*args, **kwargs))

        return kernel

    def _quick_kernel(self, operator: Any, general: Callable[..., Any]) -> Callable[..., Any]:
        """For plain tensors, with nothing watching. The rest goes to the `general` one."""
        torch, keys, to_draw, cpu = self._torch, self._keys, self._provider.to_draw, self.cpu
        exclude, function_modes = torch._C._ExcludeDispatchKeyGuard, torch._C._is_torch_function_mode_enabled
        modes, tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
        name, ordinary = operator.name().removeprefix("aten::"), (torch.Tensor, torch.nn.Parameter)
        owner = torch._C.TensorBase if name in _METHODS else torch._C._VariableFunctions
        call, is_factory = getattr(owner, name.partition(".")[0]), name in _FACTORIES
        takes_a_generator = _taking_a_generator(operator) is not None
        family_on, family_of = self._family_on, self._family_of

        def kernel(*args: Any, **kwargs: Any) -> Any:
            device = kwargs.get("device")
            if is_factory:  # the function has other defaults for these two than the operator
                is_ordinary = device is not None and kwargs.get("dtype", True) is not None
            else:
                is_ordinary = type(args[0]) in ordinary
            if is_ordinary and not ("generator" in kwargs or modes() or function_modes() or tracing()):
                if family := family_of(args[0]) if device is None else family_on(device):
                    generator = to_draw(family)
                    with exclude(keys):
                        if family is cpu and generator is not cpu.real and takes_a_generator:
                            return call(*args, generator=generator, **kwargs)
                        return family.lend(generator, lambda: call(*args, **kwargs))
            return general(*args, **kwargs)

        return kernel

    def _family(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchFamily | None:
        device = kwargs.get("device")
        for arg in (*args, kwargs.get("out")) if device is None else ():
            if isinstance(arg, self._torch.Tensor):
                device = arg.device
                break
        return self._family_on(device)

    def _family_of(self, tensor: Any) -> TorchFamily | None:
        if tensor.is_cpu:
            return self.cpu
        return self.cuda[tensor.get_device()] if tensor.is_cuda and self.cuda else None

    def _family_on(self, device: Any) -> TorchFamily | None:
        if device is None or device == self._cpu_device or device.type == "cpu":
            return self.cpu
        if device.type == "cuda" and self.cuda:
            return self.cuda[int(self._torch.cuda.current_device() if device.index is None else device.index)]
        return None

    def opted_in(self) -> bool:
        return bool(self._torch._C._dispatch_tls_is_dispatch_key_included(self._key))

    def opt_in(self, wanted: bool = True) -> None:
        """For this thread."""
        self._include(self._key, wanted)

    def redirect(self, patches: Patches) -> None:
        patches.set(self._torch.random, "default_generator", _Proxy(self._provider, self.cpu))
        if self._functions:
            patches.set(self._torch.nn.functional, "_VF", self._functions)

    def redirect_cuda(self, patches: Patches) -> list[TorchFamily]:
        """CUDA's generators exist only once it has started. Return those that are newly redirected."""
        cuda = self._torch.cuda
        if not cuda.is_initialized() or isinstance(cuda.default_generators[0], _Proxy):
            return []
        self.cuda = self._families.cuda()
        self._defaults.update(family.real._cdata for family in self.cuda)
        patches.set(cuda, "default_generators", tuple(_Proxy(self._provider, family) for family in self.cuda))
        return self.cuda


def _taking_a_generator(operator: Any) -> Any:
    """This overload, or one that differs only in that, if it takes a generator by keyword."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in overload._schema.arguments if p.name != "generator"]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        takes_one = any(p.name == "generator" and p.kwarg_only for p in overload._schema.arguments)
        if takes_one and signature(overload) == signature(operator):
            return overload._op
    return None


def is_drawing() -> bool:
    """Whether this thread may keep others from drawing: by our lock, or by one that torch took on its way."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return _swap_lock._is_owned() or any(code.co_filename == __file__ for code in callers)  # type: ignore[attr-defined]


def _keep_compiler_out(dynamo: Any) -> None:
    dynamo.trace_rules.add(__name__.partition(".")[0])


def _reset_locks_in_child() -> None:
    """A loader worker seeds itself, and would hang on a lock that some other thread held at the fork."""
    _swap_lock._at_fork_reinit()  # type: ignore[attr-defined]
    for backend in ("cuda", "xpu", "mtia"):
        module = sys.modules.get(f"torch.{backend}")
        if hasattr(module, "_initialization_lock"):
            vars(module)["_initialization_lock"] = forks.lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_swap_lock.acquire, after_in_parent=_swap_lock.release, after_in_child=_reset_locks_in_child
    )
