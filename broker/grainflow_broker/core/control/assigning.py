"""Keeps each job's set of workers up to date as they come, go, are blocked or are set aside."""

from __future__ import annotations

from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.placement import needs
from grainflow_broker.core.placement.placement import Placement
from grainflow_broker.core.state.model import Cluster, Job, Worker
from grainflow_protocol.wire.messages import WaitReason


class Assigner:
    def __init__(self, cluster: Cluster, placement: Placement, dispatcher: Dispatcher) -> None:
        self._cluster = cluster
        self._placement = placement
        self._dispatcher = dispatcher

    def add_job(self, job: Job) -> None:
        self._placement.add(job)
        for worker in self._cluster.workers.values():
            self._assign(job, worker)
        if self._cluster.quarantine.verdicts:
            self.review(job)

    def add_worker(self, worker: Worker) -> None:
        for job in self._cluster.jobs.values():
            self._assign(job, worker)
        self.review_all()

    def _assign(self, job: Job, worker: Worker) -> None:
        if not worker.takes_work or job.spec.only not in ("", worker.name) or needs.unmet(job, worker):
            return
        job.assign(worker, self._cluster.paces.recall(job.spec.function, worker.name))
        theirs, ours = worker.hello.numpy, job.client.hello.numpy
        if theirs != ours and theirs and ours and theirs.split(".")[0] != ours.split(".")[0]:
            text = f"worker {worker.name} has NumPy {theirs} and this client {ours}: results may differ"
            job.client.warn_once(worker.name, text)

    def review_all(self) -> None:
        for job in self._cluster.jobs.values():
            self.review(job)

    def review(self, job: Job) -> None:
        """Call when one of the job's workers has come, gone, been blocked or been set aside."""
        present = [each for each in job.assignments.values() if each.worker.takes_work]
        quarantine = self._cluster.quarantine
        unfit = {
            each for each in present if each.admission.is_too_small or quarantine.excludes(each.worker.name, job.spec)
        }
        job.forget_plan()
        self._placement.set_due(True)
        for assignment in present:
            # If every worker is quarantined, use them all rather than stall the job.
            assignment.admission.set_quarantined(len(unfit) < len(present) and assignment in unfit)
        if job.round is None:
            return
        self._dispatcher.invalidate(job)
        for assignment in job.assignments.values():
            if assignment.takes_work:
                self._dispatcher.wake(assignment)
            else:
                self._dispatcher.withdraw(assignment)
        self.say_why_waiting(job, has_workers=bool(present))

    def place(self, now_s: float) -> None:
        """Let the jobs that wait for memory or for a turn have what has come free."""
        for job in self._placement.review(now_s):
            self.review(job)
        self._placement.set_due(False)
        for job in self._cluster.running:
            self.say_why_waiting(job, has_workers=False)

    def say_why_waiting(self, job: Job, *, has_workers: bool) -> None:
        """Tell the client what keeps its round from running, or that nothing does. `has_workers` saves looking."""
        reason, kind = "", WaitReason.WORKERS
        if not has_workers or self._placement.is_blocking:
            usable = [
                each
                for each in job.assignments.values()
                if each.worker.takes_work and not each.admission.is_quarantined
            ]
            if usable:
                reason, kind = self._placement.why_blocked(job, usable)
            else:
                reason, kind = needs.why_no_worker(job, self._cluster.workers.values())
        job.say_waiting(reason, kind)
