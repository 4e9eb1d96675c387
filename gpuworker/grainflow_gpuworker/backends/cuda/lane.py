"""A lane on a GPU: one thread's stream, with the timing and the memory of the work that is queued on it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import cupy

from grainflow_gpuworker.backends.base import Lane
from grainflow_gpuworker.backends.cuda.torch import Torch

STATUS_NOT_READY = 600
CAPTURE_STATUSES = range(900, 909)  # errors of CUDA graph capture, which do not mean that the device is broken

# A lane keeps the source and target of each copy alive. At either limit it waits, so that it can release them.
MAX_HELD_BYTES = 128 << 20
MAX_HELD_COPIES = 1024


class _QueuedWork:
    """The events that time a run of grains, and the arrays that its copies still use."""

    def __init__(self, spare_events: list[tuple[Any, Any]]) -> None:
        self.spare_events = spare_events
        self.started = cupy.cuda.Event()
        self.finished = cupy.cuda.Event(block=True)  # any other kind of wait spins a core
        self.copies: list[tuple[Any, Any]] = []  # the events before and after each copy
        self.copy_ms = 0.0
        self.held: list[object] = []
        self.held_bytes = 0

    def wait(self) -> None:
        self.finished.synchronize()
        self.copy_ms += sum(cupy.cuda.get_elapsed_time(*events) for events in self.copies)
        self.forget_copies()
        self.held, self.held_bytes = [], 0

    def forget_copies(self) -> None:
        self.spare_events += self.copies
        self.copies = []

    def finish(self) -> tuple[float, float]:
        self.wait()
        return cupy.cuda.get_elapsed_time(self.started, self.finished) / 1000, self.copy_ms / 1000


class CudaLane(Lane):
    def __init__(self, stream: Any, max_held_bytes: int, torch: Torch | None = None) -> None:
        self.stream = stream
        self._torch = torch
        self._has_torch = False
        self._max_held_bytes = max_held_bytes
        self._work = _QueuedWork([])
        self._work.started.record(stream)
        self._other_stream_end = cupy.cuda.Event(disable_timing=True)

    def start_timing(self) -> None:
        self.stream.use()  # in case an earlier grain left a stream of its own current
        self._claim_torch()
        self._work.forget_copies()
        self._work.copy_ms = 0.0
        self._work.started.record(self.stream)

    def finish(self) -> tuple[float, float]:
        return self._mark_end().finish()

    def finish_later(self) -> Callable[[], tuple[float, float]]:
        work, self._work = self._mark_end(), _QueuedWork(self._work.spare_events)
        return work.finish

    def wait(self) -> None:
        self._mark_end().wait()

    def _mark_end(self) -> _QueuedWork:
        self.follow(cupy.cuda.get_current_stream())
        self.admit_torch()
        if self._torch is not None and self._has_torch:
            self._follow_pointer(self._torch.current_stream())
        self._work.finished.record(self.stream)
        self.is_downloading = False
        return self._work

    def is_idle(self) -> bool:
        runtime = cupy.cuda.runtime
        try:
            runtime.streamIsCapturing(0)  # this fails while any lane captures a graph, which a query would break
        except runtime.CUDARuntimeError as error:
            return error.status not in CAPTURE_STATUSES
        # A faulted stream counts as idle, so that the caller goes on and meets the fault. `Stream.done` stays false.
        return all(runtime.streamQuery(stream) != STATUS_NOT_READY for stream in (self.stream.ptr, 0))

    def end_capture(self) -> None:
        """Discard a graph that a failed grain was capturing, since the stream runs nothing until then."""
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.runtime.streamEndCapture(self.stream.ptr)

    def follow(self, stream: Any) -> None:
        """Make this lane's later work wait for all that `stream` has enqueued so far."""
        self._follow_pointer(stream.ptr)

    def _follow_pointer(self, stream: int) -> None:
        # CUDA itself orders stream 0 with a lane's blocking stream, and using it would hold up the other lanes.
        if stream not in (self.stream.ptr, 0):
            cupy.cuda.runtime.eventRecord(self._other_stream_end.ptr, stream)
            self.stream.wait_event(self._other_stream_end)

    def admit_torch(self) -> None:
        """Put PyTorch on this lane's stream, if another lane has imported it since this lane's grain began."""
        if not self._has_torch:
            self._claim_torch()

    def _claim_torch(self) -> None:
        """Make this lane's stream the current one in PyTorch, which keeps its own for each thread."""
        if self._torch is not None and self._torch.cuda is not None:
            self._follow_pointer(self._torch.use_stream(self.stream.ptr))
            self._has_torch = True

    def make_room(self) -> None:
        if self._work.held_bytes >= self._max_held_bytes or len(self._work.held) >= MAX_HELD_COPIES:
            self.wait()

    def hold(self, size: int, *arrays: object) -> None:
        """Keep `arrays` alive until the next wait, since the memory pools reuse a dropped block at once."""
        self._work.held.append(arrays)
        self._work.held_bytes += size

    def copy(self, enqueue: Any, host: Any, *device_arrays: object) -> None:
        """Time `enqueue(host address, size, stream)`, which is a copy in either direction."""
        # The current stream is the lane's, unless the grain has entered its own and expects the copy to run there.
        stream = cupy.cuda.get_current_stream()
        self.hold(host.nbytes, host, *device_arrays)
        spare = self._work.spare_events
        before, after = spare.pop() if spare else (cupy.cuda.Event(), cupy.cuda.Event())
        before.record(stream)
        enqueue(host.ctypes.data, host.nbytes, stream)
        after.record(stream)
        self._work.copies.append((before, after))
        self.follow(stream)

    def __del__(self) -> None:
        # A thread may end with copies under way.
        if self._work.held and not sys.is_finalizing():
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                self._work.finished.record(self.stream)
                self._work.finished.synchronize()
