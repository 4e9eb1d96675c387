"""Reads a file or folder into an archive, again only when it has changed."""

from __future__ import annotations

import contextlib
import operator
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from grainflow_protocol import archives
from grainflow_protocol.broadcast import digest_of
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload

Listed = tuple[str, str, os.stat_result]  # its name in the archive, its path, and its status


version_of = operator.attrgetter("st_mtime_ns", "st_ctime_ns", "st_size", "st_ino")


class Archive(NamedTuple):
    digest: str
    payload: Payload


def tick_ns(status: os.stat_result) -> int:
    """How coarse the clock of a file's times may be."""
    return 20_000_000 if status.st_mtime_ns % 1_000_000_000 else 2_000_000_000


def stamp(status: os.stat_result) -> object:
    """Differs after any change. A very fresh one equals no other, since the clock is too coarse to tell."""
    if abs(time.time_ns() - status.st_mtime_ns) < tick_ns(status):
        return object()
    return version_of(status)


class Stamps:
    """Tells quickly that nothing has changed among some files and folders. Take it before they are read."""

    def __init__(self, top: list[str], skips: Callable[[str], bool]) -> None:
        self._paths = list(top)
        for folder, folders, names in (each for path in top for each in os.walk(path, followlinks=False)):
            folders[:] = [name for name in folders if not skips(name)]
            self._paths += [os.path.join(folder, name) for name in folders + names if not skips(name)]
        self._stamps: list[object] = []
        if not any(os.path.islink(path) and not os.path.isfile(path) for path in self._paths[len(top) :]):
            with contextlib.suppress(OSError):
                self._stamps = [stamp(os.stat(path)) for path in self._paths]

    def hold(self) -> bool:
        try:
            return list(map(version_of, map(os.stat, self._paths))) == self._stamps
        except OSError:
            return False


def walk(name: str, path: str, skips: Callable[[str], bool], marks: frozenset[str] = frozenset()) -> list[Listed]:
    """It leaves out the names that `skips` accepts, and the inner folders that hold one of the names in `marks`."""
    listed = []
    for each in _walk(name, path, skips, marks, ()):
        listed.append(each)
        if len(listed) > limits.SHIPPED_FILES:
            raise LimitExceeded(f"{path} holds more than {limits.SHIPPED_FILES:,} files")
    return listed


def _walk(
    name: str, path: str, skips: Callable[[str], bool], marks: frozenset[str], above: tuple[os.stat_result, ...]
) -> Iterator[Listed]:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not above:
            raise
        return  # a broken link, or an editor's file that has just gone
    if stat.S_ISREG(status.st_mode):
        yield name, path, status
    elif stat.S_ISDIR(status.st_mode) and not any(os.path.samestat(status, other) for other in above):
        inners = sorted(os.listdir(path))
        for inner in inners if not above or marks.isdisjoint(inners) else ():
            if not skips(inner):
                yield from _walk(f"{name}/{inner}", os.path.join(path, inner), skips, marks, (*above, status))


class Reader:
    def __init__(self) -> None:
        self._last: tuple[object, Archive] | None = None
        self._listed: list[Listed] | None = None

    def read(self, listed: list[Listed], extra: list[archives.File]) -> Archive:
        if listed is self._listed and self._last is not None:
            return self._last[1]
        stamps = [(path, stamp(status)) for _, path, status in listed]
        if self._last is None or self._last[0] != stamps:
            if (size := sum(status.st_size for _, _, status in listed)) > limits.PAYLOAD_BYTES:
                raise LimitExceeded(f"its files take {size:,} bytes, and the limit is {limits.PAYLOAD_BYTES:,}")
            files = [(name, bool(status.st_mode & stat.S_IXUSR), _content(path)) for name, path, status in listed]
            payload = archives.pack(files + extra)
            self._last = stamps, Archive(digest_of(payload), payload)
        self._listed = listed
        return self._last[1]


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
