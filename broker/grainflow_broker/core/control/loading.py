"""What follows when a worker has loaded a job, or cannot. The round fails only if no worker can."""

from __future__ import annotations

from grainflow_broker.core.control import notices
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.state.model import Assignment, Job, Round
from grainflow_broker.core.state.readiness import Stage
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import Cause, Failed, Loading, Raised, Recall, plain_text


class Loader:
    def __init__(self, lifecycle: JobLifecycle, dispatcher: Dispatcher, assigner: Assigner) -> None:
        self._lifecycle = lifecycle
        self._dispatcher = dispatcher
        self._assigner = assigner

    def loading(self, assignment: Assignment, loading: Loading, now_s: float) -> None:
        job, worker, readiness = assignment.job, assignment.worker, assignment.readiness
        if not loading.has_ended:
            if assignment.share.sent and job.gang is None:  # it was expected to load at once
                worker.send(Recall(job.handle))
            readiness.note_slow(now_s)
        elif readiness.is_preparing:
            job.preparation.succeeded(worker.name, now_s - readiness.asked_s)
            readiness.move_to(Stage.READY)
            worker.programs.note_loaded(job.spec)
            worker.timing.heard(now_s)
            self._dispatcher.note_change(job)
            self._dispatcher.wake(assignment)
            self._dispatcher.wake_job(job)  # the others may now take from its share
            # It may be let back in, or take a suspect's place. Those that it shows to be late can wait for a tick.
            if assignment.admission.exclusion is not None or job.record.suspects:
                self._assigner.recheck(job, now_s)

    def raised(self, assignment: Assignment, raised: Raised, payload: Payload, now_s: float) -> None:
        job, worker, readiness = assignment.job, assignment.worker, assignment.readiness
        if not (readiness.is_ready or readiness.is_preparing):
            return  # a batch that was on its way has met the same error
        readiness.move_to(Stage.UNASKED if worker.can_prepare else Stage.READY)
        worker.programs.forget(job.spec)
        worker.timing.heard(now_s)
        if raised.cause is not Cause.INTERRUPTED:
            job.preparation.failed(worker.name, raised.cause, plain_text(raised.text, 500), payload, now_s)
        self._assigner.review(job, now_s)
        self._fail_if_none_can(job, now_s)

    def lost(self, assignment: Assignment, how: str, weight: float, now_s: float) -> None:
        """The worker has ended while it was loading. Weights that add up to 1 put that down to the job."""
        job, name = assignment.job, assignment.worker.name
        if job.preparation.lost(name, weight, len(job.assignments)):
            job.preparation.failed(name, Cause.SETUP_LOST, plain_text(how, 2000), NO_PAYLOAD, now_s)
            self._fail_if_none_can(job, now_s, leaving=assignment)

    def stopped(self, assignment: Assignment, now_s: float) -> None:
        """The worker was restarted because its loading held other work up."""
        how = "was stopped, since that had not ended and held other work up"
        assignment.job.preparation.failed(assignment.worker.name, Cause.TIMEOUT, how, NO_PAYLOAD, now_s)

    def tick(self, job: Job, round: Round, now_s: float) -> None:
        """Act on the workers that are late, and let those that could not load the job try again now and then."""
        if any(each.readiness.is_ready for each in job.working()):
            for name in [name for name, failure in job.preparation.failures.items() if now_s >= failure.retry_s]:
                job.preparation.forgive(name)
        self._assigner.recheck(job, now_s)
        self._fail_if_none_can(job, now_s)
        if job.round is round:
            notices.warn_about_workers(job, round, now_s)

    def _fail_if_none_can(self, job: Job, now_s: float, leaving: Assignment | None = None) -> None:
        preparation = job.preparation
        names = [
            each.worker.name for each in job.assignments.values() if not each.worker.is_draining or each is leaving
        ]
        if job.round is None or not names or preparation.expects_a_worker(now_s):
            return
        if all(name in preparation.failures for name in names):
            # An exception says more than a death, and the first is the likeliest cause.
            name, failure = min(preparation.failures.items(), key=lambda pair: not pair[1].payload)
            cause = Cause.JOB if failure.payload else Cause.SETUP_LOST
            preparation.start_afresh()
            failed = Failed(job.id, job.round.spec.serial, name, 0, cause, failure.text)
            self._lifecycle.fail_round(job, failed, failure.payload, now_s)
