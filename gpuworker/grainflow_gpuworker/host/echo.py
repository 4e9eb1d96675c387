"""Stands between a host's processes and its log, so that a full disk or a stalled reader harms none of them."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Iterator

_PATIENCE_MS = 1000  # how long a reader may stall before output is dropped
_LAST_LINES_S = 2.0


@contextlib.contextmanager
def through_pipes() -> Iterator[None]:
    """Point standard output and error at pipes, which children inherit, and copy from those what can be written."""
    by_file: dict[tuple[int, int], list[int]] = {}  # two streams to one file share a pipe, which keeps their order
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            by_file.setdefault((status.st_dev, status.st_ino), []).append(descriptor)
    with contextlib.ExitStack() as stack:
        for descriptors in by_file.values():
            log, (source, sink) = os.dup(descriptors[0]), os.pipe()
            thread = threading.Thread(target=_copy, args=(source, log), name="grainflow-echo", daemon=True)
            thread.start()
            stack.callback(thread.join, _LAST_LINES_S)
            for descriptor in descriptors:
                os.dup2(sink, descriptor)
                stack.callback(os.dup2, log, descriptor)
            os.close(sink)
        yield


def _copy(source: int, log: int) -> None:
    writable = select.poll()
    writable.register(log, select.POLLOUT)
    is_flowing = True
    while data := os.read(source, select.PIPE_BUF):  # a writable pipe takes this much without blocking
        if is_flowing := bool(writable.poll(_PATIENCE_MS if is_flowing else 0)):
            with contextlib.suppress(OSError):
                os.write(log, data)
    os.close(source)
