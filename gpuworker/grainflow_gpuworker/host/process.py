"""One worker process, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import time

import msgspec

from grainflow_gpuworker.host import children, launch
from grainflow_gpuworker.host.progress import ProgressPage, new_descriptor
from grainflow_gpuworker.host.slots import Slot
from grainflow_gpuworker.streams.pipes import SupervisorPipes
from grainflow_protocol.wire import heap
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.messages import Suspect


class WorkerProcess:
    def __init__(self, settings: launch.WorkerSettings, slot: Slot, name: str) -> None:
        self.id = new_id()
        self.started_s = time.monotonic()
        self.has_started = False
        self.has_joined = False
        self.is_out_of_time = False
        self.was_dismissed = False
        self.start_error = ""
        self.cause = ""  # why it died, if we know more than the exit status tells
        self.timed_out: list[Suspect] = []  # what its lanes were running when one ran out of time
        self.was_cancelled = False
        self._extensions_ns: dict[int, int] = {}  # extra time, keyed by the deadline that it extends
        self._unread = b""

        page = new_descriptor()
        self.page = ProgressPage(page)
        status, theirs = os.pipe()
        self.status: int | None = status
        os.set_blocking(status, False)
        self._pipes = pipes = SupervisorPipes()
        message = launch.Launch(
            slot=slot,
            name=name,
            id=self.id,
            parent=os.getpid(),
            page=page,
            status=theirs,
            pipes=pipes.ends,
            **settings._asdict(),
        )
        try:
            # It starts by exec, since CUDA does not survive a fork, and unbuffered, since it may be killed.
            self._process = subprocess.Popen(
                [slot.python or sys.executable, "-P", "-u", "-m", "grainflow_gpuworker.run.main", name],
                stdin=subprocess.PIPE,
                pass_fds=(page, theirs, *(end for ends in pipes.ends.values() for end in ends)),
                env=heap.RECYCLING | os.environ | slot.environment | children.mark(settings.supervisor, self.id),
            )
        except OSError:
            os.close(status)
            raise
        finally:
            os.close(page)
            os.close(theirs)
            pipes.watch(lambda: self.page.heartbeat)
        self.pid = self._process.pid
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(msgspec.msgpack.encode(message))

    def has_ended(self) -> bool:
        ended = self._process.poll() is not None
        self._read_status()
        if ended:
            self._close_status()
            self._pipes.finish()
        return ended

    def _read_status(self) -> None:
        if self.status is None:
            return
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.status, 65536):
                self._unread += data
            self._close_status()
        *lines, self._unread = self._unread.split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            self.has_started |= line == launch.STARTED
            self.has_joined |= line == launch.JOINED
            self.is_out_of_time |= line == launch.OUT_OF_TIME
            self.was_dismissed |= line == launch.DISMISSED
            if line.startswith(launch.CANNOT_START):
                self.start_error = line.removeprefix(launch.CANNOT_START)
            elif line.startswith(launch.QUIT):
                self.cause = line.removeprefix(launch.QUIT)

    def _close_status(self) -> None:
        if self.status is not None:
            os.close(self.status)
            self.status = None

    def suspects(self) -> list[Suspect]:
        return [suspect for suspect, _ in self.page.running()]

    def deadline_s(self) -> float:
        """When the first of its running grains is out of time."""
        deadlines = [ns + self._extensions_ns.get(ns, 0) for _, ns in self.page.running() if ns]
        return min(deadlines) / 1e9 if deadlines and not self.timed_out else math.inf

    def extend_deadlines(self, seconds: float) -> None:
        earlier = self._extensions_ns
        self._extensions_ns = {ns: earlier.get(ns, 0) + int(seconds * 1e9) for _, ns in self.page.running()}

    @property
    def was_signalled(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM)

    def how_it_ended(self) -> str:
        code = self._process.returncode
        if self.cause or self.start_error:
            return self.cause or f"could not start: {self.start_error}"
        if code >= 0:
            return f"exited with status {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return f"was killed by {name}" + (" (perhaps for lack of memory)" if -code == signal.SIGKILL else "")

    def drain(self) -> None:
        self._process.terminate()

    def kill(self, cause: str = "") -> None:
        self.cause = self.cause or cause
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()
        self._pipes.finish()
