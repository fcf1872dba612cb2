"""The largest need among the tasks before a given one, in a time that does not depend on their number."""

from __future__ import annotations

from fractions import Fraction

_BITS = 32
LAST = (1 << _BITS) - 1  # as the second part of a rank: after all the items of a map


class Needs:
    """A binary tree over ranks. Node `n` holds the larger of `2n` and `2n + 1`, and zeros are left out."""

    def __init__(self) -> None:
        self._largest: dict[int, int | Fraction] = {}

    def set(self, rank: tuple[int, int], need: int | Fraction) -> None:
        largest, node = self._largest, _leaf(rank)
        while node and largest.get(node, 0) != need:
            if need:
                largest[node] = need
            else:
                del largest[node]
            if sibling := largest.get(node ^ 1):
                need = max(need, sibling)
            node >>= 1

    def raise_to(self, rank: tuple[int, int], need: int | Fraction) -> None:
        self.set(rank, max(need, self._largest.get(_leaf(rank), 0)))

    def largest_before(self, rank: tuple[int, int]) -> int | Fraction:
        node = _leaf(rank)
        need: int | Fraction = 0
        while node > 1:
            node = node // (node & -node) - 1  # the left sibling of the nearest ancestor that has one
            need = max(need, self._largest.get(node, 0))
        return need

    def neediest_before(self, rank: tuple[int, int]) -> int | None:
        """The task that has that need. For an item, its map."""
        if not (need := self.largest_before(rank)):
            return None
        node = _leaf(rank)
        while self._largest.get(node := node // (node & -node) - 1) != need:
            pass
        while node < _leaf((0, 0)):
            node = 2 * node + (self._largest.get(2 * node) != need)
        return node >> _BITS & LAST


def _leaf(rank: tuple[int, int]) -> int:
    return (1 << _BITS | rank[0]) << _BITS | rank[1]
