"""Files in the host's cache, by their content. A grain gets a hard link, so the cache may drop one at any time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil

from grainflow_gpuworker.host.cache import Cache
from grainflow_protocol.files.transfers import Entry


def key_of(entry: Entry) -> str:
    """Links share their permissions, so those are part of the content."""
    return entry.digest + (".program" if entry.is_executable else ".file")


class Draft:
    """A file that is being fetched. Its lock makes the host's other workers wait for it, and not fetch it too."""

    def __init__(self, cache: Cache, entry: Entry, descriptor: int) -> None:
        self.entry = entry
        self._cache, self._path = cache, cache.path_of(key_of(entry))
        self._file = open(descriptor, "wb")  # noqa: SIM115
        self._hash = hashlib.sha256()
        self._is_kept = False

    @classmethod
    def begin(cls, cache: Cache, entry: Entry, *, wait: bool) -> Draft | None:
        """`None` if another worker has it, or has just finished it."""
        path = cache.path_of(key_of(entry))
        descriptor = os.open(f"{path}.draft", os.O_WRONLY | os.O_CREAT, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(f"{path}.draft")):
                if not os.path.exists(path):
                    os.ftruncate(descriptor, 0)  # a worker may have died while it wrote
                    return cls(cache, entry, descriptor)
                os.unlink(f"{path}.draft")
        os.close(descriptor)
        return None

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)

    def keep(self, targets: list[str]) -> bool:
        """Put it in the cache and link these paths to it, unless it is not what was described."""
        if self._hash.hexdigest() != self.entry.digest:
            return False
        self._file.flush()
        descriptor, changed_ns = self._file.fileno(), self.entry.changed_s * 10**9
        os.utime(descriptor, ns=(changed_ns, changed_ns))
        for target in targets:
            _link(f"{self._path}.draft", target)
        os.rename(f"{self._path}.draft", self._path)
        self._is_kept = True
        os.fchmod(descriptor, 0o555 if self.entry.is_executable else 0o444)
        return True

    def close(self) -> None:
        if not self._is_kept:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._path}.draft")
        fcntl.flock(self._file, fcntl.LOCK_UN)  # a child that a grain has forked may hold the descriptor too
        with contextlib.suppress(OSError):
            self._file.close()


def take(cache: Cache, entry: Entry, target: str | None) -> bool:
    """Whether the cache has this content. If so, `target` is linked to it."""
    path = cache.path_of(key_of(entry))
    try:
        status = os.stat(path)
        # It is read-only, but root can write to it. Its time of change is then no longer a whole second.
        if status.st_mtime_ns % 10**9 or status.st_size != entry.size:
            os.unlink(path)
            return False
        if target is None:
            os.chmod(path, status.st_mode)  # which marks it as used, as a link does
        else:
            _link(path, target)
    except FileNotFoundError:
        return False
    return True


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.EXDEV):
            raise
        shutil.copy2(source, target)
