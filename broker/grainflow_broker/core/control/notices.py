"""Tells a client, once for each, of the workers that its job goes on without."""

from __future__ import annotations

from grainflow_broker.core.state.admission import Exclusion
from grainflow_broker.core.state.model import AWAIT_WORKER_S, Assignment, Job, Round
from grainflow_broker.core.state.readiness import LoadFailure
from grainflow_protocol.wire.messages import Cause

_QUIET_S = 2.0  # a failure that every worker meets is raised within this, and needs no warning
_LATE_S = 1.0


def warn_about_workers(job: Job, round: Round, now_s: float, *, is_ending: bool = False) -> None:
    has_results = any(totals.grains for totals in round.totals.workers.values())
    for name, failure in job.preparation.failures.items():
        if has_results or now_s - failure.failed_s > _QUIET_S:
            job.warn_once(name, f"{job.spec.name} runs without {name}, where {describe_load_failure(failure)}")
    for worker, assignment in job.assignments.items():
        health = assignment.health
        if health.is_set_aside or (is_ending and _has_failed_alone(assignment)):
            what = "gets only a trial grain now and then, since it" if health.is_set_aside else "may be broken: it"
            text = f"worker {worker.name} {what} {health.describe_streak()}"
            job.client.warn_once(worker.name, job.spec.function, text)
        elif assignment.readiness.is_preparing and _is_worth_mentioning(assignment, now_s, is_ending):
            waited_s = now_s - assignment.readiness.asked_s
            text = f"worker {worker.name} is still loading {job.spec.name}, or in its setup, after {waited_s:.1f} s"
            job.warn_once(worker.name, text + (", so the job goes on without it" if has_results else ""))


def describe_load_failure(failure: LoadFailure) -> str:
    if failure.cause is Cause.SETUP_OUT_OF_MEMORY:
        return "its setup ran out of memory"
    if failure.cause is Cause.SETUP_LOST:
        return f"loading it, or its setup, keeps ending the worker, which {failure.text}"
    if failure.cause is Cause.TIMEOUT:
        return "loading it, or its setup, had not ended and held other work up"
    return f"loading it, or its setup, raised {failure.text}"


def _has_failed_alone(assignment: Assignment) -> bool:
    """A short job may end before there is enough evidence to set a worker aside."""
    health = assignment.health
    has_failed_trials = health.is_suspect and health.trials > health.has_passed
    return (
        has_failed_trials and health.passes_elsewhere > 2 and not health.failures_elsewhere(assignment.others_health())
    )


def _is_worth_mentioning(assignment: Assignment, now_s: float, is_ending: bool) -> bool:
    job, worker = assignment.job, assignment.worker
    if worker.load.batches or worker.cancelled:
        return False  # it is busy with another job, and may not have begun
    if assignment.admission.exclusion is not Exclusion.LATE or not job.working():
        return worker.silent_s(now_s) > AWAIT_WORKER_S
    return (is_ending and job.spec.has_setup) or worker.silent_s(now_s) > _LATE_S + 2 * job.preparation.quickest_s
