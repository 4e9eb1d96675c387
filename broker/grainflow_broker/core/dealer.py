"""Feeds seats with batches."""

from __future__ import annotations

from grainflow_broker.core import batches, faults, groups, moves, stealing, trials
from grainflow_broker.core.jobs import Flight, Job, Round, Seat
from grainflow_broker.core.outlook import Outlook
from grainflow_broker.core.supply import Supply, pull_items
from grainflow_protocol.wire.messages import Batch, Recall
from grainflow_protocol.wire.spans import Span

_READ_AHEAD_S = 0.1
_READ_SHARE_AHEAD_S = 0.4
_PATIENCE_S = 0.02
_ANSWER_S = 0.1  # a worker that is deep in a grain still answers a recall within this
_FRUITLESS_TRIES = 8


class Dealer:
    def __init__(self, supply: Supply) -> None:
        self.batch_count = 0
        self._supply = supply
        self._seats: dict[Seat, None] = {}
        self._jobs: dict[Job, None] = {}

    def notice(self, seat: Seat) -> None:
        self._seats[seat] = None

    def notice_hungry(self, job: Job) -> None:
        """There may be something new for the seats that found nothing."""
        self._jobs[job] = None

    def deal(self, now_s: float) -> None:
        while self._seats or self._jobs:
            seats, self._seats = self._seats, {}
            for seat in seats:
                self._feed(seat, now_s)
            jobs, self._jobs = self._jobs, {}
            for job in jobs:
                self._feed_hungry(job, now_s)
        self._supply.trim()

    def _feed_hungry(self, job: Job, now_s: float) -> None:
        round = job.round
        if round is None or not round.undealt.count:
            return
        if job.spec.in_order:
            trials.start_in_stream(job, round.started_s, now_s)
        # Where the fastest find nothing to take from others, the slower would not either.
        tries = _FRUITLESS_TRIES
        for seat in sorted(round.hungry, key=lambda seat: _feeding_order(seat, now_s)):
            if tries or seat.queue or round.troubled:
                before = self.batch_count
                self._feed(seat, now_s)
                tries -= bool(tries) and self.batch_count == before

    def _feed(self, seat: Seat, now_s: float) -> None:
        job = seat.job
        round = job.round
        if round is None or not seat.takes_work or seat.worker not in job.seats:
            return
        round.hungry.pop(seat, None)
        if seat.waits_for:
            return
        if round.deals_whole_shares and seat.queue and not seat.flights and self._deal_whole_share(seat, round, now_s):
            round.hungry[seat] = None
            return
        while batches.wants_more(seat):
            if not round.undealt or not self._deal_batch(seat, round, Outlook.of(job, round, now_s), now_s):
                round.hungry[seat] = None
                return

    def _deal_whole_share(self, seat: Seat, round: Round, now_s: float) -> bool:
        """In a brief round, weighing each batch would take longer than running it."""
        job, (start, end) = seat.job, seat.queue[0]
        if len(seat.queue) > 1 or job.spec.group or seat.worker.silent_s(now_s):
            return False
        if self._supply.prepare(seat, round, start, end) < end:
            return False
        seat.queue.clear()
        round.undealt.remove(start, end)
        self._send(seat, round, job.spec.window_bytes // (2 * len(job.seats) + 2), start, end, now_s)
        self._supply.release(job, round, start, end)
        return True

    def _deal_batch(self, seat: Seat, round: Round, outlook: Outlook, now_s: float) -> bool:
        job = seat.job
        next_span = _next_in_order if job.spec.in_order else self._next_of_share
        if (span := next_span(seat, round, outlook, now_s)) is None:
            return False
        start, end = span
        if job.spec.group and seat.queue and start not in round.troubled:
            start, end = groups.complete(seat, round)
        if not batches.has_credit(job, round, outlook, start):
            return False
        if seat.flights and not batches.is_worth_queueing(seat, outlook, start, now_s):
            return False
        stop = batches.batch_stop(seat, round, outlook, start, end, now_s)
        if job.spec.group:
            stop = min(stop + -stop % job.spec.group, end)
        if round.troubled or round.suspects:
            stop = faults.batch_stop(round, start, stop)
        stop = self._supply.prepare(seat, round, start, stop)
        if stop < end:
            self._read_ahead(seat, outlook, stop, end)
        if stop == start:
            return False
        if seat.queue:
            seat.queue.popleft()
            if stop < end:
                seat.queue.appendleft((stop, end))
        else:
            round.pool.remove(start, stop)
        round.undealt.remove(start, stop)
        self._send(seat, round, batches.result_allowance(job, round, outlook), start, stop, now_s)
        self._supply.release(job, round, start, stop)
        return True

    def _next_of_share(self, seat: Seat, round: Round, outlook: Outlook, now_s: float) -> Span | None:
        """The front of the seat's queue, which is refilled from the pool or from a slower seat."""
        job, queue = seat.job, seat.queue
        if job.spec.speculate:
            _drop_delivered(seat, round)
        if queue:
            if stealing.should_leave(seat, round, outlook, queue[0][0], now_s):
                if not seat.flights:
                    self.give_up_queue(seat, round)
                return None
        elif seat.moves_in or (taken := stealing.take_more(seat, round, outlook, now_s)) is None:
            return None
        else:
            moves.place(seat, taken, now_s)
            if job.spec.speculate:
                _drop_delivered(seat, round)
        while queue and queue[0][0] in round.troubled and (other := faults.better_seat(seat, round, queue[0][0])):
            start, stop = queue.popleft()
            queue.extendleft([(start + 1, stop)] if start + 1 < stop else [])
            moves.place(other, (start, start + 1), now_s)
            self.notice(other)
            if job.spec.speculate:
                _drop_delivered(seat, round)
        return queue[0] if queue else None

    def give_up_queue(self, seat: Seat, round: Round) -> None:
        while seat.queue:
            round.pool.add(*seat.queue.pop())
        self.notice_hungry(seat.job)

    def _read_ahead(self, seat: Seat, outlook: Outlook, start: int, stop: int) -> None:
        speed, lanes = 0.0, outlook.lanes if seat.job.spec.in_order else seat.lanes
        if seat.pace.seconds:
            speed = outlook.speed if seat.job.spec.in_order else 1 / seat.pace.seconds
        # A share will be needed whole, but its first grains should not wait for much of it.
        ahead_s = _READ_SHARE_AHEAD_S if seat.pace.is_measured and not seat.job.spec.in_order else _READ_AHEAD_S
        pull_items(seat, start, stop, int(speed * (ahead_s + 2 * seat.lead_s)), 2 * lanes)

    def _send(self, seat: Seat, round: Round, result_bytes: int, start: int, stop: int, now_s: float) -> Flight:
        job, spec = seat.job, seat.job.spec
        self.batch_count += 1
        flight = Flight(round, start, stop, job.costs.work(start, stop), now_s)
        seat.add_flight(self.batch_count, flight, now_s)
        seat.worker.send(
            Batch(
                job.handle,
                self.batch_count,
                round.spec,
                start,
                stop,
                expected_s=0.0 if round.spec.collect else min(flight.work * seat.pace.seconds, 1e9),
                result_bytes=result_bytes,
                isolated=bool(round.suspects) and start in round.suspects,
                hold=spec.reduces and job.holds_values and not spec.in_order and not spec.speculate,
            )
        )
        return flight

    def review(self, job: Job, round: Round, now_s: float) -> None:
        """Time has passed: estimates that are overdue may now be worth acting on."""
        job.client.connection.flush()
        if not round.hungry:
            return
        round.outlook = None
        self._feed_hungry(job, now_s)
        idle = [seat for seat in round.hungry if not (seat.flights or seat.waits_for or seat.worker.silent_s(now_s))]
        # A stream's pull stays open for as long as its source has nothing more.
        if not idle or round.spec.collect or (job.pulls and not job.spec.in_order):
            return
        outlook = Outlook.of(job, round, now_s)
        idle.sort(key=lambda seat: -outlook.timing(seat, now_s)[1])
        for seat in outlook.seats:
            if not seat.flights or now_s - seat.anchor_s < _PATIENCE_S or not idle:
                continue
            helper_free_s, helper_pace = outlook.timing(idle[-1], now_s)
            last = next(reversed(seat.flights.values()))
            grain_s = last.work / last.remaining.count * helper_pace
            if helper_free_s + grain_s + _PATIENCE_S > outlook.timing(seat, now_s)[0] or last.round is not round:
                continue
            if not seat.is_recalled:
                seat.is_recalled = True
                seat.worker.send(Recall(job.handle))
            elif job.spec.speculate and not last.has_twin and now_s - seat.anchor_s > _ANSWER_S + seat.lead_s:
                # Sooner, the answer would deliver a part of the twin's range, and its results be dropped whole.
                self._send_twin(idle.pop(), round, outlook, last, now_s)

    def _send_twin(self, seat: Seat, round: Round, outlook: Outlook, flight: Flight, now_s: float) -> None:
        start, stop = flight.remaining.first()
        if not round.undelivered.covers(start, stop):
            return
        if (reach := self._supply.prepare(seat, round, start, stop)) < stop:
            pull_items(seat, reach, stop, stop - reach, 1)
        if reach > start:
            allowance = batches.result_allowance(seat.job, round, outlook)
            flight.has_twin = self._send(seat, round, allowance, start, reach, now_s).has_twin = True


def _feeding_order(seat: Seat, now_s: float) -> tuple[bool, bool, float]:
    return seat.worker.silent_s(now_s) > 0, not seat.is_on_trial, seat.pace.seconds


def _next_in_order(seat: Seat, round: Round, outlook: Outlook, now_s: float) -> Span | None:
    """A stream has no shares, so that the grain that its reader waits for is never behind another."""
    is_tied_up = not seat.flights and seat.worker.silent_s(now_s) > _PATIENCE_S + seat.lead_s  # by another job
    if is_tied_up and any(other.takes_work and not other.worker.flight_count for other in outlook.seats):
        return None
    for start, stop in round.pool:
        while start < stop and start in round.troubled and faults.better_seat(seat, round, start):
            start += 1
        if start < stop:
            return None if stealing.should_leave(seat, round, outlook, start, now_s) else (start, stop)
    return None


def _drop_delivered(seat: Seat, round: Round) -> None:
    """A twin may have delivered grains that were waiting to be run again."""
    queue = seat.queue
    while queue and not round.undealt.covers(*queue[0]):
        queue.extendleft(reversed(round.undealt.within(*queue.popleft())))
