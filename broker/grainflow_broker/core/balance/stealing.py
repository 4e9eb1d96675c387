"""Within a round: what a worker that runs dry should take, and what a slow one should leave."""

from __future__ import annotations

import math
from typing import NamedTuple

from grainflow_broker.core.balance.forecast import Forecast
from grainflow_broker.core.balance.prices import grains_worth_moving, price
from grainflow_broker.core.balance.retries import first_untried
from grainflow_broker.core.state.model import Assignment, Round
from grainflow_protocol.wire.messages import State
from grainflow_protocol.wire.spans import Span, Spans

_BLOCKED_S = 0.05
_FAR_SLOWER = 20


class Theft(NamedTuple):
    victim: Assignment | None  # None: the grains are in the pool
    span: Span


def choose_more(assignment: Assignment, round: Round, forecast: Forecast, now_s: float) -> Theft | None:
    """Choose unsent grains from the pool, or else from the end of the queue that would finish last."""
    job = assignment.job
    free_s, pace = forecast.timing(assignment, now_s)
    if (untried := first_untried(round, job.grains.pool)) is not None:
        start, stop = untried
        if should_leave(assignment, round, forecast, start, now_s):
            return None
        fits = job.costs.index_after(start, (forecast.end_s - free_s) / pace)
        return Theft(None, (start, min(max(math.ceil(fits), start + 1), stop)))
    victim = forecast.laggard(now_s)
    if victim is None or round.spec.collect:
        return None
    start, stop = victim.share.queue[-1]
    count = grains_worth_moving(
        job,
        (start, stop),
        (forecast.finish_s(victim, now_s), forecast.timing(victim, now_s)[1]),
        (free_s, pace),
        price(job, stop - 1, assignment),
        forecast.end_s,
        forecast.margin_s,
    )
    if not count or should_leave(assignment, round, forecast, stop - 1, now_s):
        return None
    return Theft(victim, (stop - count, stop))


def choose_trial(suspect: Assignment, round: Round) -> Theft | None:
    """A grain, or a group, for a worker that keeps failing. One beside grains that have just passed is likely sound."""
    job = suspect.job
    size = job.spec.group or 1
    passing = (each for each in job.working() if each.share.queue and each.pace.is_measured and not each.health.streak)
    victim = max(passing, key=Assignment.unsent_work, default=None)
    spans = job.grains.pool if victim is None else Spans(job.grains.unsent.within(*victim.share.queue[0]))
    if (span := first_untried(round, spans)) is None or (victim is not None and span[0] != victim.share.queue[0][0]):
        return None
    start, stop = span
    home = job.homes.of(start) if job.spec.state is State.CARRIED else None
    if home is not None and not (job.can_rebuild and suspect.can_adopt_from(home)):
        return None  # a failure would cost the grain its state
    return Theft(victim, (start, min(start + size - start % size, stop)))


def should_leave(assignment: Assignment, round: Round, forecast: Forecast, index: int, now_s: float) -> bool:
    """Whether the round ends sooner if this worker does not run this grain.

    The worker that would finish the grain first never leaves it, so one always runs it.
    """
    job = assignment.job
    cost_s = price(job, index, assignment).of(1)
    if cost_s == math.inf:
        return True
    if round.spec.collect or assignment.timing.is_on_trial:
        return False
    free_s, pace = forecast.timing(assignment, now_s)
    if not assignment.pace.is_trusted and not assignment.timing.is_bound_by_link:
        if assignment.share.sent or free_s - now_s < _BLOCKED_S + assignment.timing.latency_s:
            return False
        pace = 0.0  # its pace is unknown, so only its wait behind another job counts
    work = job.costs.work(index, index + 1)
    is_far_slower = pace > _FAR_SLOWER * forecast.usual_pace and job.spec.state is not State.CARRIED
    if (
        is_far_slower
        and 2 * work * pace > forecast.end_s - round.started_s
        and work / forecast.speed < forecast.margin_s
    ):
        return True  # the grain might just fit, but that gains next to nothing and risks doubling the round
    done_s = free_s + work * pace + cost_s - forecast.margin_s
    if done_s <= forecast.end_s:
        return False
    # Could the others run all that is unsent, this grain too, by then?
    left, (others, weight) = forecast.unsent_work, forecast.sample
    for other in others:
        if other is not assignment and other.takes_work:
            other_free_s, other_pace = forecast.timing(other, now_s)
            if (room_s := done_s - other_free_s - price(job, index, other).of(1)) > 0:
                left -= room_s // (work * other_pace) * work * weight
                if left < work / 2:
                    return True
    return False
