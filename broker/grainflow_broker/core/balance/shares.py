"""Each worker's share of a round, before it starts. Shares persist, and only surplus moves."""

from __future__ import annotations

import heapq
from collections import deque

from grainflow_broker.core.balance.forecast import common_end_s, sweep_s, usual_pace
from grainflow_broker.core.balance.prices import Price, grains_worth_moving, price, roundest
from grainflow_broker.core.state.model import Assignment, Job, Plan
from grainflow_protocol.wire.spans import Span

_TRIVIAL_S = 0.002  # with less work than this, paces say more about noise than about workers
BRIEF_S = _TRIVIAL_S / 4  # about a round trip
_MARGIN = 0.004
_LEAST_HORIZON = 4


def plan(job: Job, grains: list[Span], now_s: float, *, rebalance: bool = True) -> Plan:
    assignments = job.working()
    shares: Plan = {assignment: [] for assignment in assignments}
    if not assignments:
        return shares
    if job.total == 1 and grains and not job.spec.rounds:  # one-grain calls are common, and need no splitting
        usual = usual_pace(assignments)
        best = min(
            assignments,
            key=lambda assignment: (
                _free_in_s(assignment, now_s) + _planning_pace(assignment, usual, usual < _TRIVIAL_S),
                assignment.worker.load.batches + assignment.worker.programs.preparing,
                not assignment.readiness.is_ready,
            ),
        )
        return shares | {best: grains}
    homeless: list[Span] = []
    for span in grains:
        for start, stop, home in job.homes.pieces(*span):
            (homeless if home is None else shares.get(home, homeless)).append((start, stop))
    usual = usual_pace(assignments)
    is_trivial = usual * sum(stop - start for start, stop in grains) < _TRIVIAL_S * len(assignments)
    paces = {assignment: _planning_pace(assignment, usual, is_trivial) for assignment in assignments}
    if homeless:
        _split(job, homeless, shares, paces, now_s)
    if homeless != grains:
        for share in shares.values():
            # Short ranges come last, so that they are what moves next and shares stay in few pieces.
            share.sort(key=lambda span: span[0] - span[1])
        if rebalance:
            _rebalance(job, shares, paces)
    return shares


def is_brief(job: Job, shares: Plan) -> bool:
    """Whether each share is known to be over in about a round trip, on every worker that has been timed."""
    longest_s, total = 0.0, 0
    for assignment, share in shares.items():
        grains = 0
        for start, stop in share:
            grains += stop - start
        total += grains
        longest_s = max(longest_s, assignment.pace.seconds * max(grains, 1))
    return (
        0 < longest_s < BRIEF_S
        and job.results.unread_bytes + total * job.results.result_bytes < job.spec.window_bytes / 2
    )


def fractions(job: Job, shares: Plan) -> dict[str, float]:
    """By grains, like the counts that users compare them with."""
    counts = {
        assignment.worker.name: sum(stop - start for start, stop in share) for assignment, share in shares.items()
    }
    return {name: count / (job.total or 1) for name, count in counts.items()}


def _free_in_s(assignment: Assignment, now_s: float) -> float:
    return assignment.worker.silent_s(now_s) + assignment.cold_s


def _planning_pace(assignment: Assignment, usual: float, is_trivial: bool) -> float:
    seconds = assignment.pace_s
    if not seconds or (is_trivial and seconds < BRIEF_S):
        return usual
    return seconds if assignment.pace.is_trusted or assignment.pace.is_measured else usual


def _split(job: Job, homeless: list[Span], shares: Plan, paces: dict[Assignment, float], now_s: float) -> None:
    """Cut the grains that nobody has into consecutive runs, so that all would finish together."""
    assignments = list(shares)
    free = [
        _free_in_s(assignment, now_s) + job.costs.total(shares[assignment]) * paces[assignment]
        for assignment in assignments
    ]
    count = sum(stop - start for start, stop in homeless)
    unit = job.costs.total(homeless) / count
    steps = [paces[assignment] * unit for assignment in assignments]
    end_s = common_end_s(count, zip(free, steps, strict=True))
    quotas = [max(0, int((end_s - free_s) / step)) for free_s, step in zip(free, steps, strict=True)]
    # Whole grains are left over. Each goes where it would be done first, and in a tie to the less busy.
    heap = [
        (free[at] + (quotas[at] + 1) * steps[at], assignment.worker.load.batches, at)
        for at, assignment in enumerate(assignments)
    ]
    heapq.heapify(heap)
    for _ in range(count - sum(quotas)):
        done_s, busy, at = heap[0]
        quotas[at] += 1
        heapq.heapreplace(heap, (done_s + steps[at], busy, at))

    rest = deque(homeless)
    takers = [(assignment, quota) for assignment, quota in zip(assignments, quotas, strict=True) if quota]
    owed = 0.0
    for assignment, quota in takers[:-1]:
        owed += quota * unit
        while rest and owed > 0:
            start, stop = rest[0]
            cut = min(round(job.costs.index_after(start, owed)), stop)
            if job.spec.reduces and cut < stop:
                cut = min(roundest(cut - quota // 20, cut + quota // 20), stop)
            if cut <= start:
                break
            shares[assignment].append((start, cut))
            owed -= job.costs.work(start, cut)
            if cut < stop:
                rest[0] = cut, stop
                break
            rest.popleft()
    shares[takers[-1][0]] += rest


def _rebalance(job: Job, shares: Plan, paces: dict[Assignment, float]) -> None:
    works = {assignment: job.costs.total(share) for assignment, share in shares.items()}
    finish = {assignment: work * paces[assignment] for assignment, work in works.items()}
    end_s = sum(works.values()) / sum(1 / pace for pace in paces.values())
    margin_s = max(BRIEF_S, _MARGIN * end_s, sweep_s(len(shares)) / 4)
    givers = sorted(
        (assignment for assignment in shares if finish[assignment] > end_s + margin_s),
        key=lambda assignment: -finish[assignment],
    )
    if not givers:
        return
    # A move is paid for once and gains in every round. A job is expected to run as long again as it has.
    horizon = max(_LEAST_HORIZON, job.rounds_run)
    takers = [
        (finish[assignment] + paces[assignment], at, assignment)
        for at, assignment in enumerate(shares)
        if finish[assignment] <= end_s and not assignment.cold_s
    ]
    heapq.heapify(takers)
    for giver in givers:
        share = shares[giver]
        while takers and share and finish[giver] > end_s + margin_s:
            _, at, taker = takers[0]
            start, stop = share[-1]
            once_s, each_s = price(job, stop - 1, taker)
            count = grains_worth_moving(
                job,
                (start, stop),
                (finish[giver], paces[giver]),
                (finish[taker], paces[taker]),
                Price(once_s / horizon, each_s / horizon),
                end_s - margin_s / 2,
                margin_s,
            )
            work = job.costs.work(stop - count, stop)
            if not count or work * paces[giver] * horizon <= once_s + count * each_s:
                break
            share[-1:] = [(start, stop - count)] if start < stop - count else []
            shares[taker].append((stop - count, stop))
            finish[giver] -= work * paces[giver]
            finish[taker] += work * paces[taker]
            heapq.heapreplace(takers, (finish[taker] + paces[taker], at, taker))
