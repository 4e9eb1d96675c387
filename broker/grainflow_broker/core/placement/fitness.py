"""Which workers a job goes on without: those that fail it, and those that take far longer than the others to load it.

Each is left out only while another could take its place, so a job never stalls on a judgement.
"""

from __future__ import annotations

from grainflow_broker.core.state.admission import Exclusion
from grainflow_broker.core.state.model import Assignment, Job
from grainflow_broker.core.state.readiness import Stage

_LATE_S = 0.25  # behind the quickest worker
_ASK_OTHERS_S = 2.0  # where none is ready, and some have not been asked


def exclusions(job: Job, now_s: float) -> dict[Assignment, Exclusion | None]:
    present = [each for each in job.assignments.values() if each.worker.takes_work]
    failures = job.preparation.failures
    sound = [
        each for each in present if not (each.seems_broken or each.worker.name in failures or each.admission.waits_for)
    ]
    can_replace = any(not each.readiness.is_preparing for each in sound)
    late_s = _late_s(job, [each for each in present if each.worker.name not in failures])

    def exclusion(assignment: Assignment) -> Exclusion | None:
        health, readiness = assignment.health, assignment.readiness
        if assignment.worker.name in failures:
            return Exclusion.CANNOT_LOAD
        if health.is_suspect and not job.homes.is_pinned:
            # A worker that has passed grains more likely has bad items, so it does not wait for one that may come.
            is_unproven = health.is_set_aside or not assignment.pace.is_measured
            if can_replace or (is_unproven and job.may_gain_a_worker(now_s)):
                return Exclusion.FAILING
        return Exclusion.LATE if readiness.is_preparing and now_s - readiness.asked_s > late_s else None

    return {each: exclusion(each) for each in present}


def _late_s(job: Job, assignments: list[Assignment]) -> float:
    """How long a worker may load the job before its share goes to the others."""
    if any(each.readiness.is_ready for each in assignments):
        return _LATE_S + 1.1 * job.preparation.quickest_s
    is_one_unasked = any(each.readiness.stage is Stage.UNASKED and not each.admission.waits_for for each in assignments)
    return _ASK_OTHERS_S if is_one_unasked else float("inf")
