"""A folder of content by digest, which the workers of one supervisor share. It is made on first use.

The workers coordinate by file locks, since those end with their process: one worker fetches an entry while the others
wait, and no entry is deleted while a worker holds its lock.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable

_PREFIX = "grainflow-cache-"
_ENTRY = re.compile(r"[0-9a-f]{64}(\.file|\.program)?")  # a folder, or one file
_MANY_ENTRIES = 20
_TRIMMED_TO = 0.9


def new_path() -> str:
    return os.path.join(tempfile.gettempdir(), _PREFIX + os.urandom(8).hex())


def remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


def remove_abandoned() -> None:
    """Remove the caches that this user's supervisors left behind when they were killed."""
    with contextlib.suppress(OSError), os.scandir(tempfile.gettempdir()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.name.startswith(_PREFIX) and entry.stat(follow_symlinks=False).st_uid == os.getuid():
                    _remove_unless_held(entry.path)


def _remove_unless_held(path: str) -> bool:
    try:
        with contextlib.closing(FolderLock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            remove(path)
    except OSError:
        return False
    return True


def _remove_draft_unless_held(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            os.unlink(path)


class FolderLock:
    """A lock on a folder, until it is closed or dropped."""

    def __init__(self, path: str, mode: int = fcntl.LOCK_SH) -> None:
        self.path = path
        self.descriptor = descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.close = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, mode)
        status = os.fstat(descriptor)
        if not os.path.samestat(status, os.stat(path)):
            raise FileNotFoundError(path)  # the folder was removed while we waited for the lock
        if status.st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user")


class Cache:
    def __init__(self, path: str, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.parent = os.path.dirname(path)
        self._path = path
        self._total = os.path.join(path, ".total")
        self._root: FolderLock | None = None

    def _made(self, path: str, mode: int = fcntl.LOCK_SH) -> FolderLock:
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            with contextlib.suppress(FileNotFoundError):
                return FolderLock(path, mode)

    def path_of(self, name: str) -> str:
        """Of an entry, whether or not it exists."""
        if not _ENTRY.fullmatch(name):
            raise ValueError(f"{name!r} is not a digest")
        self._open()
        return os.path.join(self._path, name)

    def _open(self) -> None:
        if self._root is None or not os.path.isdir(self._path):  # a temp-file cleaner may have removed it
            self._root = self._made(self._path)

    def new_scratch(self) -> FolderLock:
        """A folder for one worker's own use, which does not count against the limit. What dead workers left goes."""
        self._open()
        for name in os.listdir(self._path):
            if name.endswith(".draft"):
                _remove_draft_unless_held(os.path.join(self._path, name))
        with contextlib.closing(self._made(top := os.path.join(self._path, "scratch"), fcntl.LOCK_EX)):
            for name in os.listdir(top):
                _remove_unless_held(os.path.join(top, name))
            return self._made(os.path.join(top, os.urandom(4).hex()))

    def get(self, digest: str, fill: Callable[[str], None]) -> FolderLock:
        """Lock and return the entry's folder. If it is missing, one worker of the host calls `fill` to write it."""
        path = self.path_of(digest)
        with contextlib.closing(self._made(turn := f"{path}.turn", fcntl.LOCK_EX)):
            try:
                with contextlib.suppress(FileNotFoundError):
                    lock = FolderLock(path)
                    os.utime(path)
                    return lock
                remove(draft := os.path.join(turn, "draft"))  # left by a worker that died while writing
                lock = self._made(draft)
                fill(draft)
                os.rename(draft, path)
                lock.path = path
            finally:
                remove(turn)
        self.note_added(_size(path))
        return lock

    def note_added(self, size: int) -> None:
        """Keep a running total, so that the entries are listed only once they may be past the limit."""
        with contextlib.suppress(OSError), open(os.open(self._total, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                total, in_use = int.from_bytes(file.read(8)) + size, int.from_bytes(file.read(8))
                # If many entries in use keep it past the limit, listing them for each new one would free nothing.
                if total > self.limit_bytes and (not size or total * _TRIMMED_TO > in_use):
                    total, count = self.trim(self.limit_bytes)
                    in_use = total if count > _MANY_ENTRIES and total > self.limit_bytes * _TRIMMED_TO else 0
                os.pwrite(file.fileno(), total.to_bytes(8) + in_use.to_bytes(8), 0)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a child that a grain has forked may hold the descriptor too

    def trim(self, most_bytes: int) -> tuple[int, int]:
        """Drop the least recently used entries that are not in use. Returns the size and count of what is left."""
        entries = []
        for name in filter(_ENTRY.fullmatch, os.listdir(self._path)):
            path = os.path.join(self._path, name)
            with contextlib.suppress(OSError):
                status = os.stat(path)
                entries.append((status.st_ctime_ns, path, status.st_size + 4096 if "." in name else _size(path)))
        total, count = sum(size for _, _, size in entries), len(entries)
        if count > _MANY_ENTRIES and total > most_bytes * _TRIMMED_TO:
            most_bytes = int(most_bytes * _TRIMMED_TO)  # listing so many is slow, so it must be rare
        for _, path, size in sorted(entries):
            if total > most_bytes and self._evict(path):
                total, count = total - size, count - 1
        return total, count

    def _evict(self, path: str) -> bool:
        """Remove an entry unless it is in use. A folder is renamed first, so that a crash leaves no partial entry."""
        try:
            if os.path.isfile(path):
                if is_unused := os.stat(path).st_nlink == 1:
                    os.unlink(path)
                return is_unused
            with contextlib.closing(FolderLock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)):
                os.rename(path, doomed := f"{path}.{os.urandom(4).hex()}")
        except OSError:
            return False
        remove(doomed)
        return True


def _size(path: str) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    # A file with several links is shared among entries, and must count only once.
    return 4096 + sum(status.st_size // (status.st_nlink or 1) for status in map(os.lstat, files))
