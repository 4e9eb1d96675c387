"""A job's items, cut into blocks that the broker pulls. A block's bounds never change once it is cut."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any, NamedTuple

from grainflow.shipping.pickling import cannot_send, first_culprit
from grainflow_protocol import payloads, values
from grainflow_protocol.errors import GrainflowError, LimitExceeded
from grainflow_protocol.payloads import Access
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer, Payload, payload_bytes
from grainflow_protocol.wire.spans import Blocks

Block = tuple[int, int, Payload]

_FIRST_BLOCK = 64
_READING_S = 0.01  # a slow iterator's items go out as they come, and its caller gets back to the results
_PLAIN = {int, float, str, bytes, bool, type(None)}
_TABLE_NAMES = {"Table", "RecordBatch", "DataFrame", "LazyFrame"}
_TABLE_HINTS = {
    "pyarrow": "table.to_pylist() for rows, table.to_batches(1000) or a list of slices for pieces, or table.columns",
    "polars": "frame.iter_rows(named=True) for rows, frame.iter_slices(1000) for pieces, or frame.get_columns()",
}


class Annotator(NamedTuple):
    """Tells a worker, beside each block, of its items' files and keys."""

    keys: Sequence[int] = ()  # of all the job's items
    files_for: Callable[[Any, int], list[Any]] | None = None  # those that the function reads, given an item and index

    def add_to(self, block: list[Buffer], start: int, items: Any) -> list[Buffer]:
        if not (self.keys or self.files_for or payloads.referenced_by(block)):
            return block
        from grainflow.shipping import inputs

        has_files = bool(inputs.paths_in(payloads.referenced_by(block)))
        files = [_mentioned_by(item) if has_files else [] for item in items]
        for index, item in enumerate(items if self.files_for else (), start):
            with contextlib.suppress(Exception):  # the grain meets the same error, and fails alone
                thawed = payloads.load(item.parts) if type(item) is payloads.Frozen else item
                files[index - start] = files[index - start] + self.files_for(thawed, index)  # type: ignore[misc]
        return inputs.with_notes(block, files, list(self.keys[start : start + len(items)]))


def _mentioned_by(item: Any) -> list[Any]:
    if isinstance(item, payloads.Referenced):
        return [item]
    return payloads.referenced_by(item.parts if type(item) is payloads.Frozen else payloads.dump(item))


NO_NOTES = Annotator()


class Items:
    """A range, which travels in the program as three numbers."""

    is_iterator = False
    count = 0
    """How many items an iterator has given."""
    error: Exception | None = None
    """What an iterator raised, or why its next item cannot travel."""

    def __init__(self, total: int | None, indices: range | None = None) -> None:
        self.total = total
        self.expected = total
        self.indices = indices
        self.notes = NO_NOTES

    def block_at(self, index: int) -> Block | None:
        return None

    def getter(self, index: int, block: Block | None) -> Callable[[], Any]:
        """A function that gives one item later. Only an iterator's `block` must be given, since it keeps none."""
        if self.indices is not None:
            return functools.partial(self.indices.__getitem__, index)
        return lambda: _item_in(block or self.block_at(index), index)


class SequenceItems(Items):
    """Anything with a length and slices, pickled on demand. No block cuts a `group`."""

    def __init__(self, sequence: Any, access: Access, group: int = 1) -> None:
        super().__init__(len(sequence))
        self._group = group
        self._sequence = sequence
        self._access = access
        self._cuts: Blocks[Payload | None] = Blocks()
        self._length = _FIRST_BLOCK

    def block_at(self, index: int, *, keep: bool = False) -> Block | None:
        if (cut := self._cuts.find(index)) is not None:
            return cut[0], cut[1], cut[2] or self._dump(cut[0], cut[1])
        assert self.total is not None
        limit = self._cuts.next_start(index, self.total)
        if index >= limit:
            return None
        index -= index % self._group
        while True:
            stop = min(index + max(self._length - self._length % self._group, self._group), limit)
            payload = self._dump(index, stop)
            size = payload_bytes(payload)
            fitting = max(1, (stop - index) * limits.BLOCK_BYTES // size)
            self._length = min(fitting, 16 * self._length)
            if size <= 4 * limits.BLOCK_BYTES or stop <= index + self._group:
                break
        if keep and len(payload) > 1:
            payload = payloads.keeping([bytes(part) for part in payload], payloads.referenced_by(payload))
        self._cuts.put(index, stop, payload if keep else None)
        return index, stop, payload

    def getter(self, index: int, block: Block | None) -> Callable[[], Any]:
        if type(self._sequence) in (list, tuple):
            return functools.partial(operator.getitem, self._sequence[index : index + 1], 0)
        return super().getter(index, block)

    def snapshot(self) -> None:
        """Pickle everything now, so that later changes to the items do not reach the grains."""
        index = 0
        while (block := self.block_at(index, keep=True)) is not None:
            index = block[1]
        self._sequence = None

    def _slice(self, start: int, stop: int) -> Any:
        try:
            items = self._sequence[start:stop]
            items = items if is_sequence(items) else list(items)
            if len(items) != stop - start:
                raise IndexError(f"the slice has {len(items)} items")
        except Exception as error:
            raise GrainflowError(f"items {start} to {stop - 1} cannot be read: {error!r}") from error
        return items

    def _dump(self, start: int, stop: int) -> Payload:
        items = self._slice(start, stop)
        try:
            return self.notes.add_to(payloads.dump(items, self._access), start, items)
        except LimitExceeded as error:
            if stop - start <= self._group:
                raise cannot_send(f"item {start}", error) from error
            return [range(limits.PAYLOAD_BYTES)]  # only its length matters: the caller cuts a smaller block
        except Exception as error:
            named = ((_describe(index, item), item) for index, item in enumerate(items, start))
            raise first_culprit(named, f"items {start} to {stop - 1}", error) from error


class IteratorItems(Items):
    """Read once, by the caller's own thread. The ledger keeps the blocks until their results have arrived."""

    is_iterator = True

    def __init__(self, iterable: Iterable[Any], group: int = 1) -> None:
        super().__init__(None)
        self._group = group
        self.expected = operator.length_hint(iterable) or None
        self._iterator = iterate(iterable)

    def read(self, most: int) -> tuple[list[Block], bool]:
        """The next blocks, and whether the items have ended. It runs the user's code, so call it without the lock."""
        blocks: list[Block] = []
        start, until_s = self.count, time.perf_counter() + _READING_S
        size, has_ended, most = 0, False, most + -most % self._group
        while not has_ended and most > 0 and size < limits.PULL_BYTES:
            items, has_ended = self._read_block(start, most, until_s)
            if items:
                blocks.append((start, start + len(items), self.notes.add_to(payloads.dump(items), start, items)))
                start, most, size = start + len(items), most - len(items), size + payload_bytes(blocks[-1][2])
            if time.perf_counter() > until_s:
                break
        self.count = start
        if has_ended:
            self.total = self.expected = start
        return blocks, has_ended

    def _read_block(self, start: int, most: int, until_s: float) -> tuple[list[Any], bool]:
        items: list[Any] = []
        room, clock = limits.BLOCK_BYTES, time.perf_counter
        try:
            for item in itertools.islice(self._iterator, most):
                kind = type(item)
                if kind is int or kind is float:
                    room -= 8
                elif kind in _PLAIN or values.is_atom(item):
                    room -= values.estimate_bytes(item)
                else:
                    item = _freeze(start + len(items), item)  # the iterator may go on to reuse it
                    room -= payload_bytes(item.parts)
                items.append(item)
                if (room <= 0 or clock() > until_s) and not len(items) % self._group:
                    return items, False
        except Exception as error:
            self.error = error
        return items, len(items) < most


def iterate(items: Any) -> Iterator[Any]:
    """A data set that makes an item for any index ends at its length, as it does in PyTorch's loader."""
    is_indexed = hasattr(items, "__len__") and not hasattr(items, "__iter__")
    return itertools.islice(items, len(items)) if is_indexed else iter(items)


def listed(items: Any) -> list[Any]:
    """Copies of them all, since an iterator may reuse what it yields."""
    return [values.detach(item) for item in iterate(items)]


def _item_in(block: Block | None, index: int) -> Any:
    assert block is not None
    return payloads.load(block[2])[index - block[0]]


def _freeze(index: int, item: Any, access: Access = Access.WRITABLE) -> payloads.Frozen:
    try:
        return payloads.Frozen(item, access)
    except Exception as error:
        raise cannot_send(_describe(index, item), error) from error


def _describe(index: int, item: Any) -> str:
    return f"item {index} (a {type(item).__qualname__})"


def _is_array(items: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(items) in (numpy.ndarray, numpy.memmap) and items.ndim > 0


def is_sequence(items: Any) -> bool:
    return type(items) in (range, list, tuple) or _is_array(items)


def _has_slices(items: Any) -> bool:
    """Whether its slices give what looping over it gives. A table's do not, and nor do most data sets'."""
    if isinstance(items, str | bytes | bytearray) or hasattr(items, "keys") or not hasattr(items, "__len__"):
        return False
    try:
        return len(items) > 0 and not hasattr(first := items[0:1], "keys") and len(first) == 1 and not len(items[0:0])
    except Exception:
        return False


def _range_items(indices: range) -> Items:
    if indices[limits.GRAINS :]:
        raise LimitExceeded(f"a job has at most {limits.GRAINS:,} grains")
    return Items(len(indices), indices)


def check_iterable(items: Any) -> None:
    if hasattr(items, "__aiter__") and not hasattr(items, "__iter__"):
        raise TypeError("items must be an ordinary iterable, not an async one: use [item async for item in items]")
    if isinstance(items, numbers.Number) or not (hasattr(items, "__iter__") or hasattr(items, "__getitem__")):
        hint = f": for that many grains, pass range({items})" if hasattr(items, "__index__") else ""
        raise TypeError(f"items must be iterable, not {type(items).__name__}{hint}")
    if (kind := type(items)).__name__ in _TABLE_NAMES and (
        library := kind.__module__.partition(".")[0]
    ) in _TABLE_HINTS:
        raise TypeError(
            f"a {library} {kind.__name__} does not say what its items are, and a loop over it gives no rows: "
            f"pass {_TABLE_HINTS[library]}" + (", after collect()" if kind.__name__ == "LazyFrame" else "")
        )


def for_one_pass(items: Any, group: int = 1, *, outlives_call: bool) -> Items:
    check_iterable(items)
    if type(items) is range:
        return _range_items(items)
    if type(items) is list:
        return SequenceItems(items.copy() if outlives_call else items, Access.WRITABLE, group)
    if type(items) is tuple or _is_array(items) or _has_slices(items):
        return SequenceItems(items, Access.WRITABLE, group)
    return IteratorItems(items, group)


def for_rounds(items: Any, group: int = 1, notes: Annotator = NO_NOTES) -> Items:
    check_iterable(items)
    if type(items) is range:
        return _range_items(items)
    if _is_array(items):
        # A file may be larger than memory, so it is read on demand.
        is_file = isinstance(items, sys.modules["numpy"].memmap)
        return SequenceItems(items if is_file else items.copy(order="K"), Access.READ_ONLY, group)
    if not isinstance(items, MutableSequence | tuple) and not hasattr(items, "clone") and _has_slices(items):
        return SequenceItems(items, Access.READ_ONLY, group)  # such as a data set in a file; a tensor is copied
    # One by one, since an iterator may reuse what it yields.
    is_listed = type(items) in (list, tuple)
    kept = items if is_listed else [_kept(index, item) for index, item in enumerate(iterate(items))]
    sequence = SequenceItems(kept, Access.READ_ONLY, group)
    sequence.notes = notes
    sequence.snapshot()
    return sequence


def _kept(index: int, item: Any) -> Any:
    return item if values.is_atom(item) else _freeze(index, item, Access.READ_ONLY)
