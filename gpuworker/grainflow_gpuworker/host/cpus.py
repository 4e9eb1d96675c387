"""The cores and memory that this process may really use, which in a container is less than the host has."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, quota[0] // quota[1])  # rounded down, or the quota would throttle them all
    return max(1, cores)


def usable_memory() -> int:
    memory = _physical_memory()
    for group in _groups("memory"):
        memory = min([memory, *_numbers(group, "memory.max"), *_numbers(group, "memory.limit_in_bytes")])
    return memory


def _physical_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its parents, whose limits bind it too."""
    paths = {}  # by controller; in cgroup v2 the controller's name is empty
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))

    for line in _read(PROC / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        fields = line.split()
        root, mount_point, options = fields[3], Path(fields[4]), fields[-1].split(",")
        own = paths.get("") if " - cgroup2 " in line else paths.get(controller) if controller in options else None
        if own is None:
            continue
        # A container mounts only its own part of the tree.
        inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        yield from (mount_point / group for group in (inside, *inside.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files, or none if a file is missing or says "max" or -1 for no limit."""
    words = [word for name in names for word in _read(group / name).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
