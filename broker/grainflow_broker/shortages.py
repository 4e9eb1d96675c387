"""Notices that the broker is running out of descriptors or memory. libzmq would go silent, or abort."""

from __future__ import annotations

import contextlib
import os
import resource
from pathlib import Path

from grainflow_protocol.wire import heap, limits

CHECK_EVERY_BYTES = 16 * limits.MIB
_RESERVE_BYTES = CHECK_EVERY_BYTES + 3 * limits.LINK_WINDOW_BYTES
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")

NO_MEMORY = "the broker has run out of memory, which must hold each item or result that passes through it"


def of_descriptors() -> str:
    """What to tell people, or "" if there are some left."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"the broker has run out of file descriptors ({error.strerror}; its limit is {most}), so nobody else can "
            "connect. Raise `ulimit -n` for it: each worker takes two, and each client one"
        )
    return ""


def is_memory_short() -> bool:
    with contextlib.suppress(OSError):  # such as no descriptor to look with
        if _spare_bytes() < _RESERVE_BYTES:
            heap.release()
            return _spare_bytes() < _RESERVE_BYTES
    return False


def _spare_bytes() -> int:
    import psutil

    used, spare = psutil.Process().memory_info(), psutil.virtual_memory().available
    if spare < _RESERVE_BYTES:
        spare += psutil.swap_memory().free
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        spare = min(spare, most - used.vms)
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            spare = min(spare, int(path.read_text()) - used.rss)
    return int(spare)
