"""When each worker is expected to finish, and when the round could end."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from grainflow_broker.core.jobs import Job, Round, Seat

_UNKNOWN_PACE_S = 0.001
_LEAST_MARGIN_S = 0.0005
_MARGIN = 0.002  # of the round: smaller gains are noise
_SEATS_PER_USE = 16


def common_end_s(work: float, workers: Iterable[tuple[float, float]]) -> float:
    """When workers, each given as (free from, pace), would finish `work` together if it could be cut at will."""
    end_s, speed, head_start = 0.0, 0.0, 0.0
    for free_s, pace in sorted(workers):
        if speed and free_s >= end_s:
            break
        speed += 1 / pace
        head_start += free_s / pace
        end_s = (work + head_start) / speed
    return end_s


def usual_pace(seats: list[Seat]) -> float:
    """What to expect of a worker that has not been timed."""
    known = sorted(seat.pace.seconds for seat in seats if seat.pace.seconds)
    return known[len(known) // 2] if known else _UNKNOWN_PACE_S


class Outlook:
    """A view of the whole round. Making one visits every seat, so in a large cluster it serves many times."""

    def __init__(self, job: Job, round: Round, now_s: float) -> None:
        self.made_s = now_s
        self.seats = job.working_seats()
        self.lanes = sum(seat.lanes for seat in self.seats)
        self._uses_left = len(self.seats) // _SEATS_PER_USE
        self.usual_pace = usual_pace(self.seats)
        self._laggards: list[tuple[float, int, Seat]] | None = None
        self.undealt_work = sum(job.costs.work(start, stop) for start, stop in round.undealt)
        timings = [self.timing(seat, now_s) for seat in self.seats]
        self.speed = sum(1 / pace for _, pace in timings)
        self.end_s = common_end_s(self.undealt_work, timings)
        # A stream's workers should share the items that have come so far, since there may be no more for a while.
        self.supplied_end_s = self.end_s
        if job.total is None:
            supplied = sum(stop - start for start, stop in round.undealt.within(0, job.supplied))
            self.supplied_end_s = common_end_s(supplied, timings)
        self.margin_s = max(_LEAST_MARGIN_S, _MARGIN * (self.end_s - round.started_s))

    @staticmethod
    def of(job: Job, round: Round, now_s: float) -> Outlook:
        outlook = round.outlook
        if outlook is not None and outlook.made_s != now_s:
            outlook._uses_left -= 1
        if outlook is None or outlook._uses_left < 0:
            outlook = round.outlook = Outlook(job, round, now_s)
        return outlook

    def timing(self, seat: Seat, now_s: float) -> tuple[float, float]:
        """When it could start on more, and at what pace."""
        pace = seat.pace.seconds or self.usual_pace
        if not seat.flights:
            return now_s + seat.lead_s + seat.worker.silent_s(now_s) + seat.delay_s, pace
        work = seat.flight_work()
        due_s = seat.anchor_s + work * pace
        if now_s <= due_s:
            return due_s, pace
        # What is late by some time is expected to take as long again.
        return 2 * now_s - due_s, (now_s - seat.anchor_s) / work

    def finish_s(self, seat: Seat, now_s: float) -> float:
        free_s, pace = self.timing(seat, now_s)
        return free_s + seat.share_work() * pace

    def laggard(self, now_s: float) -> Seat | None:
        """Of the seats that have undealt grains, the one that would finish last."""
        if self._laggards is None:
            self._laggards = [
                (-self.finish_s(seat, now_s), at, seat)
                for at, seat in enumerate(self.seats)
                if seat.queue and (seat.flights or not seat.is_on_trial or seat.waits_for)
            ]
            heapq.heapify(self._laggards)
        heap = self._laggards
        while heap:
            key, at, seat = heap[0]
            if not seat.queue:
                heapq.heappop(heap)
            elif (finish_s := self.finish_s(seat, now_s)) < -key:
                heapq.heapreplace(heap, (-finish_s, at, seat))
            else:
                return seat
        return None
