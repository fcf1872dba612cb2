"""What the runtime needs of one library's global generator."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import pickle
from typing import Any, Protocol


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1


class Family(abc.ABC):
    name: str
    real: Any  # the library's own generator, which the notebook's plain cells go on using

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


class Dealer(Protocol):
    """Gives the generator of whichever cell is asking."""

    def to_draw(self, family: Family) -> Any:
        """It may first wait for an earlier task."""

    def to_seed(self, family: Family) -> Any:
        """Its state is about to be replaced, so it waits for nothing."""

    def seeded(self, family: Family, restored: bool) -> None: ...


_NO_LOCK = contextlib.nullcontext()
SEEDING = ("seed", "manual_seed")
RESTORING = ("setstate", "set_state")


def forward(dealer: Dealer, family: Family, name: str, lock: Any = _NO_LOCK) -> Any:
    """A function that calls this method on the current cell's generator."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = dealer.to_draw(family)  # which may wait, so not under the lock
        with lock:
            return getattr(generator, name)(*args, **kwargs)

    def draw_quickly(*args: Any, **kwargs: Any) -> Any:
        return getattr(dealer.to_draw(family), name)(*args, **kwargs)

    def seed(*args: Any, **kwargs: Any) -> Any:
        generator = dealer.to_seed(family)
        with lock:
            result = getattr(generator, name)(*args, **kwargs)
        dealer.seeded(family, restored=name in RESTORING)
        return result

    return seed if name in SEEDING + RESTORING else draw_quickly if lock is _NO_LOCK else draw
