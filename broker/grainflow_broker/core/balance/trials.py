"""Now and then, a worker that is left out for being slow gets one grain: it may have been cold, or have recovered."""

from __future__ import annotations

from grainflow_broker.core.balance.forecast import usual_pace
from grainflow_broker.core.state.model import Assignment, Job, Plan

_SLOW = 1.5  # times the usual pace
_STREAM_SLOW = 4  # a stream has no shares, and its workers fall behind by degrees
_DELAY_BUDGET = 0.005


def add_to_plan(job: Job, shares: Plan) -> None:
    """Move a grain from the largest share to each worker that has none and is due for a trial."""
    idle = [assignment for assignment, share in shares.items() if not share and assignment.pace.seconds]
    if (
        not idle
        or job.homes.is_pinned
        or not (working := [assignment for assignment, share in shares.items() if share])
    ):
        return
    usual = usual_pace(working)

    def work_of(assignment: Assignment) -> float:
        return job.costs.total(shares[assignment])

    round_s = max(work_of(assignment) * (assignment.pace_s or usual) for assignment in working)
    for assignment in idle:
        pace = assignment.pace
        if assignment.pace_s < _SLOW * usual or assignment.cold_s or not pace.is_due_for_trial(pace.skipped):
            continue
        share = shares[max(working, key=work_of)]
        if not share:
            return
        start, stop = share.pop()
        share += [(start, stop - 1)] if start < stop - 1 else []
        shares[assignment].append((stop - 1, stop))
        # A trial delays its round, so they grow rarer until that is a negligible part of the time.
        assignment.timing.start_trial(back_off=assignment.pace_s - round_s > _DELAY_BUDGET * pace.patience * round_s)


def start_in_stream(job: Job, started_s: float, now_s: float) -> None:
    """Have the slow workers that are due for a trial take a stream's next grains.

    A stream may never end, so each span of a worker's own grain time without work counts as a round that it missed.
    """
    assignments = [
        assignment for assignment in job.assignments.values() if assignment.pace.seconds and assignment.takes_work
    ]
    if len(assignments) < 2:
        return
    fastest = min(assignment.pace_s for assignment in assignments)
    for assignment in assignments:
        pace = assignment.pace
        if assignment.pace_s < _STREAM_SLOW * fastest or assignment.share.sent or assignment.timing.is_on_trial:
            continue
        idle_s = now_s - max(assignment.timing.anchor_s, started_s)
        if pace.is_due_for_trial(pace.skipped + idle_s / (assignment.pace_s * assignment.lanes)):
            assignment.timing.start_trial(back_off=pace.patience < 1 / _DELAY_BUDGET)
