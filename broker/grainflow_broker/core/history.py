"""Notes taken as work goes by, for those who watch. They are cheap to take and bounded, and no decision reads them."""

from __future__ import annotations

import logging
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import JobSpec, Report, Timeline, WorkerTotals, plain_text

if TYPE_CHECKING:
    from grainflow_broker.core.jobs import Flight, Job, Round, Seat

log = logging.getLogger("grainflow.broker")

_SEND_LAPS_S = 0.5
_SEND_LAPS_COUNT = 256

# A round's number, state, end, seconds, grains done, grains failed, and each worker's part.
PastRound = tuple[int, str, float, float, int, int, dict[str, WorkerTotals]]


class EndedJob(NamedTuple):
    id: int
    spec: JobSpec
    state: str
    note: str
    total: int | None
    opened_s: float
    ended_s: float
    past: deque[PastRound]


def note_report(seat: Seat, flight: Flight, report: Report, grains: int, busy_s: float, now_s: float) -> None:
    worker, round, times = seat.worker, flight.round, report.times
    setup_s = times.setup_s + times.init_s
    worker.activity.note(now_s, busy_s + setup_s, grains)
    if (part := round.parts.get(worker.name)) is None:
        part = round.parts[worker.name] = WorkerTotals(flight.sent_s)
    part.last_s = now_s
    part.grains += grains
    part.busy_s += busy_s
    part.device_s += times.device_s
    part.transfer_s += times.transfer_s
    part.setup_s += setup_s
    part.overlappable_s += times.overlappable_s
    part.link_s += now_s - flight.sent_s - report.age_s
    if report.trace and round is seat.job.round:
        round.trace.append((worker.name, worker.hello.id, now_s, report.trace))
        if len(round.trace) >= _SEND_LAPS_COUNT or now_s - round.trace[0][2] > _SEND_LAPS_S:
            _send_laps(seat.job, round, now_s)


def note_failure(seat: Seat, flight: Flight, now_s: float) -> None:
    """No report tells how long a grain ran before it raised, so it is given the time since the last one."""
    worker = seat.worker
    busy_s = now_s - worker.heard_s
    worker.activity.note(now_s, busy_s, 0)
    part = flight.round.parts.setdefault(worker.name, WorkerTotals(flight.sent_s))
    part.last_s = now_s
    part.busy_s += busy_s


def _send_laps(job: Job, round: Round, now_s: float) -> None:
    job.client.send(Timeline(job.id, round.spec, round.started_s, now_s, round.trace))
    round.trace = []


class History:
    def __init__(self) -> None:
        self.ended: deque[EndedJob] = deque(maxlen=limits.ENDED_JOBS)
        self.job_counts = {"done": 0, "failed": 0, "cancelled": 0}
        self.round_count = 0
        self.round_seconds = 0.0
        self.failure_count = 0  # in the rounds that have ended
        self.death_count = 0

    def note_round(self, job: Job, round: Round, now_s: float) -> None:
        """It has ended, finished or not."""
        if job.spec.rounds and job.is_open:
            _send_laps(job, round, now_s)
        self.failure_count += round.failed_count
        if round.spec.collect:
            return
        left = round.undelivered.count
        done = (limits.GRAINS if job.total is None else job.total) - left
        is_failed = round.is_spoiled or round.failed_count > job.spec.max_errors
        state = "failed" if is_failed else "cancelled" if left else "done"
        seconds = now_s - round.started_s
        job.past.append((round.spec.number, state, now_s, seconds, done, round.failed_count, round.parts))
        self.round_count += 1
        self.round_seconds += seconds

    def note_job(self, job: Job, now_s: float, cancelled_by: str) -> None:
        """It has closed. Unless it was cancelled from outside, it ends as its last round did."""
        state = "cancelled" if cancelled_by else job.past[-1][1] if job.past else "done"
        note = cancelled_by
        if state == "cancelled" and not note:
            note = "by its client" if job.client.connection.is_open else "its client left"
        self.job_counts[state] += 1
        self.ended.append(EndedJob(job.id, job.spec, state, note, job.total, job.opened_s, now_s, job.past))
        level = logging.INFO if cancelled_by else logging.DEBUG
        if log.isEnabledFor(level):
            name, id, seconds = plain_text(job.spec.name), f"{job.id:016x}", now_s - job.opened_s
            fields = {"job": name, "job_id": id, "state": state, "seconds": seconds}
            log.log(level, "job %s (%s) ended after %.3f s: %s", name, id, seconds, state, extra=fields)
