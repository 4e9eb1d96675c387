"""A gang's life once it has its devices: starting the ranks, introducing them, relaying, and ending as one.

A gang is a job with a grain for each rank. Its seats are always shut out, so the dealer never touches it.
"""

from __future__ import annotations

from statistics import fmean

from grainflow_broker.core.gathering import Gang
from grainflow_broker.core.jobs import Flight, Job, Seat
from grainflow_broker.core.paces import PaceMemory
from grainflow_broker.core.peers import Worker
from grainflow_broker.core.reports import Reports
from grainflow_broker.core.rounds import Rounds
from grainflow_broker.core.supply import Supply
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes

_EVIDENCE_S = 0.02  # a worker's speed is not taken from less work than this


class Gangs:
    def __init__(self, rounds: Rounds, reports: Reports, supply: Supply) -> None:
        self._rounds = rounds
        self._reports = reports
        self._supply = supply

    def check_turn(self, gang: Gang, message: m.JobMessage) -> None:
        """A gang's client submits all of its ranks, once."""
        job, size = gang.job, gang.spec.size
        if isinstance(message, m.Submit):
            is_whole = (message.missing, message.total) == ([(0, size)], size)
            if not is_whole or message.round.collect or message.round.base:
                raise ProtocolError("a gang is submitted in part")
            gang.speeds = speeds(self._rounds.paces, list(job.seats))
        elif isinstance(message, m.Stop):
            raise ProtocolError("a gang has no rounds to stop")

    def start(self, now_s: float) -> None:
        """The client sends the program only when asked, so until then it knows that no rank has run."""
        gathering = self._rounds.placement.gathering
        ready, gathering.ready = gathering.ready, []
        for gang in ready:
            job, round, ranks = gang.job, gang.job.round, list(enumerate(gang.ranks))
            assert round is not None
            if sum(self._supply.prepare(seat, round, rank, rank + 1) > rank for rank, seat in ranks) < len(ranks):
                continue
            gang.started_s, gang.relayed_bytes = now_s, [0] * len(ranks)
            round.pool.remove(0, len(ranks))
            round.undealt.remove(0, len(ranks))
            for rank, seat in ranks:
                worker = seat.worker
                worker.gang, worker.rank, worker.last_gang = gang, rank, job.handle
                seat.add_flight(0, Flight(round, rank, rank + 1, 1.0, now_s), now_s)
                worker.send(m.Batch(job.handle, 0, round.spec, rank, rank + 1, 0.0, limits.PAYLOAD_BYTES))

    def receive(self, seat: Seat, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        job, worker = seat.job, seat.worker
        if (gang := worker.gang) is None or gang.job is not job:
            raise ProtocolError("a worker speaks for a gang in which it has no rank")
        match message:
            case m.Relayed() if message.rank < gang.spec.size:
                gang.relayed_bytes[worker.rank] += payload_bytes(payload) + limits.RELAY_FRAME_BYTES
                if gang.relayed_bytes[worker.rank] > 2 * limits.RELAY_WINDOW_BYTES:
                    raise ProtocolError("a rank relays without credit")
                gang.ranks[message.rank].worker.send(m.Relayed(job.handle, worker.rank), payload)
            case m.RelayRead() if message.rank < gang.spec.size:
                gang.relayed_bytes[message.rank] = max(gang.relayed_bytes[message.rank] - message.size, 0)
                gang.ranks[message.rank].worker.send(m.RelayRead(job.handle, worker.rank, message.size))
            case m.Card() if worker.rank not in gang.cards:
                gang.cards[worker.rank] = message.card
                if len(gang.cards) == gang.spec.size:
                    self._introduce(gang)
            case m.Report() if message.returned:
                self.lose(worker, "gave it back", now_s)
            case m.Report():
                self._reports.report(seat, message, payload, now_s)
            case m.Raised():
                self._fail(job, worker, m.Cause.RAISED, "", payload, now_s)
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of turn in a gang")

    def _introduce(self, gang: Gang) -> None:
        workers = [seat.worker for seat in gang.ranks]
        known = speeds(self._rounds.paces, workers)
        cards = [gang.cards[rank] for rank in range(len(workers))]
        roster = m.Roster(gang.job.handle, cards, [known.get(worker, 1.0) for worker in workers])
        for worker in workers:
            worker.send(roster)

    def lose(self, worker: Worker, how: str, now_s: float, *, timed_out: bool = False) -> None:
        """A worker has died or is leaving. If it has a rank, the whole gang ends."""
        if worker.gang is not None:
            self._fail(worker.gang.job, worker, m.Cause.TIMEOUT if timed_out else m.Cause.LOST, how, NO_PAYLOAD, now_s)

    def _fail(self, job: Job, worker: Worker, cause: m.Cause, how: str, payload: Payload, now_s: float) -> None:
        assert job.round is not None
        job.round.failed_count += 1
        job.round.undelivered.remove(worker.rank, worker.rank + 1)
        job.client.send(m.Failed(job.id, job.round.spec.serial, worker.name, worker.rank, cause, how), payload)
        self._rounds.close(job, now_s)


def check_spec(spec: m.JobSpec) -> None:
    has_more = spec.in_order or spec.rounds or spec.state or spec.reduces or spec.speculate or spec.group
    if has_more or spec.requirements is None or spec.requirements.exclusive or not spec.indexed:
        raise ProtocolError("a gang is not a plain job")


def speeds(paces: PaceMemory, workers: list[Worker]) -> dict[Worker, float]:
    """Each worker's, relative to the fastest, in the latest function of those that were timed on most of them.

    One that it was not timed on is taken to be like those of its model, or else like the rest.
    """
    best: dict[Worker, float] = {}
    for by_name in paces.latest_first():
        if len(by_name) <= len(best):
            continue
        timed = {
            worker: pace.seconds
            for worker in workers
            if (pace := by_name.get(worker.name)) and pace.is_trusted and pace.grains * pace.seconds >= _EVIDENCE_S
        }
        if len(timed) > max(len(best), 1):
            least_s = min(timed.values())
            best = {worker: max(least_s / seconds, 1e-9) for worker, seconds in timed.items()}
        if len(best) == len(workers):
            break
    if not best:
        return {}
    models: dict[str, list[float]] = {}
    for worker, speed in best.items():
        models.setdefault(worker.hardware.model, []).append(speed)
    return {worker: best.get(worker) or fmean(models.get(worker.hardware.model) or best.values()) for worker in workers}
