"""Gives each job a working folder that holds its uploads and nothing else, and keeps the files that it writes there.

The host has one copy of a client's uploads. A working folder links to those files, and serves the next job too if
nothing in it has changed.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from grainflow_gpuworker.host.cache import Cache, FolderLock
from grainflow_protocol import broadcast
from grainflow_protocol.wire.messages import JobEnvironment

log = logging.getLogger("grainflow")

_FILES = "files"  # the folder within a cache entry
_FETCHED = "fetched"  # beside it: the files as they came, whose links keep their contents in the cache
_TIMES = "times"  # beside it: the files' times of change when it was made
_COPIED_BYTES = 1 << 20
_SCAN_SHARE = 0.02  # of its time, the most that a job spends on reading the whole folder for outputs
_SCAN_CREDIT_S = 2.0  # it may use up its share of this much time at once
_WATCHED_FOLDERS = 16  # those nearest the top are looked at after every slice
_NAMED = 3


class WorkingFolder:
    """Everything in it that came from the client has a time of change in the past, so any later change shows."""

    def __init__(self, copy: FolderLock, cache: Cache) -> None:
        self._copy = copy  # while it is held, the client's next version needs only the files that differ
        source = os.path.join(copy.path, _FILES)
        self._lock = cache.get(os.urandom(32).hex(), lambda entry: _link_tree(source, os.path.join(entry, _FILES)))
        self.path = os.path.join(self._lock.path, _FILES)
        self._mark_ns = os.stat(source).st_mtime_ns
        entries = dict(_entries(self.path))
        self._names = set(entries)
        self._uploads = {name: _changed_ns(entry.path) for name, entry in entries.items() if not entry.is_dir()}
        self._watched = ["", *sorted(self._names - self._uploads.keys(), key=lambda name: name.count("/"))]
        del self._watched[_WATCHED_FOLDERS:]
        self._scan_at_s = 0.0
        self._kept_at = os.path.join(cache.parent, f"grainflow-files-{os.urandom(6).hex()}")
        self._has_outputs = False

    def is_unchanged(self) -> bool:
        if self._has_outputs:
            return False
        entries = dict(_entries(self.path))
        return entries.keys() == self._names and not self._outputs(entries)

    def _outputs(self, entries: dict[str, os.DirEntry[str]]) -> list[str]:
        """The files that are new or have been written to."""
        return sorted(
            name
            for name, entry in entries.items()
            if not entry.is_dir(follow_symlinks=False) and _changed_ns(entry.path) != self._uploads.get(name)
        )

    def look_for_outputs(self) -> None:
        """Call it between slices, before their results are sent, so that the job's client is still there to hear."""
        if self._has_outputs:
            return
        began_s = time.monotonic()
        touched = [path for name in self._watched if _changed_ns(path := f"{self.path}/{name}") != self._mark_ns]
        if not touched and began_s < self._scan_at_s:
            return
        for path in touched:
            with contextlib.suppress(OSError):
                os.utime(path, ns=(self._mark_ns, self._mark_ns))
        if outputs := self._outputs(dict(_entries(self.path))):
            log.warning("%s", self._keep(outputs))
        self._scan_at_s = max(self._scan_at_s, began_s - _SCAN_CREDIT_S) + (time.monotonic() - began_s) / _SCAN_SHARE

    def _keep(self, outputs: list[str]) -> str:
        """Move the folder out of the cache, so that the files outlast the worker however it ends. Returns a warning."""
        self._has_outputs = True
        try:
            os.chmod(self.path, 0o700)
            os.rename(self.path, self._kept_at)
            os.symlink(self._kept_at, self.path)  # the job may have noted the old path
            fate = f"They stay in {self._kept_at} on {socket.gethostname()}"
        except OSError as error:
            fate = f"They cannot be kept there ({error})"
        listed = ", ".join(outputs[:_NAMED]) + ", ..." * (len(outputs) > _NAMED)
        return (
            f"grainflow: a job wrote files beside its uploads ({listed}), which neither its client nor the next job "
            f"will see. {fate}. To send a file back, write it to gf.output(name). For scratch files use tempfile"
        )

    def clear(self) -> str:
        """Remove all but what the job wrote. Returns a warning about that, unless there has been one."""
        entries = dict(_entries(self.path))
        outputs = self._outputs(entries)
        warning = self._keep(outputs) if outputs and not self._has_outputs else ""
        if not outputs:
            shutil.rmtree(os.path.realpath(self.path), ignore_errors=True)
        for name in sorted((self._names & entries.keys()) - set(outputs), reverse=True):
            with contextlib.suppress(OSError):  # a folder that has outputs in it stays
                (os.unlink if name in self._uploads else os.rmdir)(entries[name].path)
        return warning


class Uploads:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._spare: dict[int, tuple[dict[str, str], WorkingFolder]] = {}  # by client, with the uploads that it holds

    def take(self, environment: JobEnvironment, fetch: Callable[[str], None]) -> WorkingFolder:
        """A folder for one job. `fetch` puts the job's uploads in an empty folder."""
        uploads, folder = self._spare.pop(environment.client, (None, None))
        if folder is not None and uploads == environment.uploads and folder.is_unchanged():
            return folder

        def fill(entry: str) -> None:
            os.mkdir(fetched := os.path.join(entry, _FETCHED))
            fetch(fetched)
            shutil.copytree(fetched, top := os.path.join(entry, _FILES), copy_function=_copy_if_small)
            mark_ns = (int(time.time()) - 2) * 10**9  # some file systems count in whole seconds
            for path in top, *(each.path for _, each in _entries(top) if each.is_dir() or each.stat().st_nlink == 1):
                os.utime(path, ns=(mark_ns, mark_ns))
            Path(entry, _TIMES).write_text(_times(top))

        # The files are read-only, but root can write to one, and so to the host's copy. Then another is made.
        attempt = 0
        while True:
            key = repr((environment.client, environment.uploads, attempt)).encode()
            copy = self._cache.get(broadcast.digest_of([key]), fill)
            if _times(os.path.join(copy.path, _FILES)) == Path(copy.path, _TIMES).read_text():
                return WorkingFolder(copy, self._cache)
            attempt += 1

    def give_back(self, environment: JobEnvironment, folder: WorkingFolder) -> None:
        """Offer an unchanged folder to the client's next job."""
        self._spare[environment.client] = environment.uploads, folder

    def forget(self, client: int | None) -> None:
        """Let go of the folder of a client that has gone, or with `None` of every client."""
        for each in list(self._spare) if client is None else [client]:
            self._spare.pop(each, None)


def _entries(folder: str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All that is below a folder, by relative name, but for the bytecode that Python writes by itself."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if entry.name != "__pycache__":
                yield prefix + entry.name, entry
                if entry.is_dir(follow_symlinks=False):
                    yield from _entries(entry.path, f"{prefix}{entry.name}/")


def _changed_ns(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except OSError:
        return -1


def _times(folder: str) -> str:
    return ascii(sorted((name, _changed_ns(entry.path)) for name, entry in _entries(folder)))


def _copy_if_small(source: str, target: str) -> None:
    """Equal contents are one file in the cache. Small ones often are equal, and a write must not reach the rest."""
    if os.path.getsize(source) < _COPIED_BYTES:
        shutil.copy(source, target)
    else:
        _link(source, target)


def _link_tree(source: str, target: str) -> None:
    shutil.copytree(source, target, copy_function=_link)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copy2(source, target)
