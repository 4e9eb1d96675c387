"""A job's life: opening it, starting and ending its rounds, suspending it and closing it."""

from __future__ import annotations

from grainflow_broker.core.balance import learning, shares
from grainflow_broker.core.control import migration, notices, records, warmth
from grainflow_broker.core.control.assets import AssetCache
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.inputs import InputCache, drop_stray_blocks
from grainflow_broker.core.control.stopping import Stopper
from grainflow_broker.core.placement.placement import Placement
from grainflow_broker.core.state.model import AWAIT_RETURN_S, Assignment, Client, Cluster, Gang, Job, Round
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.spans import Span


class JobLifecycle:
    def __init__(
        self,
        cluster: Cluster,
        inputs: InputCache,
        assets: AssetCache,
        placement: Placement,
        dispatcher: Dispatcher,
        assigner: Assigner,
        stopper: Stopper,
        first_handle: int,
        grace_s: float,
    ) -> None:
        self.suspended: dict[tuple[int, int], tuple[Job, float]] = {}  # by the ids of client and job, with a deadline
        self.ended_gangs: list[Gang] = []
        self._cluster = cluster
        self._inputs = inputs
        self._assets = assets
        self._placement = placement
        self._dispatcher = dispatcher
        self._assigner = assigner
        self._stopper = stopper
        self._last_handle = first_handle
        self._grace_s = grace_s
        self._unchecked: dict[Job, None] = {}

    # Jobs

    def open(self, client: Client, message: m.Open, now_s: float) -> None:
        """Open a job, or give a suspended one back to its client."""
        job, _ = self.suspended.pop((client.hello.id, message.job), (None, 0.0))
        if job is not None:
            if not job.is_open:  # it was cancelled meanwhile
                client.send(m.Revoked(job.id))
                return
            if (job.generation, job.spec) == (message.generation, message.spec):
                job.resume(client)
                self._assets.ask_again(job)
                return
            self.close(job, now_s)
        self._last_handle += 1
        record = self._cluster.health.of(message.spec.function, message.spec.name)
        self._cluster.add_job(job := Job(client, message, self._last_handle, record, now_s))
        self._assigner.add_job(job)

    def suspend(self, job: Job, now_s: float) -> None:
        """Keep a staged job for a client that has gone silent, so that it finds the state when it is back."""
        self.stop_round(job, now_s)
        self.suspended[job.client.hello.id, job.id] = job, now_s + self._grace_s

    def expire_suspended(self, now_s: float) -> None:
        for key, (job, until_s) in list(self.suspended.items()):
            if until_s <= now_s:
                del self.suspended[key]
                if job.is_open:
                    self.close(job, now_s)

    def close(self, job: Job, now_s: float, cancelled_by: str = "") -> None:
        self._leave_round(job, now_s)
        self._cluster.history.add_job(records.of_job(job, now_s, cancelled_by))
        self._inputs.forget(job)
        self._placement.remove(job)
        self._assets.forget(job)
        for assignment in job.assignments.values():
            self._stopper.close_job(assignment, now_s)
        self._cluster.remove_job(job)
        if job.gang is not None:
            self.ended_gangs.append(job.gang)

    def take_ended_gangs(self) -> list[Gang]:
        gangs, self.ended_gangs = self.ended_gangs, []
        return gangs

    # Rounds

    def submit(self, job: Job, submit: m.Submit, now_s: float) -> None:
        limit = limits.GRAINS if submit.total is None else submit.total
        if job.round is not None or any(not start < stop <= limit for start, stop in submit.missing):
            raise ProtocolError("a round is out of turn or out of range")
        if (submit.total is None and not job.spec.in_order) or job.total not in (None, submit.total):
            raise ProtocolError("a job's size is missing, or has changed")
        if job.spec.in_order and (job.spec.rounds or job.is_staged):
            raise ProtocolError("a stream has no rounds and no state")
        if submit.round.base != job.blobs.base:
            self._inputs.rebase(job, submit.round.base)
        if submit.round.serial > 1 and not (job.past or job.rounds_run):
            # The broker has been restarted, and the sound workers may be the last to come back.
            job.preparation.expect("", now_s + AWAIT_RETURN_S)
        job.submit(submit)
        self.start_when_settled(job, now_s)

    def start_when_settled(self, job: Job, now_s: float) -> None:
        """Start the submitted round, unless state is still moving or a cancelled round's grains may still change it."""
        submit = job.next_submit
        if submit is None or job.homes.moves:
            return
        if job.is_staged and any(assignment.share.sent for assignment in job.assignments.values()):
            return
        is_step = job.spec.state is m.State.CARRIED and not submit.round.collect
        missing = _still_to_step(job, submit) if is_step else submit.missing
        if job.has_doubts:
            if all(worker.name in job.preparation.failures for worker in job.assignments):
                job.preparation.start_afresh()
            self._assigner.recheck(job, now_s)
        round = self._cluster.start_round(job, submit.round, missing, now_s)
        self._dispatcher.start_round(job, round)
        if not job.grains.undelivered.count:
            self._finish_round(job, round, now_s)
            return
        if self._placement.is_active:
            self._assigner.place(now_s)
        self._assigner.say_why_waiting(job, has_workers=any(each.takes_work for each in job.assignments.values()))
        warmth.price_cold_workers(self._cluster, job)
        self._dispatcher.share_out(job, now_s)

    def set_total(self, job: Job, total: int, now_s: float) -> None:
        """A stream's items have ended."""
        if job.total is None and job.round is not None:
            job.set_total(total)
            self._dispatcher.invalidate(job)
            self.check_progress(job, now_s)

    def check_later(self, job: Job) -> None:
        """Check the job's progress once the frames that have already come are read."""
        self._unchecked[job] = None

    def check_deferred(self, now_s: float) -> None:
        while self._unchecked:
            self.check_progress(self._unchecked.popitem()[0], now_s)

    def check_progress(self, job: Job, now_s: float) -> None:
        """Finish the round if all is delivered, or ask for the held values if nothing else is left."""
        grains = job.grains
        if job.round is None:
            return
        if not grains.undelivered.count:
            self._finish_round(job, job.round, now_s)
        elif grains.held_count and not grains.unsent and not grains.sent_count:
            for assignment in job.assignments.values():
                flush(assignment)

    def fail_round(self, job: Job, failed: m.Failed, payload: Payload, now_s: float) -> None:
        assert job.round is not None
        job.client.send(failed, payload)
        job.round.failures.spoil()
        self.stop_round(job, now_s)

    def _finish_round(self, job: Job, round: Round, now_s: float) -> None:
        if job.has_doubts:
            notices.warn_about_workers(job, round, now_s, is_ending=True)
        if not round.spec.collect and job.gang is None:  # ranks wait for one another, which hides their speeds
            job.count_round()
            warmth.note_round(job, round, now_s)
            # Paces follow each report. Beyond that, one more round that was as brief as expected teaches nothing.
            was_brief = self._dispatcher.is_brief(job) and now_s - round.started_s < learning.WORTH_LEARNING_S
            if not was_brief or job.rounds_run == 1:
                self._learn(job)
        if not job.spec.rounds:
            self.close(job, now_s)
            return
        self.stop_round(job, now_s)
        totals = round.totals
        if totals.moved and not job.is_staged:
            for assignment in job.assignments.values():
                drop_stray_blocks(assignment)
        _plan_next_round(job, now_s)
        end = m.RoundEnd(job.id, round.spec.serial, job.fractions, totals.moved, totals.times, totals.workers)
        if job.spec.state is m.State.CARRIED:
            end.state_bytes = job.homes.state_bytes
            # State that was saved on a CPU cannot land on a GPU, where replaying from `init` still works.
            end.can_snapshot = not job.homes.is_pinned and len({each.hardware.kind for each in job.assignments}) < 2
        job.client.send(end)

    def _learn(self, job: Job) -> None:
        if job.spec.rounds:
            learning.learn(job)
        for assignment in job.assignments.values():
            assignment.pace.end_round(len(assignment.timing.samples))
        paces = {worker.name: assignment.pace for worker, assignment in job.assignments.items()}
        self._cluster.paces.remember(job.spec.function, paces)

    def stop_round(self, job: Job, now_s: float) -> None:
        """Leave the round, finished or not, and keep the job. Batches that are still out are called off."""
        if (round := job.round) is not None:
            if job.spec.rounds:
                records.send_trace(job, round, now_s)
            for assignment in job.assignments.values():
                self._stopper.stop_round(assignment, round.spec.serial, now_s)
        self._leave_round(job, now_s)

    def _leave_round(self, job: Job, now_s: float) -> None:
        job.submit(None)
        if (round := job.round) is not None:
            if job.homes.moves:
                migration.cancel_round_moves(job)
            self._dispatcher.end_round(job)
            self._cluster.end_round(job, None if round.spec.collect else records.of_round(job, round, now_s))


def _plan_next_round(job: Job, now_s: float) -> None:
    """A plan that is still brief is kept, since planning would take longer than the round."""
    if job.plan is not None and shares.is_brief(job, job.plan):
        job.keep_plan(job.plan, job.fractions, is_brief=True)
    else:
        plan = shares.plan(job, [(0, job.total)] if job.total else [], now_s)
        job.keep_plan(plan, shares.fractions(job, plan), is_brief=shares.is_brief(job, plan))


def _still_to_step(job: Job, submit: m.Submit) -> list[Span]:
    """The grains that must run. If the round was submitted before, first send the results that the client missed."""
    last = job.results.last_step
    if last is None or last.number != submit.round.number:
        job.results.begin_step(submit.round.number)
        return submit.missing
    kept, rest, stepped = last.replay(submit.missing)
    for results, payload in kept:
        job.results.charge(payload_bytes(payload), sum(stop - start for start, stop in results.spans))
        again = m.Results(job.id, submit.round.serial, results.worker, results.spans, results.on_device)
        job.client.send(again, payload)
    for span in stepped:  # their results are gone, so they are rebuilt and no step is applied twice
        migration.drop_state(job, span)
        job.forget_plan()
    return rest


def flush(assignment: Assignment) -> None:
    """Ask the worker for the partial reduction that it holds."""
    share = assignment.share
    if share.held and not share.is_flushing:
        assignment.job.grains.note_flush(share, is_pending=True)
        assignment.worker.send(m.Flush(assignment.job.handle))
