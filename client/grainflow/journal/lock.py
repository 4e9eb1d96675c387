"""A lock on the journal's file that its own script cannot drop.

SQLite's lock belongs to the process, so it is lost when the script closes any other descriptor of the file, as a copy
or an upload does. This one belongs to a descriptor, and SQLite's connections elsewhere still run into it.
"""

from __future__ import annotations

import errno
import os
import struct
import sys

IS_NEEDED = hasattr(os, "fork")  # on Windows, SQLite's lock belongs to its own handle

_held: set[FileLock] = set()


class FileLock:
    """Makes the file if there is none. Raises `BlockingIOError` if it is in use."""

    def __init__(self, path: str) -> None:
        is_writable = os.access(path, os.W_OK) or not os.path.exists(path)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT if is_writable else os.O_RDONLY, 0o644)
        try:
            _lock(self._descriptor, "write" if is_writable else "read")
        except BaseException:
            os.close(self._descriptor)
            raise
        _held.add(self)

    def close(self) -> None:
        if self in _held:
            try:
                _lock(self._descriptor, "none")  # a child that has just been forked may still have the descriptor
            finally:
                self.forget()

    def forget(self) -> None:
        _held.discard(self)
        os.close(self._descriptor)


def _lock(descriptor: int, mode: str) -> None:
    import fcntl

    of_range, of_file = {
        "write": (fcntl.F_WRLCK, fcntl.LOCK_EX),
        "read": (fcntl.F_RDLCK, fcntl.LOCK_SH),
        "none": (fcntl.F_UNLCK, fcntl.LOCK_UN),
    }[mode]
    if sys.platform == "linux":  # where SQLite would not see an `flock`
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqq", of_range, os.SEEK_SET, 0, 0, 0))
            return
        except OSError as error:
            if error.errno == errno.EACCES:
                raise BlockingIOError(*error.args) from None
            if error.errno != errno.EINVAL:  # which means that the kernel has no such locks
                raise
    fcntl.flock(descriptor, of_file | fcntl.LOCK_NB)


def _forget_all() -> None:
    """Otherwise a forked child that outlives a killed script would keep its journal in use."""
    for lock in list(_held):
        lock.forget()


if IS_NEEDED:
    os.register_at_fork(after_in_child=_forget_all)
