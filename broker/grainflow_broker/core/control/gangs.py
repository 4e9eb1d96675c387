"""A gang's life once it has its devices: starting the ranks, introducing them, relaying, and ending as one.

A gang is a job with a grain for each rank. Its assignments are always shut out, so the dispatcher never serves it.
"""

from __future__ import annotations

from grainflow_broker.core.balance.speeds import relative_speeds
from grainflow_broker.core.control.departures import Departures
from grainflow_broker.core.control.inputs import InputCache
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.control.reports import Reports
from grainflow_broker.core.placement.gang_queue import GangQueue
from grainflow_broker.core.state.model import Assignment, Cluster, Gang, Worker
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes


class Gangs:
    def __init__(
        self,
        cluster: Cluster,
        queue: GangQueue,
        inputs: InputCache,
        lifecycle: JobLifecycle,
        reports: Reports,
        departures: Departures,
    ) -> None:
        self._departures = departures
        self._paces = cluster.paces
        self._queue = queue
        self._inputs = inputs
        self._lifecycle = lifecycle
        self._reports = reports

    def check_turn(self, gang: Gang, message: m.JobMessage) -> None:
        """A gang's client submits all of its ranks, once."""
        job, size = gang.job, gang.spec.size
        if isinstance(message, m.Submit):
            is_whole = (message.missing, message.total) == ([(0, size)], size)
            if not is_whole or message.round.collect or message.round.base:
                raise ProtocolError("a gang is submitted in part")
            self._queue.note_speeds(gang, relative_speeds(self._paces, list(job.assignments)))
        elif isinstance(message, m.Stop):
            raise ProtocolError("a gang has no rounds to stop")

    def start_ready(self, now_s: float) -> None:
        """The client sends the program only when asked, so until then it knows that no rank has run."""
        for gang, chosen in self._queue.take_ready():
            job, round, ranks = gang.job, gang.job.round, list(enumerate(chosen))
            assert round is not None
            if sum(self._inputs.prepare(each, round, rank, rank + 1) > rank for rank, each in ranks) < len(ranks):
                continue
            gang.start(chosen, now_s)
            for rank, assignment in ranks:
                assignment.start_clocks(now_s)
                job.grains.dispatch(assignment.share, 0, rank, rank + 1, now_s)
                assignment.worker.send(m.Batch(job.handle, 0, round.spec, rank, rank + 1, 0.0, limits.PAYLOAD_BYTES))

    def restart_after_failures(self, now_s: float) -> None:
        """Ranks that were broken off leave process groups and communicators behind, which would fail the next gang."""
        for gang in self._lifecycle.take_ended_gangs():
            has_run = len(gang.cards) == gang.spec.size
            for rank in gang.ranks if has_run and gang.job.past[-1].state != "done" else ():
                # Another job's state is worth more than that, unless it can be rebuilt.
                if all(each.job.can_rebuild for each in rank.worker.assignments.values() if each.has_state):
                    self._departures.restart(rank.worker, "was stopped, since its gang had not finished", now_s)

    def receive(self, assignment: Assignment, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        job, worker = assignment.job, assignment.worker
        if (gang := worker.gang) is None or gang.job is not job:
            raise ProtocolError("a worker speaks for a gang in which it has no rank")
        match message:
            case m.Relayed() if message.rank < gang.spec.size:
                gang.count_relayed(worker.rank, payload_bytes(payload) + limits.RELAY_FRAME_BYTES)
                if gang.relayed_bytes[worker.rank] > 2 * limits.RELAY_WINDOW_BYTES:
                    raise ProtocolError("a rank relays without credit")
                gang.ranks[message.rank].worker.send(m.Relayed(job.handle, worker.rank), payload)
            case m.RelayRead() if message.rank < gang.spec.size:
                gang.count_relayed(message.rank, -message.size)
                gang.ranks[message.rank].worker.send(m.RelayRead(job.handle, worker.rank, message.size))
            case m.Card() if worker.rank not in gang.cards:
                gang.add_card(worker.rank, message.card)
                if len(gang.cards) == gang.spec.size:
                    self._introduce(gang)
            case m.Report() if message.returned:
                self.lose(worker, "gave it back", now_s)
            case m.Report():
                self._reports.report(assignment, message, payload, now_s)
            case m.Raised():
                self._fail(gang, worker, m.Cause.RAISED, "", payload, now_s)
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of turn in a gang")

    def _introduce(self, gang: Gang) -> None:
        workers = [assignment.worker for assignment in gang.ranks]
        speeds = relative_speeds(self._paces, workers)
        cards = [gang.cards[rank] for rank in range(len(workers))]
        roster = m.Roster(gang.job.handle, cards, [speeds.get(worker, 1.0) for worker in workers])
        for worker in workers:
            worker.send(roster)

    def lose(self, worker: Worker, how: str, now_s: float, *, timed_out: bool = False) -> None:
        """A worker has died or is leaving. If it has a rank, the whole gang ends."""
        if worker.gang is not None:
            self._fail(worker.gang, worker, m.Cause.TIMEOUT if timed_out else m.Cause.LOST, how, NO_PAYLOAD, now_s)

    def _fail(self, gang: Gang, worker: Worker, cause: m.Cause, how: str, payload: Payload, now_s: float) -> None:
        job, rank = gang.job, worker.rank
        assert job.round is not None
        job.grains.fail(gang.ranks[rank].share, rank)
        job.round.failures.give_up(rank, was_reported=True)
        job.client.send(m.Failed(job.id, job.round.spec.serial, worker.name, rank, cause, how), payload)
        self._lifecycle.close(job, now_s)


def check_spec(spec: m.JobSpec) -> None:
    has_more = spec.in_order or spec.rounds or spec.state or spec.reduces or spec.speculate or spec.group
    if has_more or spec.requirements is None or spec.requirements.exclusive or not spec.indexed:
        raise ProtocolError("a gang is not a plain job")
