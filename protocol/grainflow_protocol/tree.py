"""The fixed tree that reductions follow, so that the answer does not depend on who ran what.

A node covers an aligned range whose length is a power of two, and is `reduce(left half, right half)`.
What remains when every grain is in is one node per set bit of the count; those are joined left to right.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce as fold_left
from typing import Any

Reduce = Callable[[Any, Any], Any]
Node = tuple[int, int, Any]  # start, size, value

_ABSENT = object()


def aligned_ranges(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The (start, size) of the fewest nodes that cover a range."""
    while start < stop:
        size = 1 << ((stop - start).bit_length() - 1)
        if start:
            size = min(size, start & -start)
        yield start, size
        start += size


class Fold:
    """Partial results of one reduction. `reduce` may change its left operand."""

    def __init__(self, reduce: Reduce) -> None:
        self._reduce = reduce
        self._nodes: dict[tuple[int, int], Any] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, start: int, size: int, value: Any) -> None:
        while (sibling := self._nodes.pop((start ^ size, size), _ABSENT)) is not _ABSENT:
            value = self._reduce(sibling, value) if start & size else self._reduce(value, sibling)
            start &= ~size
            size *= 2
        self._nodes[start, size] = value

    def add_run(self, start: int, values: list[Any], reduce: Reduce) -> None:
        """Add consecutive leaves. They are reduced a level at a time, which keeps the loop in C."""
        for first, size in aligned_ranges(start, start + len(values)):
            level = values[first - start : first - start + size]
            while len(level) > 1:
                level = list(map(reduce, level[::2], level[1::2]))
            self.add(first, size, level[0])

    def nodes(self) -> list[Node]:
        return [(start, size, self._nodes[start, size]) for start, size in sorted(self._nodes)]

    def total(self) -> Any:
        return fold_left(self._reduce, [value for _, _, value in self.nodes()])


class Accumulator(Fold):
    """The fold for `reproducible=False`: it keeps one value, and reduces into it in order of arrival."""

    def add(self, start: int, size: int, value: Any) -> None:
        self._nodes[0, 0] = self._reduce(self._nodes[0, 0], value) if self._nodes else value


def new_fold(reduce: Reduce, reproducible: bool) -> Fold:
    return Fold(reduce) if reproducible else Accumulator(reduce)
