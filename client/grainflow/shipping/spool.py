"""Keeps versions of files on the client's disk, so that they can be read after the originals have changed or gone.

All is reached through open descriptors and has no name, so the system frees it however the process ends.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from grainflow_protocol.wire import limits

_LARGE_BYTES = 32 * limits.MIB
_MOST_OPEN = 64 if os.name == "posix" else 0  # on Windows an open file cannot be removed or replaced
_SPARE_BYTES = 64 * limits.MIB


class _Handle:
    """An open file that threads share. It closes when it is dropped."""

    def __init__(self, file: io.FileIO) -> None:
        self.size = 0  # of what has been appended
        self.close = weakref.finalize(self, file.close)
        self._file, self._lock = file, threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def append(self, data: bytes) -> None:
        with self._lock:
            self._file.seek(self.size)
            while data:
                data = data[self._file.write(data) :]
            self.size = self._file.tell()

    def truncate(self, size: int) -> None:
        with self._lock:
            self.size = self._file.truncate(size)


class Version(NamedTuple):
    """The content of one file at one time."""

    handle: _Handle
    offset: int
    size: int
    digest: str

    def read(self, offset: int, size: int) -> bytes:
        return self.handle.read(self.offset + offset, max(min(size, self.size - offset), 0))


class Spool:
    """Copies files end to end into one temporary file. A large one is only held open, so an edit in place spoils it."""

    def __init__(self) -> None:
        self._copies: _Handle | None = None
        self._handles: weakref.WeakSet[_Handle] = weakref.WeakSet()

    def keep(self, path: str) -> Version:
        original = _Handle(file := io.FileIO(path))
        pieces = iter(lambda: file.read(limits.MIB), b"")
        if os.fstat(file.fileno()).st_size < _LARGE_BYTES or len(self._handles) >= _MOST_OPEN:
            with file:
                return self._copy(pieces, path)
        self._handles.add(original)
        digest, size = hashlib.sha256(), 0
        for data in pieces:
            digest.update(data)
            size += len(data)
        return Version(original, 0, size, digest.hexdigest())

    def _copy(self, pieces: Iterable[bytes], path: str) -> Version:
        if self._copies is None:
            self._copies = _Handle(tempfile.TemporaryFile(buffering=0, prefix="grainflow-"))  # noqa: SIM115
            self._handles.add(self._copies)
        copies, start, digest = self._copies, self._copies.size, hashlib.sha256()
        for data in pieces:
            digest.update(data)
            try:
                copies.append(data)
            except OSError as error:
                remedy = f"the client copies uploads to {tempfile.gettempdir()}: free some space there, or set TMPDIR"
                raise OSError(error.errno, f"{error.strerror} ({remedy})", path) from None
        return Version(copies, start, copies.size - start, digest.hexdigest())

    @contextlib.contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """Give back the space of what is copied meanwhile, since an upload that fails may have filled the disk."""
        size = self._copies.size if self._copies else 0
        try:
            yield
        except BaseException:
            if self._copies is not None:
                self._copies.truncate(size)
            raise

    def compact(self, current: Iterable[Version]) -> dict[Version, Version]:
        """If most of the copies are outdated, move the current ones to a new file. Returns where each has gone."""
        moving = [version for version in current if version.handle is self._copies]
        if self._copies is None or self._copies.size < 2 * sum(version.size for version in moving) + _SPARE_BYTES:
            return {}
        self._copies = None  # it closes with the last job that has a version in it
        return {version: self._copy(_pieces(version), "") for version in moving}

    def close(self) -> None:
        self._copies = None
        for handle in list(self._handles):
            handle.close()


def _pieces(version: Version) -> Iterator[bytes]:
    return (version.read(offset, limits.MIB) for offset in range(0, version.size, limits.MIB))
