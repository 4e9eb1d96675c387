"""The words for a job that lacks workers because of its environment."""

from __future__ import annotations

from grainflow_broker.core.placement import needs
from grainflow_broker.core.state.model import Cluster, Job
from grainflow_protocol.wire.messages import WaitReason


def why_waiting(job: Job, cluster: Cluster) -> tuple[str, WaitReason] | None:
    if not job.environment:
        is_bare = any(each.hello.envs_only for each in cluster.supervisors.values())
        if is_bare and all(worker.hello.environment for worker in cluster.workers.values()):
            return 'the hosts run only environments that clients name, as with env="mine"', WaitReason.WORKERS
        return None
    environment = cluster.environments.wanted[job.environment]
    if environment.is_pending:
        hosts = [_name(cluster, id) for id, answer in environment.hosts.items() if answer.is_pending]
        return f"its environment is being set up on {needs.some(sorted(hosts))}", WaitReason.TURN
    if failure := why_failed(job.environment, cluster):
        return failure, WaitReason.BUILD
    if not environment.hosts and cluster.supervisors:
        lack = "is new enough to build environments" if job.client.hello.environment else "can isolate it"
        return f"no host {lack}", WaitReason.WORKERS
    return None


def why_failed(name: str, cluster: Cluster) -> str:
    """Empty unless it has failed on every host."""
    environment = cluster.environments.wanted[name]
    if not environment.has_failed:
        return ""
    notes = ((_name(cluster, id), note) for id, answer in environment.hosts.items() for note in answer.notes)
    return f"no host has its environment ({needs.by_reason(notes)})"


def _name(cluster: Cluster, supervisor: int) -> str:
    hello = cluster.supervisors[supervisor].hello
    return hello.name or hello.host
