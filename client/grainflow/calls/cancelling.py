"""Cancels a job that may be another client's."""

from __future__ import annotations

from grainflow.calls.status import StatusCall
from grainflow.engine.connection import Connection
from grainflow.job import BaseJob
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.records import JobRecord
from grainflow_protocol.wire.messages import Cancel, Status, plain_text

_SHORTEST_ID = 4
_MOST_LISTED = 10


class CancelCall(StatusCall):
    """Finds the job, and asks until the broker no longer has it: a link that breaks may lose the request."""

    def __init__(self, connection: Connection, job: str | JobRecord | BaseJob) -> None:
        super().__init__(connection)
        if not isinstance(job, str | JobRecord | BaseJob):
            raise TypeError(
                f"job must be a job, its id, its name or a record from client.jobs(), not {type(job).__name__}"
            )
        self._wanted = job if isinstance(job, str) else job.id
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
