"""Host memory, and the limit on swapped buffers. It checks what is free, since Linux overcommits and then kills."""

from __future__ import annotations

import contextlib
from pathlib import Path

from grainflow_gpuworker.host import cpus
from grainflow_protocol import settings
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.wire.limits import MIB

VARIABLE = "GRAINFLOW_SWAP"
MEMINFO = Path("/proc/meminfo")
_SPARE_BYTES = 256 * MIB
_ASK_EVERY_BYTES = 32 * MIB


class HostBudget:
    def __init__(self) -> None:
        self.used_bytes = 0
        self._unasked_bytes = 0
        text = settings.variable(VARIABLE)
        self._limit_bytes = settings.parse_size(text, VARIABLE) if text else cpus.usable_memory() * 3 // 4

    def take(self, size: int) -> None:
        if self.used_bytes + size > self._limit_bytes:
            raise self.full(size, f"its limit is {self._limit_bytes:,} ({VARIABLE} sets it)")
        self._unasked_bytes += size
        if self._unasked_bytes >= _ASK_EVERY_BYTES:
            if (available := _available()) is not None and available < size + _SPARE_BYTES:
                raise self.full(size, f"the host has only {available:,} left")
            self._unasked_bytes = 0
        self.used_bytes += size

    def give_back(self, size: int) -> None:
        self.used_bytes -= size

    def full(self, size: int, why: str) -> LimitExceeded:
        return LimitExceeded(
            f"host memory is full: a buffer of {size:,} bytes cannot be swapped out, since this process keeps "
            f"{self.used_bytes:,} bytes of buffers there already and {why}. Use fewer buffers, or more hosts"
        )


def is_short() -> bool:
    """Whether less than a tenth of what this process may use is left."""
    available = _available()
    return available is not None and available < cpus.usable_memory() // 10


def is_shortage(error: BaseException) -> bool:
    """Whether an allocation has failed on the host. PyTorch's own allocator there has no exception type."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def _available() -> int | None:
    with contextlib.suppress(OSError):
        for line in MEMINFO.read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return None
