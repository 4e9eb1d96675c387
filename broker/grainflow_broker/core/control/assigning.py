"""Keeps each job's set of workers up to date as they come, go, are blocked or are left out."""

from __future__ import annotations

from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.placement import builds, fitness, needs
from grainflow_broker.core.placement.placement import Placement
from grainflow_broker.core.state.admission import Exclusion
from grainflow_broker.core.state.model import AWAIT_RETURN_S, Assignment, Cluster, Job, Worker
from grainflow_protocol.wire.messages import Recall, WaitReason


class Assigner:
    def __init__(self, cluster: Cluster, placement: Placement, dispatcher: Dispatcher) -> None:
        self._cluster = cluster
        self._placement = placement
        self._dispatcher = dispatcher
        self._lost: dict[str, tuple[Worker, float]] = {}  # by name, with when each is given up on

    def add_job(self, job: Job) -> None:
        for name, (worker, until_s) in list(self._lost.items()) if self._lost else ():
            if until_s < job.opened_s:
                del self._lost[name]
            elif _could_run(job, worker):
                job.preparation.expect(name, until_s)
        self._placement.add(job)
        for worker in self._cluster.workers.values():
            self._assign(job, worker)

    def note_lost(self, worker: Worker, now_s: float) -> None:
        """It is most likely being restarted, so a job that opens meanwhile does not fail for lack of it."""
        self._lost[worker.name] = worker, now_s + AWAIT_RETURN_S

    def add_worker(self, worker: Worker, now_s: float) -> None:
        self._lost.pop(worker.name, None)
        for job in self._cluster.jobs.values():
            self._assign(job, worker)
            job.preparation.returned(worker.name)
        self.review_all(now_s)

    def _assign(self, job: Job, worker: Worker) -> None:
        if not _could_run(job, worker):
            return
        if not worker.takes_work:
            if not worker.is_leaving_for_good:
                job.preparation.expect(worker.name, job.opened_s + AWAIT_RETURN_S)
            return
        job.assign(worker, self._cluster.paces.recall(job.spec.function, worker.name))
        theirs, ours = worker.hello.numpy, job.client.hello.numpy
        if theirs != ours and theirs and ours and theirs.split(".")[0] != ours.split(".")[0]:
            text = f"worker {worker.name} has NumPy {theirs} and this client {ours}: results may differ"
            job.client.warn_once(worker.name, "numpy", text)
        if worker.missing_features:
            job.client.warn_once(worker.name, "features", worker.missing_features)

    def review_all(self, now_s: float) -> None:
        for job in self._cluster.jobs.values():
            self.review(job, now_s)

    def recheck(self, job: Job, now_s: float) -> None:
        """Review the job if a worker should now be left out, or let back in."""
        exclusions = fitness.exclusions(job, now_s)
        if any(assignment.admission.exclusion is not exclusion for assignment, exclusion in exclusions.items()):
            self._apply(job, exclusions)

    def review(self, job: Job, now_s: float) -> None:
        """Call when one of the job's workers has come, gone or been blocked."""
        self._apply(job, fitness.exclusions(job, now_s))

    def _apply(self, job: Job, exclusions: dict[Assignment, Exclusion | None]) -> None:
        job.forget_plan()
        self._placement.set_due(True)
        for assignment, exclusion in exclusions.items():
            if exclusion is not None and assignment.admission.exclusion is None and assignment.share.sent:
                assignment.worker.send(Recall(job.handle))
            assignment.admission.exclude(exclusion)
        if job.round is None:
            return
        self._dispatcher.invalidate(job)
        for assignment in job.assignments.values():
            if not assignment.takes_work:
                self._dispatcher.withdraw(assignment)
            self._dispatcher.wake(assignment)
        self.say_why_waiting(job, has_workers=bool(job.working()))

    def place(self, now_s: float) -> None:
        """Let the jobs that wait for memory or for a turn have what has come free."""
        for job in self._placement.review(now_s):
            self.review(job, now_s)
        self._placement.set_due(False)
        for job in self._cluster.running:
            self.say_why_waiting(job, has_workers=False)

    def say_why_waiting(self, job: Job, *, has_workers: bool) -> None:
        """Tell the client what keeps its round from running, or that nothing does. `has_workers` saves looking."""
        reason, kind = "", WaitReason.WORKERS
        if not has_workers or self._placement.is_blocking:
            present = [each for each in job.assignments.values() if each.worker.takes_work]
            if usable := [each for each in present if each.admission.exclusion in (None, Exclusion.LATE)]:
                reason, kind = self._placement.why_blocked(job, usable)
            elif any(_could_run(job, worker) for worker in self._cluster.restarting.values()):
                reason, kind = "its workers are being restarted", WaitReason.TURN
            elif present:
                reason = f"those that are connected fail it ({needs.by_reason(map(_error_of, present))})"
            else:
                reason, kind = needs.why_no_worker(job, self._cluster.workers.values())
            if reason and kind <= WaitReason.NEEDS:
                reason, kind = builds.why_waiting(job, self._cluster) or (reason, kind)
        job.say_waiting(reason, kind)


def _could_run(job: Job, worker: Worker) -> bool:
    return needs.is_candidate(job, worker) and not needs.unmet(job, worker)


def _error_of(assignment: Assignment) -> tuple[str, str]:
    name = assignment.worker.name
    failure = assignment.job.preparation.failures.get(name)
    return name, assignment.health.error if failure is None else failure.text
