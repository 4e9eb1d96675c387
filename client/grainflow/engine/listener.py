"""Calls a job's `on_report`: on the thread that waits for the job or, when that is away, on one of its own."""

from __future__ import annotations

import functools
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from grainflow.engine.connection import Connection
from grainflow.ledger.job import Ledger
from grainflow.ledger.round import RoundLedger
from grainflow.reports import Report
from grainflow_protocol import failures, payloads
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Progress


class Listener:
    def __init__(self, connection: Connection, ledger: Ledger, on_report: Callable[[Report], object]) -> None:
        self._connection, self._ledger, self._on_report = connection, ledger, on_report
        self._calling = threading.RLock()
        self._has_warned = False
        ledger.on_unread_reports = self._deliver_on_a_thread

    def _deliver_on_a_thread(self) -> None:
        if self._calling.acquire(blocking=False):
            self._calling.release()
            self._connection.start_thread(self.deliver, "grainflow-reports")

    def deliver(self) -> None:
        """Pass on the reports that have come so far. Call it without the lock."""
        reports = self._ledger.reports
        with self._calling:
            for _ in range(len(reports)):
                if not reports:  # `on_report` has itself waited for the job
                    break
                round, message, payload, epoch, _ = reports.popleft()
                if round.listener_error is None:
                    self._pass_on(round, message, payload)
                with self._connection:
                    self._ledger.read_reports(payload_bytes(payload), epoch)

    def _pass_on(self, round: RoundLedger, message: Progress, payload: Payload) -> None:
        if message.is_dropped and not self._has_warned:
            self._has_warned = True
            self._connection.warn(f"on_report cannot keep up with {self._ledger.spec.name}, so reports are dropped")
        running: set[int] = set()
        try:
            for index, values in pickle.loads(payload[0]) if payload else ():
                if index in round.stopped:
                    running.add(index)
                else:
                    self._call(round, message.worker, index, values)
            for index in running:  # the request may have been lost with a worker or a link
                self._stop(round, index)
        except BaseException as error:
            round.listener_error = error
            if isinstance(error, Exception):
                failures.add_note(error, "grainflow: it was raised by on_report")
            with self._connection as connection:
                self._ledger.fail(round, error, time.monotonic())
                connection.pump.announce()

    def _call(self, round: RoundLedger, worker: str, index: int, values: Any) -> None:
        values = values if type(values) is dict else payloads.load(values)
        stop = functools.partial(self._stop, round, index)
        self._on_report(Report(index, worker, values, round.spec.number, stop))

    def _stop(self, round: RoundLedger, index: int) -> None:
        with self._connection:
            self._ledger.stop_grain(round, index)
