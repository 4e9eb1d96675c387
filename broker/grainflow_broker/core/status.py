"""The cluster as `status` shows it. All of this is worked out when someone asks."""

from __future__ import annotations

from msgspec.structs import asdict

from grainflow_broker.core.control import hosts, notices
from grainflow_broker.core.placement import builds
from grainflow_broker.core.placement.memory import declared_bytes
from grainflow_broker.core.state.history import EndedJob, PastRound
from grainflow_broker.core.state.model import Cluster, Job, Round, Worker
from grainflow_protocol.records import JobRecord, KeptRecord, WorkerRecord
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire.messages import KeptValue, Reading, Status

_READINGS_LAST_S = 10.0  # a driver that hangs must not leave its last figures on show
_NO_READING = Reading()
_NO_ROUND = PastRound()


def of(cluster: Cluster, now_s: float, request: int = 0, environment: str = "") -> Status:
    """`environment` is that of the client who asks."""
    jobs = cluster.jobs.values()
    shares = _shares(cluster)
    workers = [_worker_record(cluster, worker, shares, now_s) for worker in listed_workers(cluster, now_s)]
    ended = [_ended_record(job, now_s) for job in ended_jobs(cluster)]
    is_building = bool(environment) and cluster.environments.wanted[environment].is_pending
    build_error = environment and builds.why_failed(environment, cluster)
    records = [_job_record(job, now_s) for job in jobs]
    return Status(request, workers, records, ended, hosts.listed(cluster, now_s), is_building, build_error)


def listed_workers(cluster: Cluster, now_s: float) -> list[Worker]:
    """Those that are connected, and those that are about to be again."""
    workers = {name: worker for name, worker in cluster.restarting.items() if now_s < worker.back_by_s}
    workers |= {worker.name: worker for worker in cluster.workers.values() if worker.connection.is_open}
    return sorted(workers.values(), key=lambda worker: worker.name)


def ended_jobs(cluster: Cluster) -> list[EndedJob]:
    """The latest first. A job whose client lost its link has ended, and may since have been opened again."""
    seen = {job.id for job in cluster.jobs.values()}
    ended = []
    for job in reversed(cluster.history.ended):
        if job.id not in seen:
            seen.add(job.id)
            ended.append(job)
    return ended


def promised_grains(job: Job, round: Round) -> dict[str, int]:
    """By worker: those that it has run in this round, has been sent, or has in its share."""
    counts = {name: part.grains for name, part in round.totals.workers.items()}
    for worker, assignment in job.assignments.items():
        due = assignment.share.sent_grains() + sum(stop - start for start, stop in assignment.share.queue)
        due += assignment.share.awaiting.count
        counts[worker.name] = counts.get(worker.name, 0) + due
    return counts


def _shares(cluster: Cluster) -> dict[str, float]:
    tables = [promised_grains(job, round) for job, round in cluster.running.items()]
    if not (tables := [table for table in tables if any(table.values())]):
        pasts = [job.past for job in cluster.jobs.values()] + [job.past for job in cluster.history.ended]
        latest = max((past[-1] for past in pasts if past), key=lambda round: round.ended_s, default=_NO_ROUND)
        tables = [{name: part.grains for name, part in latest.workers.items()}]
    shares: dict[str, float] = {}
    for table in tables:
        total = sum(table.values())
        for name, count in table.items() if total else ():
            shares[name] = shares.get(name, 0.0) + count / total / len(tables)
    return shares


def _worker_record(cluster: Cluster, worker: Worker, shares: dict[str, float], now_s: float) -> WorkerRecord:
    hello, hardware = worker.hello, worker.hardware
    note = _why_set_aside(cluster, worker, now_s)
    state = "busy" if worker.is_busy else "idle"
    if any(each.readiness.is_slow for each in worker.assignments.values()):
        state = "setup"
    if worker.is_draining:
        state = "restarting" if worker.restart_reason else "draining"
    speed, busy_fraction = worker.timing.activity.rates(now_s, worker.silent_s(now_s))
    reading, supervisor = _NO_READING, cluster.supervisors.get(hello.supervisor)
    if supervisor is not None and now_s - supervisor.read_s < _READINGS_LAST_S:
        reading = supervisor.readings.get(hardware.uuid, reading)
    return WorkerRecord(
        name=worker.name,
        host=hello.host,
        pid=hello.pid,
        kind=hardware.kind,
        device=hardware.model,
        uuid=hardware.uuid,
        memory=hardware.memory,
        lanes=hardware.lanes,
        function_lanes=hardware.function_lanes or hardware.lanes,
        python=hello.python,
        numpy=hello.numpy,
        version=hello.version or features.FIRST_VERSION,
        state="set aside" if note and not worker.is_draining else state,
        note=note,
        grains=worker.timing.grains,
        busy_seconds=worker.timing.busy_s,
        share=shares.get(worker.name, 0.0) if shares else None,
        grains_per_second=speed,
        busy_fraction=busy_fraction,
        form=hardware.form,
        compute_capability=hardware.compute_capability,
        labels=hardware.labels,
        memory_declared=declared_bytes(worker),
        gang=worker.gang.job.spec.name if worker.gang else "",
        rank=worker.rank if worker.gang else None,
        environment=hello.environment,
        kept=tuple(_kept_record(value, now_s - worker.kept.told_s) for value in worker.kept.values),
        report="; ".join(
            f"{each.job.spec.name} {each.progress}" for each in worker.assignments.values() if each.progress
        ),
        **asdict(reading),
    )


def _kept_record(value: KeptValue, age_s: float) -> KeptRecord:
    return KeptRecord(value.label, value.load_s, None if value.left_s is None else max(value.left_s - age_s, 0.0))


def _why_set_aside(cluster: Cluster, worker: Worker, now_s: float) -> str:
    for assignment in worker.assignments.values():
        if (failure := assignment.job.preparation.failures.get(worker.name)) is not None:
            return f"{assignment.job.spec.name} runs without it: {notices.describe_load_failure(failure)}"
    health = cluster.health.set_aside(worker.name, now_s)
    return "" if health is None else f"it {health.describe_streak()}"


def _job_record(job: Job, now_s: float) -> JobRecord:
    last = job.past[-1] if job.past else _NO_ROUND
    number, done, failed = last.number, last.done, last.failed
    state, left_s = "idle", None
    if (round := job.round) is not None:
        state = "waiting" if job.waiting_for else "running"
        left = job.grains.undelivered.count - job.grains.held_count
        done, failed = (limits.GRAINS if job.total is None else job.total) - left, round.failures.count
        number = number if round.spec.collect else round.spec.number
        if job.total is not None and not job.waiting_for:
            left_s = _seconds_left(job, round, left, now_s)
    note = job.waiting_for if state == "waiting" else ""
    if job.is_suspended:
        state, note = "waiting", "its client has gone silent, and its state is kept for a while"
    ranks = job.gang.ranks if job.gang else []
    return JobRecord(
        id=f"{job.id:016x}",
        name=job.spec.name,
        state=state,
        round=number,
        done=done,
        total=job.total,
        seconds=now_s - job.opened_s,
        seconds_left=left_s,
        failed=failed,
        note=note,
        is_gang=job.gang is not None,
        ranks=tuple(assignment.worker.name for assignment in ranks),
    )


def _seconds_left(job: Job, round: Round, grains_left: int, now_s: float) -> float | None:
    """From the pace by the wall clock, which takes in other jobs, slow links and a slow reader."""
    parts = [
        part
        for assignment in job.working()
        if (part := round.totals.workers.get(assignment.worker.name)) and part.grains
    ]
    if not parts:
        return None
    speed = sum(part.grains / max(part.last_s - part.first_s - part.setup_s, part.busy_s, 1e-6) for part in parts)
    left_s = grains_left / speed - (now_s - max(part.last_s for part in parts))
    return max(left_s, 0.0) if left_s > -1 else None  # overdue, so the pace was no guide


def _ended_record(job: EndedJob, now_s: float) -> JobRecord:
    last = job.past[-1] if job.past else _NO_ROUND
    return JobRecord(
        id=f"{job.id:016x}",
        name=job.spec.name,
        state=job.state,
        round=last.number,
        done=last.done,
        total=job.total,
        seconds=job.ended_s - job.opened_s,
        failed=last.failed,
        ended_seconds_ago=now_s - job.ended_s,
        note=job.note,
        is_gang=job.spec.gang is not None,
    )
