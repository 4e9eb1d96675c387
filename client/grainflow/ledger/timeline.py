"""The latest of what a job's lanes did, kept unread for `job.trace`."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Timeline

_OBJECT_BYTES = 320  # about what Python adds to a message, and to each report in it


class Entry(NamedTuple):
    message: Timeline
    epoch: int  # of the link, since another broker has another clock
    received_s: float
    size: int


class Timelines:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque()
        self.is_whole = True
        self._size = 0

    def add(self, message: Timeline, epoch: int, now_s: float) -> None:
        size = 2 * _OBJECT_BYTES
        for report in message.reports:
            size += len(report[3]) + _OBJECT_BYTES
        self.entries.append(Entry(message, epoch, now_s, size))
        self._size += size
        while self._size > limits.TRACE_BYTES:
            self._size -= self.entries.popleft().size
            self.is_whole = False
