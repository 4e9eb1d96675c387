"""Catches what grains print, log and warn, and what their native code and child processes write, for their client."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import select
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_gpuworker.streams.lines import Lines
from grainflow_gpuworker.streams.pipes import Ends, WorkerPipe
from grainflow_protocol.reducers import log_records
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import STDERR, STDOUT, Line, Message, Printed

_WARN_EVERY_S = 10.0
_LEVELS = {1: STDOUT, 2: STDERR}  # by descriptor
_PIPE = 0  # in place of a thread's id, for text that was read from a pipe

_Writer = tuple[LoadedJob, int, int]  # the job, the stream and the thread


class _Budget:
    """How many more lines one job may print. It refills at a steady rate."""

    def __init__(self) -> None:
        self.lines_left = float(limits.OUTPUT_LINES_AT_ONCE)
        self.printed_s = self.warn_at_s = 0.0


class Output:
    """Collects the output of jobs. Any thread may write, but `send_pending` needs the worker's lock."""

    def __init__(self, current_job: Callable[[], LoadedJob | None], pipes: Ends, *, echoes: bool) -> None:
        """With `echoes`, everything also goes to the worker's own streams."""
        self.pending: deque[tuple[int, Line, bytes]] = deque()
        self.is_restored = False
        self._current_job = current_job
        self._echoes = echoes
        self._budgets: weakref.WeakKeyDictionary[LoadedJob, _Budget] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._unfinished: dict[_Writer, Lines] = {}
        self._pipes = {_LEVELS[descriptor]: WorkerPipe(descriptor, *ends) for descriptor, ends in pipes.items()}
        self._readable = select.poll()
        for source, _ in pipes.values():
            self._readable.register(source, select.POLLIN)
        self._handler = _Handler(self)
        self._streams = _Stream(self, sys.stdout, STDOUT), _Stream(self, sys.stderr, STDERR)
        self.reset_streams()
        logging.root.addHandler(self._handler)
        os.register_at_fork(after_in_child=self.restore)

    def restore(self) -> None:
        """Write straight to the descriptors from now on, as a forked child and a crashing worker must."""
        sys.stdout, sys.stderr = originals = [stream.original for stream in self._streams]
        vars(sys).update(zip(("__stdout__", "__stderr__"), originals, strict=True))
        logging.root.handlers = [
            logging.StreamHandler() if handler is self._handler else handler for handler in logging.root.handlers
        ]
        self.is_restored = True

    def reset_streams(self) -> None:
        """Undo what an earlier job did to the streams and their descriptors."""
        stdout, stderr = self._streams
        vars(sys).update(stdout=stdout, stderr=stderr, __stdout__=stdout, __stderr__=stderr)
        for pipe in self._pipes.values():
            pipe.attach()  # this comes second, since a stream that has just been dropped may have closed it

    def restore_handler(self) -> None:
        if self._handler not in logging.root.handlers:  # an earlier job called `basicConfig(force=True)`
            logging.root.handlers = [self._handler]

    def write(self, level: int, text: str) -> None:
        with self._lock:
            self._read_pipes()  # what a child has written comes first
            self._write(level, threading.get_ident(), text)

    def tell_host(self, text: str) -> None:
        """Write a line to the worker's own log, and not to the client of whichever job is running."""
        if STDERR in self._pipes:
            self._pipes[STDERR].log(text + "\n")

    def log(self, record: logging.LogRecord, text: str) -> None:
        with self._lock:
            self._read_pipes()
            if (job := self._echo(STDERR, text + "\n")) is None:
                return
            self._release_held()
            if not self._spend_line(job):
                return
        line = min(max(record.levelno, 0), 1000), _sendable(record.name), _sendable(text)
        self.pending.append((job.handle, line, log_records.pack(record)))  # without the lock, as it runs user code

    def collect(self) -> None:
        """Take what the pipes hold, and the lines that have been held for long enough. Call it often."""
        with self._lock:
            self._read_pipes()
            for writer, lines in list(self._unfinished.items()):
                self._add(writer, lines.due(time.monotonic()))
                if lines.is_empty or writer[0].is_closed:
                    self._unfinished.pop(writer, None)

    def end_lines(self) -> None:
        """Flush the unfinished lines of this thread's grains, which have ended, and of what they started."""
        if (sys.stdout, sys.stderr) != self._streams:
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(Exception):  # what a grain's own wrapper holds would reach the next job
                    stream.flush()
        with self._lock:
            self._read_pipes()
            if self._unfinished:
                others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
                for writer in [writer for writer in self._unfinished if writer[2] not in others]:
                    self._add(writer, self._unfinished.pop(writer).end())

    def send_pending(self, send: Callable[[Message, Payload], None]) -> None:
        by_job: dict[int, list[tuple[Line, bytes]]] = {}
        while self.pending:
            handle, line, record = self.pending.popleft()
            by_job.setdefault(handle, []).append((line, record))
        for handle, entries in by_job.items():
            for start in range(0, len(entries), 64):
                lines, records = zip(*entries[start : start + 64], strict=True)
                send(Printed(handle, "", list(lines), list(records)), NO_PAYLOAD)

    def _read_pipes(self) -> None:
        if self._readable.poll(0):
            for level, pipe in self._pipes.items():
                self._write(level, _PIPE, pipe.read())

    def _echo(self, level: int, text: str) -> LoadedJob | None:
        """Write to the worker's own stream if that is wanted, and return the job that the text belongs to, if any."""
        job = self._current_job()
        job = None if job is None or job.is_closed else job
        if (job is None or self._echoes) and level in self._pipes:
            self._pipes[level].log(text)
        return job

    def _write(self, level: int, thread: int, text: str) -> None:
        if (job := self._echo(level, text)) is None:
            return
        writer, now_s = (job, level, thread), time.monotonic()
        lines = self._unfinished.pop(writer, None) or Lines(now_s)
        if done := lines.write(text, now_s):
            self._release_held()
            self._add(writer, done)
        if not lines.is_empty:
            self._unfinished[writer] = lines

    def _release_held(self) -> None:
        """A bar that has ended must be shown before the line that follows it on another stream."""
        for writer, lines in list(self._unfinished.items()):
            self._add(writer, lines.above_cursor())

    def _add(self, writer: _Writer, lines: list[str]) -> None:
        job, level, _ = writer
        for text in lines:
            if not self._spend_line(job):
                break
            self.pending.append((job.handle, (level, "", _sendable(text)), b""))

    def _spend_line(self, job: LoadedJob) -> bool:
        now_s, budget = time.monotonic(), self._budgets.get(job) or self._budgets.setdefault(job, _Budget())
        earned = (now_s - budget.printed_s) * limits.OUTPUT_LINES_PER_S
        budget.lines_left, budget.printed_s = min(budget.lines_left + earned, limits.OUTPUT_LINES_AT_ONCE), now_s
        if budget.lines_left >= 1:
            budget.lines_left -= 1
            return True
        if now_s >= budget.warn_at_s:
            budget.warn_at_s = now_s + _WARN_EVERY_S
            notice = f"(output past {limits.OUTPUT_LINES_PER_S} lines a second is being dropped)"
            self.pending.append((job.handle, (STDERR, "", notice), b""))
        return False


def _sendable(text: str) -> str:
    cut = text if len(text) <= limits.OUTPUT_LINE_CHARACTERS else text[: limits.OUTPUT_LINE_CHARACTERS] + " ..."
    return cut.encode(errors="backslashreplace").decode()


class _Stream:
    def __init__(self, output: Output, original: TextIO, level: int) -> None:
        self.original = original
        self._output, self._level = output, level

    @property
    def buffer(self) -> io.FileIO:
        """A new one each time, since a wrapper that a grain makes closes it when that is dropped."""
        return io.FileIO(self.original.fileno(), "w", closefd=False)

    def detach(self) -> io.FileIO:
        return self.buffer

    def reconfigure(self, **_: Any) -> None:
        """Do nothing, since the text goes to the client as it is."""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._output.is_restored:
            return self.original.write(text)
        self._output.write(self._level, text)
        return len(text)

    def flush(self) -> None:
        """Do nothing, since nothing is buffered."""

    def close(self) -> None:
        """Do nothing, since the stream belongs to every job."""

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Handler(logging.Handler):
    def __init__(self, output: Output) -> None:
        super().__init__()
        self._output = output

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._output.log(record, self.format(record))
        except Exception:
            self.handleError(record)
