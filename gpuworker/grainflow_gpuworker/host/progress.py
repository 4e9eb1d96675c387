"""A page of shared memory in which a worker records what each lane is running.

The supervisor reads it when the worker cannot report for itself: it has crashed, or is stuck in native code.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Suspect

# A lane's fields. With COUNT 0 it is loading the job or running `setup`; with JOB 0 it is idle.
JOB, INDEX, COUNT, DEADLINE_NS = range(4)
_FIELDS = 4
RESULT_THREAD = limits.LANES  # the result thread is recorded like one more lane, after the real ones
_HEARTBEAT = (RESULT_THREAD + 1) * _FIELDS
_SIZE = (_HEARTBEAT + 1) * 8


def new_descriptor() -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("grainflow-page")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _SIZE)
    return descriptor


class ProgressPage:
    def __init__(self, descriptor: int) -> None:
        self._numbers = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")

    @property
    def heartbeat(self) -> int:
        """A counter that the worker raises several times a second, unless a grain holds the GIL."""
        return self._numbers[_HEARTBEAT]

    @heartbeat.setter
    def heartbeat(self, count: int) -> None:
        self._numbers[_HEARTBEAT] = count

    def lane(self, number: int) -> Any:
        return self._numbers[number * _FIELDS : (number + 1) * _FIELDS]

    def running(self) -> list[tuple[Suspect, int]]:
        """The grains that each busy lane is running, with its deadline (0 for none) on the monotonic clock."""
        found = []
        for number, job in enumerate(self._numbers[JOB:_HEARTBEAT:_FIELDS].tolist()):
            if job:
                # A lane writes its next deadline before its next index, so read them the other way round.
                lane = self.lane(number)
                index = lane[INDEX]
                found.append((Suspect(job, index, index + lane[COUNT]), lane[DEADLINE_NS]))
        return found
