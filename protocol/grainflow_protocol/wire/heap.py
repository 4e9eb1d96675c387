"""Host memory for large payloads. A fresh page costs several times as much as copying into it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from grainflow_protocol.wire import limits

_HUGE_PAGE_BYTES = 2 * limits.MIB
# These thresholds are as high as glibc would raise them itself, but only after it has freed a block that large.
_MAPPED_BYTES = 32 * limits.MIB
_KEPT_BYTES = 2 * _MAPPED_BYTES
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers for `mallopt`

# The environment of a worker. It acts like `recycle`, but threads keep their arenas and the user may override it.
RECYCLING = {"MALLOC_MMAP_THRESHOLD_": str(_MAPPED_BYTES), "MALLOC_TRIM_THRESHOLD_": str(_KEPT_BYTES)}


def allocate(size: int) -> memoryview:
    """Return `size` bytes of writable, aligned memory, which may be uninitialised."""
    # NumPy does not clear what it allocates, and asks for huge pages. Where it is not loaded, arrays are rare.
    if (empty := getattr(sys.modules.get("numpy"), "empty", None)) is None:
        return memoryview(bytearray(size))
    if -size % _HUGE_PAGE_BYTES > size // 8:  # too much of the last huge page would be wasted
        return memoryview(empty(size, "u1"))
    padded = empty(size + _HUGE_PAGE_BYTES, "u1")
    start = -padded.__array_interface__["data"][0] % _HUGE_PAGE_BYTES
    return memoryview(padded)[start : start + size]


def recycle() -> None:
    """Have glibc keep what is freed for the next payload, until `release`. Call it before any thread starts."""
    if (mallopt := _from_libc("mallopt")) is not None:
        mallopt(_ARENA_MAX, 1)  # `release` can shrink only the main arena
        mallopt(_MMAP_THRESHOLD, _MAPPED_BYTES)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)


def release() -> None:
    """Give free pages back to the system."""
    if (malloc_trim := _from_libc("malloc_trim")) is not None:
        malloc_trim(0)


@functools.cache
def _from_libc(name: str) -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), name, None)
