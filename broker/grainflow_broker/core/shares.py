"""Each worker's share of a round, before it starts. Shares persist, and only surplus moves."""

from __future__ import annotations

import heapq
from collections import deque

from grainflow_broker.core.jobs import Job, Plan, Seat
from grainflow_broker.core.outlook import common_end_s, usual_pace
from grainflow_broker.core.prices import Price, grains_worth_moving, price, roundest
from grainflow_protocol.wire.spans import Span

_TRIVIAL_S = 0.002  # with less work than this, paces say more about noise than about workers
_MARGIN = 0.004
_LEAST_HORIZON = 4


def plan(job: Job, grains: list[Span], now_s: float, *, rebalance: bool = True) -> Plan:
    seats = job.working_seats()
    shares: Plan = {seat: [] for seat in seats}
    if not seats:
        return shares
    if job.total == 1 and grains and not job.spec.rounds:  # as an executor sends them, so it is worth a short cut
        usual = usual_pace(seats)
        best = min(
            seats,
            key=lambda seat: (
                seat.worker.silent_s(now_s) + _planning_pace(seat, usual, usual < _TRIVIAL_S),
                seat.worker.flight_count,
            ),
        )
        return shares | {best: grains}
    homeless: list[Span] = []
    for span in grains:
        for start, stop, home in job.homes.pieces(*span):
            (homeless if home is None else shares.get(home, homeless)).append((start, stop))
    usual = usual_pace(seats)
    is_trivial = usual * sum(stop - start for start, stop in grains) < _TRIVIAL_S * len(seats)
    paces = {seat: _planning_pace(seat, usual, is_trivial) for seat in seats}
    if homeless:
        _split(job, homeless, shares, paces, now_s)
    if homeless != grains:
        for share in shares.values():
            # Scraps come last, so that they are what moves next and shares stay in few pieces.
            share.sort(key=lambda span: span[0] - span[1])
        if rebalance:
            _rebalance(job, shares, paces)
    return shares


def is_brief(job: Job, shares: Plan) -> bool:
    """Whether each share is known to be over in about a round trip, on every worker that has been timed."""
    longest_s, total = 0.0, 0
    for seat, share in shares.items():
        grains = 0
        for start, stop in share:
            grains += stop - start
        total += grains
        longest_s = max(longest_s, seat.pace.seconds * max(grains, 1))
    return 0 < longest_s < _TRIVIAL_S / 4 and job.unread_bytes + total * job.result_bytes < job.spec.window_bytes / 2


def fractions(job: Job, shares: Plan) -> dict[str, float]:
    """By grains, like the counts that users compare them with."""
    counts = {seat.worker.name: sum(stop - start for start, stop in share) for seat, share in shares.items()}
    return {name: count / (job.total or 1) for name, count in counts.items()}


def _planning_pace(seat: Seat, usual: float, is_trivial: bool) -> float:
    pace = seat.pace
    if not pace.seconds or (is_trivial and pace.seconds < _TRIVIAL_S / 4):
        return usual
    return pace.seconds if pace.is_trusted or pace.is_measured else usual


def _work(job: Job, share: list[Span]) -> float:
    return sum(job.costs.work(start, stop) for start, stop in share)


def _split(job: Job, homeless: list[Span], shares: Plan, paces: dict[Seat, float], now_s: float) -> None:
    """Cut the grains that nobody has into consecutive runs, so that all would finish together."""
    seats = list(shares)
    free = [seat.worker.silent_s(now_s) + _work(job, shares[seat]) * paces[seat] for seat in seats]
    count = sum(stop - start for start, stop in homeless)
    unit = _work(job, homeless) / count
    steps = [paces[seat] * unit for seat in seats]
    end_s = common_end_s(count, zip(free, steps, strict=True))
    quotas = [max(0, int((end_s - free_s) / step)) for free_s, step in zip(free, steps, strict=True)]
    # Whole grains are left over. Each goes where it would be done first, and in a tie to the less busy.
    heap = [(free[at] + (quotas[at] + 1) * steps[at], seat.worker.flight_count, at) for at, seat in enumerate(seats)]
    heapq.heapify(heap)
    for _ in range(count - sum(quotas)):
        done_s, busy, at = heap[0]
        quotas[at] += 1
        heapq.heapreplace(heap, (done_s + steps[at], busy, at))

    rest = deque(homeless)
    takers = [(seat, quota) for seat, quota in zip(seats, quotas, strict=True) if quota]
    owed = 0.0
    for seat, quota in takers[:-1]:
        owed += quota * unit
        while rest and owed > 0:
            start, stop = rest[0]
            cut = min(round(job.costs.index_after(start, owed)), stop)
            if job.spec.reduces and cut < stop:
                cut = min(roundest(cut - quota // 20, cut + quota // 20), stop)
            if cut <= start:
                break
            shares[seat].append((start, cut))
            owed -= job.costs.work(start, cut)
            if cut < stop:
                rest[0] = cut, stop
                break
            rest.popleft()
    shares[takers[-1][0]] += rest


def _rebalance(job: Job, shares: Plan, paces: dict[Seat, float]) -> None:
    works = {seat: _work(job, share) for seat, share in shares.items()}
    finish = {seat: work * paces[seat] for seat, work in works.items()}
    end_s = sum(works.values()) / sum(1 / pace for pace in paces.values())
    margin_s = max(_TRIVIAL_S / 4, _MARGIN * end_s)
    givers = sorted((seat for seat in shares if finish[seat] > end_s + margin_s), key=lambda seat: -finish[seat])
    if not givers:
        return
    # A move is paid for once and gains in every round. A job is expected to run as long again as it has.
    horizon = max(_LEAST_HORIZON, job.rounds_run)
    takers = [(finish[seat] + paces[seat], at, seat) for at, seat in enumerate(shares) if finish[seat] <= end_s]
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
