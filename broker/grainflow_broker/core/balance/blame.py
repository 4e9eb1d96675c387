"""Keeps apart the things that may be what ends a worker or a host. A death that takes two of them clears neither."""

from __future__ import annotations

from grainflow_broker.core.state.model import Assignment, Round, Worker

_APART_S = 5.0  # a grain and a `setup` that may hang cannot wait for each other for longer


def would_cloud_batch(assignment: Assignment, round: Round, index: int, now_s: float) -> bool:
    """Whether a batch of doubted grains should wait."""
    workers = _of_host(assignment) if round.failures.may_end_hosts(index) else [assignment.worker]
    return any(
        worker.load.doubted or (worker.programs.preparing and worker.silent_s(now_s) < _APART_S) for worker in workers
    )


def would_cloud_loading(assignment: Assignment, now_s: float) -> bool:
    """Whether a worker should wait before it loads a job whose loading has been broken off before."""
    return assignment.job.preparation.has_losses and any(
        worker.load.doubted and worker.silent_s(now_s) < _APART_S for worker in _of_host(assignment)
    )


def _of_host(assignment: Assignment) -> list[Worker]:
    return [worker for worker in assignment.job.assignments if worker.hello.host == assignment.worker.hello.host]
