"""Peers joining and leaving."""

from __future__ import annotations

import functools
import logging

from grainflow_broker.core.control import hosts, inputs
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.departures import Departures
from grainflow_broker.core.control.faults import Faults
from grainflow_broker.core.control.gangs import Gangs
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.state.connection import Connection
from grainflow_broker.core.state.model import Client, Cluster, Fetcher, Peer, Supervisor, Worker
from grainflow_protocol import VERSION
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire import messages as m

log = logging.getLogger("grainflow.broker")

_DEATH_REPORT_S = 0.5  # how long a supervisor has to say why its worker's link dropped
_LINK_LOSS_WEIGHT = 0.25  # a grain is seldom the cause where the supervisor is still there
_OTHER_PEERS = {"client": Client, "supervisor": Supervisor, "fetcher": Fetcher}


class Membership:
    def __init__(
        self,
        cluster: Cluster,
        lifecycle: JobLifecycle,
        assigner: Assigner,
        faults: Faults,
        gangs: Gangs,
        departures: Departures,
        silence_s: float,
    ) -> None:
        self.peers: dict[Connection, Peer] = {}
        self.missing: dict[Worker, float] = {}  # their links have dropped, and their supervisors may know why
        self._fetchers: dict[int, Peer] = {}  # by id
        self._cluster = cluster
        self._lifecycle = lifecycle
        self._assigner = assigner
        self._faults = faults
        self._gangs = gangs
        self._departures = departures
        self._silence_s = silence_s

    def admit(self, connection: Connection, hello: m.Hello, now_s: float) -> None:
        if hello.silence_s not in (0, self._silence_s):  # the peer dials again with ours, and only then joins
            connection.send(m.Welcome("", self._silence_s))
            self.hang_up(connection, now_s)
            return
        if (earlier := self._cluster.find_peer(hello.id)) is not None:
            self.expel(earlier.connection, "the same process has connected again", now_s, may_return=True)
            if isinstance(earlier, Worker):
                self._remove_worker(earlier, now_s)
        if hello.role != "worker":
            self._welcome(_OTHER_PEERS[hello.role](connection, hello), "")
            return
        if hello.hardware is None:
            raise ProtocolError("a worker did not describe its device")
        name = self._free_name(m.plain_text(hello.name, limits.NAME_CHARACTERS - 8), now_s)
        self._welcome(worker := Worker(connection, hello, hello.hardware, name, now_s), name)
        self._note_reading(worker, now_s)
        log.info("worker %s joined", name, extra={"worker": name})
        self._assigner.add_worker(worker, now_s)

    def _welcome(self, peer: Peer, name: str) -> None:
        self.peers[peer.connection] = peer
        self._cluster.add_peer(peer)
        if isinstance(peer, Fetcher):
            self._fetchers[peer.hello.id] = peer
        peer.connection.divert(functools.partial(self._about_direct_links, peer))
        peer.send(m.Welcome(name, self._silence_s, VERSION, features.ALL))

    def _about_direct_links(self, peer: Peer, message: m.Message) -> None:
        clients = self._cluster.clients
        if isinstance(message, m.Introduce) and not isinstance(peer, Supervisor):
            other: Peer | None = clients.get(message.peer)
            if isinstance(peer, Client):
                other = self._cluster.workers.get(message.peer) or self._fetchers.get(message.peer)
            if other is not None and features.DIRECT in other.hello.features:
                other.send(m.Introduce(peer.hello.id, message.offer))
        elif isinstance(message, m.Reach) and isinstance(peer, Worker):
            peer.connection.note_reach(message.client, is_direct=message.is_direct or message.client not in clients)
        elif isinstance(message, m.Unfetched) and isinstance(peer, Worker) and message.start < message.stop:
            if (assignment := peer.assignments.get(message.job)) is not None:
                inputs.note_unfetched(assignment, message)
        else:
            raise ProtocolError(f"{type(message).__name__} is out of turn")

    def _free_name(self, wanted: str, now_s: float) -> str:
        for worker in [worker for worker in self.missing if worker.name == wanted]:
            self._remove_worker(worker, now_s)
        taken = {worker.name for worker in self._cluster.workers.values()}
        name, copy = wanted, 1
        while name in taken:
            copy += 1
            name = f"{wanted}~{copy}"
        return name

    def note_readings(self, supervisor: Supervisor, readings: m.Readings, now_s: float) -> None:
        supervisor.note_readings(readings.devices, now_s)
        for worker in self._cluster.workers.values():
            if worker.hello.supervisor == supervisor.hello.id:
                self._note_reading(worker, now_s)

    def _note_reading(self, worker: Worker, now_s: float) -> None:
        supervisor = self._cluster.supervisors.get(worker.hello.supervisor)
        if supervisor is not None and (reading := supervisor.readings.get(worker.hardware.uuid)) is not None:
            worker.note_reading(reading, now_s)

    def expel(self, connection: Connection, reason: str, now_s: float, *, may_return: bool = False) -> None:
        connection.send(m.Goodbye(m.plain_text(reason)))
        self.hang_up(connection, now_s, may_return=may_return)

    def hang_up(self, connection: Connection, now_s: float, *, may_return: bool = False) -> None:
        """With `may_return`, a client's state is kept for it."""
        connection.close()
        peer = self.peers.pop(connection, None)
        if isinstance(peer, Client):
            self._remove_client(peer, now_s, may_return)
        elif isinstance(peer, Fetcher) and self._fetchers.get(peer.hello.id) is peer:
            del self._fetchers[peer.hello.id]
        elif isinstance(peer, Supervisor):
            self._cluster.remove_peer(peer)
            hosts.release_askers(peer)
            for worker in [worker for worker in self.missing if worker.hello.supervisor == peer.hello.id]:
                self._remove_worker(worker, now_s)
        elif isinstance(peer, Worker):
            if peer.is_busy and peer.hello.supervisor in self._cluster.supervisors:
                self.missing[peer] = now_s
                self._assigner.review_all(now_s)
            else:
                self._remove_worker(peer, now_s)

    def _remove_client(self, client: Client, now_s: float, may_return: bool) -> None:
        self._cluster.remove_peer(client)
        for job in list(client.jobs.values()):
            if may_return and job.is_staged and job.spec.rounds:
                self._lifecycle.suspend(job, now_s)
            else:
                self._lifecycle.close(job, now_s)
        for worker in self._cluster.workers.values() if client.has_had_jobs else ():
            worker.connection.note_reach(client.hello.id, is_direct=True)
            worker.send(m.ClientLeft(client.hello.id))

    def died(self, died: m.Died, now_s: float) -> None:
        """A supervisor says how one of its workers ended."""
        if (worker := self._cluster.workers.get(died.worker)) is None:
            return
        level = logging.INFO if worker.restart_reason and died.is_deliberate else logging.WARNING
        log.log(level, "worker %s %s", worker.name, m.plain_text(died.how), extra={"worker": worker.name})
        self._cluster.history.add_death()
        is_own_timeout = died.timed_out and any(suspect.job == worker.last_gang for suspect in died.suspects)
        self._gangs.lose(worker, died.how, now_s, timed_out=is_own_timeout)
        for assignment in list(worker.assignments.values()):
            self._faults.blame(assignment, died, now_s)
        self.expel(worker.connection, "its supervisor reported it dead", now_s)
        self._remove_worker(worker, now_s, is_explained=True)

    def remove_missing(self, now_s: float) -> None:
        """Give up on the workers whose supervisors have had time to report a death, and have not."""
        for worker, since_s in list(self.missing.items()):
            if now_s - since_s >= _DEATH_REPORT_S:
                self._remove_worker(worker, now_s)

    def _remove_worker(self, worker: Worker, now_s: float, *, is_explained: bool = False) -> None:
        if self._cluster.workers.get(worker.hello.id) is not worker:
            return
        log.info("worker %s left", worker.name, extra={"worker": worker.name})
        self._gangs.lose(worker, "fell silent, or lost its link to the broker", now_s)
        has_host = worker.hello.supervisor in self._cluster.supervisors
        how, weight = ("lost its link", _LINK_LOSS_WEIGHT) if has_host else ("vanished together with its host", 1.0)
        for assignment in [] if is_explained or worker.is_draining else list(worker.assignments.values()):
            self._faults.vanished(assignment, how, weight, now_s)
        self._cluster.remove_peer(worker)
        self.missing.pop(worker, None)
        self._departures.note_gone(worker, now_s)
        if not worker.is_leaving_for_good:
            self._assigner.note_lost(worker, now_s)
        while worker.assignments:
            self._faults.lose(next(iter(worker.assignments.values())), now_s)
        for job in [job for job in self._cluster.running if job.waiting_for]:
            self._assigner.review(job, now_s)  # the reason for its wait may name this worker
