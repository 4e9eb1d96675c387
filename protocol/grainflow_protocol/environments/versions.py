"""The version of the installed package that provides a module. It parses no metadata, which is slow."""

from __future__ import annotations

import contextlib
import functools
import os
import sys


@functools.cache
def _records(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return []


@functools.cache
def installed_version(module: str) -> str:
    """Empty if no package has it. A build's tag, such as `+cu128`, is left out."""
    records = [record for folder in sys.path if type(folder) is str for record in _records(folder)]
    named = (record for record in records if os.path.basename(record).lower().startswith(f"{module.lower()}-"))
    record = next(named, None) or next((record for record in records if _lists(record, module)), "")
    return record.removesuffix(".dist-info").rpartition("-")[2].partition("+")[0]


def _lists(record: str, module: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.join(record, "RECORD"), "rb") as file:
        paths = b"\n" + file.read()
        return any(f"\n{module}{rest},".encode() in paths for rest in ("/__init__.py", ".py"))
    return False
