"""The call behind `workers`, `jobs` and `wait_for_workers`."""

from __future__ import annotations

import time

from grainflow import options as checks
from grainflow.calls.base import Call
from grainflow.engine.connection import Connection, log
from grainflow_protocol.errors import NoWorkers
from grainflow_protocol.wire.messages import Status


class StatusCall(Call):
    """Asks for the cluster's status, again and again until it shows enough workers."""

    tick_s = 0.02

    def __init__(self, connection: Connection, workers: int = 0, timeout_s: float | None = None) -> None:
        super().__init__(connection)
        self._workers = checks.whole("n", workers)
        self._timeout_s = checks.optional_seconds("timeout", timeout_s)
        self._began_s = time.monotonic()
        self._say_at_s = 5.0
        self._request: int | None = None
        self.status = Status(0, [], [])

    def is_ready(self) -> bool:
        return self._request is not None and self.connection.statuses[self._request] is not None

    def advance(self) -> bool:
        with self.connection as connection:
            if self._request is None:
                self._request = connection.ask_status()
            if not self.is_ready():
                return False
            answer, self._request = connection.statuses.pop(self._request), None
        if not isinstance(answer, Status):
            assert answer is not None
            raise answer
        self.status = answer
        waited_s, have = time.monotonic() - self._began_s, len(answer.workers)
        if have < self._workers and self._timeout_s is not None and waited_s >= self._timeout_s:
            raise NoWorkers(f"only {have} of {self._workers} workers had joined after {self._timeout_s:g} s")
        if have < self._workers and waited_s >= self._say_at_s:
            self._say_at_s += 60
            log.warning("grainflow: waiting for %d workers, of which %d have joined", self._workers, have)
        self.tick_s = min(max(waited_s / 10, 0.01), 0.5)
        return have >= self._workers

    def cancel(self) -> None:
        with self.connection as connection:
            connection.statuses.pop(self._request or 0, None)
