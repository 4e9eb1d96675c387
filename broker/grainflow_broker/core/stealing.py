"""Within a round: what a worker that runs dry should take, and what a slow one should leave."""

from __future__ import annotations

import math

from grainflow_broker.core.jobs import Round, Seat
from grainflow_broker.core.outlook import Outlook
from grainflow_broker.core.prices import grains_worth_moving, price
from grainflow_protocol.wire.messages import State
from grainflow_protocol.wire.spans import Span

_BLOCKED_S = 0.05
_FAR_SLOWER = 20


def take_more(seat: Seat, round: Round, outlook: Outlook, now_s: float) -> Span | None:
    """Take undealt grains out of the pool, or else from the seat that would finish last."""
    job = seat.job
    free_s, pace = outlook.timing(seat, now_s)
    if round.pool:
        start, stop = round.pool.first()
        if should_leave(seat, round, outlook, start, now_s):
            return None
        fits = job.costs.index_after(start, (outlook.end_s - free_s) / pace)
        stop = min(max(math.ceil(fits), start + 1), stop)
        round.pool.remove(start, stop)
        return start, stop
    victim = outlook.laggard(now_s)
    if victim is None or round.spec.collect:
        return None
    start, stop = victim.queue[-1]
    count = grains_worth_moving(
        job,
        (start, stop),
        (outlook.finish_s(victim, now_s), outlook.timing(victim, now_s)[1]),
        (free_s, pace),
        price(job, stop - 1, seat),
        outlook.end_s,
        outlook.margin_s,
    )
    if not count or should_leave(seat, round, outlook, stop - 1, now_s):
        return None
    victim.queue.pop()
    if start < stop - count:
        victim.queue.append((start, stop - count))
    return stop - count, stop


def should_leave(seat: Seat, round: Round, outlook: Outlook, index: int, now_s: float) -> bool:
    """Whether the round ends sooner if this seat does not run this grain.

    The seat that would finish it first never leaves it, so somebody always runs it.
    """
    job = seat.job
    cost_s = price(job, index, seat).of(1)
    if cost_s == math.inf:
        return True
    if round.spec.collect or seat.is_on_trial or index in round.troubled:
        return False
    free_s, pace = outlook.timing(seat, now_s)
    if not seat.pace.is_trusted:
        if seat.flights or free_s - now_s < _BLOCKED_S + seat.lead_s:
            return False
        pace = 0.0  # unknown, but it is known to be tied up by another job
    work = job.costs.work(index, index + 1)
    is_far_slower = pace > _FAR_SLOWER * outlook.usual_pace and job.spec.state is not State.CARRIED
    if is_far_slower and 2 * work * pace > outlook.end_s - round.started_s and work / outlook.speed < outlook.margin_s:
        return True  # it might just fit, but there is next to nothing to gain and a whole round to lose
    done_s = free_s + work * pace + cost_s - outlook.margin_s
    if done_s <= outlook.end_s:
        return False
    # Could the others run all that is undealt, this grain too, by then?
    left = outlook.undealt_work
    for other in outlook.seats:
        if other is not seat and other.takes_work:
            other_free_s, other_pace = outlook.timing(other, now_s)
            if (room_s := done_s - other_free_s - price(job, index, other).of(1)) > 0:
                left -= room_s // (work * other_pace) * work
                if left < work / 2:
                    return True
    return False
