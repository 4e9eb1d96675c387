"""What has happened, for those who watch. It is cheap to keep and bounded, and no decision reads it."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import JobSpec, Report, Times, WorkerTotals

_SEND_TRACE_S = 0.5
_SEND_TRACE_COUNT = 256
_SAY_HELD_S = 0.1

Traced = tuple[str, int, float, bytes]  # a worker's name and id, when its report came, and the report's trace


class PastRound(NamedTuple):
    number: int = 0
    state: str = ""
    ended_s: float = 0.0
    seconds: float = 0.0
    done: int = 0
    failed: int = 0
    workers: dict[str, WorkerTotals] = {}  # noqa: RUF012  (it is never changed)


class EndedJob(NamedTuple):
    id: int
    spec: JobSpec
    state: str
    note: str
    total: int | None
    opened_s: float
    ended_s: float
    past: deque[PastRound]


class RoundTotals:
    """The sums of one round's reports."""

    def __init__(self, now_s: float) -> None:
        self.times = Times()
        self.workers: dict[str, WorkerTotals] = {}
        self.moved = 0  # grains that changed worker
        self._trace: list[Traced] = []
        self._said_held_s = now_s

    def add_report(
        self, worker: str, began_s: float, sent_s: float, report: Report, grains: int, busy_s: float, now_s: float
    ) -> None:
        """`began_s` is when the worker was asked to load the job, if that was in this round, or else `sent_s`."""
        times = report.times
        self.times.add(times)
        if (totals := self.workers.get(worker)) is None:
            totals = self.workers[worker] = WorkerTotals(began_s)
        totals.last_s = now_s
        totals.grains += grains
        totals.busy_s += busy_s
        totals.device_s += times.device_s
        totals.transfer_s += times.transfer_s
        totals.setup_s += times.setup_s + times.init_s
        totals.overlappable_s += times.overlappable_s
        totals.best_group = report.best_group
        totals.link_s += now_s - sent_s - report.age_s

    def add_failure(self, worker: str, sent_s: float, busy_s: float, now_s: float) -> None:
        totals = self.workers.setdefault(worker, WorkerTotals(sent_s))
        totals.last_s = now_s
        totals.busy_s += busy_s

    def add_moved(self, grains: int) -> None:
        self.moved += grains

    def add_trace(self, traced: Traced) -> bool:
        """Returns whether it is time to send the trace to the client."""
        self._trace.append(traced)
        return len(self._trace) >= _SEND_TRACE_COUNT or traced[2] - self._trace[0][2] > _SEND_TRACE_S

    def take_trace(self) -> list[Traced]:
        trace, self._trace = self._trace, []
        return trace

    def is_time_to_say_held(self, now_s: float) -> bool:
        """Whether to tell the client how many grains are held, for its progress bar. If so, that counts as done."""
        if is_due := now_s - self._said_held_s > _SAY_HELD_S:
            self._said_held_s = now_s
        return is_due


class History:
    """The latest jobs that have ended, and counts since the broker started."""

    def __init__(self) -> None:
        self.ended: deque[EndedJob] = deque(maxlen=limits.ENDED_JOBS)
        self.job_counts = {"done": 0, "failed": 0, "cancelled": 0}
        self.round_count = 0
        self.round_seconds = 0.0
        self.failure_count = 0  # in the rounds that have ended
        self.death_count = 0

    def add_round(self, round: PastRound) -> None:
        self.round_count += 1
        self.round_seconds += round.seconds

    def add_failures(self, count: int) -> None:
        self.failure_count += count

    def add_job(self, job: EndedJob) -> None:
        self.job_counts[job.state] += 1
        self.ended.append(job)

    def add_death(self) -> None:
        self.death_count += 1
