"""Copies of variables that keep no tensor alive. Making one runs none of their code, and waits for no GPU."""

from __future__ import annotations

import builtins
import contextlib
import datetime
import gc
import io
import itertools
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gpucells.model.shallow import SCALARS, attributes, class_member
from gpucells.tensors import buffers

_DEPTH = 3
_MOST_PARTS = 500  # that are copied of one variable, besides numbers and texts
_MOST_ITEMS = 10_000  # in a collection of numbers and texts; also the most characters in a text
_MOST_WITH_TENSORS = 16  # items, or it would not be short
_SCALARS = frozenset(map(id, SCALARS))  # by id, since a metaclass can define equality
_CAPSULE = type(datetime.datetime_CAPI)
_COLLECTIONS = (dict, list, tuple, set, frozenset)
# The collector cannot see what compiled objects of these modules hold.
_OPAQUE = ("torch._C", "cupy._core", "cupy.cuda.memory", "cupy.cuda.graph", "jaxlib")
_PRINTABLE = frozenset(
    """torch.dtype torch.device torch.layout torch.memory_format torch.finfo torch.iinfo numpy.dtype
    numpy.number numpy.bool numpy.bool_ pathlib.PurePath builtins.range datetime.date""".split()
)


class Summary:
    """Stands for an object that was not kept. It has summaries of that object's attributes."""

    __slots__ = ("__dict__", "__text")

    def __init__(self, text: str, members: dict[str, Any] | None = None) -> None:
        self.__text = text
        vars(self).update(members or {})

    def __repr__(self) -> str:
        return self.__text

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this is only a description of the object, and has no `{name}`")


class Summariser:
    """For the variables of one failure, which share its limits."""

    def __init__(self, search: int) -> None:
        """It looks for tensors among this many objects of each variable."""
        self._search = search
        self._search_left = 5 * search
        self._parts_left = 40 * _MOST_PARTS
        self._stop_at = 0

    def summarise(self, value: object) -> tuple[Any, bool]:
        """Its copy, and whether the object itself is sure to hold no tensor."""
        if _is_short(value):
            return value, True
        self._stop_at = max(0, self._parts_left - _MOST_PARTS)
        try:
            with buffers.without_overrides():
                holders = self._holders(value)
                return self._copy(value, _DEPTH, holders or []), holders == []
        except Exception:  # as when another thread changes it
            return Summary(f"<{type(value).__name__}>"), False

    def _holders(self, root: object) -> list[Any] | None:
        """The nearest tensors, or other holders of their memory. None if there is too much to search."""
        level, seen, left = [root], {id(root)}, max(100, min(self._search, self._search_left))
        while level:
            types = {id(type(each)): type(each) for each in level}
            holding = {key for key, cls in types.items() if _holds_memory(cls)}
            if found := [each for each in level if id(type(each)) in holding or _is_dlpack(each)]:
                return found
            following = []
            for thing in level:
                parts = _parts(thing, left)
                left, self._search_left = left - len(parts), self._search_left - len(parts)
                if left < 0:
                    return None
                new = {id(each): each for each in parts if id(type(each)) not in _SCALARS}
                following += [each for key, each in new.items() if key not in seen]
                seen.update(new)
            level = following
        return []

    def _copy(self, value: Any, depth: int, holders: list[Any]) -> Any:
        if _is_short(value):
            return value
        cls = type(value)
        if facts := _array_facts(value):
            return Summary(f"<{_array_text(value)}>", facts)
        if text := _own_text(value):
            return Summary(text)
        self._parts_left -= 1
        goes_deeper = depth > 0 and self._parts_left > self._stop_at
        text, members = cls.__name__, {}
        base: Any = next((each for each in (*_COLLECTIONS, str, bytes) if issubclass(cls, each)), None)
        if base:
            length = base.__len__(value)
            text += f" of length {length}"
            if goes_deeper and base in _COLLECTIONS and length <= _MOST_ITEMS:
                if (copy := self._copy_items(value, base, depth, holders)) is not None:
                    return copy
        elif goes_deeper:
            members = {name: self._copy(each, depth - 1, []) for name, each in _members(value).items()}
        if holders and holders[0] is not value:
            text += f" that holds {_array_text(holders[0])}" + " and more" * (len(holders) > 1)
        return Summary(f"<{text}>", members)

    def _copy_items(self, value: Any, base: Any, depth: int, holders: list[Any]) -> Any:
        is_table = base is dict
        items = list(dict.items(value) if is_table else base.__iter__(value))
        parts = list(itertools.chain.from_iterable(items)) if is_table else items
        if not all(map(_is_short, parts)):
            if len(items) > (_MOST_WITH_TENSORS if holders else _MOST_PARTS):
                return None
            self._parts_left -= len(items)
            parts = [self._copy(each, depth - 1, []) for each in parts]
        self._parts_left -= len(parts) // 100
        return dict(zip(parts[::2], parts[1::2], strict=True)) if is_table else base(parts)


def is_code(thing: object) -> bool:
    return issubclass(type(thing), ModuleType | type | FunctionType | BuiltinFunctionType)


def _is_short(value: Any) -> bool:
    cls = type(value)
    return id(cls) in _SCALARS and ((cls is not str and cls is not bytes) or len(value) <= _MOST_ITEMS)


def _is_printable(cls: type) -> bool:
    """A library's small value, and not of a subclass, whose `__repr__` may be the user's."""
    package = str(cls.__module__).partition(".")[0]
    return any(f"{package}.{base.__name__}" in _PRINTABLE for base in cls.__mro__)


def _holds_memory(cls: type) -> bool:
    if _is_printable(cls) or issubclass(cls, tuple | type | BaseException) or cls.__name__ == "Generator":
        return False
    return not buffers.is_stream_or_event(cls) and (
        any(base.__module__ == "torch" or str(base.__module__).startswith(_OPAQUE) for base in cls.__mro__)
        or class_member(cls, "next_functions") is not None  # a node of an autograd graph
        or class_member(cls, "__cuda_array_interface__") is not None
    )


def _is_dlpack(thing: object) -> bool:
    return type(thing) is _CAPSULE and '"dltensor' in repr(thing)


def _parts(thing: Any, most: int) -> list[Any]:
    """What keeping this would keep, but for modules and their classes, which stay anyway."""
    cls = type(thing)
    if issubclass(cls, ModuleType) or thing is vars(builtins) or (cls is dict and "__builtins__" in thing):
        return []
    if issubclass(cls, type) and thing.__module__ != "__main__" and "<locals>" not in thing.__qualname__:
        return []
    if buffers.is_array(thing, "numpy"):  # which the collector does not look into
        ndarray = sys.modules["numpy"].ndarray
        plain = ndarray.view(thing, ndarray)
        items = plain.flat[: most + 1].tolist() if plain.dtype.hasobject else []
        return [ndarray.base.__get__(thing), attributes(thing), *items]
    return gc.get_referents(thing)


def _members(thing: object) -> dict[str, Any]:
    if issubclass(type(thing), io.StringIO | io.BytesIO):  # asking would change its pickle
        return {}
    own = dict(attributes(thing))
    for table in ("_modules", "_parameters", "_buffers"):  # of a torch module
        if issubclass(type(own.get(table)), dict):
            own.update(dict.items(own[table]))
    public = ((name, each) for name, each in own.items() if type(name) is str and not name.startswith("_"))
    return dict(itertools.islice(public, _MOST_PARTS))


def _own_text(thing: Any) -> str | None:
    cls = type(thing)
    if _is_printable(cls):
        return repr(thing)
    if issubclass(cls, ModuleType):
        return f"<module {attributes(thing).get('__name__')}>"
    if is_code(thing):
        return f"<{'class' if issubclass(cls, type) else 'function'} {thing.__name__}>"
    if issubclass(cls, BaseException):
        arguments = vars(BaseException)["args"].__get__(thing)
        return f"{cls.__name__}({', '.join(repr(each) if _is_short(each) else '...' for each in arguments)})"
    return None


def _array_facts(thing: Any) -> dict[str, Any]:
    """Read through the library's own class, since a subclass can override them."""
    if buffers.is_tensor(thing):
        base, names = sys.modules["torch"].Tensor, "shape dtype device ndim requires_grad"
    elif library := next((each for each in ("cupy", "numpy") if buffers.is_array(thing, each)), None):
        base, names = sys.modules[library].ndarray, "shape dtype ndim"
    else:
        return {}
    facts = {"device": "cpu"}
    if buffers.is_array(thing, "cupy"):
        facts["device"] = f"cuda:{base.data.__get__(thing).device_id}"
    for name in names.split():
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            facts[name] = getattr(base, name).__get__(thing)
    plain: dict[str, Any] = {"shape": tuple, "dtype": str, "device": str}
    return {name: plain[name](fact) if name in plain else fact for name, fact in facts.items()}


def _array_text(thing: object) -> str:
    facts = _array_facts(thing)
    parts = (f"{name}={facts[name]}" for name in ("shape", "dtype", "device") if name in facts)
    return " ".join([type(thing).__name__, *parts])
