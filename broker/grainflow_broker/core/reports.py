"""What follows when a worker reports on a batch, fails a grain, or dies."""

from __future__ import annotations

from grainflow_broker.core import faults, history, moves
from grainflow_broker.core.dealer import Dealer
from grainflow_broker.core.jobs import Flight, Job, Round, Seat
from grainflow_broker.core.rounds import Rounds
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import (
    Cause,
    Died,
    DropGrains,
    Failed,
    Folded,
    Raised,
    Report,
    Results,
    State,
    Warn,
)
from grainflow_protocol.wire.spans import Span

_MOST_STRETCHES = 4096
_PROGRESS_S = 0.1


class Reports:
    def __init__(self, rounds: Rounds, dealer: Dealer, bench: faults.Bench) -> None:
        self._rounds = rounds
        self._dealer = dealer
        self._bench = bench

    def report(self, seat: Seat, report: Report, payload: Payload, now_s: float) -> None:
        job = seat.job
        if (flight := seat.flights.get(report.batch)) is None:
            return
        ran, grains = self._account(seat, flight, report, now_s)
        if (round := flight.round) is not job.round:
            self._rounds.start_when_settled(job, now_s)
            return
        if ran and report.delivered == ran:  # nothing is held
            self._deliver(seat, round, ran, grains, payload, False)
        else:
            round.held_count -= seat.held.count
            for span in ran:
                seat.held.add(*span)
            round.held_count += seat.held.count
            if report.delivered:
                self._deliver_held(seat, round, report.delivered, payload, False)
            elif ran and report.value_bytes and now_s - round.told_s > _PROGRESS_S:
                round.told_s = now_s
                job.client.send(Results(job.id, round.spec.serial, seat.worker.name, [], False, round.held_count))
        if not job.spec.reduces or round.spec.collect:
            self._rounds.check_progress(job, round, now_s)
        else:
            self._rounds.check_soon(job)  # its values may be in this very frame

    def folded(self, seat: Seat, folded: Folded, payload: Payload, now_s: float) -> None:
        job = seat.job
        if (round := job.round) is not None and round.spec.serial == folded.serial:
            seat.is_flushing = False
            self._deliver_held(seat, round, folded.spans, payload, folded.on_device)
            self._rounds.check_progress(job, round, now_s)

    def _account(self, seat: Seat, flight: Flight, report: Report, now_s: float) -> tuple[list[Span], int]:
        """Returns the grains that ran, and their number."""
        job, worker, round = seat.job, seat.worker, flight.round
        ran, grains, seconds = _joined(report.ran)
        if flight.remaining.take(ran + report.returned) is None:
            raise ProtocolError("a report names grains that are not in its batch")
        self._time_link(seat, max(now_s - flight.sent_s - report.age_s, 1e-5))
        if ran:  # grains that are only given back do not show that another job's long grain has ended
            worker.heard_s = now_s
        self._land(seat, report.batch, flight, now_s)
        if report.stuck and seat.flights:
            seat.is_stuck = True

        work = 0.0
        for start, stop in ran:
            work += job.costs.work(start, stop)
            if job.spec.rounds:
                self._move_home(seat, round, start, stop)
        worker.grains += grains
        worker.busy_s += seconds
        history.note_report(seat, flight, report, grains, seconds, now_s)
        if report.value_bytes or report.state_bytes:
            job.value_bytes = report.value_bytes or job.value_bytes
            job.state_bytes = report.state_bytes or job.state_bytes
        if round is job.round:
            round.deals_whole_shares = False
            round.times.add(report.times)
            if grains and not round.spec.collect:
                self._learn(seat, report, grains, work, seconds)
                if round.troubled.count:
                    self._vindicate(seat, round, report, now_s)
            if report.returned:
                seat.is_on_trial = False  # or one that another job ties up would be dealt that grain again and again
                for span in reversed(report.returned):
                    self._reopen(job, round, *span, seat)
        return ran, grains

    def _land(self, seat: Seat, batch: int, flight: Flight, now_s: float) -> None:
        """Some of a flight's grains have been accounted for."""
        round = seat.job.round
        seat.anchor_s = now_s
        seat.is_recalled = False
        if flight.remaining.count:
            flight.work = sum(seat.job.costs.work(*span) for span in flight.remaining)
        else:
            seat.remove_flight(batch)
            if seat.worker.cancelled and all(other.round is round for other in seat.flights.values()):
                seat.worker.cancelled.pop(seat.job.handle, None)
        if round is None or round.undealt.count or seat not in round.hungry:
            self._dealer.notice(seat)

    def _time_link(self, seat: Seat, lead_s: float) -> None:
        # Both rise slowly and fall at once: a queue that we caused must not make us queue more.
        seat.lead_s = min(lead_s, seat.lead_s + 0.5 * (lead_s - seat.lead_s)) if seat.pace.is_measured else lead_s
        worker = seat.worker
        worker.round_trip_s = min(lead_s, 1.05 * worker.round_trip_s) if worker.grains else lead_s

    def _learn(self, seat: Seat, report: Report, grains: int, work: float, seconds: float) -> None:
        job = seat.job
        self._bench.succeeded(seat.worker.name)
        if report.times.init_s:
            job.init_s = report.times.init_s / grains
        was_cold = not seat.pace.is_measured
        if was_cold and len(report.ran) > 1:
            # The first stretch may have compiled kernels, and here there is no need to rely on it.
            start, stop, took_s = report.ran[0]
            grains, work = grains - (stop - start), work - job.costs.work(start, stop)
            seconds = max(seconds - took_s, 0.0)
        if seat.is_on_trial and grains < seat.lanes:
            seconds *= grains / seat.lanes  # its other lanes were idle, and could have run as much again
        if seat.pace.observe(max(work, 1e-9), grains, seconds):
            seat.stretches.clear()  # they were its warm-up
        if len(seat.stretches) < (_MOST_STRETCHES if job.spec.rounds else 2):
            seat.stretches += report.ran[was_cold and len(report.ran) > 1 :]
        seat.is_on_trial = False

    def _move_home(self, seat: Seat, round: Round, start: int, stop: int) -> None:
        job = seat.job
        if job.steps is not None and not round.spec.collect:
            job.steps.taken.add(start, stop)
        pieces = job.homes.pieces(start, stop)
        if len(pieces) == 1 and pieces[0][2] is seat:
            return
        for first, last, home in pieces:
            if home is not None and home is not seat:
                round.moved += last - first
                if job.is_staged:
                    home.worker.send(DropGrains(job.handle, first, last))
        job.homes.assign(start, stop, seat)
        job.plan = None

    def _vindicate(self, seat: Seat, round: Round, report: Report, now_s: float) -> None:
        """These grains were not at fault, so the workers that failed them may be."""
        for start, stop, _ in report.ran:
            if stop - start == 1 and start not in round.too_small:
                for name in sorted(round.failed_on.pop(start, set()) - {seat.worker.name}):
                    if self._bench.passed_elsewhere(name, seat.job, now_s):
                        for job in self._rounds.jobs.values():
                            self._rounds.review_seats(job)

    def _deliver_held(self, seat: Seat, round: Round, spans: list[Span], payload: Payload, on_device: bool) -> None:
        if (grains := seat.held.take(spans)) is None:
            raise ProtocolError("a report delivers grains that did not run")
        round.held_count -= grains
        self._deliver(seat, round, spans, grains, payload, on_device)

    def _deliver(
        self, seat: Seat, round: Round, spans: list[Span], grains: int, payload: Payload, on_device: bool
    ) -> None:
        job, spec = seat.job, seat.job.spec
        if round.undelivered.take(spans) is None:
            # A twin was first with some of them, and a payload cannot be split.
            for span in spans:
                self._reopen(job, round, *span)
            return
        if spec.speculate:
            for span in spans:
                self._mark_delivered(job, round, *span)
        size = payload_bytes(payload)
        cost = spec.credit_cost(size, grains)
        job.unread_bytes += cost
        if grains and not spec.reduces and not round.spec.collect:
            job.result_bytes = max(cost / grains, 0.75 * job.result_bytes)
        results = Results(job.id, round.spec.serial, seat.worker.name, spans, on_device, round.held_count)
        if round.is_brief and round.undelivered.count and size < limits.INLINE_PART_BYTES:
            job.client.connection.send_later(results, payload)  # the rest is about to come, and one wake-up will do
        else:
            job.client.send(results, payload)
        if job.steps is not None and not round.spec.collect:
            job.steps.keep(results, payload)

    def _mark_delivered(self, job: Job, round: Round, start: int, stop: int) -> None:
        round.undelivered.remove(start, stop)
        if job.spec.speculate:
            round.undealt.remove(start, stop)
            round.pool.remove(start, stop)

    def _reopen(self, job: Job, round: Round, start: int, stop: int, seat: Seat | None = None) -> None:
        """Have grains dealt again, by preference to `seat`."""
        for undelivered in round.undelivered.within(start, stop):
            for span in round.undealt.gaps(*undelivered):
                round.undealt.add(*span)
                if seat is not None and seat.takes_work and not job.spec.in_order:
                    seat.queue.appendleft(span)
                else:
                    round.pool.add(*span)
        round.outlook, round.is_brief, round.deals_whole_shares = None, False, False
        self._dealer.notice_hungry(job)

    def raised(self, seat: Seat, raised: Raised, payload: Payload, now_s: float) -> None:
        job, index, worker = seat.job, raised.index, seat.worker
        round, flight = job.round, seat.flights.get(raised.batch)
        if raised.cause in (Cause.JOB, Cause.SETUP_OUT_OF_MEMORY):
            self._job_raised(seat, raised, payload, now_s)
            return
        if flight is None:
            return
        if index not in flight.remaining:
            raise ProtocolError("a failure names a grain that is not in its batch")
        flight.remaining.remove(index, index + 1)
        history.note_failure(seat, flight, now_s)
        worker.heard_s = now_s
        self._land(seat, raised.batch, flight, now_s)
        if job.spec.rounds:
            self._move_home(seat, flight.round, index, index + 1)
        if round is None or flight.round is not round:
            self._rounds.start_when_settled(job, now_s)
            return
        if raised.cause is Cause.CROWDED:
            tries_again = True
        elif raised.cause is Cause.OUT_OF_MEMORY:
            round.too_small[index] = worker.hardware.memory
            tries_again = bool(faults.fit_seats(job, round, index))
            round.troubled.add(index, index + 1)
        elif tries_again := bool(job.spec.retries):
            self._bench.failed(worker.name, None)
            tries_again = faults.deserves_another_try(job, round, index, worker.name, Cause.RAISED)
        if not tries_again:
            self._fail(job, round, Failed(job.id, round.spec.serial, worker.name, index, Cause.RAISED), payload, now_s)
            return
        if job.is_staged:
            # It may have stopped half way through a step, so its state is built again.
            worker.send(DropGrains(job.handle, index, index + 1))
            job.homes.assign(index, index + 1, None)
        self._reopen(job, round, index, index + 1, seat)

    def _job_raised(self, seat: Seat, raised: Raised, payload: Payload, now_s: float) -> None:
        job, worker = seat.job, seat.worker
        larger = (other for other in job.working_seats() if other.worker.hardware.memory > worker.hardware.memory)
        if raised.cause is Cause.SETUP_OUT_OF_MEMORY and any(larger):
            if not seat.is_too_small:
                job.client.send(Warn(f"{job.spec.name} runs without {worker.name}, where its setup ran out of memory"))
            seat.is_too_small = True
            self._rounds.review_seats(job)
        elif (round := job.round) is not None and round.spec.serial == raised.serial:
            failed = Failed(job.id, round.spec.serial, worker.name, raised.index, Cause.JOB)
            self._fail_round(job, round, failed, payload, now_s)

    def _fail(self, job: Job, round: Round, failed: Failed, payload: Payload, now_s: float) -> None:
        index = failed.index
        round.failed_on.pop(index, None)
        round.failures.pop(index, None)
        if index in round.undelivered:
            self._mark_delivered(job, round, index, index + 1)
            round.failed_count += 1
            job.unread_bytes += job.spec.credit_cost(payload_bytes(payload), 1)
            job.client.send(failed, payload)
        self._rounds.check_progress(job, round, now_s)

    def _fail_round(self, job: Job, round: Round, failed: Failed, payload: Payload, now_s: float) -> None:
        job.client.send(failed, payload)
        round.is_spoiled = True
        self._rounds.stop(job, now_s)

    def blame(self, seat: Seat, died: Died, now_s: float) -> None:
        """Call before `lose`. Only a grain that was running alone can be found guilty."""
        job, name = seat.job, seat.worker.name
        for suspect in died.suspects:
            if suspect.job != job.handle or (round := job.round) is None:
                continue
            serial, index = round.spec.serial, suspect.start
            flights = [flight for flight in seat.flights.values() if flight.round is round]
            if suspect.stop <= index and flights:
                round.setup_deaths += 1
                if round.setup_deaths >= faults.DEATHS * len(job.seats):
                    failed = Failed(job.id, serial, name, 0, Cause.SETUP_LOST, died.how)
                    self._fail_round(job, round, failed, NO_PAYLOAD, now_s)
                continue
            if not any(flight.remaining.within(index, suspect.stop) for flight in flights):
                continue
            round.suspects.add(index, suspect.stop)
            if len(died.suspects) > 1 or suspect.stop > index + 1:
                continue
            self._bench.failed(name, died.how)
            cause = Cause.TIMEOUT if died.timed_out else Cause.LOST
            if not faults.deserves_another_try(job, round, index, name, cause):
                self._fail(job, round, Failed(job.id, serial, name, index, cause, died.how), NO_PAYLOAD, now_s)

    def lose(self, seat: Seat, now_s: float) -> None:
        """The worker has gone, and all that it had is to be done elsewhere."""
        job = seat.job
        del job.seats[seat.worker], seat.worker.seats[job.handle]
        for start, stop, home in list(job.homes):
            if home is seat:
                job.homes.assign(start, stop, None)
        if job.spec.state is State.CARRIED:
            moves.abandon(seat, now_s)
        if (round := job.round) is not None:
            round.hungry.pop(seat, None)
            self._dealer.give_up_queue(seat, round)
            round.held_count -= seat.held.count
            job.holds_values &= not seat.held  # or workers that never live long would never deliver
            for span in seat.held:
                self._reopen(job, round, *span)
            for flight in seat.flights.values():
                if flight.round is round:
                    round.flight_count -= 1
                    for span in flight.remaining:
                        self._reopen(job, round, *span)
            self._rounds.check_progress(job, round, now_s)
        self._rounds.review_seats(job)
        self._rounds.start_when_settled(job, now_s)


def _joined(stretches: list[tuple[int, int, float]]) -> tuple[list[Span], int, float]:
    """Their ranges with neighbours made one, so that a long batch costs no more than a short one; grains; seconds."""
    spans: list[Span] = []
    grains, seconds = 0, 0.0
    for start, stop, took_s in stretches:
        if start >= stop:
            raise ProtocolError("a report names an empty range")
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        grains += stop - start
        seconds += took_s
    return spans, grains, seconds
