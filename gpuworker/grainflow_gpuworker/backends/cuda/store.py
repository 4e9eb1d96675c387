"""Buffers on a GPU. All their memory is allocated and copied on one dedicated stream.

CuPy's pool gives a freed block only to the stream that took it. So a block may be dropped as soon as its copy out is
enqueued: the next buffer's copy in comes later on that stream, and handing it back to the driver waits for the device.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import cupy
import numpy as np

from grainflow_gpuworker.backends.cuda.pinned import STATUS_OUT_OF_MEMORY
from grainflow_gpuworker.memory.store import Fence, Store

_DRIVER_PART = 64  # 1/64 of the card is left to the driver, for kernels and library handles


class _StreamFence(Fence):
    def __init__(self) -> None:
        self._stream = cupy.cuda.get_current_stream()
        self._end: Any = None

    def close(self) -> None:
        self._end = self.mark()

    def mark(self) -> Any:
        return self._end or _mark(self._stream)


class CudaStore(Store):
    def __init__(self, memory: int, as_array: Callable[[Any], Any], upload_into: Callable[[Any, Any], None]) -> None:
        super().__init__(memory)
        self._as_array = as_array
        self._upload_into = upload_into
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.get_default_memory_pool()
        self._malloc = cupy.cuda.get_allocator()

    def watch_allocations(self, make_room: Callable[[int], bool]) -> None:
        def malloc(size: int) -> Any:
            while True:
                try:
                    return self._malloc(size)
                except MemoryError:
                    if size > self.memory or not make_room(size):
                        raise

        cupy.cuda.set_allocator(malloc)

    def room(self, resident_bytes: int, kept_bytes: int) -> int:
        used = self._pool.used_bytes()
        free, total = cupy.cuda.runtime.memGetInfo()
        room = min(self.memory - used, free + self._pool.total_bytes() - used - total // _DRIVER_PART)
        return int(room - max(kept_bytes - max(used - resident_bytes, 0), 0))

    def plain_bytes(self, resident_bytes: int) -> int:
        return int(self._pool.used_bytes() - resident_bytes)

    def as_array(self, value: Any) -> Any:
        return self._as_array(value)

    def on_device(self, shape: tuple[int, ...], dtype: Any, order: Any) -> tuple[Any, Any]:
        with self._on_own_stream():
            memory = self._malloc(math.prod(shape) * dtype.itemsize)
        return cupy.ndarray(shape, dtype, memory, order=order), _mark(self._stream)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Any:
        was = cupy.cuda.get_current_stream()  # `with` would not bring back a stream that was set by `use`
        self._stream.use()
        try:
            yield
        finally:
            was.use()

    def on_host(self, shape: tuple[int, ...], dtype: Any, order: Any) -> Any:
        """Allocate pinned memory directly, since a pool would round the size up to a power of two."""
        try:
            memory = cupy.cuda.PinnedMemory(max(math.prod(shape) * dtype.itemsize, 1))
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != STATUS_OUT_OF_MEMORY:
                raise
            return np.empty(shape, dtype, order)  # copies of a pageable array are still right, but they block
        return np.ndarray(shape, dtype, cupy.cuda.PinnedMemoryPointer(memory, 0), order=order)

    def fill(self, array: Any, source: Any) -> Any:
        self._upload_into(array, source)
        return _mark(cupy.cuda.get_current_stream())

    def copy_in(self, array: Any, host: Any) -> Any:
        array.data.copy_from_host_async(host.ctypes.data, host.nbytes, self._stream)
        return _mark(self._stream)

    def copy_out(self, array: Any, host: Any) -> Any:
        array.data.copy_to_host_async(host.ctypes.data, host.nbytes, self._stream)
        return _mark(self._stream)

    def view(self, array: Any, is_writable: bool) -> Any:
        return array.view()

    def stream_key(self) -> Hashable:
        return int(cupy.cuda.get_current_stream().ptr)

    def fence(self) -> Fence:
        return _StreamFence()

    def copy_after(self, fences: Iterable[Fence], mark: Any) -> None:
        self._stream.wait_event(mark)
        for fence in fences:
            assert isinstance(fence, _StreamFence)
            self._stream.wait_event(fence.mark())

    def run_after(self, mark: Any) -> None:
        cupy.cuda.get_current_stream().wait_event(mark)

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()


def _mark(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(block=True, disable_timing=True))
