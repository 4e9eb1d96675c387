"""When each worker is expected to finish, and when the round could end."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from functools import cached_property
from statistics import median

from grainflow_broker.core.state.model import Assignment, Job, Round

_UNKNOWN_PACE_S = 0.001
_LEAST_MARGIN_S = 0.0005
_MARGIN = 0.002  # of the round: smaller gains are noise
_FEW_WORKERS = 16  # for these, a forecast is made afresh each time
_SAMPLED_WORKERS = 32
_TURN_S = 0.04  # a typical one, on a worker that jobs share
_SERVE_S = 1e-4  # about what the broker spends on a batch
_SLOWEST_BROKER = 5  # times that


def sweep_s(workers: int) -> float:
    """How long the broker takes to serve each worker once. Balancing more finely than that only delays it."""
    return workers * _SERVE_S


def common_end_s(work: float, workers: Iterable[tuple[float, float]]) -> float:
    """When workers, each given as (free from, pace), would finish `work` together if it could be cut at will."""
    end_s, speed, head_start = 0.0, 0.0, 0.0
    for free_s, pace in sorted(workers):
        if speed and free_s >= end_s:
            break
        speed += 1 / pace
        head_start += free_s / pace
        end_s = (work + head_start) / speed
    return end_s


def usual_pace(assignments: list[Assignment]) -> float:
    """What to expect of a worker that has not been timed."""
    known = sorted(assignment.pace_s for assignment in assignments if assignment.pace.seconds)
    return known[len(known) // 2] if known else _UNKNOWN_PACE_S


class Forecast:
    """A view of the whole round. Making one visits every assignment, so in a large cluster it serves many times."""

    def __init__(self, job: Job, round: Round, now_s: float) -> None:
        self._made_s = now_s
        self.assignments = job.working()
        self.lanes = sum(assignment.lanes for assignment in self.assignments)
        self.sweep_s = sweep_s(len(self.assignments))
        if len(self.assignments) > _SAMPLED_WORKERS:  # a broker that is short of CPU time shows in the latencies
            latency_s = median(each.timing.latency_s for each in self.assignments)
            self.sweep_s = min(max(self.sweep_s, 2 * latency_s), _SLOWEST_BROKER * self.sweep_s)
        self._uses_left = len(self.assignments) - _FEW_WORKERS
        self.usual_pace = usual_pace(self.assignments)
        self._laggards: list[tuple[float, int, Assignment]] | None = None
        self._unsent, self._unsent_count = job.grains.unsent, job.grains.unsent.count
        self._unsent_work = job.costs.total(self._unsent)
        timings = [self.timing(assignment, now_s) for assignment in self.assignments]
        self.speed = sum(1 / pace for _, pace in timings)
        self.end_s = common_end_s(self._unsent_work, timings)
        # A stream's workers should share the items that have come so far, since there may be no more for a while.
        self.supplied_end_s = self.end_s
        if job.total is None:
            supplied = sum(stop - start for start, stop in job.grains.unsent.within(0, job.blobs.supplied))
            self.supplied_end_s = common_end_s(supplied, timings)
        self.margin_s = max(_LEAST_MARGIN_S, _MARGIN * (self.end_s - round.started_s), self.sweep_s / 4)

    def serves_again(self, now_s: float) -> bool:
        """Whether it is fresh enough for one more use, which this counts."""
        return self._made_s == now_s or self.wear()

    def wear(self) -> bool:
        """Count a use, or a change to one worker. Returns whether it is still fresh enough."""
        self._uses_left -= 1
        return self._uses_left >= 0

    @property
    def unsent_work(self) -> float:
        return self._unsent_work * self._unsent.count / (self._unsent_count or 1)

    @cached_property
    def sample(self) -> tuple[list[Assignment], int]:
        """A few workers, and how many each stands for. Each is the slowest of those, so speed is never overrated."""
        if (step := -(-len(self.assignments) // _SAMPLED_WORKERS)) <= 1:
            return self.assignments, 1
        return sorted(self.assignments, key=lambda each: each.pace_s or self.usual_pace)[step - 1 :: step], step

    def timing(self, assignment: Assignment, now_s: float) -> tuple[float, float]:
        """When the worker could start on more grains, and at what pace."""
        pace = (assignment.pace_s or self.usual_pace) * (slowdown := assignment.share.slowdown())
        if not assignment.share.sent:
            earliest_s = now_s + assignment.timing.latency_s + assignment.worker.silent_s(now_s)
            return earliest_s + assignment.admission.delay_s + assignment.cold_s, pace
        work = assignment.share.sent_work()
        due_s = assignment.timing.anchor_s + work * pace
        if now_s <= due_s:
            return due_s, pace
        if now_s <= due_s + (slowdown - 1) * _TURN_S:
            return now_s, pace  # it may only be waiting for its turn
        # A batch that is overdue by some time is expected to take that long again.
        return 2 * now_s - due_s, (now_s - assignment.timing.anchor_s) / work

    def finish_s(self, assignment: Assignment, now_s: float) -> float:
        free_s, pace = self.timing(assignment, now_s)
        return free_s + assignment.unsent_work() * pace

    def laggard(self, now_s: float) -> Assignment | None:
        """Of the assignments that have unsent grains, the one that would finish last.

        One that is loading the job keeps its share, until it is so late that the job goes on without it.
        """
        if self._laggards is None:
            self._laggards = [
                (-self.finish_s(assignment, now_s), at, assignment)
                for at, assignment in enumerate(self.assignments)
                if assignment.share.queue and assignment.readiness.is_ready and not _awaits_trial(assignment)
            ]
            heapq.heapify(self._laggards)
        heap = self._laggards
        while heap:
            key, at, assignment = heap[0]
            if not assignment.share.queue:
                heapq.heappop(heap)
            elif (finish_s := self.finish_s(assignment, now_s)) < -key:
                heapq.heapreplace(heap, (-finish_s, at, assignment))
            else:
                return assignment
        return None


def _awaits_trial(assignment: Assignment) -> bool:
    """Its one grain must not be stolen before it is sent, or the trial would never run."""
    return assignment.timing.is_on_trial and not (assignment.share.sent or assignment.admission.waits_for)
