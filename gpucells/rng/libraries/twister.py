"""Whether `random` was seeded before gpucells was loaded, read from its Mersenne Twister's state."""

from __future__ import annotations

_WORDS, _SHIFT = 624, 397
_MASK, _TOP = 2**32 - 1, 2**31
_AT_START = 48  # words, at most, that IPython draws for the tip in its banner
_LOOK_BACK = 8  # refills of the state


def is_from_entropy(state: tuple[int, ...]) -> bool:
    """Whether it is as the system made it, but for a few draws. After more, that cannot be told."""
    words, position = list(state[:_WORDS]), state[_WORDS]
    if position == _WORDS:
        return words[0] == _TOP and not _has_short_key(words)
    if position > _AT_START:
        return False
    for _ in range(_LOOK_BACK):
        _undo_refill(words)
        if _has_short_key(words):
            return False
    return True


def _undo_refill(words: list[int]) -> None:
    def mixed(at: int) -> int:
        """The top bit of the old word at this place, and the other bits of the next."""
        word = words[at] ^ words[(at + _SHIFT) % _WORDS]
        return ((word ^ 0x9908B0DF) << 1 | 1 if word & _TOP else word << 1) & _MASK

    for at in reversed(range(_WORDS)):
        words[at] = mixed(at) & _TOP
        words[at] |= mixed(at - 1) & ~_TOP


def _has_short_key(words: list[int]) -> bool:
    """Seeding mixes a key into a fixed table, in two passes that can be undone.

    The system's key has a word for each place. A seed is shorter, so its words come round again.
    """
    table = [19650218]
    for at in range(1, _WORDS):
        table.append((_spread(table[-1], 1812433253) + at) & _MASK)
    first = {at: (words[at] + at) & _MASK ^ _spread(words[at - 1], 1566083941) for at in range(3, _WORDS)}
    key = [(first[at] - (table[at] ^ _spread(first[at - 1], 1664525))) & _MASK for at in range(4, _WORDS)]
    return len(set(key)) < len(key) - 4  # a few may be alike by chance


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _MASK
