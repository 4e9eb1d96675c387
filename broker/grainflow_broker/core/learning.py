"""After a round: split its timings into the pace of each worker and the cost of each grain."""

from __future__ import annotations

import math
from itertools import groupby, pairwise
from statistics import median

from grainflow_broker.core.jobs import Job, Seat

_BINS = 1024
_BINS_PER_WORKER = 8
WORTH_LEARNING_S = 0.01  # in a shorter round, the timings are mostly noise
_NEIGHBOURS = 5
_CHANGE = 1.5
_COLD = 20  # times the pace of the grains that follow

Sample = tuple[float, float, int]  # seconds per unit of work, work, grains


def learn(job: Job) -> None:
    seats = [seat for seat in job.seats.values() if seat.stretches]
    for seat in seats:
        if not seat.pace.rounds and len(seat.stretches) > 1:
            _drop_cold_stretches(seat)
    if not job.total or not any(sum(s for _, _, s in seat.stretches) > WORTH_LEARNING_S for seat in seats):
        return
    samples = {seat: _samples(seat) for seat in seats}
    paces = {seat: _typical(samples[seat]) for seat in seats}
    stretches = sorted(
        (
            (start, stop, seat, pace)
            for seat in seats
            for (start, stop, _), (pace, _, _) in zip(seat.stretches, samples[seat], strict=True)
        ),
        key=lambda stretch: stretch[0],
    )
    # In the first round a worker that turned slow cannot be told from one that met dearer grains.
    changed = {seat: _late_pace(samples[seat], seat.pace.rounds) for seat in seats}
    _level_boundaries(stretches, paces)
    for seat in seats:
        seat.pace.settle(changed[seat] or paces[seat], changed=bool(changed[seat]))
    ratios = [(start, stop, pace / paces[seat]) for start, stop, seat, pace in stretches if not changed[seat]]
    factor = job.costs.learn(job.total, max(_BINS, _BINS_PER_WORKER * len(job.seats)), ratios)
    for seat in job.seats.values():
        seat.pace.scale(factor)


def _drop_cold_stretches(seat: Seat) -> None:
    """A grain that stands far out among a worker's very first has more likely met a compile. If not, it will recur."""
    paces = [pace for pace, _, _ in _samples(seat)]
    limit, first = _COLD * median(paces[seat.lanes :] or [min(paces)]), seat.lanes
    seat.stretches[:first] = [each for each, pace in zip(seat.stretches[:first], paces, strict=False) if pace < limit]


def _samples(seat: Seat) -> list[Sample]:
    works = [seat.job.costs.work(start, stop) for start, stop, _ in seat.stretches]
    return [
        (max(seconds, 1e-9) / work, work, stop - start)
        for (start, stop, seconds), work in zip(seat.stretches, works, strict=True)
    ]


def _typical(samples: list[Sample]) -> float:
    """The mean pace, leaving out what is far from the median grain's."""
    half = sum(grains for _, _, grains in samples) / 2
    middle = 0.0
    for middle, _, grains in sorted(samples):  # noqa: B007
        half -= grains
        if half <= 0:
            break
    near = [(pace, work) for pace, work, _ in samples if middle / 2 <= pace <= middle * 2]
    return sum(pace * work for pace, work in near) / sum(work for _, work in near)


def _late_pace(samples: list[Sample], earlier_rounds: list[float]) -> float:
    """The pace at the end of the round if the worker has clearly changed, else 0."""
    if not earlier_rounds:
        return 0.0
    late: list[Sample] = []
    seconds = 0.0
    for sample in reversed(samples):
        late.append(sample)
        seconds += sample[0] * sample[1]
        if seconds >= 0.06 and len(late) >= 6:
            ratios = [pace / median(earlier_rounds) for pace, _, _ in late]
            agreeing = max(sum(ratio > _CHANGE for ratio in ratios), sum(ratio < 1 / _CHANGE for ratio in ratios))
            return _typical(late) if agreeing >= 0.8 * len(late) else 0.0
    return 0.0


def _level_boundaries(stretches: list[tuple[int, int, Seat, float]], paces: dict[Seat, float]) -> None:
    """Correct the paces of workers that happened to get only dear grains, or only cheap ones.

    Neighbouring grains tend to cost the same. So where the apparent cost jumps just where one worker's
    grains meet another's, it is the pace that is wrong.
    """
    runs = [
        (seat, [math.log(stretch[3]) for stretch in run])
        for seat, run in groupby(stretches, key=lambda stretch: stretch[2])
    ]
    # For each seat: its neighbours, how much slower it ran than each, and how noisy that figure is.
    meetings: dict[Seat, list[tuple[Seat, float, float]]] = {seat: [] for seat in paces}
    for (left, before), (right, after) in pairwise(runs):
        before, after = before[-_NEIGHBOURS:], after[:_NEIGHBOURS]
        if len(before) > 1 and len(after) > 1:
            levels = median(before), median(after)
            noise = median([abs(x - levels[0]) for x in before] + [abs(x - levels[1]) for x in after])
            meetings[left].append((right, levels[0] - levels[1], noise))
            meetings[right].append((left, levels[1] - levels[0], noise))
    usual = median(paces.values())
    oddest_first = sorted(paces, key=lambda seat: -abs(math.log(paces[seat] / usual)))
    for seat in oddest_first * 2:
        votes = []
        for other, slower, noise in meetings[seat]:
            jump = slower - math.log(paces[seat] / paces[other])
            votes.append(jump if abs(jump) > math.log(_CHANGE) + 4 * noise else 0.0)
        if any(votes):
            if len(votes) % 2 == 0:
                votes.append(math.log(usual / paces[seat]))  # a tie goes to the likelier pace
            paces[seat] *= math.exp(median(votes))
