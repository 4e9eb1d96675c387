"""Copies device arrays to and from the host for a gang's messages, a chunk at a time through pinned memory."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from grainflow_gpuworker.backends.base import Staging
from grainflow_gpuworker.backends.cuda.lane import CudaLane
from grainflow_gpuworker.backends.cuda.pinned import pinned

CHUNKS_AHEAD = 2
_BYTE = np.dtype(np.uint8)


class CudaStaging(Staging):
    def __init__(self, lane: Callable[[], CudaLane]) -> None:
        self._lane = lane
        self._spare_events: list[Any] = []

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream()

    def read(self, array: Any, step: int) -> Iterator[tuple[int, Any]]:
        stream = cupy.cuda.get_current_stream()
        compact = array if array.flags.forc else array.copy("C")
        under_way: deque[tuple[int, Any, Any]] = deque()
        try:
            for start in range(0, compact.nbytes, step):
                host = pinned.empty((min(step, compact.nbytes - start),), _BYTE)
                copied = self._spare_events.pop() if self._spare_events else _new_event()
                (compact.data + start).copy_to_host_async(host.ctypes.data, host.nbytes, stream)
                copied.record(stream)
                under_way.append((start, host, copied))
                if len(under_way) > CHUNKS_AHEAD:
                    yield self._await_first(under_way)
            while under_way:
                yield self._await_first(under_way)
        finally:
            if under_way:  # wait, or the pool would reuse these blocks while copies still write to them
                with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                    under_way[-1][2].synchronize()

    def _await_first(self, under_way: deque[tuple[int, Any, Any]]) -> tuple[int, Any]:
        start, host, copied = under_way.popleft()
        copied.synchronize()
        self._spare_events.append(copied)
        return start, host

    def empty(self, shape: tuple[int, ...], dtype: Any, order: str, stream: Any) -> Any:
        with stream or contextlib.nullcontext():
            return cupy.empty(shape, dtype, order)

    def write(self, target: Any, offset: int, data: Any, stream: Any) -> None:
        if not len(data):
            return
        lane = self._lane()
        lane.make_room()
        staged = pinned.empty(data.shape, _BYTE)
        staged[...] = data
        with stream or contextlib.nullcontext():
            lane.copy((target.data + offset).copy_from_host_async, staged, target)

    def assign(self, target: Any, source: Any, stream: Any) -> None:
        lane = self._lane()
        lane.make_room()
        with stream or contextlib.nullcontext():
            cupy.copyto(target, source)
            lane.hold(source.nbytes, source, target)
            lane.follow(cupy.cuda.get_current_stream())


def _new_event() -> Any:
    return cupy.cuda.Event(block=True, disable_timing=True)
