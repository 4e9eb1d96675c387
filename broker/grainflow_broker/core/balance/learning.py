"""After a round: split its timings into the pace of each worker and the cost of each grain."""

from __future__ import annotations

import math
from itertools import groupby, pairwise
from statistics import median

from grainflow_broker.core.state.costs import Sample
from grainflow_broker.core.state.model import Assignment, Job
from grainflow_broker.core.state.timing import Timing

_BINS = 1024
_BINS_PER_WORKER = 8
WORTH_LEARNING_S = 0.01  # in a shorter round, the timings are mostly noise
_MANY_WORKERS = 32
_FIRST_ROUNDS = 3
_SURPRISE = 0.1  # of a worker's time
_DRIFT = 1.25
_NEIGHBOURS = 5
_CHANGE = 1.5
_COLD = 20  # times the pace of the grains that follow

Rate = tuple[float, float, int]  # seconds per unit of work, work, grains


def learn(job: Job) -> None:
    # Where the link is what takes the time, the grains' own times say nothing of what they cost the round.
    assignments = [
        each for each in job.assignments.values() if each.timing.samples and not each.timing.is_bound_by_link
    ]
    if not job.total or not any(each.timing.busy_s > WORTH_LEARNING_S for each in assignments):
        return
    # Every worker waits while costs are learned, so a round that went as expected only refines the paces.
    if job.rounds_run > _FIRST_ROUNDS or len(assignments) > _MANY_WORKERS:
        steady = [each for each in assignments if _went_as_expected(each.timing)]
        if len(assignments) - len(steady) <= len(assignments) // _MANY_WORKERS:
            for each in steady:
                each.pace.settle(each.timing.busy_s / each.timing.work, changed=False)
            return
    samples = {assignment: _without_cold_start(assignment) for assignment in assignments}
    if not any(sum(s for _, _, s in samples[assignment]) > WORTH_LEARNING_S for assignment in assignments):
        return
    rates = {assignment: _rates(job, samples[assignment]) for assignment in assignments}
    paces = {assignment: _typical(rates[assignment]) for assignment in assignments}
    timed = sorted(
        (
            (start, stop, assignment, pace)
            for assignment in assignments
            for (start, stop, _), (pace, _, _) in zip(samples[assignment], rates[assignment], strict=True)
        ),
        key=lambda each: each[0],
    )
    # In the first round a worker that turned slow cannot be told from one that met costlier grains.
    changed = {assignment: _late_pace(rates[assignment], assignment.pace.rounds) for assignment in assignments}
    _level_boundaries(timed, paces)
    for assignment in assignments:
        assignment.pace.settle(changed[assignment] or paces[assignment], changed=bool(changed[assignment]))
    ratios = [
        (start, stop, pace / paces[assignment]) for start, stop, assignment, pace in timed if not changed[assignment]
    ]
    factor = job.costs.learn(job.total, max(_BINS, _BINS_PER_WORKER * len(job.assignments)), ratios)
    for assignment in job.assignments.values():
        assignment.pace.scale(factor)


def _went_as_expected(timing: Timing) -> bool:
    """Whether its reports held few surprises, and its pace was much the same at the end, overall and before."""
    paces = timing.pace.seconds, timing.busy_s / timing.work, *timing.pace.rounds[-1:]
    return timing.surprise_s < _SURPRISE * timing.busy_s and max(paces) < _DRIFT * min(paces)


def _without_cold_start(assignment: Assignment) -> list[Sample]:
    """A grain that stands far out among a worker's very first has more likely met a compile. If not, it will recur."""
    samples, first = assignment.timing.samples, assignment.lanes
    if assignment.pace.rounds or len(samples) < 2:
        return samples
    paces = [pace for pace, _, _ in _rates(assignment.job, samples)]
    limit = _COLD * median(paces[first:] or [min(paces)])
    return [sample for at, sample in enumerate(samples) if at >= first or paces[at] < limit]


def _rates(job: Job, samples: list[Sample]) -> list[Rate]:
    return [
        (max(seconds, 1e-9) / (work := job.costs.work(start, stop)), work, stop - start)
        for start, stop, seconds in samples
    ]


def _typical(rates: list[Rate]) -> float:
    """The mean pace, leaving out what is far from the median grain's."""
    half = sum(grains for _, _, grains in rates) / 2
    middle = 0.0
    for middle, _, grains in sorted(rates):  # noqa: B007
        half -= grains
        if half <= 0:
            break
    near = [(pace, work) for pace, work, _ in rates if middle / 2 <= pace <= middle * 2]
    return sum(pace * work for pace, work in near) / sum(work for _, work in near)


def _late_pace(rates: list[Rate], earlier_rounds: list[float]) -> float:
    """The pace at the end of the round if the worker has clearly changed, else 0."""
    if not earlier_rounds:
        return 0.0
    late: list[Rate] = []
    seconds = 0.0
    for rate in reversed(rates):
        late.append(rate)
        seconds += rate[0] * rate[1]
        if seconds >= 0.06 and len(late) >= 6:
            ratios = [pace / median(earlier_rounds) for pace, _, _ in late]
            agreeing = max(sum(ratio > _CHANGE for ratio in ratios), sum(ratio < 1 / _CHANGE for ratio in ratios))
            return _typical(late) if agreeing >= 0.8 * len(late) else 0.0
    return 0.0


def _level_boundaries(timed: list[tuple[int, int, Assignment, float]], paces: dict[Assignment, float]) -> None:
    """Correct the paces of workers that happened to get only expensive grains, or only cheap ones.

    Neighbouring grains tend to cost the same. So where the apparent cost jumps just where one worker's
    grains meet another's, it is the pace that is wrong.
    """
    runs = [
        (assignment, [math.log(each[3]) for each in run])
        for assignment, run in groupby(timed, key=lambda each: each[2])
    ]
    # For each assignment: its neighbours, how much slower it ran than each, and how noisy that figure is.
    meetings: dict[Assignment, list[tuple[Assignment, float, float]]] = {assignment: [] for assignment in paces}
    for (left, before), (right, after) in pairwise(runs):
        before, after = before[-_NEIGHBOURS:], after[:_NEIGHBOURS]
        if len(before) > 1 and len(after) > 1:
            levels = median(before), median(after)
            noise = median([abs(x - levels[0]) for x in before] + [abs(x - levels[1]) for x in after])
            meetings[left].append((right, levels[0] - levels[1], noise))
            meetings[right].append((left, levels[1] - levels[0], noise))
    usual = median(paces.values())
    oddest_first = sorted(paces, key=lambda assignment: -abs(math.log(paces[assignment] / usual)))
    for assignment in oddest_first * 2:
        votes = []
        for other, slower, noise in meetings[assignment]:
            jump = slower - math.log(paces[assignment] / paces[other])
            votes.append(jump if abs(jump) > math.log(_CHANGE) + 4 * noise else 0.0)
        if any(votes):
            if len(votes) % 2 == 0:
                votes.append(math.log(usual / paces[assignment]))  # a tie goes to the likelier pace
            paces[assignment] *= math.exp(median(votes))
