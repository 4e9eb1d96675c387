"""Host arrays for asynchronous copies, in a bounded amount of pinned memory."""

from __future__ import annotations

import math
import weakref
from typing import Any

import cupy
import numpy as np

MAX_PINNED_BYTES = 1 << 30
PAGE_BYTES = 4096
STATUS_OUT_OF_MEMORY = 2  # the same number in the runtime and the driver


class _PinnedArrays:
    """A pool of pinned memory that counts what it really takes, since CuPy's rounds sizes up and has no limit."""

    def __init__(self) -> None:
        self._pool = cupy.cuda.PinnedMemoryPool(self._pin)
        self._pinned_bytes = 0  # changes only under the pool's lock

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], order: Any = "C") -> Any:
        """Return a pinned array or, past the limit, a pageable one. Its copies are still right, but may block."""
        try:
            block = self._pool.malloc(max(PAGE_BYTES, math.prod(shape) * dtype.itemsize))
        except MemoryError:
            if not self._pool.n_free_blocks():
                return np.empty(shape, dtype, order)
            self.release()  # idle blocks of other sizes fill the pool
            return self.empty(shape, dtype, order)
        return np.ndarray(shape, dtype, buffer=block, order=order)

    def release(self) -> None:
        """Unpin the blocks that no array uses. This waits for the whole device."""
        self._pool.free_all_blocks()

    def _pin(self, size: int) -> Any:
        if self._pinned_bytes + size > MAX_PINNED_BYTES:
            raise MemoryError
        try:
            memory = cupy.cuda.PinnedMemory(size)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == STATUS_OUT_OF_MEMORY:
                raise MemoryError from error
            raise
        self._pinned_bytes += size
        weakref.finalize(memory, self._count_unpinned, size)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    def _count_unpinned(self, size: int) -> None:
        self._pinned_bytes -= size


# One pool lives as long as the process. If it were collected, it would free blocks that arrays still use.
pinned = _PinnedArrays()
