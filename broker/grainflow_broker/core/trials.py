"""Now and then, a worker that is left out for being slow gets one grain: it may have been cold, or have recovered."""

from __future__ import annotations

from grainflow_broker.core.jobs import Job, Plan, Seat
from grainflow_broker.core.outlook import usual_pace

_SLOW = 1.5  # times the usual pace
_STREAM_SLOW = 4  # a stream has no shares, and its workers fall behind by degrees
_DELAY_BUDGET = 0.005


def add_to_plan(job: Job, shares: Plan) -> None:
    """Move a grain from the largest share to each worker that has none and is due for a trial."""
    idle = [seat for seat, share in shares.items() if not share and seat.pace.seconds]
    if not idle or job.is_pinned or not (working := [seat for seat, share in shares.items() if share]):
        return
    usual = usual_pace(working)

    def work_of(seat: Seat) -> float:
        return sum(job.costs.work(start, stop) for start, stop in shares[seat])

    round_s = max(work_of(seat) * (seat.pace.seconds or usual) for seat in working)
    for seat in idle:
        pace = seat.pace
        if pace.seconds < _SLOW * usual or not pace.is_due_for_trial(pace.skipped):
            continue
        share = shares[max(working, key=work_of)]
        if not share:
            return
        start, stop = share.pop()
        share += [(start, stop - 1)] if start < stop - 1 else []
        shares[seat].append((stop - 1, stop))
        seat.is_on_trial = True
        # A trial delays its round, so they grow rarer until that is a negligible part of the time.
        pace.start_trial(back_off=pace.seconds - round_s > _DELAY_BUDGET * pace.patience * round_s)


def start_in_stream(job: Job, started_s: float, now_s: float) -> None:
    """Have the slow workers that are due for a trial take a stream's next grains.

    A stream may never end, so each span of a worker's own grain time without work counts as a round that it missed.
    """
    seats = [seat for seat in job.seats.values() if seat.pace.seconds and seat.takes_work]
    if len(seats) < 2:
        return
    fastest = min(seat.pace.seconds for seat in seats)
    for seat in seats:
        pace = seat.pace
        if pace.seconds < _STREAM_SLOW * fastest or seat.flights or seat.is_on_trial:
            continue
        idle_s = now_s - max(seat.anchor_s, started_s)
        if pace.is_due_for_trial(pace.skipped + idle_s / (pace.seconds * seat.lanes)):
            seat.is_on_trial = True
            pace.start_trial(back_off=pace.patience < 1 / _DELAY_BUDGET)
