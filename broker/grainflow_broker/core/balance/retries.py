"""Where a grain that has failed is tried next."""

from __future__ import annotations

from grainflow_broker.core.state.model import Assignment, Job, Round


def _is_worth_trying(assignment: Assignment, round: Round, index: int) -> bool:
    return round.failures.is_worth_trying(index, assignment.worker.name, assignment.worker.hardware.memory)


def candidates(job: Job, round: Round, index: int) -> list[Assignment]:
    return [assignment for assignment in job.working() if _is_worth_trying(assignment, round, index)]


def better_than(assignment: Assignment, round: Round, index: int) -> Assignment | None:
    """Another worker to try a failed grain on, if it has already failed on this one."""
    homes = assignment.job.homes
    if _is_worth_trying(assignment, round, index) or (homes.is_pinned and homes.of(index) is assignment):
        return None
    return min(candidates(assignment.job, round, index), key=lambda other: len(other.share.queue), default=None)
