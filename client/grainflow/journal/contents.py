"""Tells whether the client's files have changed, and reads each version of a file at most once to do so.

A stamp names one version of a file or folder by its status, and a digest names its content.
"""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import logging
import os
import stat
import threading
import time
from collections.abc import Callable

import msgspec

from grainflow.shipping import files, inputs
from grainflow_protocol.files import transfers
from grainflow_protocol.files.inputs import File

log = logging.getLogger("grainflow")

MISSING = b""  # the stamp and the digest of what cannot be read

_SAY_WAITING_S = 2.0
_SIZE_BYTES = 8  # a stamp begins with the size, so that smaller files sort first


def _hash(value: object) -> bytes:
    return hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=16).digest()


def stamp_of(file: File, *, may_wait: bool = True) -> bytes:
    try:
        found = list(transfers.walk(os.fsencode(file.origin)))
    except (OSError, ValueError):
        return MISSING
    versions = [(name, files.stamp(status)) for name, status in found if stat.S_ISREG(status.st_mode)]
    if any(type(version) is not tuple for _, version in versions):  # so fresh that another write might not show
        if may_wait:
            time.sleep(max(files.tick_ns(status) for _, status in found) / 1e9)
            return stamp_of(file, may_wait=False)
        return bytes(_SIZE_BYTES) + os.urandom(16)
    size = sum(status.st_size for _, status in found if stat.S_ISREG(status.st_mode))
    return size.to_bytes(_SIZE_BYTES) + _hash(ascii((file.source, [name for name, _ in found], versions)))


def _digest_so_far(file: File) -> bytes | None:
    """Hash some more of it. `None` means that there is more to come."""
    try:
        listing = inputs.list_content(file)
    except (OSError, ValueError):
        return MISSING
    return None if listing.is_pending else _hash([(entry.name, entry.digest) for entry in listing.entries])


class Contents:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.digests: dict[bytes, bytes] = {}  # by stamp
        self._unsaved: dict[bytes, bytes] = {}
        self._save: Callable[[dict[bytes, bytes]], None] | None = None
        self._wanted: dict[bytes, File] = {}  # by stamp
        self._queue: list[bytes] = []  # a heap of those stamps
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._waited_s = 0.0
        self._lock = threading.Lock()

    def save_with(self, save: Callable[[dict[bytes, bytes]], None]) -> None:
        """Until this is called the journal may be another job's, so nothing is written to it."""
        self._save = save
        if self._unsaved:
            save(self._unsaved)

    def digest(self, file: File, stamp: bytes | None = None) -> bytes:
        stamp = stamp_of(file) if stamp is None else stamp
        if (digest := self.digests.get(stamp)) is None:
            while (digest := self._wait_for_some(file)) is None:
                pass
            self._note(file, stamp, digest)
        return digest

    def _wait_for_some(self, file: File) -> bytes | None:
        began_s, earlier_s = time.monotonic(), self._waited_s
        digest = _digest_so_far(file)
        self._waited_s += time.monotonic() - began_s
        if earlier_s < _SAY_WAITING_S <= self._waited_s:
            log.warning("grainflow: the job waits while its checkpoint hashes files, such as %r", file.source)
        return digest

    def is_unchanged(self, file: File, stamp: bytes, earlier: bytes) -> bool:
        """Whether the file, which has `stamp`, holds what the version `earlier` held."""
        if stamp == earlier:
            return True
        if stamp[:_SIZE_BYTES] != earlier[:_SIZE_BYTES] or earlier not in self.digests:
            return False
        return self.digest(file, stamp) == self.digests[earlier]

    def _note(self, file: File, stamp: bytes, digest: bytes) -> None:
        if digest != MISSING and stamp_of(file, may_wait=False) == stamp:
            self.digests[stamp] = digest
            if self._save is None:
                self._unsaved[stamp] = digest
            else:
                self._save({stamp: digest})

    def learn_later(self, file: File, stamp: bytes) -> None:
        """Work out its digest in the background, so that it will be recognised after a copy or a touch."""
        with self._lock:
            if stamp == MISSING or stamp in self.digests or stamp in self._wanted:
                return
            self._wanted[stamp] = file
            heapq.heappush(self._queue, stamp)
            if self._thread is None:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    thread = threading.Thread(target=self._learn, name="grainflow-digests", daemon=True)
                    thread.start()
                    self._thread = thread

    def _learn(self) -> None:
        while True:
            with self._lock:
                if self._is_closed or not self._queue:
                    self._thread = None
                    return
                stamp = heapq.heappop(self._queue)
            if (digest := _digest_so_far(file := self._wanted[stamp])) is not None:
                self._note(file, stamp, digest)
            else:
                with self._lock:
                    heapq.heappush(self._queue, stamp)

    def close(self, wait_s: float = 0.0) -> None:
        """A file whose digest is not ready in time is known by its stamp alone, until a later run has read it."""
        try:
            if wait_s and not self._is_closed and (thread := self._thread) is not None:
                thread.join(wait_s)
        finally:
            self._is_closed = True
