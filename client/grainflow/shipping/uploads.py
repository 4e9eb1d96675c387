"""What `client.upload` has named, and the snapshots of it that jobs get. Only changed files are read again."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from grainflow.shipping import files
from grainflow.shipping.spool import Spool, Version
from grainflow_protocol import archives
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.files import transfers
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer, Payload

_HERE = "."
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})


class Uploaded(NamedTuple):
    version: Version
    is_executable: bool
    stamp: object


class Snapshot:
    """All the uploaded files at one time, by the names that grains open."""

    def __init__(self, uploaded: dict[str, Uploaded]) -> None:
        self.files = uploaded
        entries = [
            transfers.Entry(os.fsencode(name), file.version.digest, file.version.size, file.is_executable)
            for name, file in sorted(uploaded.items())
        ]
        self.digest = hashlib.sha256(msgspec.msgpack.encode(entries)).hexdigest()
        for entry in entries:
            entry.changed_s = int(time.time()) - 2  # in the past, so that a grain's write to it shows
        self.listing = msgspec.msgpack.encode(entries)

    def read(self, request: transfers.Read) -> list[Buffer]:
        return [
            self.files[os.fsdecode(name)].version.read(offset, min(size, transfers.PIECE_BYTES))
            for _, name, offset, size in request.pieces
        ]

    def archive(self) -> Payload:
        """All in one message, which is the only way that a worker or broker of 0.1.0 has."""
        if (size := sum(file.version.size for file in self.files.values())) > limits.PAYLOAD_BYTES:
            limit = f"the limit is {limits.PAYLOAD_BYTES:,} until this worker and the broker are upgraded"
            raise LimitExceeded(f"the uploads take {size:,} bytes, and {limit}")
        return archives.pack(
            [(name, file.is_executable, _whole(name, file.version)) for name, file in self.files.items()]
        )


def _whole(name: str, version: Version) -> bytes:
    step = 1024 * limits.MIB  # the system reads no more than 2 GiB at once
    content = b"".join(version.read(offset, step) for offset in range(0, version.size, step))
    if hashlib.sha256(content).hexdigest() != version.digest:
        raise OSError(errno.EBUSY, transfers.UPLOAD_CHANGED, name)
    return content


class _Source(NamedTuple):
    path: str
    files: dict[str, Uploaded]


class Uploads:
    def __init__(self, checkpoints: Collection[str]) -> None:
        """The paths in `checkpoints` are left out of folders, from whenever they are added."""
        self._checkpoints = checkpoints
        self._lock = threading.Lock()
        self._spool = Spool()
        self._sources: dict[str, _Source] = {}  # by relative name
        self._snapshot: Snapshot | None = None

    def add(self, path: str | os.PathLike[str], name: str | os.PathLike[str] | None, *, is_local: bool) -> str:
        if name is None and os.fspath(path) and not PurePath(path).parts:
            name = _HERE
        path = os.path.abspath(os.path.expanduser(path))
        relative = _relative_name(path) if name is None else PurePath(os.path.normpath(name))
        if relative.is_absolute() or ".." in relative.parts or not (relative.parts or (name and os.path.isdir(path))):
            raise ValueError(f"an upload needs a relative name such as 'data', not {str(relative)!r}: pass name=")
        name = relative.as_posix()
        with self._lock, self._spool.undoing_on_error():
            known = self._sources.get(name)
            # Workers on this machine run in the current folder, so it may never have to be read.
            is_needed = not (is_local and name == _HERE and path == os.getcwd())
            source = self._read(name, _Source(path, known.files if known else {})) if is_needed else _Source(path, {})
            for other in list(self._sources) if name != _HERE else ():
                if PurePath(other).is_relative_to(relative):
                    del self._sources[other]
                elif other != _HERE and relative.is_relative_to(other):
                    if PurePath(self._sources[other].path, relative.relative_to(other)) == PurePath(path):
                        return name  # it is already there
                    raise ValueError(f"{str(relative)!r} would be inside the upload {other!r}: pass another name=")
            self._sources[name], self._snapshot = source, None
        return name

    def are_in_place(self) -> bool:
        """Whether each is where its name leads from the current folder."""
        sources = list(self._sources.items())
        return all(os.path.abspath(name) == path and os.path.exists(path) for name, (path, _) in sources)

    def snapshot(self) -> Snapshot | None:
        """As the files are now, or `None` if nothing has been uploaded."""
        with self._lock:
            for name, source in self._sources.items():
                # If it has gone, it was a temporary file, and the last version serves.
                with contextlib.suppress(FileNotFoundError), self._spool.undoing_on_error():
                    if (now := self._read(name, source)) != source:
                        self._sources[name], self._snapshot = now, None
            if self._snapshot is None and self._sources:
                self._compact()
                self._snapshot = Snapshot(dict(self._merged()))
            return self._snapshot

    def _read(self, name: str, source: _Source) -> _Source:
        listed = files.walk(name, source.path, _is_clutter, _ENVIRONMENT_MARKS if name == _HERE else frozenset())
        skipped, found = self._checkpoint_files(), {}
        for inner, path, status in listed:
            if skipped and (status.st_dev, status.st_ino) in skipped and path != source.path:
                continue
            inner, stamp = inner.removeprefix("./"), (path, files.stamp(status))
            if (known := source.files.get(inner)) is not None and known.stamp == stamp:
                found[inner] = known
                continue
            try:
                found[inner] = Uploaded(self._spool.keep(path), bool(status.st_mode & stat.S_IXUSR), stamp)
            except FileNotFoundError:
                if not os.path.exists(source.path):
                    raise
        return _Source(source.path, found)

    def _checkpoint_files(self) -> set[tuple[int, int]]:
        found = set()
        for path in list(self._checkpoints):
            for each in path, f"{path}-journal":
                with contextlib.suppress(OSError):
                    found.add(((status := os.stat(each)).st_dev, status.st_ino))
        return found

    def _compact(self) -> None:
        current = (file.version for source in self._sources.values() for file in source.files.values())
        if moved := self._spool.compact(current):
            for _, uploaded in self._sources.values():
                for name, file in uploaded.items():
                    uploaded[name] = file._replace(version=moved.get(file.version, file.version))

    def _merged(self) -> Iterator[tuple[str, Uploaded]]:
        """Other uploads take the place of what the one named `.` has at their names."""
        names = self._sources.keys() - {_HERE}
        above = {folder.as_posix() for name in names for folder in PurePath(name).parents}
        below = tuple(f"{name}/" for name in names)
        for name, source in self._sources.items():
            for inner, file in source.files.items():
                if name != _HERE or not (inner in above or f"{inner}/".startswith(below)):
                    yield inner, file

    def close(self) -> None:
        self._sources, self._snapshot = {}, None
        self._spool.close()


def _is_clutter(name: str) -> bool:
    return name in (".git", "__pycache__") or name.startswith(".grainflow-")


def _relative_name(path: str) -> PurePath:
    here = PurePath(os.getcwd())
    is_below = PurePath(path).is_relative_to(here) and PurePath(path) != here
    return PurePath(path).relative_to(here) if is_below else PurePath(os.path.basename(path))
