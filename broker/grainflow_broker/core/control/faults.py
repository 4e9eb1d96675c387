"""What follows when a grain raises or a worker dies: who is to blame, and whether the grain is tried again."""

from __future__ import annotations

from grainflow_broker.core.control import migration, notices, warmth
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.control.loading import Loader
from grainflow_broker.core.state.costs import Sample
from grainflow_broker.core.state.failures import DEATHS, LOSSES
from grainflow_broker.core.state.model import AWAIT_RETURN_S, AWAIT_WORKER_S, Assignment, Cluster, Round
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import Cause, Died, Failed, Raised, Suspect, plain_text

_LONG_BATCH_S = 60.0  # one that has run this long may simply outlive its hosts
_LONG_BATCH_WEIGHT = 0.25
_IDLE_DEATH_WEIGHT = 2.0  # a process that dies with no grain running was most likely receiving one


class Faults:
    def __init__(
        self, cluster: Cluster, lifecycle: JobLifecycle, dispatcher: Dispatcher, assigner: Assigner, loader: Loader
    ) -> None:
        self._cluster = cluster
        self._lifecycle = lifecycle
        self._dispatcher = dispatcher
        self._assigner = assigner
        self._loader = loader

    def passed(self, assignment: Assignment, round: Round, ran: list[Sample], grains: int, now_s: float) -> None:
        was_suspect = assignment.health.is_suspect
        assignment.health.passed(grains)
        for start, _, _ in ran if round.failures.retries else ():
            round.failures.forget(start)
        if was_suspect:
            self._assigner.recheck(assignment.job, now_s)

    # Exceptions

    def raised(self, assignment: Assignment, raised: Raised, payload: Payload, now_s: float) -> None:
        job, name = assignment.job, assignment.worker.name
        is_short = raised.cause in (Cause.OUT_OF_MEMORY, Cause.SETUP_OUT_OF_MEMORY)
        if is_short and warmth.free_device(self._cluster, assignment.worker):
            raised.cause = Cause.INTERRUPTED
        if raised.is_loading or raised.cause is Cause.SETUP_OUT_OF_MEMORY:
            self._loader.raised(assignment, raised, payload, now_s)
        elif raised.cause is not Cause.JOB:
            self._grain_raised(assignment, raised, payload, now_s)
        elif job.round is not None and job.round.spec.serial == raised.serial:
            self._lifecycle.fail_round(
                job, Failed(job.id, raised.serial, name, raised.index, Cause.JOB), payload, now_s
            )

    def _grain_raised(self, assignment: Assignment, raised: Raised, payload: Payload, now_s: float) -> None:
        job, index, worker = assignment.job, raised.index, assignment.worker
        if (batch := assignment.share.sent.get(raised.batch)) is None:
            return
        round = batch.round
        self._dispatcher.note_report(assignment, is_on_round=False)
        job.grains.record(assignment.share, raised.batch, [(index, index + 1)], [], keep=False)
        round.totals.add_failure(worker.name, batch.sent_s, worker.timing.raised(now_s), now_s)
        assignment.timing.heard(now_s, batch_has_ended=not batch.remaining)
        if not batch.remaining:
            assignment.note_batch_ended()
        if job.spec.rounds:
            migration.note_ran(assignment, round, index, index + 1)
        is_retried = raised.cause is Cause.INTERRUPTED or (
            round is job.round and not raised.is_stopped and self._judge_exception(assignment, round, raised, now_s)
        )
        if is_retried and job.is_staged:  # the grain may have stopped half way through a step
            migration.drop_state(job, (index, index + 1))
        if round is not job.round:
            self._lifecycle.start_when_settled(job, now_s)
        elif is_retried:
            keep = assignment.keeps_returned_grains and index not in round.failures.retrying
            job.grains.requeue(assignment.share, index, keep=keep)
            self._dispatcher.note_requeued(job)
        else:
            cause = Cause.WITHDRAWN if raised.cause is Cause.WITHDRAWN else Cause.RAISED
            failed = Failed(job.id, round.spec.serial, worker.name, index, cause, is_stopped=raised.is_stopped)
            self._fail_grain(assignment, round, failed, payload, now_s)

    def _judge_exception(self, assignment: Assignment, round: Round, raised: Raised, now_s: float) -> bool:
        """Returns whether the grain is tried again."""
        job, worker, index = assignment.job, assignment.worker, raised.index
        too_small = worker.hardware.memory if raised.cause is Cause.OUT_OF_MEMORY else 0
        has_larger = too_small and any(other.worker.hardware.memory > too_small for other in job.working())
        is_free = _is_known_to_fail(assignment, round, index) or bool(has_larger)
        is_first_here = round.failures.note_failed(index, worker.name, worker.hello.host, now_s, too_small=too_small)
        if raised.is_disk_full and is_first_here:
            tried = round.failures.retries[index].workers
            is_free |= any(other.worker.name not in tried for other in job.working())
        if job.spec.speculate and is_first_here:  # a copy must not fail a grain whose other try is still running
            batches = [batch for other in job.assignments.values() for batch in other.share.sent.values()]
            is_free |= any(batch.round is round and index in batch.remaining for batch in batches)
        if is_first_here and job.judges_workers(round):
            self._count_against(assignment, round, plain_text(raised.text, 500) or "an exception", now_s)
        return is_free or round.failures.use_try(index, Cause.RAISED)

    def _count_against(self, assignment: Assignment, round: Round, error: str, now_s: float) -> None:
        health = assignment.health
        before = health.is_suspect, health.is_set_aside
        health.failed(error, assignment.others_health(), now_s)
        if health.is_set_aside:
            self._cluster.health.note_set_aside(assignment.worker.name, health)
        if before != (health.is_suspect, health.is_set_aside):
            self._assigner.recheck(assignment.job, now_s)
            notices.warn_about_workers(assignment.job, round, now_s)

    def _fail_grain(self, assignment: Assignment, round: Round, failed: Failed, payload: Payload, now_s: float) -> None:
        job = assignment.job
        is_news = job.grains.fail(assignment.share, failed.index)  # a speculative copy may have delivered it
        # A grain that was stopped is no error, unless that has left its state half way through a step.
        round.failures.give_up(failed.index, was_reported=is_news and (job.is_staged or not failed.is_stopped))
        if is_news:
            job.results.charge(payload_bytes(payload), 1)
            job.client.send(failed, payload)
        self._lifecycle.check_progress(job, now_s)

    # Deaths

    def blame(self, assignment: Assignment, died: Died, now_s: float) -> None:
        """Note what the worker was running when it died. Call before `lose`."""
        if died.is_deliberate:
            if assignment.readiness.is_given_up:
                self._loader.stopped(assignment, now_s)
            return
        job = assignment.job
        own = [suspect for suspect in died.suspects if suspect.job == job.handle]
        was_receiving_it = assignment.readiness.is_preparing and not (died.suspects or assignment.worker.load.batches)
        if was_receiving_it or any(suspect.stop <= suspect.start for suspect in own):
            # An item of another job may have been arriving meanwhile.
            is_alone = assignment.worker.load.batches == len(assignment.share.sent)
            self._loader.lost(assignment, died.how, (1 if is_alone else 0.5) / DEATHS, now_s)
            return
        for suspect in own:
            if job.round is not None:
                self._blame_one(assignment, job.round, died, suspect, now_s)
        if died.suspects:
            self._count_loss(assignment, died.how, 1.0, now_s, is_explained=True)
        else:
            self._count_loss(assignment, died.how, _IDLE_DEATH_WEIGHT, now_s)

    def _blame_one(self, assignment: Assignment, round: Round, died: Died, suspect: Suspect, now_s: float) -> None:
        job, worker, index = assignment.job, assignment.worker, suspect.start
        batches = [batch for batch in assignment.share.sent.values() if batch.round is round]
        if not any(batch.remaining.within(index, suspect.stop) for batch in batches):
            return
        round.failures.suspect(index, suspect.stop)
        cause = Cause.TIMEOUT if died.timed_out else Cause.LOST
        if job.spec.group and suspect.stop > index + 1:
            round.failures.group_lost(index, cause)
            if job.spec.tunes_group and not died.timed_out:  # most likely, the host ran out of memory
                job.limit_group(worker.name, (suspect.stop - index) // 2)
        if len(died.suspects) > 1 or suspect.stop > index + 1:
            return  # only a grain that was running alone can be found guilty
        is_free = _is_known_to_fail(assignment, round, index)
        if round.failures.note_failed(index, worker.name, worker.hello.host, now_s):
            self._count_against(assignment, round, f"its process {plain_text(died.how, 500)}", now_s)
        if not (is_free or round.failures.use_try(index, cause)):
            failed = Failed(job.id, round.spec.serial, worker.name, index, cause, died.how)
            self._fail_grain(assignment, round, failed, NO_PAYLOAD, now_s)

    def vanished(self, assignment: Assignment, how: str, weight: float, now_s: float) -> None:
        """The worker has gone, and nobody can say what it was running. Call before `lose`."""
        if assignment.readiness.is_preparing and assignment.job.gang is None:
            self._loader.lost(assignment, how, weight / LOSSES, now_s)
        self._count_loss(assignment, how, weight, now_s)

    def _count_loss(
        self, assignment: Assignment, how: str, weight: float, now_s: float, *, is_explained: bool = False
    ) -> None:
        job, worker = assignment.job, assignment.worker
        for batch in list(assignment.share.sent.values()):
            if (round := batch.round) is not job.round:
                continue
            is_long = now_s - batch.sent_s > _LONG_BATCH_S
            own_weight = weight * (_LONG_BATCH_WEIGHT if is_long else 1)
            index = batch.remaining.first()[0]
            if round.failures.lost(batch.remaining, own_weight, is_explained=is_explained):
                failed = Failed(job.id, round.spec.serial, worker.name, index, Cause.LOST, how)
                self._fail_grain(assignment, round, failed, NO_PAYLOAD, now_s)
            elif (
                batch.is_doubted and batch.remaining.count == 1 and index in job.grains.undelivered and not is_explained
            ):
                round.failures.note_failed(index, worker.name, worker.hello.host, now_s)  # another host may have room

    def lose(self, assignment: Assignment, now_s: float) -> None:
        """The worker has gone, and all that it had of this job is to be done elsewhere."""
        job, name = assignment.job, assignment.worker.name
        if not (assignment.health.is_set_aside or name in job.preparation.failures):
            is_proven = assignment.pace.is_measured and not assignment.health.is_suspect
            job.preparation.expect(name, now_s + (AWAIT_WORKER_S if is_proven else AWAIT_RETURN_S))
        if job.round is not None:
            self._dispatcher.withdraw(assignment)
        if assignment.share.held:
            job.results.stop_holding()
        if job.unassign(assignment):
            self._dispatcher.note_requeued(job)
        migration.abandon_moves_from(assignment, now_s)
        self._lifecycle.check_progress(job, now_s)
        self._assigner.review(job, now_s)
        self._lifecycle.start_when_settled(job, now_s)


def _is_known_to_fail(assignment: Assignment, round: Round, index: int) -> bool:
    """Whether this was the trial of a worker that is set aside, whose failure costs the grain nothing."""
    is_trial = assignment.health.is_set_aside and assignment.admission.exclusion is not None
    return is_trial and index not in round.failures.retrying
