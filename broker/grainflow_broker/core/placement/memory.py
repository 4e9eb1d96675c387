"""Shares a worker's memory among the jobs that declare some. What an idle job holds passes to a job that waits."""

from __future__ import annotations

import math

from grainflow_broker.core.placement import needs
from grainflow_broker.core.state.model import Assignment, Worker
from grainflow_protocol.wire import limits


def declared_bytes(worker: Worker) -> int:
    return sum(each.job.declared_bytes for each in _holders(worker))


def _holders(worker: Worker) -> list[Assignment]:
    return [each for each in worker.assignments.values() if each.admission.has_memory and each.job.declared_bytes]


def idle_s(assignment: Assignment, since_s: float, now_s: float) -> float:
    """How long the job has left this worker unused, counted from `since_s` at the earliest."""
    if assignment.is_using_worker or assignment.is_receiving_state or assignment.job.gang is not None:
        return 0.0
    if not assignment.is_loaded and assignment.admission.asked_s is None:
        return math.inf  # it has never used this worker, and has no use for it now
    return now_s - max(assignment.timing.anchor_s, since_s)


def admit(worker: Worker, now_s: float) -> list[tuple[Assignment, Assignment]]:
    """Grant memory, first come, first served. Returns each taker with an idle job whose memory it got."""
    queue = [
        each
        for each in worker.assignments.values()
        if not each.admission.has_memory and each.admission.asked_s is not None
    ]
    if not queue:
        return []
    holders, taken = _holders(worker), []
    first: Assignment | None = None  # of those that do not fit yet
    for waiter in sorted(queue, key=lambda each: each.admission.asked_s or 0.0):
        size = waiter.job.declared_bytes
        if size > worker.free_bytes or (first is not None and not _may_pass(size, first, holders)):
            continue
        lacking = size + sum(each.job.declared_bytes for each in holders) - worker.free_bytes
        idle = [each for each in holders if idle_s(each, each.admission.granted_s, now_s) >= limits.IDLE_MEMORY_S]
        if lacking > sum(each.job.declared_bytes for each in idle):
            first = first or waiter
            continue
        for giver in sorted(idle, key=lambda each: (each.is_loaded, each.timing.anchor_s)):
            if lacking > 0:
                lacking -= giver.job.declared_bytes
                holders.remove(giver)
                giver.admission.revoke()
                giver.admission.go_to_back(now_s)
                taken.append((waiter, giver))
        waiter.admission.grant(now_s)
        holders.append(waiter)
    return taken


def _may_pass(size: int, first: Assignment, holders: list[Assignment]) -> bool:
    """A job may jump the queue only if `first` will still fit once the holders from before it have gone."""
    asked_s = first.admission.asked_s or 0.0
    passed = sum(each.job.declared_bytes for each in holders if each.admission.queued_s >= asked_s)
    return passed + size + first.job.declared_bytes <= first.worker.free_bytes


def why_no_room(assignment: Assignment) -> str:
    """The reason reads after the worker's name."""
    worker, size = assignment.worker, assignment.job.declared_bytes
    if size > worker.free_bytes:
        return f"memory {needs.size(worker.free_bytes)} free beside other programs, not {needs.size(size)}"
    names = needs.some(dict.fromkeys(each.job.spec.name for each in _holders(worker)))
    return f"memory declared by {names or 'other jobs'} leaves no room for {needs.size(size)}"
