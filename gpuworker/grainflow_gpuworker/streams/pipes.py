"""The pipes behind a worker's descriptors 1 and 2, to which native code and child processes write.

The worker reads them for its clients. Its supervisor holds them too, and copies to the host's log what the worker
cannot read: its last words before a crash, and what is written while a grain holds the GIL, which would otherwise
fill the pipe and block that grain for ever.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import select
import sys
import threading
from collections.abc import Callable

Ends = dict[int, tuple[int, int]]  # by descriptor, its pipe's ends for reading and for writing

_PIPE_BYTES = 65536
_MOST_READS = 16  # at a time, so that a flood does not keep the reader from its other work
_STALLED_S = 1.0


def _read(source: io.FileIO) -> bytes:
    data = chunk = source.read(_PIPE_BYTES) or b""
    while chunk and len(data) < _MOST_READS * _PIPE_BYTES:
        data += (chunk := source.read(_PIPE_BYTES) or b"")
    return data


class WorkerPipe:
    """The worker's side of one pipe. Making it points the descriptor at the pipe."""

    def __init__(self, descriptor: int, source: int, sink: int) -> None:
        self._log = os.dup(descriptor)
        self._descriptor, self._sink = descriptor, sink
        self.attach()
        for end in (source, sink):  # `sink` stays open, so that a grain that closes the descriptor ends nothing
            os.set_inheritable(end, False)
        self._source = io.FileIO(source)
        self._decoder = codecs.getincrementaldecoder(sys.getfilesystemencoding())("backslashreplace")

    def attach(self) -> None:
        """Point the descriptor at the pipe, whatever a grain has done to it."""
        os.dup2(self._sink, self._descriptor)

    def read(self) -> str:
        """What has been written since the last call. It never blocks."""
        return self._decoder.decode(data) if (data := _read(self._source)) else ""

    def log(self, text: str) -> None:
        """Write to where the descriptor pointed before."""
        with contextlib.suppress(OSError):  # the worker's own log is no concern of the grain
            os.write(self._log, text.encode(sys.getfilesystemencoding(), "backslashreplace"))


class SupervisorPipes:
    """The supervisor's side of one worker's pipes."""

    def __init__(self) -> None:
        streams = {1: sys.__stdout__, 2: sys.__stderr__}
        self.ends: Ends = {descriptor: os.pipe() for descriptor, stream in streams.items() if stream is not None}
        self._sources = {descriptor: io.FileIO(source) for descriptor, (source, _) in self.ends.items()}
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        for source, _ in self.ends.values():
            os.set_blocking(source, False)

    def watch(self, heartbeat: Callable[[], int]) -> None:
        """Call once the worker has its ends, or has failed to start. The pipes close when their last writer does."""
        for descriptor, (_, sink) in self.ends.items():
            os.close(sink)
            threading.Thread(
                target=self._watch, args=(descriptor, heartbeat), name="grainflow-pipe", daemon=True
            ).start()

    def finish(self) -> None:
        """Call once the worker has ended."""
        self._has_ended.set()
        for descriptor in self._sources:
            self._copy(descriptor)

    def _watch(self, descriptor: int, heartbeat: Callable[[], int]) -> None:
        source, readable, stalled_at = self._sources[descriptor], select.poll(), None
        readable.register(source, select.POLLIN)
        while readable.poll()[0][1] & select.POLLIN:
            if (count := heartbeat()) == stalled_at:
                self._copy(descriptor)
            else:
                self._has_ended.wait(_STALLED_S)
                stalled_at = count
        with self._lock:
            source.close()

    def _copy(self, descriptor: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not (source := self._sources[descriptor]).closed:
                os.write(descriptor, _read(source))
