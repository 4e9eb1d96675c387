"""The supervisor's side of detached runs. A thread does all that needs the disk, so that its loop never waits."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from grainflow_gpuworker.host.launch import WorkerSettings
from grainflow_gpuworker.host.supervised import SupervisedSlot
from grainflow_protocol.wire.dialer import Dialer
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import AskHost, HostAnswer

if TYPE_CHECKING:
    from grainflow_gpuworker.detached.process import RunProcess

_FIRST_SWEEP_S = 60.0
_SWEEP_S = 3600.0
_STOP_S = 1.5


class RunService:
    """It loads nothing and starts no thread until a request comes, or it is time to remove expired runs."""

    def __init__(self, settings: WorkerSettings, dialer: Dialer) -> None:
        self._settings = settings
        self._dialer = dialer
        self._requests: deque[tuple[int, Payload] | None] = deque()  # None: only sweep
        self._waiting = threading.Semaphore(0)  # importing `queue` would add to every start-up
        self._answers: deque[tuple[int, Payload, RunProcess | None]] = deque()
        self._thread: threading.Thread | None = None
        self._processes: list[RunProcess] = []
        self._sweep_at_s = time.monotonic() + _FIRST_SWEEP_S

    def living(self) -> dict[int, int]:
        return {process.pid: process.id for process in self._processes}

    def receive(self, request: AskHost, payload: Payload) -> None:
        self._hand_over((request.job, payload))

    def step(self, slots: list[SupervisedSlot], now_s: float) -> bool:
        """Returns whether a run has ended, and may have left processes behind."""
        if now_s >= self._sweep_at_s:
            self._sweep_at_s = now_s + _SWEEP_S
            self._hand_over(None)
        while self._answers:
            number, payload, process = self._answers.popleft()
            # It is started here, since the loop would take another thread's new child for an orphan.
            if process is not None:
                payload = process.start(slots[0].slot if slots else None) or payload
                self._processes += [process] if process.pid else []
            self._dialer.send(HostAnswer(number), payload)
        count = len(self._processes)
        self._processes = [process for process in self._processes if not process.has_ended()]
        return len(self._processes) < count

    def close(self) -> None:
        """Give the runs a moment to end. The supervisor then kills what is left."""
        for process in self._processes:
            process.stop()
        until_s = time.monotonic() + _STOP_S
        for process in self._processes:
            process.wait(until_s - time.monotonic())

    def _hand_over(self, request: tuple[int, Payload] | None) -> None:
        self._requests.append(request)
        self._waiting.release()
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # the host is short of threads; the next request tries again
                (thread := threading.Thread(target=self._serve, name="grainflow-runs", daemon=True)).start()
                self._thread = thread

    def _serve(self) -> None:
        from grainflow_gpuworker.detached import answers

        while self._waiting.acquire():
            if (request := self._requests.popleft()) is None:
                answers.sweep()
            else:
                self._answers.append((request[0], *answers.answer(request[1], self._settings)))
                os.kill(os.getpid(), signal.SIGCHLD)  # wakes the supervisor's loop
