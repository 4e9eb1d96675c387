"""The cluster as `status` shows it. All of this is worked out when someone asks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import asdict

from grainflow_broker.core.history import EndedJob, PastRound
from grainflow_broker.core.jobs import Job, Round
from grainflow_broker.core.peers import Worker
from grainflow_broker.core.placement import declared_bytes
from grainflow_protocol.records import JobRecord, WorkerRecord
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Reading, Status

if TYPE_CHECKING:
    from grainflow_broker.core.scheduler import Scheduler

_READINGS_LAST_S = 10.0  # a driver that hangs must not leave its last figures on show
_NO_READING = Reading()
_NO_ROUND: PastRound = (0, "", 0.0, 0.0, 0, 0, {})


def of(scheduler: Scheduler, now_s: float, request: int = 0) -> Status:
    jobs = scheduler.rounds.jobs.values()
    shares = _shares(scheduler)
    workers = [_worker_record(scheduler, worker, shares, now_s) for worker in connected_workers(scheduler)]
    ended = [_ended_record(job, now_s) for job in ended_jobs(scheduler)]
    return Status(request, workers, [_job_record(job, now_s) for job in jobs], ended)


def connected_workers(scheduler: Scheduler) -> list[Worker]:
    workers = [worker for worker in scheduler.workers.values() if worker.connection.is_open]
    return sorted(workers, key=lambda worker: worker.name)


def ended_jobs(scheduler: Scheduler) -> list[EndedJob]:
    """The latest first. A job whose client lost its link has ended, and may since have been opened again."""
    seen = {job.id for job in scheduler.rounds.jobs.values()}
    ended = []
    for job in reversed(scheduler.rounds.history.ended):
        if job.id not in seen:
            seen.add(job.id)
            ended.append(job)
    return ended


def promised_grains(job: Job, round: Round) -> dict[str, int]:
    """By worker: those that it has run in this round, has been sent, or has in its share."""
    counts = {name: part.grains for name, part in round.parts.items()}
    for worker, seat in job.seats.items():
        due = seat.flight_grains() + sum(stop - start for start, stop in seat.queue)
        due += sum(move.span[1] - move.span[0] for move in seat.moves_in if move.due)
        counts[worker.name] = counts.get(worker.name, 0) + due
    return counts


def _shares(scheduler: Scheduler) -> dict[str, float]:
    rounds = scheduler.rounds
    tables = [promised_grains(job, job.round) for job in rounds.running if job.round is not None]
    if not (tables := [table for table in tables if any(table.values())]):
        pasts = [job.past for job in rounds.jobs.values()] + [job.past for job in rounds.history.ended]
        latest = max((past[-1] for past in pasts if past), key=lambda round: round[2], default=_NO_ROUND)
        tables = [{name: part.grains for name, part in latest[-1].items()}]
    shares: dict[str, float] = {}
    for table in tables:
        total = sum(table.values())
        for name, count in table.items() if total else ():
            shares[name] = shares.get(name, 0.0) + count / total / len(tables)
    return shares


def _worker_record(scheduler: Scheduler, worker: Worker, shares: dict[str, float], now_s: float) -> WorkerRecord:
    hello, hardware = worker.hello, worker.hardware
    verdict = scheduler.bench.verdicts.get(worker.name)
    state = "busy" if worker.flight_count or worker.cancelled else "idle"
    if any(seat.is_loading for seat in worker.seats.values()):
        state = "setup"
    speed, busy_fraction = worker.activity.rates(now_s, worker.silent_s(now_s))
    reading, supervisor = _NO_READING, scheduler.supervisors.get(hello.supervisor)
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
        state="draining" if worker.is_draining else "set aside" if verdict else state,
        note=verdict.reason if verdict else "",
        grains=worker.grains,
        busy_seconds=worker.busy_s,
        share=shares.get(worker.name, 0.0) if shares else None,
        grains_per_second=speed,
        busy_fraction=busy_fraction,
        form=hardware.form,
        compute_capability=hardware.compute_capability,
        labels=hardware.labels,
        memory_declared=declared_bytes(worker),
        gang=worker.gang.job.spec.name if worker.gang else "",
        rank=worker.rank if worker.gang else None,
        **asdict(reading),
    )


def _job_record(job: Job, now_s: float) -> JobRecord:
    number, _, _, _, done, failed, _ = job.past[-1] if job.past else _NO_ROUND
    state, left_s = "idle", None
    if (round := job.round) is not None:
        state = "waiting" if job.waiting_for else "running"
        left = round.undelivered.count - round.held_count
        done, failed = (limits.GRAINS if job.total is None else job.total) - left, round.failed_count
        number = number if round.spec.collect else round.spec.number
        if job.total is not None and not job.waiting_for:
            left_s = _seconds_left(job, round, left, now_s)
    note = job.waiting_for if state == "waiting" else ""
    if job.is_parked:
        state, note = "waiting", "its client has gone silent, and its state is kept for a while"
    ranks = job.gang.ranks if job.gang and job.gang.started_s is not None else []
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
        ranks=tuple(seat.worker.name for seat in ranks),
    )


def _seconds_left(job: Job, round: Round, grains_left: int, now_s: float) -> float | None:
    """From the pace by the wall clock, which takes in other jobs, slow links and a slow reader."""
    parts = [part for seat in job.working_seats() if (part := round.parts.get(seat.worker.name)) and part.grains]
    if not parts:
        return None
    speed = sum(part.grains / max(part.last_s - part.first_s - part.setup_s, part.busy_s, 1e-6) for part in parts)
    left_s = grains_left / speed - (now_s - max(part.last_s for part in parts))
    return max(left_s, 0.0) if left_s > -1 else None  # overdue, so the pace was no guide


def _ended_record(job: EndedJob, now_s: float) -> JobRecord:
    number, _, _, _, done, failed, _ = job.past[-1] if job.past else _NO_ROUND
    return JobRecord(
        id=f"{job.id:016x}",
        name=job.spec.name,
        state=job.state,
        round=number,
        done=done,
        total=job.total,
        seconds=job.ended_s - job.opened_s,
        failed=failed,
        ended_seconds_ago=now_s - job.ended_s,
        note=job.note,
        is_gang=job.spec.gang is not None,
    )
