"""The `Comm` that a rank is given. It checks the arguments, and lets one thread in at a time."""

from __future__ import annotations

import enum
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from grainflow_gpuworker.gang import signatures
from grainflow_gpuworker.gang.collectives import Collectives
from grainflow_gpuworker.gang.exchange import Outgoing, Receive
from grainflow_protocol import values
from grainflow_protocol.comm import ANY_SOURCE, ANY_TAG, MOST_TAG, PROC_NULL, Comm, CommError, Operation, Request

_HINTS = {
    "source": ". It comes first: a buffer is given as `out=`, and nobody is gf.PROC_NULL",
    "dest": ". Nobody is gf.PROC_NULL",
}


class GangComm(Comm):
    def __init__(self, collectives: Collectives, weights: Sequence[float], route: str, in_use: threading.Lock) -> None:
        self._collectives, self._exchange, self._links = collectives, collectives.exchange, collectives.exchange.links
        self._in_use = in_use
        self.rank, self.size, self.route = collectives.rank, collectives.size, route
        total = sum(weights)
        self.weights = tuple(weight / total for weight in weights)

    def _enter(self) -> None:
        if self._links.failure is None and self._in_use.acquire(False):
            if self._links.failure is None:
                return
            self._in_use.release()
        self._links.check()
        raise CommError("a Comm was used by two threads at once, or from inside one of its own calls")

    def send(self, x: Any, dest: int, tag: int = 0) -> None:
        if not (type(dest) is int and 0 <= dest < self.size and type(tag) is int and 0 <= tag <= MOST_TAG):
            dest, tag = self._to(dest, tag)
            if dest == PROC_NULL:
                return
        self._enter()
        try:
            if (outgoing := self._exchange.send(x, dest, tag)) is not None:
                self._exchange.complete(outgoing)
        finally:
            self._in_use.release()

    def recv(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, out: Any = None) -> Any:
        if not (type(source) is int and 0 <= source < self.size and type(tag) is int and -1 <= tag <= MOST_TAG):
            source, tag = self._from(source, tag)
            if source == PROC_NULL:
                return out
        if out is not None:
            _check_out(out)
        self._enter()
        try:
            return self._exchange.receive_now(source, tag, out)
        finally:
            self._in_use.release()

    def isend(self, x: Any, dest: int, tag: int = 0) -> Request:
        dest, tag = self._to(dest, tag)
        return _Request(self, None if dest == PROC_NULL else self._call(self._exchange.send, x, dest, tag, True))

    def irecv(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, out: Any = None) -> Request:
        source, tag = self._from(source, tag)
        if source == PROC_NULL:
            return _Request(self, None, out)
        if out is not None:
            _check_out(out)
        return _Request(self, self._call(self._exchange.receive, source, tag, out))

    def sendrecv(
        self,
        x: Any,
        dest: int,
        sendtag: int = 0,
        *,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        out: Any = None,
    ) -> Any:
        (dest, sendtag), (source, recvtag) = self._to(dest, sendtag), self._from(source, recvtag)
        if out is not None and source != PROC_NULL:
            _check_out(out)
        exchange = self._exchange
        self._enter()
        try:
            outgoing = None if dest == PROC_NULL else exchange.send(x, dest, sendtag, self._may_overlap(x, out))
            try:
                return out if source == PROC_NULL else exchange.receive_now(source, recvtag, out)
            finally:
                if self._links.failure is None:
                    exchange.complete(outgoing)
        finally:
            self._in_use.release()

    def _may_overlap(self, x: Any, out: Any) -> bool:
        if out is None:
            return False
        if values.is_device_array(x):
            return values.is_device_array(out) and x.data.mem is out.data.mem
        if type(x) is np.ndarray and not x.dtype.hasobject:
            return isinstance(out, np.ndarray) and np.may_share_memory(x, out)
        return True

    def barrier(self) -> None:
        self._together(self._collectives.barrier)

    def bcast(self, x: Any = None, root: int = 0) -> Any:
        return self._together(self._collectives.bcast, x, self._rank("root", root))

    def scatter(self, xs: Iterable[Any] | None = None, root: int = 0) -> Any:
        shares = []
        if (root := self._rank("root", root)) == self.rank:
            if not isinstance(xs, Iterable):
                raise TypeError(f"the root must give scatter one value for each rank, not a {type(xs).__name__}")
            if len(shares := list(itertools.islice(xs, self.size + 1))) != self.size:
                count = len(shares) if len(shares) < self.size else "more"
                raise ValueError(f"scatter needs one value for each of the {self.size} ranks, and got {count}")
        return self._together(self._collectives.scatter, shares, root)

    def gather(self, x: Any, root: int = 0) -> list[Any] | None:
        gathered: list[Any] | None = self._together(self._collectives.gather, x, self._rank("root", root))
        return gathered

    def allgather(self, x: Any) -> list[Any]:
        gathered: list[Any] = self._together(self._collectives.allgather, x)
        return gathered

    def allreduce(self, x: Any, op: Operation = "sum") -> Any:
        if not (op in signatures.OPERATIONS if isinstance(op, str) else callable(op)):
            raise ValueError(f'op must be "sum", "prod", "min", "max" or a function of two values, not {op!r}')
        return self._together(self._collectives.allreduce, x, op)

    def _call(self, action: Callable[..., Any], *arguments: Any) -> Any:
        self._enter()
        try:
            return action(*arguments)
        finally:
            self._in_use.release()

    def _together(self, collective: Callable[..., Any], *arguments: Any) -> Any:
        self._enter()
        try:
            return collective(*arguments)
        except BaseException as error:
            self._links.abort(error)  # the other ranks are half way through the collective, so the gang must fail
            raise
        finally:
            self._in_use.release()

    def _to(self, dest: Any, tag: Any) -> tuple[int, int]:
        if (dest := _whole("dest", dest)) != PROC_NULL:
            self._rank("dest", dest, ", or gf.PROC_NULL for nobody")
        return dest, _tag(tag, 0)

    def _from(self, source: Any, tag: Any) -> tuple[int, int]:
        if (source := _whole("source", source)) not in (ANY_SOURCE, PROC_NULL):
            self._rank("source", source, ", gf.ANY_SOURCE, or gf.PROC_NULL for nobody")
        return source, _tag(tag, ANY_TAG)

    def _rank(self, name: str, given: Any, others: str = "") -> int:
        if not 0 <= (rank := _whole(name, given)) < self.size:
            raise ValueError(f"{name} must be a rank from 0 to {self.size - 1}{others}, not {rank}")
        return rank


class _Request(Request):
    source = tag = None

    def __init__(self, comm: GangComm, pending: Outgoing | Receive | None, value: Any = None) -> None:
        self._comm, self._pending, self._value = comm, pending, value
        self._error: Exception | None = None

    def wait(self) -> Any:
        return self._advance(True)[1]

    def test(self) -> tuple[bool, Any]:
        return self._advance(False)

    def _advance(self, may_wait: bool) -> tuple[bool, Any]:
        if self._pending is not None:
            self._comm._call(self._settle, self._pending, may_wait)
        if self._error is not None:
            raise self._error
        return self._pending is None, self._value

    def _settle(self, pending: Outgoing | Receive, may_wait: bool) -> None:
        exchange = self._comm._exchange
        try:
            if may_wait:
                exchange.wait(pending)
            elif not exchange.test(pending):
                return
            if isinstance(pending, Receive) and pending.message is not None:
                self.source, self.tag = pending.message.source, pending.message.tag
                self._value = exchange.value(pending)
        except Exception as error:
            self._error = error
        self._pending = None

    def __repr__(self) -> str:
        return f"<Request ({'complete' if self._pending is None else 'under way'})>"


def _whole(name: str, given: Any) -> int:
    if type(given) is int:
        return given
    if isinstance(given, np.integer | enum.IntEnum):
        return int(given)
    hint = _HINTS.get(name, "") if given is None or hasattr(given, "shape") else ""
    raise TypeError(f"{name} must be a whole number, not {given!r:.80}{hint}")


def _tag(given: Any, least: int) -> int:
    if not least <= (tag := _whole("a tag", given)) <= MOST_TAG:
        raise ValueError(f"a tag must be from 0 to {MOST_TAG}{', or gf.ANY_TAG' * (least < 0)}, not {tag}")
    return tag


def _check_out(out: Any) -> None:
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError("`out` is read-only")
    elif not values.is_device_array(out):
        raise TypeError(f"`out` must be a NumPy or CuPy array, not a {type(out).__qualname__}")
