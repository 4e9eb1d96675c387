"""Sets and maps of grain indices, kept as ranges so that nothing grows with the number of grains."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Span = tuple[int, int]  # start, and one past the end
T = TypeVar("T")


class Spans:
    """A set of integers. Iterating gives its ranges in order."""

    __slots__ = ("_edges", "count")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # start, stop, start, stop, ...
        self.count = 0
        for start, stop in spans:
            self.add(start, stop)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __contains__(self, index: int) -> bool:
        return bisect_right(self._edges, index) % 2 == 1

    def __repr__(self) -> str:
        return f"Spans({list(self)})"

    def first(self) -> Span:
        return self._edges[0], self._edges[1]

    def add(self, start: int, stop: int) -> None:
        edges = self._edges
        if start >= stop:
            return
        if not edges or start > edges[-1]:
            edges += start, stop
            self.count += stop - start
        elif start == edges[-1]:
            edges[-1] = stop
            self.count += stop - start
        else:
            self.count += self._paint(start, stop, 1)

    def remove(self, start: int, stop: int) -> None:
        if start >= stop:
            return
        edges = self._edges
        at = bisect_right(edges, start)
        if at % 2 and stop <= edges[at]:  # the usual case: from within one range
            if start > edges[at - 1]:
                edges[at : at + 1] = (start, stop, edges[at]) if stop < edges[at] else (start,)
            elif stop < edges[at]:
                edges[at - 1] = stop
            else:
                del edges[at - 1 : at + 1]
            self.count -= stop - start
        else:
            self.count -= self._paint(start, stop, 0)

    def take(self, spans: list[Span]) -> int | None:
        """Remove the ranges, and return their total size. If one is empty or not all here, remove none: `None`."""
        edges, before = self._edges, self.count
        for taken, (start, stop) in enumerate(spans):
            at = bisect_right(edges, start)
            if not (at % 2 and start < stop <= edges[at]):
                for span in spans[:taken]:
                    self.add(*span)
                return None
            if stop - start == self.count:
                edges.clear()
                self.count = 0
            else:
                self.remove(start, stop)
        return before - self.count

    def covers(self, start: int, stop: int) -> bool:
        at = bisect_right(self._edges, start)
        return at % 2 == 1 and start < stop <= self._edges[at]

    def within(self, start: int, stop: int) -> list[Span]:
        return self._pieces(start, stop, 1)

    def gaps(self, start: int, stop: int) -> list[Span]:
        return self._pieces(start, stop, 0)

    def _pieces(self, start: int, stop: int, inside: int) -> list[Span]:
        if start >= stop:
            return []
        low = bisect_right(self._edges, start)
        cuts = [start, *self._edges[low : bisect_left(self._edges, stop)], stop]
        skip = (low + inside) % 2
        return list(zip(cuts[skip::2], cuts[skip + 1 :: 2], strict=False))

    def _paint(self, start: int, stop: int, inside: int) -> int:
        """Add the range if `inside` is 1, or remove it if 0. Returns how many integers changed."""
        changed = 0
        for low, high in self._pieces(start, stop, 1 - inside):
            changed += high - low
        edges = self._edges
        low, high = bisect_left(edges, start), bisect_right(edges, stop)
        edges[low:high] = [start] * (low % 2 != inside) + [stop] * (high % 2 != inside)
        return changed


class SpanMap(Generic[T]):
    """Maps every non-negative integer to an owner, or to `None`."""

    __slots__ = ("_owners", "_starts")

    def __init__(self) -> None:
        self._starts = [0]
        self._owners: list[T | None] = [None]

    def __iter__(self) -> Iterator[tuple[int, int, T]]:
        for start, stop, owner in zip(self._starts, self._starts[1:], self._owners, strict=False):
            if owner is not None:
                yield start, stop, owner

    def owner(self, index: int) -> T | None:
        return self._owners[bisect_right(self._starts, index) - 1]

    def pieces(self, start: int, stop: int) -> list[tuple[int, int, T | None]]:
        """The range, cut where its owner changes."""
        low, high = bisect_right(self._starts, start), bisect_left(self._starts, stop)
        if low == high:
            return [(start, stop, self._owners[low - 1])]
        cuts = [start, *self._starts[low:high], stop]
        return list(zip(cuts, cuts[1:], self._owners[low - 1 : high], strict=False))

    def assign(self, start: int, stop: int, owner: T | None) -> None:
        if start >= stop:
            return
        starts, owners = self._starts, self._owners
        low, high = bisect_left(starts, start), bisect_right(starts, stop)
        after = owners[high - 1]
        cuts = []
        if low == 0 or owners[low - 1] is not owner:
            cuts.append((start, owner))
        if after is not owner:
            cuts.append((stop, after))
        starts[low:high] = [at for at, _ in cuts]
        owners[low:high] = [who for _, who in cuts]


class Blocks(Generic[T]):
    """Ranges that never overlap or merge, each with a value: the blocks that a job's items are cut into."""

    __slots__ = ("_entries", "_starts")

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: list[tuple[int, int, T]] = []

    def __iter__(self) -> Iterator[tuple[int, int, T]]:
        return iter(self._entries.copy())

    def put(self, start: int, stop: int, value: T) -> None:
        self.pop(start)
        at = bisect_left(self._starts, start)
        self._starts.insert(at, start)
        self._entries.insert(at, (start, stop, value))

    def pop(self, start: int) -> T | None:
        at = bisect_left(self._starts, start)
        if at == len(self._starts) or self._starts[at] != start:
            return None
        del self._starts[at]
        return self._entries.pop(at)[2]

    def find(self, index: int) -> tuple[int, int, T] | None:
        at = bisect_right(self._starts, index) - 1
        return self._entries[at] if at >= 0 and index < self._entries[at][1] else None

    def touching(self, start: int, stop: int) -> list[tuple[int, int, T]]:
        low = bisect_right(self._starts, start) - 1
        if low < 0 or self._entries[low][1] <= start:
            low += 1
        return self._entries[low : bisect_left(self._starts, stop)]

    def next_start(self, index: int, default: int) -> int:
        at = bisect_right(self._starts, index)
        return self._starts[at] if at < len(self._starts) else default
