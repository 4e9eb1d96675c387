"""Collective calls, made of messages between pairs of ranks."""

from __future__ import annotations

import copy
import operator
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from grainflow_gpuworker.gang import signatures
from grainflow_gpuworker.gang.exchange import Exchange
from grainflow_protocol import tensors, values
from grainflow_protocol.comm import CommError, Operation
from grainflow_protocol.wire import limits

SPLIT_BYTES = 512 * limits.KIB  # an array this large is split, and each rank reduces one part
FEW_RANKS = 4  # up to this many ranks all exchange values directly, and more form a tree

_UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_PLAIN: dict[str, Callable[[Any, Any], Any]] = {"sum": values.add, "prod": operator.mul, "min": min, "max": max}
_NUMBERS = int, float, complex, np.number, np.bool_
_DIGEST_MODULUS = (1 << 61) - 1


class Collectives:
    def __init__(self, exchange: Exchange, is_uniform: bool) -> None:
        """`is_uniform` says that all the ranks' processors give the same sums, down to the bits of a NaN."""
        self.exchange, self.rank, self.size = exchange, exchange.rank, len(exchange.peers)
        self.count = self.digest = 0
        self._backend = exchange.packer.backend
        self._is_uniform = is_uniform
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]

    def begin(self, kind: int, detail: int = 0, layout: int = 0) -> int:
        tag = signatures.tag(self.count, kind, detail, layout)
        self.count, self.digest = self.count + 1, (self.digest * 1_000_003 - tag) % _DIGEST_MODULUS
        return tag

    def finish(self) -> None:
        self.exchange.leave(self.count, self.digest)
        for rank in self._others:
            count, digest = self.exchange.peers[rank].final_collectives or (0, 0)
            if count != self.count:
                made = f"rank {self.rank} made {self.count} collective calls, but rank {rank} made {count}"
                raise CommError(f"{made}. {signatures.RULE}")
            if digest != self.digest:
                raise CommError(f"ranks {self.rank} and {rank} made different collective calls. {signatures.RULE}")

    def barrier(self) -> None:
        tag, step = self.begin(signatures.BARRIER), 1
        while step < self.size:
            sent = self.exchange.send(None, (self.rank + step) % self.size, tag)
            self.exchange.receive_now((self.rank - step) % self.size, tag)
            self.exchange.complete(sent)
            step *= 2

    def bcast(self, value: Any, root: int) -> Any:
        value = self._spread(value, root, self.begin(signatures.BCAST, root))
        return _copy(value) if self.rank == root else value

    def scatter(self, shares: list[Any], root: int) -> Any:
        tag = self.begin(signatures.SCATTER, root)
        if self.rank != root:
            return self.exchange.receive_now(root, tag)
        for sent in [self.exchange.send(shares[rank], rank, tag) for rank in self._others]:
            self.exchange.complete(sent)
        return _copy(shares[root])

    def gather(self, value: Any, root: int) -> list[Any] | None:
        tag = self.begin(signatures.GATHER, root)
        if self.rank != root:
            self.exchange.complete(self.exchange.send(value, root, tag))
            return None
        return self._collect(_copy(value), tag)

    def allgather(self, value: Any) -> list[Any]:
        return self.share(value, _copy(value), self.begin(signatures.ALLGATHER))

    def share(self, value: Any, own: Any, tag: int) -> list[Any]:
        """Exchange `value` with every rank. Returns the values by rank, with `own` in this rank's place."""
        sends = self._send_to_each(value, self._others, tag)
        gathered = self._collect(own, tag)
        for sent in sends:
            self.exchange.complete(sent)
        return gathered

    def _send_to_each(self, value: Any, ranks: list[int], tag: int) -> list[Any]:
        if not ranks:
            return []
        packed = self.exchange.packer.pack(value)
        return [self.exchange.send_packed(packed, rank, tag, False) for rank in ranks]

    def _collect(self, own: Any, tag: int) -> list[Any]:
        return [own if rank == self.rank else self.exchange.receive_now(rank, tag) for rank in range(self.size)]

    def _spread(self, value: Any, root: int, tag: int) -> Any:
        """Broadcast down a binomial tree. Each rank sends first to its largest branch."""
        place = (self.rank - root) % self.size
        reach = place & -place or 1 << self.size.bit_length()
        if place:
            value = self.exchange.receive_now((self.rank - reach) % self.size, tag)
        steps = [reach >> shift for shift in range(1, reach.bit_length())]
        children = [(self.rank + step) % self.size for step in steps if place + step < self.size]
        for sent in self._send_to_each(value, children, tag):
            self.exchange.complete(sent)
        return value

    def allreduce(self, value: Any, op: Operation) -> Any:
        """Pick an algorithm by the value's type and size. All follow the same tree of aligned ranges of ranks."""
        if not isinstance(op, str):
            tag = self.begin(signatures.ALLREDUCE, len(signatures.OPERATIONS))
            return self._reduce_by_tree(_copy(value), op, tag)
        detail = signatures.OPERATIONS.index(op)
        on_device = values.is_device_array(value)
        is_array = on_device or (type(value) is np.ndarray and value.dtype.kind in "biufc")
        if op == "sum" and (is_array or isinstance(value, np.bool_)) and value.dtype.kind == "b":
            value = value.astype(np.int64)  # a sum of booleans counts them, as gf.add does
        if is_array and value.nbytes >= SPLIT_BYTES:
            layout = zlib.crc32(repr((value.shape, value.dtype.str)).encode()) | 2
            return self.reduce_in_parts(value, op, self.begin(signatures.ALLREDUCE, detail, layout))
        if not (is_array or isinstance(value, _NUMBERS)):
            _refuse_lists_of_arrays(value)
            return self._reduce_by_tree(_copy(value), _combiner(op), self.begin(signatures.ALLREDUCE, detail))

        tag = self.begin(signatures.ALLREDUCE, detail, 1)
        if on_device:  # it goes through the host anyway, and summing there is cheaper than a kernel per step
            value = self._backend.download(value)
            self._backend.lane().await_downloads()
        if self.size == 1:
            total = _copy(value)
        elif op == "sum" and self.size <= FEW_RANKS and self._is_uniform:
            total = _fold(self.share(value, value, tag), _add_alike)
        else:
            total = self._reduce_by_tree(value, _combiner(op), tag)
        return self._backend.upload(total) if on_device else total

    def _reduce_by_tree(self, value: Any, combine: Callable[[Any, Any], Any], tag: int) -> Any:
        """Reduce to rank 0 and broadcast. Each step runs once, so even a nondeterministic function gives one answer."""
        total, step = value, 1
        while step < self.size and not self.rank & step:
            if self.rank + step < self.size:
                total = combine(total, self._placed_like(self.exchange.receive_now(self.rank + step, tag), value))
            step *= 2
        if self.rank:
            self.exchange.complete(self.exchange.send(total, self.rank - step, tag))
        return self._placed_like(self._spread(total, 0, tag), value)

    def _placed_like(self, value: Any, model: Any) -> Any:
        """Upload the arrays of `value` that `model` has on the device, since a CPU's rank sends only host arrays."""
        if self._backend.kind == "cpu":
            return value
        if values.is_device_array(model) and isinstance(value, np.ndarray | np.generic):
            return self._backend.upload(value)
        if type(model) is dict and type(value) is dict:
            return {key: self._placed_like(inner, model.get(key)) for key, inner in value.items()}
        if type(model) is tuple and type(value) is tuple and len(model) == len(value):
            return tuple(map(self._placed_like, value, model))
        return value

    def reduce_in_parts(self, array: Any, op: str, tag: int) -> Any:
        """Each rank reduces one part and sends it to the others, so each sends less than twice the array's size."""
        if self.size == 1:
            return array.copy()
        exchange, others = self.exchange, self._others
        xp = self._backend.xp if values.is_device_array(array) else np
        flat, total = array.ravel(), xp.empty(array.size, array.dtype)
        parts = [slice(flat.size * rank // self.size, flat.size * (rank + 1) // self.size) for rank in range(self.size)]
        own, reduced = flat[parts[self.rank]], total[parts[self.rank]]

        terms = [own if rank == self.rank else xp.empty_like(own) for rank in range(self.size)] if others[1:] else []
        terms = terms or [own, own]
        terms[others[0]] = reduced
        receives = [exchange.receive(rank, tag, terms[rank]) for rank in others]
        sends = [exchange.send(flat[parts[rank]], rank, tag) for rank in others]
        self._await(receives)
        ufunc = getattr(xp, _UFUNCS[op])
        _fold(terms, lambda left, right: ufunc(left, right, out=right if left is own or right is reduced else left))

        receives = [exchange.receive(rank, tag, total[parts[rank]]) for rank in others]
        sends += self._send_to_each(reduced, others, tag)
        self._await(receives)
        for sent in sends:
            exchange.complete(sent)
        return total.reshape(array.shape)

    def _await(self, receives: Iterable[Any]) -> None:
        for receive in receives:
            self.exchange.wait(receive)
            self.exchange.value(receive)


def _fold(terms: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
    while len(terms) > 1:
        terms = [*map(combine, terms[::2], terms[1::2]), *terms[len(terms) & ~1 :]]
    return terms[0]


def _add_alike(left: Any, right: Any) -> Any:
    _check_alike(left, right)
    return left + right


def _combiner(op: str) -> Callable[[Any, Any], Any]:
    def combine(left: Any, right: Any) -> Any:
        if isinstance(left, dict) and isinstance(right, dict):
            total = copy.copy(left)
            for key, value in right.items():
                total[key] = combine(left[key], value) if key in left else value
            return total
        # min and max compare tuples of numbers whole, so (value, rank) finds a value's rank, as MPI's MINLOC does.
        if isinstance(left, tuple) and isinstance(right, tuple) and (op in ("sum", "prod") or _holds_arrays(left)):
            if len(left) != len(right):
                raise CommError(f"the ranks gave allreduce tuples of {len(left)} and {len(right)} values")
            return getattr(left, "_make", tuple)(map(combine, left, right))
        _check_alike(left, right)
        if op in ("sum", "prod"):
            return _PLAIN[op](left, right)
        if tensors.is_tensor(left):
            return getattr(left, _UFUNCS[op])(right)
        if hasattr(left, "shape") or hasattr(right, "shape"):
            return getattr(np, _UFUNCS[op])(left, right)
        # A NaN on either side wins, as in NumPy. Python's min and max would keep it only on the left.
        return right if isinstance(right, float) and right != right else _PLAIN[op](left, right)

    return combine


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(map(_holds_arrays, value.values() if isinstance(value, dict) else value))
    return bool(getattr(value, "shape", ()))


def _refuse_lists_of_arrays(value: Any) -> None:
    """Raise for a list of arrays. `+` would concatenate the lists, but the user nearly always means elementwise."""
    if isinstance(value, list) and _holds_arrays(value):
        raise TypeError("allreduce takes several arrays as a tuple or a dict. To join lists, pass op=operator.add")
    if isinstance(value, dict | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            _refuse_lists_of_arrays(inner)


def _check_alike(left: Any, right: Any) -> None:
    if (shape := getattr(left, "shape", ())) != getattr(right, "shape", ()) or (
        shape and getattr(left, "dtype", None) != getattr(right, "dtype", None)
    ):
        found = (f"{getattr(x, 'shape', ())} {getattr(x, 'dtype', type(x).__name__)}" for x in (left, right))
        raise CommError("the ranks gave allreduce arrays that differ in shape or dtype: {} and {}".format(*found))


def _copy(value: Any) -> Any:
    """Copy a rank's own value, so that like the other ranks' values it shares nothing with the argument."""
    return values.detach(value)
