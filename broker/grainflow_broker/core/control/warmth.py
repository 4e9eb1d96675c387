"""Follows the values that workers keep: which workers are cold for a job, and who must give memory up."""

from __future__ import annotations

from grainflow_broker.core.state import kept
from grainflow_broker.core.state.model import Cluster, Job, Round, Worker
from grainflow_protocol.wire.messages import Evict


def price_cold_workers(cluster: Cluster, job: Job) -> None:
    """Call as a round starts."""
    if not (cluster.keepers or job.has_cold_workers):
        return
    wanted = kept.wanted_by(job.spec, [worker.kept for worker in cluster.keepers if worker in job.assignments])
    job.set_cold({each: each.worker.kept.cold_s(wanted) for each in job.assignments.values()})


def note_round(job: Job, round: Round, now_s: float) -> None:
    """Call as a round finishes. One with no more grains than it had workers would not have gained from another."""
    if job.has_cold_workers and (job.total or 0) > len(round.totals.workers):
        for each in job.assignments.values():
            if each.cold_s:
                each.worker.kept.sat_out(now_s - round.started_s)


def free_device(cluster: Cluster, worker: Worker) -> bool:
    """Have the idle processes on a worker's device drop their kept values. Returns whether there were any."""
    others = [
        other
        for other in cluster.keepers
        if other is not worker
        and other.device == worker.device
        and not (other.is_busy or any(each.is_loaded for each in other.assignments.values()))
    ]
    for other in others:
        other.close_finished_jobs()
        other.send(Evict())
    return bool(others)
