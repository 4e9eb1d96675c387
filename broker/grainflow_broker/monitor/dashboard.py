"""What the dashboard's page asks for each second. The page keeps the timeline, and asks only for what is new."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

from grainflow_broker.core import status
from grainflow_broker.core.state.history import EndedJob, PastRound
from grainflow_broker.core.state.model import Cluster, Job, Worker

# The broker sends no batches while it answers, so a large cluster gets less history.
_MOST_INTERVALS = 30_000
_MOST_SHARES = 10_000


def view(cluster: Cluster, now_s: float, since_s: float, job_id: str) -> dict[str, Any]:
    now = status.of(cluster, now_s)
    workers = status.listed_workers(cluster, now_s)
    return {
        "now": now_s,
        "workers": now.workers,
        "jobs": now.jobs + now.ended,
        "timelines": [_timeline(worker, now_s, since_s, _MOST_INTERVALS // len(workers)) for worker in workers],
        "shares": _shares(cluster, job_id),
    }


def _timeline(worker: Worker, now_s: float, since_s: float, most: int) -> dict[str, Any]:
    activity = worker.timing.activity
    wanted = bisect_right(activity.ends, since_s)
    first = max(wanted, len(activity.ends) - most)
    is_cut = first > wanted or (not wanted and activity.is_cut)
    return {
        "id": f"{worker.hello.id:x}",
        "joined": worker.timing.joined_s,
        "known_from": activity.ends[first] - activity.busy[first] if is_cut else None,
        "ends": activity.ends[first:].tolist(),
        "busy": activity.busy[first:].tolist(),
        "unreported": worker.silent_s(now_s),
    }


def _shares(cluster: Cluster, job_id: str) -> dict[str, Any] | None:
    """Of the job that was asked for, or else of the likeliest to be of interest."""
    jobs: list[Job | EndedJob] = [*cluster.jobs.values(), *status.ended_jobs(cluster)]
    chosen = next((job for job in jobs if f"{job.id:016x}" == job_id), None) or max(jobs, key=_interest, default=None)
    if chosen is None:
        return None
    # Calls of `map` and its kin have one round each, so those of one name are shown together.
    kin = [chosen] if chosen.spec.rounds else [j for j in jobs if j.spec.name == chosen.spec.name and not j.spec.rounds]
    kin.sort(key=lambda job: job.opened_s)
    past = [round for job in kin for round in job.past][-max(_MOST_SHARES // (len(cluster.workers) or 1), 1) :]
    rounds = [_past_round(round) for round in past]
    for job in kin:
        if isinstance(job, Job) and job.round is not None and not job.round.spec.collect:
            grains = status.promised_grains(job, job.round)
            rounds.append({"number": job.round.spec.number, "state": "running", "seconds": None, "grains": grains})
    return {"id": f"{chosen.id:016x}", "name": chosen.spec.name, "has_rounds": chosen.spec.rounds, "rounds": rounds}


def _interest(job: Job | EndedJob) -> tuple[bool, bool, float]:
    """The choice must not jump between jobs as their rounds start and end."""
    if isinstance(job, EndedJob):
        return False, False, job.ended_s
    return bool(job.past) or job.round is not None, job.spec.rounds, job.opened_s


def _past_round(round: PastRound) -> dict[str, Any]:
    grains = {name: totals.grains for name, totals in round.workers.items()}
    return {"number": round.number, "state": round.state, "seconds": round.seconds, "grains": grains}
