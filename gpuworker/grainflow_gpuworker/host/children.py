"""Ends the processes that grains have started, once their worker has gone. They would keep the GPU's memory.

Each worker puts a mark in its environment, which its descendants inherit. The supervisor also adopts their orphans,
which finds those with an environment of their own. As a script, this cleans up after a supervisor that was killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_VARIABLE = "GRAINFLOW_WORKER_MARK"
_SET_CHILD_SUBREAPER = 36
_MOST_PASSES = 100  # a process may start another while it is being killed


def mark(supervisor: int, worker: int) -> dict[str, str]:
    return {_VARIABLE: f"{supervisor}/{worker}"}


@contextlib.contextmanager
def adopting_orphans(supervisor: int) -> Iterator[None]:
    """Adopt the orphans of this process's descendants, and end them all on the way out, even after `kill -9`."""
    guard = _start_guard(supervisor)
    adopt_orphans()
    try:
        yield
    finally:
        end_orphans(supervisor, {})
        with contextlib.suppress(BrokenPipeError):
            os.write(guard, b"\n")
        os.close(guard)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def _start_guard(supervisor: int) -> int:
    """Leave a shell waiting on a pipe, whose end this returns. If that closes with no line, it runs this script."""
    script = 'exec 3<&0; (read -r line <&3 || exec "$0" -P -m grainflow_gpuworker.host.children "$1") &'
    command, quiet = ["/bin/sh", "-c", script, sys.executable, str(supervisor)], subprocess.DEVNULL
    theirs, ours = os.pipe()
    with contextlib.suppress(OSError):  # an image may have no shell
        subprocess.run(command, stdin=theirs, stdout=quiet, stderr=quiet, start_new_session=True, check=False)
    os.close(theirs)
    return ours


def end_orphans(supervisor: int, living: dict[int, int]) -> None:
    """Kill the adopted processes, except those of the `living` workers, which are given as ids by pid."""
    if not living and not _has_children():
        return
    import psutil

    spared = {mark(supervisor, worker)[_VARIABLE] for worker in living.values()}
    seen: set[psutil.Process] = set()
    for _ in range(_MOST_PASSES):
        orphans = {each for each in psutil.Process().children() if each.pid not in living} - seen
        if not orphans:
            return
        seen |= orphans
        for orphan in orphans:
            if _mark_of(orphan) not in spared:
                _kill_tree(orphan)


def reap(workers: Collection[int]) -> None:
    """Collect the adopted processes that have ended. Workers, given by pid, are left to whoever started them."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in workers:
            os.waitpid(ended.si_pid, 0)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _mark_of(process: psutil.Process) -> str:
    import psutil

    with contextlib.suppress(psutil.Error):
        return process.environ().get(_VARIABLE, "")
    return ""


def kill_tree_of(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        _kill_tree(psutil.Process(pid))


def _kill_tree(root: psutil.Process) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        root.suspend()  # so that it starts nothing between the listing and the kill
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _end_marked(supervisor: str) -> None:
    import psutil

    seen: set[psutil.Process] = set()
    for _ in range(_MOST_PASSES):
        marked = {each for each in psutil.process_iter() if _mark_of(each).startswith(f"{supervisor}/")} - seen
        if not marked:
            return
        seen |= marked
        for process in marked:
            _kill_tree(process)


if __name__ == "__main__":
    _end_marked(sys.argv[1])
