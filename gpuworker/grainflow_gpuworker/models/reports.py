"""Collects what grains give to `gf.report`, for the thread that next holds the worker's lock to send."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.run.jobs import LoadedJob, Slice
from grainflow_protocol import payloads
from grainflow_protocol.errors import LimitExceeded, PickleError, Stopped
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import Message, Progress, plain_text

_NUMBERS = frozenset({type(None), bool, int, float})

# A grain's index and values. Those that are not small and plain are the parts of their pickle, in a list.
Entry = tuple[int, dict[str, Any] | list[bytes]]


class _Queue:
    """One job's unsent reports. Past its rate, a grain's next report takes the place of its last."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.thinned: dict[int, Entry] = {}  # by grain
        self.serial = 0
        self.latest: tuple[int, dict[str, Any]] | None = None
        self.allowance = float(limits.REPORTS_AT_ONCE)
        self.counted_s = 0.0

    def add(self, entry: Entry, cost: float) -> None:
        now_s = time.monotonic()
        earned, self.counted_s = (now_s - self.counted_s) * limits.REPORTS_PER_S, now_s
        self.allowance = min(self.allowance + earned, limits.REPORTS_AT_ONCE)
        if self.allowance < cost:
            self.thinned[entry[0]] = entry
            return
        self.allowance -= cost
        self.thinned.pop(entry[0], None)  # it is older, and would be sent later
        self.entries.append(entry)


class Reports:
    def __init__(self, backend: Backend, is_heard: Callable[[], bool]) -> None:
        """`is_heard` says whether the broker takes reports."""
        self.is_pending = False
        self._backend = backend
        self._is_heard = is_heard
        self._queues: dict[LoadedJob, _Queue] = {}
        self._lock = threading.Lock()

    def add(self, slice: Slice, index: int, values: dict[str, Any]) -> None:
        """Raises `Stopped` if the grain has been told to stop."""
        job, serial = slice.batch.job, slice.batch.round.serial
        if not slice.batch.is_wanted:
            raise Stopped(f"{job.spec.name} was cancelled")
        if job.stopped_grains and (serial, index) in job.stopped_grains:
            raise Stopped(f"grain {index} of {job.spec.name} was told to stop")
        entry: Entry = index, values
        size = 0
        if not _NUMBERS.issuperset(map(type, values.values())):
            values = {name: _as_number(value) for name, value in values.items()}
            entry = index, values
            if job.spec.has_listener and not all(map(_is_plain, values.values())):
                entry = index, (parts := self._pickle(values))
                size = payload_bytes(parts)
        with self._lock:
            queue = self._queues.get(job) or self._queues.setdefault(job, _Queue())
            queue.serial, queue.latest = serial, (index, values)
            if job.spec.has_listener:
                queue.add(entry, 1 + size / limits.KIB)
            self.is_pending = True

    def _pickle(self, values: dict[str, Any]) -> list[bytes]:
        try:
            parts = payloads.Dump(values, device=self._backend).parts
        except Exception as error:
            raise PickleError(f"the values given to gf.report cannot be pickled: {error}") from error
        self._backend.lane().await_downloads()
        if (size := payload_bytes(parts)) > limits.REPORT_BYTES:
            raise LimitExceeded(
                f"a report takes {size:,} bytes, and the limit is {limits.REPORT_BYTES:,}: "
                "return large values, or write them to gf.output"
            )
        return list(map(bytes, parts))

    def send_pending(self, send: Callable[[Message, Payload], None]) -> None:
        """Call it before a grain's result is sent, which may end its job."""
        with self._lock:
            self.is_pending = False
            for job, queue in self._queues.items():
                if queue.latest is None:
                    continue
                entries, latest = [*queue.entries, *queue.thinned.values()], queue.latest
                queue.entries, queue.thinned, queue.latest = [], {}, None
                if self._is_heard() and not job.is_closed:
                    payload = [pickle.dumps(entries, 5)] if entries else NO_PAYLOAD
                    send(Progress(job.handle, queue.serial, "", _describe(*latest)), payload)

    def forget(self, job: LoadedJob) -> None:
        if job in self._queues:
            with self._lock:
                del self._queues[job]


def _is_plain(value: Any) -> bool:
    return type(value) in _NUMBERS or (type(value) is str and len(value) <= limits.NAME_CHARACTERS)


def _as_number(value: Any) -> Any:
    """A loss is often a tensor or a NumPy scalar, whose library the client may lack."""
    is_scalar = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
    return number if is_scalar and type(number := value.item()) in _NUMBERS else value


def _describe(index: int, values: dict[str, Any]) -> str:
    """It runs under the worker's lock, so it calls none of the user's code."""

    def shown(value: Any) -> str:
        if type(value) is float:
            return f"{value:.4g}"
        is_short = type(value) is str or (_is_plain(value) and not (type(value) is int and value.bit_length() > 200))
        return str(value)[:40] if is_short else f"<{type(value).__name__}>"

    return plain_text(" ".join([f"#{index}", *(f"{name}={shown(value)}" for name, value in values.items())]))
