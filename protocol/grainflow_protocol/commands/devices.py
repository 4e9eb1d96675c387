"""A command's place on its host: its slot number, its environment, and its turn on the device."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from grainflow_protocol import current

_KEPT = b"GRAINFLOW_WORKER_MARK"  # by which the supervisor finds a dead worker's descendants
_lanes_turn = threading.Lock()


def slot() -> int:
    return int(os.environ.get("GRAINFLOW_SLOT", "1"))


def environment() -> dict[bytes, bytes]:
    """This process's, without grainflow's own settings, among which is the token."""
    own: dict[bytes, bytes] = vars(os.environ)["_data"] if os.name == "posix" else {}  # much faster than a copy
    kept = {name: value for name, value in own.items() if not name.startswith(b"GRAINFLOW_") or name == _KEPT}
    if current.is_worker() and current.device().kind == "cpu":
        kept[b"CUDA_VISIBLE_DEVICES"] = b""
    return kept | {b"GRAINFLOW_SEED": b"%d" % (current.seed() >> 33)}


@contextlib.contextmanager
def turn(*, oversubscribe: bool) -> Iterator[None]:
    """Wait for the commands of this worker's other lanes, and of its GPU's other workers. `timeout` waits too."""
    with contextlib.ExitStack() as stack:
        runner = current.runner()
        with contextlib.nullcontext() if runner is None else runner.pausing_timeout():
            if current.is_worker():
                stack.enter_context(_lanes_turn)
            if not oversubscribe and (path := os.environ.get("GRAINFLOW_GPU_LOCK")):
                import fcntl

                file = stack.enter_context(open(path, "ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a grain's forked child may hold the file too
        yield
