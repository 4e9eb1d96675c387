"""The calls behind `workers`, `jobs`, `wait_for_workers`, `cancel` and `restart_workers`."""

from __future__ import annotations

import time
from collections.abc import Iterable

from grainflow import options as checks
from grainflow.calls.base import Call
from grainflow.engine.connection import Connection
from grainflow.engine.warnings import log
from grainflow_protocol.errors import BuildError, GrainflowError, NoWorkers
from grainflow_protocol.records import JobRecord, WorkerRecord
from grainflow_protocol.wire.features import FIRST_VERSION
from grainflow_protocol.wire.messages import Cancel, Restart, Status, plain_text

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

    @property
    def workers(self) -> list[WorkerRecord]:
        """Those that run in this client's environment."""
        return [worker for worker in self.status.workers if worker.environment == self.connection.environment]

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
        waited_s = time.monotonic() - self._began_s
        have = sum(worker.state != "restarting" for worker in self.workers)
        if have < self._workers and answer.build_error and not self.connection.may_gain_hosts():
            raise BuildError(f"this client has no workers, as {answer.build_error}")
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


class BuiltCall(StatusCall):
    """Asks until hosts have set this client's environment up: all of them, or the first."""

    def __init__(self, connection: Connection, *, on_all: bool) -> None:
        super().__init__(connection)
        self._on_all = on_all

    def advance(self) -> bool:
        if not super().advance():
            return False
        if self.status.build_error and not self.connection.may_gain_hosts():
            raise BuildError(f"this client has no workers, as {self.status.build_error}")
        if not (self.status.is_building or self.status.build_error) or (self.workers and not self._on_all):
            return True
        if time.monotonic() - self._began_s >= self._say_at_s:
            self._say_at_s += 60
            log.warning("grainflow: waiting for hosts to set this client's environment up")
        return False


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


class RestartCall(StatusCall):
    """Asks until each of the workers has a new process."""

    def __init__(
        self, connection: Connection, workers: Iterable[str | WorkerRecord], force: bool, timeout_s: float | None
    ) -> None:
        super().__init__(connection, 0, timeout_s)
        self._names = [each.name if isinstance(each, WorkerRecord) else each for each in workers]
        for name in self._names:
            if not isinstance(name, str):
                raise TypeError(f"give each worker as a name or a record, not as a {type(name).__name__}")
        self._force = bool(force)
        self._old: dict[str, int] | None = None  # process ids, by name

    def advance(self) -> bool:
        if not super().advance():
            return False
        if self._old is None:
            workers = self.workers if self.connection.environment else self.status.workers
            self._old = {worker.name: worker.pid for worker in _to_restart(self._names, workers)}
        if not (left := self._old.keys() - {worker.name for worker in self.outcome()}):
            return True
        if cause := self.connection.why_no_workers():
            raise GrainflowError(cause)
        if self._timeout_s is not None and time.monotonic() - self._began_s >= self._timeout_s:
            raise TimeoutError(
                f"{', '.join(sorted(left))} had not restarted after {self._timeout_s:g} s. A worker first finishes its "
                "running grains, unless it is forced. If it has stopped and does not come back, its log says why"
            )
        with self.connection as connection:
            connection.tell(Restart(self._old, self._force))
        return False

    def outcome(self) -> list[WorkerRecord]:
        old = self._old or {}
        return [worker for worker in self.status.workers if old.get(worker.name, worker.pid) != worker.pid]


def _to_restart(names: list[str], workers: list[WorkerRecord]) -> list[WorkerRecord]:
    # An isolated job's workers leave when it ends, and so might never be back.
    staying = [worker for worker in workers if worker.state != "draining" and "/" not in worker.environment]
    for name in names:
        if not any(name in (worker.name, worker.host) for worker in staying):
            known = ", ".join(worker.name for worker in staying[:_MOST_LISTED]) or "none"
            raise GrainflowError(f"no worker has the name or host {name!r}. Connected: {known}")
    chosen = [worker for worker in staying if not names or worker.name in names or worker.host in names]
    for worker in chosen:
        if worker.version in ("", FIRST_VERSION):
            old = f"worker {worker.name}" if worker.version else "the broker"
            raise GrainflowError(f"{old} runs grainflow {FIRST_VERSION}, which cannot restart workers: upgrade it")
    return chosen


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
