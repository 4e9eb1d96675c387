"""A run's keeper: it holds the run's lock, starts the script, keeps its output, and records how it ended."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import sys
import time
from pathlib import Path

import msgspec

from grainflow_gpuworker.detached import script
from grainflow_gpuworker.detached.folder import RunFolder, write_whole
from grainflow_gpuworker.detached.log import LogWriter
from grainflow_gpuworker.detached.process import Orders
from grainflow_gpuworker.host import children
from grainflow_protocol.wire import runs

_TICK_S = 0.2
_HEARTBEAT_S = 10.0
_GRACE_S = {runs.CANCELLED: 3.0, runs.STOPPED: 0.5}  # between SIGTERM and SIGKILL


class Keeper:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._folder = RunFolder(Path(os.fsdecode(orders.folder)))
        self._log = LogWriter(self._folder.path)
        self._ending = ""  # the state that it will have, once it has been told to end
        self._kill_at_s = math.inf
        self._is_signalled = False

    def run(self) -> None:
        facts = self._folder.facts()
        if facts.attempts > 1:
            self._log.write(f"\ngrainflow: attempt {facts.attempts}\n".encode())
        children.adopt_orphans()
        output, theirs = os.pipe()
        if not (pid := os.fork()):
            os.close(self._orders.lock)
            script.become(self._orders, self._folder, theirs)
        os.close(theirs)
        os.set_blocking(output, False)
        code = self._watch(pid, output)
        children.end_orphans(0, {})
        while self._copy(output):
            pass
        os.utime(self._orders.lock)
        self._folder.environment.unlink(missing_ok=True)
        if code and os.getppid() != self._orders.parent:
            return  # the supervisor was killed, and the folder already says that the run died
        facts.state = self._ending or (runs.FAILED if code else runs.DONE)
        facts.exit_status = code if code >= 0 else 128 - code
        facts.note = "its host's `grainflow worker` was stopped" if self._ending == runs.STOPPED else ""
        if code < 0 and not self._ending:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            facts.note = f"it was killed by {name}" + ", perhaps for lack of memory" * (-code == signal.SIGKILL)
        write_whole(self._folder.facts_path, facts)

    def _watch(self, pid: int, output: int) -> int:
        wakeup, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_signal)
        watched, touch_at_s = [wakeup, output], 0.0
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            readable = select.select(watched, [], [], _TICK_S)[0]
            if wakeup in readable:
                os.read(wakeup, 4096)
                children.reap([pid])
            if output in readable and not self._copy(output):
                watched.remove(output)
            if (now_s := time.monotonic()) >= touch_at_s:
                touch_at_s = now_s + _HEARTBEAT_S
                with contextlib.suppress(OSError):
                    os.utime(self._orders.lock)
            self._end_if_told(pid, now_s)
        return os.waitstatus_to_exitcode(ended[1])

    def _note_signal(self, *_: object) -> None:
        self._is_signalled = True

    def _end_if_told(self, pid: int, now_s: float) -> None:
        if not self._ending:
            if self._is_signalled or os.getppid() != self._orders.parent:
                self._ending = runs.STOPPED
            elif self._folder.cancel_request.exists():
                self._ending = runs.CANCELLED
            else:
                return
            self._kill_at_s = now_s + _GRACE_S[self._ending]
            with contextlib.suppress(ProcessLookupError):  # it has no group of its own yet
                os.killpg(pid, signal.SIGTERM)
        elif now_s >= self._kill_at_s:
            os.kill(pid, signal.SIGKILL)

    def _copy(self, output: int) -> bool:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(output, 65536):
                self._log.write(data)
                return True
        return False


if __name__ == "__main__":
    Keeper(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Orders)).run()
