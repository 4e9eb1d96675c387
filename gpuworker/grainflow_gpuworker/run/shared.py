"""The broadcast values that a worker has mapped from its host's cache."""

from __future__ import annotations

import json
import mmap
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from grainflow_gpuworker.host.cache import Cache
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.wire.link import Payload

_ALIGNMENT = 64
_MOST_KEPT = 128  # each mapped value holds file descriptors


class SharedValues:
    """Maps broadcast values. Those that no job is using are kept up to a limit, with their copies on the device."""

    def __init__(self, cache: Cache, limit_bytes: int) -> None:
        self._cache = cache
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._in_use: weakref.WeakValueDictionary[str, Broadcast[Any]] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[str, Broadcast[Any]] = OrderedDict()  # oldest first

    def get(self, digest: str, fetch: Callable[[], Payload]) -> Broadcast[Any]:
        with self._lock:
            handle = self._in_use.get(digest) or self._in_use.setdefault(digest, self._open(digest, fetch))
            kept = self._kept
            kept[digest] = handle
            kept.move_to_end(digest)
            while len(kept) > 1 and (
                len(kept) > _MOST_KEPT or sum(each.nbytes for each in kept.values()) > self._limit_bytes
            ):
                kept.popitem(last=False)
            return handle

    def release(self) -> None:
        self._kept = OrderedDict()

    def _open(self, digest: str, fetch: Callable[[], Payload]) -> Broadcast[Any]:
        fetched: list[Payload] = []

        def fill(folder: str) -> None:
            fetched.append(fetch())
            _write(fetched[0], folder)

        try:
            lock = self._cache.get(digest, fill)
            handle: Broadcast[Any] = Broadcast(digest, _map(lock.path))
        except OSError:  # the disk is full or read-only, so this worker keeps a copy of its own
            return Broadcast(digest, fetched[0] if fetched else fetch())
        weakref.finalize(handle, lock.close)
        return handle


def _write(payload: Payload, folder: str) -> None:
    places = []
    with open(os.path.join(folder, "parts"), "wb") as file:
        for part in payload:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places.append((file.tell(), len(part)))
            file.write(part)
    with open(os.path.join(folder, "places"), "w", encoding="ascii") as index:
        json.dump(places, index)


def _map(folder: str) -> Payload:
    """Map a value's parts into memory, so that every worker of the host shares the same pages."""
    with open(os.path.join(folder, "parts"), "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with open(os.path.join(folder, "places"), encoding="ascii") as index:
        return [view[start : start + size] for start, size in json.load(index)]
