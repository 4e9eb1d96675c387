"""The calls behind `workers`, `jobs`, `wait_for_workers` and `cancel`."""

from __future__ import annotations

import time

from grainflow import options as checks
from grainflow.calls.base import Call
from grainflow.engine.connection import Connection
from grainflow.engine.warnings import log
from grainflow_protocol.errors import GrainflowError, NoWorkers
from grainflow_protocol.records import JobRecord
from grainflow_protocol.wire.messages import Cancel, Status, plain_text

_SHORTEST_ID = 4
_MOST_LISTED = 10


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
        if have < self._workers and (cause := self.connection.why_no_workers()):
            raise GrainflowError(cause)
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


class CancelCall(StatusCall):
    """Finds the job, and asks until the broker no longer has it: a link that breaks may lose the request."""

    def __init__(self, connection: Connection, job: object) -> None:
        super().__init__(connection)
        wanted = job if isinstance(job, str) else getattr(job, "id", None)
        if not isinstance(wanted, str):
            raise TypeError(
                f"job must be a job, its id, its name or a record from client.jobs(), not {type(job).__name__}"
            )
        self._wanted = wanted
        self.record: JobRecord | None = None

    def advance(self) -> bool:
        while super().advance():
            record = self.record = self.record or _find(self._wanted, self.status)
            if all(job.id != record.id for job in self.status.jobs):
                self.record = next((job for job in self.status.ended if job.id == record.id), record)
                return True
            with self.connection as connection:
                connection.tell(Cancel(int(record.id, 16)))
        return False

    def outcome(self) -> JobRecord:
        assert self.record is not None
        return self.record


def _find(wanted: str, status: Status) -> JobRecord:
    found = _matches(wanted, status.jobs)
    if len(found) == 1:
        return found[0]
    if found:
        raise GrainflowError(f"{len(found)} jobs match {wanted!r}, so give an id: {_listed(found)}")
    if ended := _matches(wanted, status.ended):
        raise GrainflowError(f"the job {wanted!r} has already ended ({ended[0].state})")
    others = f"The open jobs are {_listed(status.jobs)}" if status.jobs else "No job is open"
    raise GrainflowError(f"no job has the name or id {wanted!r}. {others}")


def _matches(wanted: str, jobs: list[JobRecord]) -> list[JobRecord]:
    id, name = wanted.strip().lower(), plain_text(wanted)
    return (
        [job for job in jobs if job.id == id]
        or [job for job in jobs if job.name == name]
        or [job for job in jobs if len(id) >= _SHORTEST_ID and job.id.startswith(id)]
    )


def _listed(jobs: list[JobRecord]) -> str:
    named = [f"{job.id} ({plain_text(job.name)}, {job.state})" for job in jobs[:_MOST_LISTED]]
    return ", ".join(named) + (", ..." if len(jobs) > _MOST_LISTED else "")
