"""A job's life: opening it, seating workers, starting and ending its rounds, and closing it."""

from __future__ import annotations

from grainflow_broker.core import learning, moves, needs, placement, shares, trials
from grainflow_broker.core.assets import Assets
from grainflow_broker.core.dealer import Dealer
from grainflow_broker.core.faults import Bench
from grainflow_broker.core.history import History
from grainflow_broker.core.jobs import Job, Round, Seat
from grainflow_broker.core.paces import PaceMemory
from grainflow_broker.core.parking import Steps
from grainflow_broker.core.peers import Client, Worker
from grainflow_broker.core.supply import Supply, drop_stray_blocks
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Close, Flush, RoundEnd, State, Stop, Submit, Waiting, WaitReason, Warn
from grainflow_protocol.wire.spans import Spans

_WORTH_ASKING = 32  # of more running jobs than this, one is sure to have a hungry seat


class Rounds:
    def __init__(self, workers: dict[int, Worker], supply: Supply, dealer: Dealer, bench: Bench) -> None:
        self.jobs: dict[int, Job] = {}  # by handle
        self.running: dict[Job, None] = {}
        self.needs_care: dict[Worker, None] = {}  # has jobs to close, or cancelled grains that may not stop
        self.history = History()
        self.assets = Assets()
        self.placement = placement.Placement(workers)
        self._workers = workers
        self._supply = supply
        self._dealer = dealer
        self._bench = bench
        self.paces = PaceMemory()
        self._unchecked: dict[Job, None] = {}

    @property
    def is_calm(self) -> bool:
        """Whether every seat has its fill, so that nothing is decided by time alone."""
        if self.needs_care or self.placement.is_active or len(self.running) > _WORTH_ASKING:
            return False
        return not any(job.round and job.round.hungry for job in self.running)

    def open(self, job: Job) -> None:
        self.jobs[job.handle] = job.client.jobs[job.id] = job
        if job.spec.requirements is not None:
            self.placement.add(job, job.spec.requirements)
        for worker in self._workers.values():
            self.seat(job, worker)
        if self._bench.verdicts:
            self.review_seats(job)

    def reopen(self, job: Job, client: Client) -> None:
        """Give a parked job back to its client, on a new link."""
        job.client, job.unread_bytes, job.waiting_for = client, 0, ""
        client.jobs[job.id] = job
        self.assets.ask_again(job)

    def seat(self, job: Job, worker: Worker) -> None:
        client = job.client
        if (
            worker.hello.python != client.hello.python
            or not worker.takes_work
            or job.spec.only not in ("", worker.name)
            or (job.spec.requirements is not None and needs.unmet(job.spec.requirements, worker.hardware))
        ):
            return
        job.seats[worker] = worker.seats[job.handle] = Seat(
            job, worker, self.paces.recall(job.spec.function, worker.name)
        )
        theirs, ours = worker.hello.numpy, client.hello.numpy
        if theirs != ours and theirs and ours and theirs.split(".")[0] != ours.split(".")[0]:
            if worker.name not in client.warned_about:
                client.send(Warn(f"worker {worker.name} has NumPy {theirs} and this client {ours}: results may differ"))
            client.warned_about.add(worker.name)

    def review_seats(self, job: Job) -> None:
        """Call when a worker has come, gone or been set aside."""
        seats = [seat for seat in job.seats.values() if seat.worker.takes_work]
        benched = [seat for seat in seats if seat.is_too_small or self._bench.excludes(seat.worker.name, job)]
        job.plan = None
        self.placement.is_due = True
        for seat in seats:
            seat.is_benched = len(benched) < len(seats) and seat in benched  # a poor worker beats none
        if (round := job.round) is None:
            return
        round.outlook = None
        for seat in job.seats.values():
            if seat.takes_work:
                self._dealer.notice(seat)
            else:
                round.hungry.pop(seat, None)
                self._dealer.give_up_queue(seat, round)
        self._say_what_it_waits_for(job, bool(seats))

    def place(self, now_s: float) -> None:
        """Let the jobs that wait for memory or for a turn have what has come free."""
        for job in self.placement.review(now_s):
            self.review_seats(job)
        self.placement.is_due = False
        for job in self.running:
            self._say_what_it_waits_for(job, False)

    def _say_what_it_waits_for(self, job: Job, has_workers: bool) -> None:
        reason, wait_reason = "", WaitReason.WORKERS
        if not has_workers or self.placement.has_closed_seats:
            seats = [seat for seat in job.seats.values() if seat.worker.takes_work and not seat.is_benched]
            reason, wait_reason = (
                placement.why_closed(job, seats) if seats else needs.why_no_seat(job, self._workers.values())
            )
        if reason != job.waiting_for:
            job.waiting_for = reason
            job.client.send(Waiting(job.id, reason, wait_reason))

    def submit(self, job: Job, submit: Submit, now_s: float) -> None:
        limit = limits.GRAINS if submit.total is None else submit.total
        if job.round is not None or any(not start < stop <= limit for start, stop in submit.missing):
            raise ProtocolError("a round is out of turn or out of range")
        if (submit.total is None and not job.spec.in_order) or job.total not in (None, submit.total):
            raise ProtocolError("a job's size is missing, or has changed")
        if job.spec.in_order and (job.spec.rounds or job.is_staged):
            raise ProtocolError("a stream has no rounds and no state")
        if submit.round.base != job.base:
            self._supply.rebase(job, submit.round.base)
        job.total = submit.total
        job.next_submit = submit
        self.start_when_settled(job, now_s)

    def start_when_settled(self, job: Job, now_s: float) -> None:
        submit = job.next_submit
        if submit is None or job.move_count or (job.is_staged and any(seat.flights for seat in job.seats.values())):
            return
        job.next_submit = None
        missing = submit.missing
        if job.spec.state is State.CARRIED and not submit.round.collect:
            if job.steps is None or job.steps.number != submit.round.number:
                job.steps = Steps(submit.round.number)
            else:
                missing = job.steps.catch_up(job, submit.round, missing)
        job.round = round = Round(submit.round, missing, now_s)
        job.pulls.clear()
        self.running[job] = None
        if not round.undelivered.count:
            self.end(job, round, now_s)
            return
        if self.placement.is_active:
            self.place(now_s)
        seats = job.working_seats()
        self._say_what_it_waits_for(job, bool(seats))
        if job.spec.in_order or not seats:
            round.pool = Spans(round.undealt)
            round.hungry = dict.fromkeys(seats)
            self._dealer.notice_hungry(job)
            return
        plan = job.plan
        if plan is None or round.spec.collect or round.undealt.count != job.total:
            plan = shares.plan(job, list(round.undealt), now_s, rebalance=not round.spec.collect)
            round.is_brief = not round.spec.collect and shares.is_brief(job, plan)
        else:
            round.is_brief = job.has_brief_plan
        round.deals_whole_shares = round.is_brief
        if not round.is_brief:
            job.plan = None
            if not round.spec.collect:
                trials.add_to_plan(job, plan)
        for seat, share in plan.items():
            for span in share:
                moves.place(seat, span, now_s)
        for seat in seats:
            if seat.queue:
                self._dealer.notice(seat)
            else:
                round.hungry[seat] = None

    def set_total(self, job: Job, total: int, now_s: float) -> None:
        if job.total is None and (round := job.round) is not None:
            job.total = total
            round.outlook = None
            for spans in (round.undelivered, round.undealt, round.pool):
                spans.remove(total, limits.GRAINS)
            self.check_progress(job, round, now_s)

    def check_soon(self, job: Job) -> None:
        self._unchecked[job] = None

    def check_now(self, now_s: float) -> None:
        while self._unchecked:
            job, _ = self._unchecked.popitem()
            if job.round is not None:
                self.check_progress(job, job.round, now_s)
        if self.placement.is_active and self.placement.is_due:
            self.place(now_s)

    def check_progress(self, job: Job, round: Round, now_s: float) -> None:
        if not round.undelivered.count:
            self.end(job, round, now_s)
        elif round.held_count and not round.undealt and not round.flight_count:
            for seat in job.seats.values():
                flush(seat)

    def end(self, job: Job, round: Round, now_s: float) -> None:
        if not round.spec.collect and job.gang is None:  # ranks wait for one another, which hides their speeds
            job.rounds_run += 1
            # Paces follow each report. Beyond that, one more round that was as brief as expected teaches nothing.
            if not (round.is_brief and job.rounds_run > 1 and now_s - round.started_s < learning.WORTH_LEARNING_S):
                self._learn(job)
        if not job.spec.rounds:
            self.close(job, now_s)
            return
        self.stop(job, now_s)
        if round.moved and not job.is_staged:
            for seat in job.seats.values():
                drop_stray_blocks(seat)
        job.has_brief_plan = job.plan is not None and shares.is_brief(job, job.plan)
        if not job.has_brief_plan:
            job.plan = shares.plan(job, [(0, job.total)] if job.total else [], now_s)
            job.has_brief_plan = shares.is_brief(job, job.plan)
            job.fractions = shares.fractions(job, job.plan)
        end = RoundEnd(job.id, round.spec.serial, job.fractions, round.moved, round.times, round.parts)
        if job.spec.state is State.CARRIED:
            end.state_bytes = job.state_bytes
            # What was saved on a CPU cannot land on a GPU, where replaying from `init` still works.
            end.can_snapshot = not job.is_pinned and len({worker.hardware.kind for worker in job.seats}) < 2
        job.client.send(end)

    def _learn(self, job: Job) -> None:
        if job.spec.rounds:
            learning.learn(job)
        for seat in job.seats.values():
            seat.pace.end_round(len(seat.stretches))
        self.paces.remember(job.spec.function, {seat.worker.name: seat.pace for seat in job.seats.values()})

    def stop(self, job: Job, now_s: float) -> None:
        """Leave the round, finished or not. Batches that are still out are called off."""
        job.next_submit = None
        if (round := job.round) is None:
            return
        self.history.note_round(job, round, now_s)
        job.round = None
        round.outlook = None
        round.hungry.clear()
        del self.running[job]
        if job.move_count:
            moves.cancel_due(job)
        for seat in job.seats.values():
            seat.queue.clear()
            seat.stretches = []
            seat.is_on_trial = seat.is_flushing = False
            if job.is_open and (seat.flights or seat.held.count):
                seat.held = Spans()
                seat.worker.send(Stop(job.handle, round.spec.serial))
                if seat.flights and not job.is_staged:
                    self._watch_cancelled(seat, now_s)

    def close(self, job: Job, now_s: float, cancelled_by: str = "") -> None:
        job.is_open = False
        self.stop(job, now_s)
        self.history.note_job(job, now_s, cancelled_by)
        del self.jobs[job.handle], job.client.jobs[job.id]
        self._supply.forget(job)
        if self.placement.is_active:
            self.placement.remove(job)
        self.assets.forget(job)
        for worker, seat in job.seats.items():
            del worker.seats[job.handle]
            if seat.flights:
                self._watch_cancelled(seat, now_s)
                worker.flight_count -= len(seat.flights)
                worker.send(Close(job.handle))
            elif seat.is_loaded:
                # No hurry: a message of its own would compete with the results for a core.
                worker.to_close.append(job.handle)
                self.needs_care[worker] = None
        job.seats = {}
        job.plan = None

    def _watch_cancelled(self, seat: Seat, now_s: float) -> None:
        seat.worker.cancelled.setdefault(seat.job.handle, now_s)
        self.needs_care[seat.worker] = None


def flush(seat: Seat) -> None:
    if seat.held and not seat.is_flushing:
        seat.is_flushing = True
        seat.worker.send(Flush(seat.job.handle))
