"""Keeps a GPU busy under one lane: a second thread copies a slice's results out while the lane runs the next slice."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.run.jobs import Slice
from grainflow_protocol import tensors, values

_DEEPEST = 4
_SPARE_MEMORY_PART = 16  # the copy of a result may take at most 1/16 of the device's memory
_LONGEST_SAMPLE_S = 0.1


class ResultThread:
    """The thread that finishes overlapped slices, one at a time. It runs none of the user's functions."""

    def __init__(self, serve: Callable[[ResultThread], object]) -> None:
        """`serve` is the thread's body, which calls `take` and `release` in turn."""
        self._slices: queue.SimpleQueue[Slice] = queue.SimpleQueue()
        self._is_free = threading.Event()
        self._is_free.set()
        threading.Thread(target=serve, args=(self,), name="grainflow-results", daemon=True).start()

    def wait_until_free(self) -> None:
        self._is_free.wait()

    def give(self, slice: Slice) -> None:
        self._is_free.clear()
        self._slices.put(slice)

    def take(self) -> Slice:
        return self._slices.get()

    def release(self) -> None:
        self._is_free.set()


def device_bytes(value: Any, depth: int = _DEEPEST) -> int | None:
    """The size of a value's device arrays, or `None` if it also holds anything on the host that could change."""
    if values.is_atom(value):
        return 0
    if values.is_device_array(value) or tensors.is_bare_device_tensor(value):
        return int(value.nbytes)
    if not depth or type(value) not in (list, tuple, dict):
        return None
    total = 0
    for inner in [*value, *value.values()] if type(value) is dict else value:
        if (size := device_bytes(inner, depth - 1)) is None:
            return None
        total += size
    return total


def isolate_results(slice: Slice, backend: Backend, is_idle: bool) -> bool:
    """Copy what the next grains could overwrite in a slice's results. Returns whether overlap is safe and useful."""
    job = slice.batch.job
    assert job.program is not None
    if slice.partial is not None:  # the values in a fold are copies already
        nodes = [value for _, _, value in slice.partial.fold.nodes()]
        size = device_bytes(nodes) if job.program.reduce is values.add else None
        return size is not None and bool(size or not is_idle)
    size = device_bytes(slice.results)
    if size is None or (is_idle and not size) or size > backend.memory // _SPARE_MEMORY_PART:
        return False
    # The last call may have returned a buffer that the next call fills again, as a CUDA graph does.
    count = len(slice.results) if job.tuner else job.group
    try:
        slice.results[-count:] = _copy(slice.results[-count:], backend, {})
    except (MemoryError, RuntimeError):
        return False  # memory is short, or the device has a fault that the lane will meet when it waits
    return True


def _copy(value: Any, backend: Backend, copies: dict[int, Any]) -> Any:
    if values.is_atom(value):
        return value
    if type(value) is dict:
        return {key: _copy(inner, backend, copies) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_copy(inner, backend, copies) for inner in value])
    if id(value) not in copies:
        is_array = values.is_device_array(value)
        copies[id(value)] = backend.upload(value) if is_array else tensors.clone(value)
    return copies[id(value)]


class StallMeter:
    """Samples how long the main thread's grains use neither a core nor the GPU, as when they read files."""

    def __init__(self) -> None:
        """Create it on the main thread, whose CPU clock it reads."""
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._sampled_s = self._cpu_s = 0.0

    def sample(self, slice: Slice, now_s: float) -> None:
        cpu_s = time.clock_gettime(self._cpu_clock)
        elapsed_s = now_s - self._sampled_s
        asleep_s = elapsed_s - (cpu_s - self._cpu_s)
        self._sampled_s, self._cpu_s = now_s, cpu_s
        is_in_grain = slice.source is not None and not slice.is_compiling
        if is_in_grain and elapsed_s < min(3 * asleep_s, _LONGEST_SAMPLE_S) and slice.lane.is_idle():
            slice.batch.times.overlappable_s += asleep_s
