"""What it costs to move grains, and how many are worth it."""

from __future__ import annotations

import math
from typing import NamedTuple

from grainflow_broker.core.state.model import Assignment, Job
from grainflow_protocol.wire.messages import State
from grainflow_protocol.wire.spans import Span

_LARGE_VALUE_BYTES = 1 << 16


class Price(NamedTuple):
    once_s: float
    each_s: float

    def of(self, grains: int) -> float:
        return self.once_s + grains * self.each_s


FREE = Price(0.0, 0.0)


def price(job: Job, index: int, taker: Assignment) -> Price:
    """Of running the grains around `index` on `taker`."""
    if not (job.is_staged or job.results.value_bytes or job.blobs.item_bytes):
        return FREE
    # Each cut in a reduction leaves about two more nodes to send.
    once_s = 2 * job.results.value_bytes / job.homes.bytes_per_s if job.spec.reproducible else 0.0
    home = job.homes.of(index)
    if home is None or home is taker:
        return Price(once_s, 0.0) if once_s else FREE
    if job.spec.state is not State.CARRIED:
        return Price(once_s, job.homes.init_s + job.blobs.item_bytes / job.homes.bytes_per_s)
    if home.takes_work and not taker.can_adopt_from(home):
        return Price(math.inf, 0.0)
    round_trips_s = home.worker.timing.round_trip_s + taker.worker.timing.round_trip_s
    return Price(once_s + round_trips_s, job.homes.state_bytes / job.homes.bytes_per_s)


def grains_worth_moving(
    job: Job,
    span: Span,
    giver: tuple[float, float],
    taker: tuple[float, float],
    cost: Price,
    end_s: float,
    margin_s: float,
) -> int:
    """How many to take from the end of `span`. Each side is given as (when it would finish, its pace)."""
    (giver_s, giver_pace), (taker_s, taker_pace) = giver, taker
    start, stop = span
    gap_s = giver_s - taker_s - cost.once_s
    if gap_s <= margin_s:
        return 0
    # No further than to the common end, or the same grains would move on again.
    surplus = min((giver_s - end_s + margin_s) / giver_pace, (end_s + margin_s - taker_s) / taker_pace)
    work = min(gap_s / (giver_pace + taker_pace + cost.each_s), max(surplus, margin_s / taker_pace))
    cut = min(max(round(job.costs.index_after(stop, -work)), start), stop - 1)
    if job.results.value_bytes >= _LARGE_VALUE_BYTES and job.spec.reproducible:
        slack = (stop - cut) // 3
        cut = roundest(max(start, cut - slack), cut + slack)
    for first in (cut, (cut + stop + 1) // 2, stop - 1):
        if (
            first < stop
            and taker_s + cost.of(stop - first) + job.costs.work(first, stop) * taker_pace < giver_s - margin_s
        ):
            return stop - first
    return 0


def roundest(low: int, high: int) -> int:
    """The number from `low` to `high` with the most trailing zero bits: there a cut splits the fewest nodes."""
    if low <= 0:
        return 0
    shift = ((low - 1) ^ high).bit_length() - 1
    return high >> shift << shift
