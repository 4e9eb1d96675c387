"""What follows when a grain raises or a worker dies: who is to blame, and whether the grain is tried again."""

from __future__ import annotations

from grainflow_broker.core.balance import retries
from grainflow_broker.core.control import migration
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.state.costs import Sample
from grainflow_broker.core.state.model import Assignment, Cluster, Job, Round
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import Cause, Died, Failed, Raised, Suspect, Warn


class Faults:
    def __init__(self, cluster: Cluster, lifecycle: JobLifecycle, dispatcher: Dispatcher, assigner: Assigner) -> None:
        self._quarantine = cluster.quarantine
        self._lifecycle = lifecycle
        self._dispatcher = dispatcher
        self._assigner = assigner

    def passed(self, assignment: Assignment, round: Round, ran: list[Sample], now_s: float) -> None:
        """These grains were not at fault, so the workers that failed them earlier may be."""
        name = assignment.worker.name
        self._quarantine.succeeded(name)
        for start, stop, _ in ran if round.failures.retrying.count else ():
            for other in sorted(round.failures.passed(start) - {name}) if stop - start == 1 else ():
                if self._quarantine.passed_elsewhere(other, assignment.job.spec, now_s):
                    self._assigner.review_all()

    def raised(self, assignment: Assignment, raised: Raised, payload: Payload, now_s: float) -> None:
        job, index, worker = assignment.job, raised.index, assignment.worker
        if raised.cause in (Cause.JOB, Cause.SETUP_OUT_OF_MEMORY):
            self._job_raised(assignment, raised, payload, now_s)
            return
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
        if round is not job.round:
            self._lifecycle.start_when_settled(job, now_s)
        elif self._deserves_retry(assignment, round, raised):
            if job.is_staged:  # the grain may have stopped half way through a step
                migration.drop_state(job, (index, index + 1))
            job.grains.requeue(assignment.share, index, keep=assignment.keeps_returned_grains)
            self._dispatcher.note_requeued(job)
        else:
            failed = Failed(job.id, round.spec.serial, worker.name, index, Cause.RAISED)
            self._fail_grain(assignment, round, failed, payload, now_s)

    def _deserves_retry(self, assignment: Assignment, round: Round, raised: Raised) -> bool:
        job, worker = assignment.job, assignment.worker
        if raised.cause is Cause.CROWDED:
            return True
        if raised.cause is Cause.OUT_OF_MEMORY:
            round.failures.ran_out_of_memory(raised.index, worker.hardware.memory)
            return bool(retries.candidates(job, round, raised.index))
        if not job.spec.retries:
            return False
        self._quarantine.failed(worker.name, None)
        return round.failures.failed(raised.index, worker.name, Cause.RAISED)

    def _job_raised(self, assignment: Assignment, raised: Raised, payload: Payload, now_s: float) -> None:
        job, worker = assignment.job, assignment.worker
        larger = (other for other in job.working() if other.worker.hardware.memory > worker.hardware.memory)
        if raised.cause is Cause.SETUP_OUT_OF_MEMORY and any(larger):
            if not assignment.admission.is_too_small:
                job.client.send(Warn(f"{job.spec.name} runs without {worker.name}, where its setup ran out of memory"))
            assignment.admission.mark_too_small()
            self._assigner.review(job)
        elif (round := job.round) is not None and round.spec.serial == raised.serial:
            failed = Failed(job.id, round.spec.serial, worker.name, raised.index, Cause.JOB)
            self._fail_round(job, round, failed, payload, now_s)

    def _fail_grain(self, assignment: Assignment, round: Round, failed: Failed, payload: Payload, now_s: float) -> None:
        job = assignment.job
        is_news = job.grains.fail(assignment.share, failed.index)  # a speculative copy may have delivered it
        round.failures.give_up(failed.index, was_reported=is_news)
        if is_news:
            job.results.charge(payload_bytes(payload), 1)
            job.client.send(failed, payload)
        self._lifecycle.check_progress(job, now_s)

    def _fail_round(self, job: Job, round: Round, failed: Failed, payload: Payload, now_s: float) -> None:
        job.client.send(failed, payload)
        round.failures.spoil()
        self._lifecycle.stop_round(job, now_s)

    def blame(self, assignment: Assignment, died: Died, now_s: float) -> None:
        """Note what the worker was running when it died. Call before `lose`."""
        for suspect in died.suspects:
            if suspect.job == assignment.job.handle and (round := assignment.job.round) is not None:
                self._blame_one(assignment, round, died, suspect, now_s)

    def _blame_one(self, assignment: Assignment, round: Round, died: Died, suspect: Suspect, now_s: float) -> None:
        job, name, index = assignment.job, assignment.worker.name, suspect.start
        batches = [batch for batch in assignment.share.sent.values() if batch.round is round]
        if suspect.stop <= index and batches:
            if not round.failures.setup_died(len(job.assignments)):
                failed = Failed(job.id, round.spec.serial, name, 0, Cause.SETUP_LOST, died.how)
                self._fail_round(job, round, failed, NO_PAYLOAD, now_s)
            return
        if not any(batch.remaining.within(index, suspect.stop) for batch in batches):
            return
        round.failures.suspect(index, suspect.stop)
        if len(died.suspects) > 1 or suspect.stop > index + 1:
            return  # only a grain that was running alone can be found guilty
        self._quarantine.failed(name, died.how)
        cause = Cause.TIMEOUT if died.timed_out else Cause.LOST
        if not round.failures.failed(index, name, cause):
            failed = Failed(job.id, round.spec.serial, name, index, cause, died.how)
            self._fail_grain(assignment, round, failed, NO_PAYLOAD, now_s)

    def lose(self, assignment: Assignment, now_s: float) -> None:
        """The worker has gone, and all that it had of this job is to be done elsewhere."""
        job = assignment.job
        if job.round is not None:
            self._dispatcher.withdraw(assignment)
        if assignment.share.held:
            job.results.stop_holding()
        if job.unassign(assignment):
            self._dispatcher.note_requeued(job)
        migration.abandon_moves_from(assignment, now_s)
        self._lifecycle.check_progress(job, now_s)
        self._assigner.review(job)
        self._lifecycle.start_when_settled(job, now_s)
