"""How large a batch is, and how many a worker has at once."""

from __future__ import annotations

import math

from grainflow_broker.core.jobs import Job, Round, Seat
from grainflow_broker.core.outlook import Outlook
from grainflow_protocol.wire import limits

_SHORTEST_S = 0.004
_SHORTEST_IN_ORDER_S = 0.001
_LONGEST_S = 0.14
_LONGEST_IN_ORDER_S = 0.025  # someone is reading these results as they come
_LONG_GRAIN_S = 1.0
_MOST_FLIGHTS = 32
_MOST_GRAINS = 1 << 20


def wants_more(seat: Seat) -> bool:
    """Whether it could run dry before its next report is answered."""
    if not seat.flights:
        return True
    if seat.is_stuck or seat.is_on_trial or len(seat.flights) >= _MOST_FLIGHTS:
        return False
    if seat.lanes > 1 and seat.flight_grains() < seat.lanes:
        return True
    if not seat.pace.is_measured:
        return False
    behind = seat.flight_work() - next(iter(seat.flights.values())).work
    return behind * seat.pace.seconds < 1.5 * seat.lead_s


def is_worth_queueing(seat: Seat, outlook: Outlook, index: int, now_s: float) -> bool:
    """A grain that waits behind another is committed early. That is a poor trade for long grains, and last ones."""
    if seat.flight_grains() < seat.lanes:
        return True
    free_s, pace = outlook.timing(seat, now_s)
    if seat.flight_work() * pace / seat.flight_grains() > max(_LONG_GRAIN_S, 100 * seat.lead_s):
        return False
    if seat.job.spec.in_order and index < seat.job.supplied and free_s > outlook.supplied_end_s:
        return False
    grain_s = seat.job.costs.work(index, index + 1) * pace
    return grain_s < 20 * seat.worker.round_trip_s or free_s + 3 * grain_s < outlook.end_s


def batch_stop(seat: Seat, round: Round, outlook: Outlook, start: int, stop: int, now_s: float) -> int:
    """Batches shrink as the round nears its end, so that little is committed when it matters."""
    job = seat.job
    if round.spec.collect:
        count = 1024
    elif not seat.pace.seconds:
        count = 0
    else:
        free_s, pace = outlook.timing(seat, now_s)
        shortest_s = max(_SHORTEST_S, seat.lead_s / 2)
        longest_s = _LONGEST_IN_ORDER_S if job.spec.in_order else _LONGEST_S
        # What is left over must be enough to make up for a wrong estimate.
        part = 0.7 if seat.pace.is_steady else 0.5 if job.rounds_run else 0.4
        seconds = max(shortest_s, min(part * (outlook.end_s - free_s), longest_s))
        if job.spec.in_order and start < (job.total or job.supplied):
            shortest_s = _SHORTEST_IN_ORDER_S
            seconds = min(seconds, max(outlook.supplied_end_s - free_s + pace / 2, shortest_s))
        if job.costs.work(start, stop) * pace < seconds + shortest_s / 2:
            count = stop - start
        else:
            count = int(job.costs.index_after(start, seconds / pace)) - start
    if job.init_s and job.homes.owner(start) is not seat:
        count = int(min(count, _LONGEST_S / job.init_s))
    count = 1 if seat.is_on_trial else max(count, seat.lanes - (seat.flight_grains() if seat.lanes > 1 else 0))
    if job.spec.in_order and not seat.pace.is_measured:
        # What an earlier job measured may be far off, and one worker must not take all that there is.
        count = min(count, max(seat.lanes, math.ceil(round.undealt.count / len(outlook.seats))))
    if grain_bytes := _grain_bytes(job, round):
        count = min(count, int(result_allowance(job, round, outlook) / grain_bytes))
    return min(stop, start + min(max(count, 1), _MOST_GRAINS))


def _grain_bytes(job: Job, round: Round) -> float:
    return job.state_bytes if round.spec.collect else job.result_bytes


def _window_bytes(job: Job, round: Round, outlook: Outlook) -> float:
    # Results so large that two per lane overflow the window must still keep every lane busy.
    largest = min(max(_grain_bytes(job, round), job.value_bytes), limits.PAYLOAD_BYTES)
    return max(job.spec.window_bytes, 2 * outlook.lanes * largest)


def result_allowance(job: Job, round: Round, outlook: Outlook) -> int:
    return int(_window_bytes(job, round, outlook) / (2 * len(outlook.seats) + 2)) + limits.KIB


def has_credit(job: Job, round: Round, outlook: Outlook, index: int) -> bool:
    if index == job.wanted:
        return True
    on_the_way = (round.undelivered.count - round.undealt.count) * _grain_bytes(job, round)
    return job.unread_bytes + on_the_way < _window_bytes(job, round, outlook)
