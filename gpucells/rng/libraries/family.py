"""What the runtime needs of one library's global generator."""

from __future__ import annotations

import abc
import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gpucells.rng.libraries import callers


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1


class Family(abc.ABC):
    name: str
    real: Any  # the library's own generator, which the notebook's plain cells go on using
    saved_by_compiler = False  # so what is drawn while it compiles leaves no trace

    @abc.abstractmethod
    def is_seeded(self) -> bool:
        """Of the library's own generator. True where it cannot be told."""

    @abc.abstractmethod
    def note_seeded(self, seeded: bool) -> None:
        """The library's own generator has just been given a state."""

    def method(self, name: str) -> Callable[..., Any]:
        """To be called with a generator first."""
        return getattr(type(self.real), name)  # type: ignore[no-any-return]

    @abc.abstractmethod
    def new(self) -> Any:
        """An unseeded generator."""

    @abc.abstractmethod
    def seed(self, generator: Any, seed: int) -> None: ...

    @abc.abstractmethod
    def state(self, generator: Any) -> Any:
        """None if it has none yet."""

    @abc.abstractmethod
    def restore(self, generator: Any, state: Any) -> None: ...

    @abc.abstractmethod
    def digest(self, state: Any) -> int: ...

    def exact_digest(self, state: Any) -> int | None:
        """`digest` may leave out a number that was drawn ahead. None if the state cannot be read."""
        plain = self.to_plain(state)
        return None if plain is None else digest(pickle.dumps(plain, 5))

    def to_plain(self, state: Any) -> Any:
        """For another process. None if it cannot be read."""
        return state

    def from_plain(self, plain: Any) -> Any:
        return plain

    def exported(self, generator: Any) -> Any:
        """Its state as the library gives it out."""
        return self.state(generator)

    def comparable(self, exported: Any) -> Any:
        return exported

    def fill(self, placeholder: Placeholder, generator: Any) -> None:  # noqa: B027
        """The cell is about to draw, and whoever saved the state may replay that."""


@dataclass(eq=False, slots=True)
class Placeholder:
    """For code that only saves the state, in place of one that the cell would have to wait for."""

    state: Any
    mark: Any  # by which a copy of it is known

    @classmethod
    def of(cls, family: Family) -> Placeholder:
        state = family.exported(family.new())
        return cls(state, family.comparable(state))


class Provider(Protocol):
    """Gives the generator of whichever cell is asking."""

    def to_draw(self, family: Family) -> Any:
        """It may first wait for an earlier task."""

    def to_seed(self, family: Family) -> Any:
        """Its state is about to be replaced, so it waits for nothing."""

    def seeded(self, family: Family) -> None: ...

    def placeholder(self, family: Family) -> Placeholder | None:
        """None if the cell has its generator already."""

    def put_back(self, family: Family, mark: Any) -> bool:
        """If this is the mark of its placeholder, the cell is again as if it had not drawn."""

    def before_fork(self, family: Family) -> None:
        """The child will have a copy of the generator, and cannot wait for it."""


SEEDING = ("seed", "manual_seed", "set_bit_generator")
RESTORING = ("setstate", "set_state")
_READING = ("getstate", "get_state")


def forward(provider: Provider, family: Family, name: str) -> Callable[..., Any]:
    """A function that calls this method on the current cell's generator."""
    method, to_draw = family.method(name), provider.to_draw

    def draw(*args: Any, **kwargs: Any) -> Any:
        return method(to_draw(family), *args, **kwargs)

    def read(*args: Any, **kwargs: Any) -> Any:
        if callers.only_saves_state() and (placeholder := provider.placeholder(family)):
            return placeholder.state
        return draw(*args, **kwargs)

    def seed(*args: Any, **kwargs: Any) -> Any:
        is_saved = name in RESTORING and callers.only_saves_state()
        if is_saved and provider.put_back(family, family.comparable(*args)):
            return None
        result = method(provider.to_seed(family), *args, **kwargs)
        if not is_saved:
            provider.seeded(family)
        return result

    return seed if name in SEEDING + RESTORING else read if name in _READING else draw
