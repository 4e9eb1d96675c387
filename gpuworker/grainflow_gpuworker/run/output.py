"""Catches what grains print, log and warn, for their client."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import STDERR, STDOUT, Line, Message, Printed

_LINE_END = re.compile(r"\r\n|[\r\n]")
_WARN_EVERY_S = 10.0


class _Budget:
    """How many more lines one job may print. It refills at a steady rate."""

    def __init__(self) -> None:
        self.lines_left = float(limits.OUTPUT_LINES_AT_ONCE)
        self.printed_s = self.warn_at_s = 0.0


class Output:
    """Collects the output of jobs. Any thread may write, but `send_pending` needs the worker's lock."""

    def __init__(self, current_job: Callable[[], LoadedJob | None], *, echoes: bool) -> None:
        """With `echoes`, everything also goes to the worker's own streams."""
        self.pending: deque[tuple[int, Line]] = deque()
        self._current_job = current_job
        self._budgets: weakref.WeakKeyDictionary[LoadedJob, _Budget] = weakref.WeakKeyDictionary()
        self._levels: dict[str, int] = {}
        self._handler = _Handler(self, echoes)
        self._streams = _Stream(self, sys.stdout, STDOUT, echoes), _Stream(self, sys.stderr, STDERR, echoes)
        sys.stdout, sys.stderr = self._streams
        logging.root.addHandler(self._handler)
        os.register_at_fork(after_in_child=self.restore)

    def restore(self) -> None:
        sys.stdout, sys.stderr = (stream.original for stream in self._streams)
        logging.root.removeHandler(self._handler)
        self._current_job = lambda: None

    def follow(self, job: LoadedJob) -> None:
        sys.stdout, sys.stderr = self._streams  # an earlier job may have replaced them
        if self._handler not in logging.root.handlers:  # an earlier job called `basicConfig(force=True)`
            logging.root.handlers = [self._handler]
            self._levels = {}
        if (levels := job.spec.environment.log_levels) != self._levels:
            for name, level in (dict.fromkeys(self._levels, logging.NOTSET) | levels).items():
                logging.getLogger(name).setLevel(level)
            self._levels = levels

    @property
    def job(self) -> LoadedJob | None:
        job = self._current_job()
        return None if job is None or job.is_closed else job

    def add(self, job: LoadedJob, level: int, source: str, text: str) -> None:
        now_s, budget = time.monotonic(), self._budgets.get(job) or self._budgets.setdefault(job, _Budget())
        earned = (now_s - budget.printed_s) * limits.OUTPUT_LINES_PER_S
        budget.lines_left, budget.printed_s = min(budget.lines_left + earned, limits.OUTPUT_LINES_AT_ONCE), now_s
        if budget.lines_left >= 1:
            budget.lines_left -= 1
            self.pending.append((job.handle, (level, _sendable(source), _sendable(text))))
        elif now_s >= budget.warn_at_s:
            budget.warn_at_s = now_s + _WARN_EVERY_S
            notice = f"(output past {limits.OUTPUT_LINES_PER_S} lines a second is being dropped)"
            self.pending.append((job.handle, (STDERR, "", notice)))

    def end_lines(self) -> None:
        """Flush this thread's unfinished lines, since its grains have ended and will not complete them."""
        for stream in self._streams:
            if stream.unfinished.text:
                stream.add_lines("\n")

    def send_pending(self, send: Callable[[Message, Payload], None]) -> None:
        by_job: dict[int, list[Line]] = {}
        while self.pending:
            handle, line = self.pending.popleft()
            by_job.setdefault(handle, []).append(line)
        for handle, lines in by_job.items():
            for start in range(0, len(lines), 64):
                send(Printed(handle, "", lines[start : start + 64]), NO_PAYLOAD)


def _sendable(text: str) -> str:
    cut = text if len(text) <= limits.OUTPUT_LINE_CHARACTERS else text[: limits.OUTPUT_LINE_CHARACTERS] + " ..."
    return cut.encode(errors="backslashreplace").decode()


class _Unfinished(threading.local):
    text = ""


class _Stream:
    def __init__(self, output: Output, original: TextIO, level: int, echoes: bool) -> None:
        self.original = original
        self.unfinished = _Unfinished()
        self._output, self._level, self._echoes = output, level, echoes

    def write(self, text: str) -> int:
        if not self.add_lines(text) or self._echoes:
            with contextlib.suppress(OSError, ValueError):  # the worker's own log is no concern of the grain
                self.original.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.original.flush()

    def close(self) -> None:
        """Do nothing, since the stream belongs to every job."""

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def add_lines(self, text: str) -> bool:
        *lines, rest = _LINE_END.split(self.unfinished.text + text)
        if (job := self._output.job) is None:
            self.unfinished.text = ""
            return False
        self.unfinished.text = rest[: limits.OUTPUT_LINE_CHARACTERS + 1]
        for line in lines:
            self._output.add(job, self._level, "", line)
        return True

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Handler(logging.Handler):
    def __init__(self, output: Output, echoes: bool) -> None:
        super().__init__()
        self._output, self._echoes, self._stderr = output, echoes, sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            if (job := self._output.job) is not None:
                self._output.add(job, min(max(record.levelno, 0), 1000), record.name, text)
            if job is None or self._echoes:
                print(text, file=self._stderr)
        except Exception:
            self.handleError(record)
