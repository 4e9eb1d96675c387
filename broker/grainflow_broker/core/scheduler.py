"""The core's front door: connections come and go, frames arrive, and time passes."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from grainflow_broker.core import gangs, moves, placement, status
from grainflow_broker.core.dealer import Dealer
from grainflow_broker.core.faults import Bench
from grainflow_broker.core.jobs import Job
from grainflow_broker.core.parking import Parking
from grainflow_broker.core.peers import Client, Connection, Fetcher, Peer, Supervisor, Worker
from grainflow_broker.core.reports import Reports
from grainflow_broker.core.rounds import Rounds, flush
from grainflow_broker.core.supply import Supply
from grainflow_protocol.errors import ProtocolError, VersionMismatch
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Buffer, Payload

log = logging.getLogger("grainflow.broker")

_INQUEST_S = 0.5  # how long a supervisor has to say why its worker's link dropped
_CANCEL_GRACE_S = 1.0
_RANK_GRACE_S = 4.0  # on a worker that holds another job's state
_SHORTEST_TICK_S = 0.005
_LONGEST_TICK_S = 0.1


class Scheduler:
    """The same calls at the same times always give the same output."""

    def __init__(
        self,
        silence_s: float,
        first_handle: int = 1,
        cache_bytes: int = limits.BROKER_CACHE_BYTES,
        grace_s: float = limits.GRACE_S,
    ) -> None:
        self._parking = Parking(grace_s)
        self.connections: dict[Hashable, Connection] = {}
        self.workers: dict[int, Worker] = {}
        self.supply = Supply(cache_bytes)
        self.dealer = Dealer(self.supply)
        self.bench = Bench()
        self.rounds = Rounds(self.workers, self.supply, self.dealer, self.bench)
        self._reports = Reports(self.rounds, self.dealer, self.bench)
        self._gangs = gangs.Gangs(self.rounds, self._reports, self.supply)
        self._silence_s = silence_s
        self._next_handle = first_handle
        self._clients: dict[int, Client] = {}
        self.supervisors: dict[int, Supervisor] = {}
        self._missing: dict[Worker, float] = {}  # their links have dropped, and their supervisors may know why
        self._draining: dict[Worker, None] = {}
        self._unsent: dict[Connection, None] = {}

    def receive(self, address: Hashable, frame: Buffer, now_s: float) -> None:
        if (connection := self.connections.get(address)) is None:
            connection = self.connections[address] = Connection(address, self._unsent)
        if not connection.is_open:
            return
        connection.heard_s = now_s
        try:
            for message, payload in connection.link.receive(frame):
                if connection.is_open:
                    self._handle(connection, message, payload, now_s)
        except (ProtocolError, VersionMismatch) as error:
            log.log(logging.WARNING if connection.peer else logging.INFO, "dropping a link: %s", error)
            self.expel(connection, str(error), now_s)
        if not connection.link.is_flushed:
            self._unsent[connection] = None

    def expel(self, connection: Connection, reason: str, now_s: float, *, is_back: bool = False) -> None:
        """Ignore a connection from now on. It stays listed until it has gone, since its address stays in use."""
        connection.send(m.Goodbye(m.plain_text(reason)))
        self._hang_up(connection, now_s, may_return=is_back)

    def disconnected(self, address: Hashable, now_s: float) -> None:
        if (connection := self.connections.pop(address, None)) is not None:
            self._unsent.pop(connection, None)
            # A process that ends has its link closed at once. One that was silent first is asleep or cut off.
            self._hang_up(connection, now_s, may_return=now_s - connection.heard_s > self._silence_s / 2)

    def take_output(self, now_s: float) -> list[tuple[Hashable, list[Buffer]]]:
        """Deal, and return the frames for each address."""
        self.rounds.check_now(now_s)
        if self.rounds.placement.gathering.ready:
            self._gangs.start(now_s)
        for worker in list(self._draining):
            self._drain(worker, now_s)
        self.dealer.deal(now_s)
        output = [(connection.address, connection.link.take_frames()) for connection in self._unsent]
        self._unsent.clear()
        return output

    def tick_s(self, now_s: float) -> float | None:
        """How soon `tick` is due. `None`: not until something else happens."""
        if self.rounds.running:
            if self.rounds.is_calm and not self._missing:
                return _LONGEST_TICK_S  # each tick takes a core from some worker, where they share a host
            youngest = next(reversed(self.rounds.running)).round
            age_s = now_s - youngest.started_s if youngest else 0.0
            return min(max(age_s / 200, _SHORTEST_TICK_S, len(self.workers) * 2e-5), _LONGEST_TICK_S)
        if self.rounds.needs_care or self._missing:
            return 4 * _SHORTEST_TICK_S
        return 1.0 if self.bench.verdicts or self._parking else None

    def tick(self, now_s: float) -> None:
        for worker, since_s in list(self._missing.items()):
            if now_s - since_s >= _INQUEST_S:
                self._bury(worker, now_s)
        for job in self._parking.take_expired(now_s):
            if job.is_open:
                self.rounds.close(job, now_s)
        if self.bench.expire(now_s):
            self._review_seats()
        if self.rounds.placement.is_active:
            self.rounds.place(now_s)
        for job in list(self.rounds.running):
            if job.round is not None:
                self.dealer.review(job, job.round, now_s)
        for worker in list(self.rounds.needs_care):
            worker.close_finished_jobs()
            self._enforce_cancels(worker, now_s)
            if not worker.cancelled or not worker.connection.is_open:
                del self.rounds.needs_care[worker]

    def _enforce_cancels(self, worker: Worker, now_s: float) -> None:
        supervisor = self.supervisors.get(worker.hello.supervisor)
        for handle, since_s in worker.cancelled.items():
            if supervisor is None or now_s - since_s < _CANCEL_GRACE_S:
                continue
            # Another job's state is worth more than the wait, but a rank whose partners have gone may never end.
            has_state = any(seat.job.spec.state is m.State.CARRIED and seat.is_loaded for seat in worker.seats.values())
            is_rank = handle == worker.last_gang
            if has_state and is_rank and now_s - since_s < _RANK_GRACE_S:
                continue
            if is_rank or not has_state:
                supervisor.send(m.Kill(worker.hello.id, handle))
            worker.cancelled[handle] = now_s

    def _handle(self, connection: Connection, message: m.Message, payload: Payload, now_s: float) -> None:
        peer = connection.peer
        if isinstance(peer, Worker):
            self._from_worker(peer, message, payload, now_s)
        elif isinstance(peer, Client):
            self._from_client(peer, message, payload, now_s)
        elif isinstance(peer, Supervisor) and isinstance(message, m.Died):
            self._died(message, now_s)
        elif isinstance(peer, Supervisor) and isinstance(message, m.Readings):
            peer.readings, peer.read_s = message.devices, now_s
            for worker in self.workers.values():
                if worker.hello.supervisor == peer.hello.id:
                    self._note_reading(worker, now_s)
        elif isinstance(peer, Fetcher) and isinstance(message, m.Want):
            self.rounds.assets.want(peer, self.rounds.jobs.get(message.job), message)
        elif peer is None and isinstance(message, m.Hello):
            self._admit(connection, message, now_s)
        else:
            raise _out_of_turn(message)

    def _note_reading(self, worker: Worker, now_s: float) -> None:
        supervisor = self.supervisors.get(worker.hello.supervisor)
        if supervisor is not None and (reading := supervisor.readings.get(worker.hardware.uuid)) is not None:
            placement.note_reading(worker, reading, now_s)

    def _from_client(self, client: Client, message: m.Message, payload: Payload, now_s: float) -> None:
        if not isinstance(message, m.JobMessage):
            self._from_onlooker(client, message, now_s)
            return
        # A client can name only its own jobs. One that has just ended may still be spoken of.
        job = client.jobs.get(message.job)
        if job is not None and job.gang is not None:
            self._gangs.check_turn(job.gang, message)
        match message:
            case m.Open():
                if job is not None or len(client.jobs) >= 2 * limits.JOBS_PER_CLIENT:
                    raise ProtocolError("a job is opened twice, or past the limit")
                self._open(client, message, now_s)
            case m.Close():
                if job is not None:
                    self.rounds.close(job, now_s)
                client.send(message)  # which also drops the results that are still queued for it
            case _ if job is None:
                pass
            case m.Blob():
                self.supply.store(job, message, payload)
                self.dealer.notice_hungry(job)
            case m.Asset():
                self.rounds.assets.answer(job, message, payload)
            case m.Submit():
                self.rounds.submit(job, message, now_s)
            case m.Pulled():
                job.pulls.pop((message.kind, message.start), None)
                self.dealer.notice_hungry(job)
                self.rounds.placement.is_due |= self.rounds.placement.has_closed_seats
                if message.total is not None:
                    self.rounds.set_total(job, message.total, now_s)
            case m.Credit():
                job.unread_bytes -= message.size
                job.wanted = message.wanted
                self.dealer.notice_hungry(job)
            case m.Stop():
                if job.round is None or job.round.spec.serial == message.serial:
                    self.rounds.stop(job, now_s)
            case _:
                raise _out_of_turn(message)

    def _from_onlooker(self, client: Client, message: m.Message, now_s: float) -> None:
        if isinstance(message, m.StatusRequest):
            client.send(status.of(self, now_s, message.request))
        elif isinstance(message, m.Cancel):
            for job in [job for job in self.rounds.jobs.values() if job.id == message.id]:
                self.rounds.close(job, now_s, cancelled_by="on request")
                job.client.send(m.Close(job.id))  # drops the results that are still queued for it
                job.client.send(m.Revoked(job.id))
        elif not isinstance(message, m.Ping):
            raise _out_of_turn(message)

    def _open(self, client: Client, message: m.Open, now_s: float) -> None:
        client.has_had_jobs = True
        if message.spec.gang is not None:
            gangs.check_spec(message.spec)
        if (job := self._parking.take(client.hello.id, message.job)) is not None:
            if not job.is_open:  # it was cancelled meanwhile
                client.send(m.Revoked(job.id))
                return
            if (job.generation, job.spec) == (message.generation, message.spec):
                self.rounds.reopen(job, client)
                return
            self.rounds.close(job, now_s)
        self._next_handle += 1
        job = Job(client, message.job, self._next_handle, message.spec, now_s)
        job.generation = message.generation
        self.rounds.open(job)

    def _from_worker(self, worker: Worker, message: m.Message, payload: Payload, now_s: float) -> None:
        if isinstance(message, m.Drain):
            worker.is_draining = True
            self._draining[worker] = None
            self._gangs.lose(worker, "was told to leave", now_s)
            self._review_seats()
            return
        if not isinstance(message, m.JobMessage):
            raise _out_of_turn(message)
        seat = worker.seats.get(message.job)
        match message:
            case m.Close():
                worker.cancelled.pop(message.job, None)
                worker.heard_s = now_s
            case _ if seat is None:
                pass
            case m.Report() if seat.job.gang is None:
                self._reports.report(seat, message, payload, now_s)
            case m.Printed():
                seat.job.client.send(m.Printed(seat.job.id, worker.name, message.lines))
            case m.Loading():
                seat.is_loading = not message.has_ended
            case _ if seat.job.gang is not None:
                self._gangs.receive(seat, message, payload, now_s)
            case m.Folded():
                self._reports.folded(seat, message, payload, now_s)
            case m.Raised():
                self._reports.raised(seat, message, payload, now_s)
            case m.Exported():
                self.dealer.notice(moves.exported(seat, message, payload, now_s) or seat)
                self._after_move(seat.job, now_s)
            case m.Adopted():
                moves.adopted(seat, message, now_s)
                self.dealer.notice(seat)
                self._after_move(seat.job, now_s)
            case _:
                raise _out_of_turn(message)

    def _after_move(self, job: Job, now_s: float) -> None:
        self.dealer.notice_hungry(job)
        self.rounds.start_when_settled(job, now_s)

    def _admit(self, connection: Connection, hello: m.Hello, now_s: float) -> None:
        if hello.silence_s not in (0, self._silence_s):  # it dials again with ours, and only then joins
            connection.send(m.Welcome("", self._silence_s))
            self._hang_up(connection, now_s)
            return
        earlier: Peer | None = (
            self.workers.get(hello.id) or self._clients.get(hello.id) or self.supervisors.get(hello.id)
        )
        if earlier is not None:
            self.expel(earlier.connection, "the same process has connected again", now_s, is_back=True)
            if isinstance(earlier, Worker):
                self._bury(earlier, now_s)
        name = ""
        if hello.role == "client":
            connection.peer = self._clients[hello.id] = Client(connection, hello)
        elif hello.role == "fetcher":
            connection.peer = Fetcher(connection, hello)
        elif hello.role == "supervisor":
            connection.peer = self.supervisors[hello.id] = Supervisor(connection, hello)
        elif hello.hardware is None:
            raise ProtocolError("a worker did not describe its device")
        else:
            name = self._free_name(m.plain_text(hello.name, limits.NAME_CHARACTERS - 8), now_s)
            connection.peer = self.workers[hello.id] = Worker(connection, hello, hello.hardware, name)
        connection.send(m.Welcome(name, self._silence_s))
        if isinstance(connection.peer, Worker):
            connection.peer.joined_s = now_s
            self._note_reading(connection.peer, now_s)
            log.info("worker %s joined", name, extra={"worker": name})
            for job in self.rounds.jobs.values():
                self.rounds.seat(job, connection.peer)
            self._review_seats()

    def _free_name(self, wanted: str, now_s: float) -> str:
        for worker in [worker for worker in self._missing if worker.name == wanted]:
            self._bury(worker, now_s)
        taken = {worker.name for worker in self.workers.values()}
        name, copy = wanted, 1
        while name in taken:
            copy += 1
            name = f"{wanted}~{copy}"
        return name

    def _review_seats(self) -> None:
        for job in self.rounds.jobs.values():
            self.rounds.review_seats(job)

    def _hang_up(self, connection: Connection, now_s: float, *, may_return: bool = False) -> None:
        peer, connection.peer, connection.is_open = connection.peer, None, False
        if isinstance(peer, Client):
            del self._clients[peer.hello.id]
            for job in list(peer.jobs.values()):
                if may_return and job.is_staged and job.spec.rounds:
                    self.rounds.stop(job, now_s)
                    self._parking.park(job, now_s)
                else:
                    self.rounds.close(job, now_s)
            for worker in self.workers.values() if peer.has_had_jobs else ():
                worker.send(m.ClientLeft(peer.hello.id))
        elif isinstance(peer, Supervisor):
            del self.supervisors[peer.hello.id]
            for worker in [worker for worker in self._missing if worker.hello.supervisor == peer.hello.id]:
                self._bury(worker, now_s)
        elif isinstance(peer, Worker):
            if peer.flight_count and peer.hello.supervisor in self.supervisors:
                self._missing[peer] = now_s
                self._review_seats()
            else:
                self._bury(peer, now_s)

    def _died(self, died: m.Died, now_s: float) -> None:
        if (worker := self.workers.get(died.worker)) is None:
            return
        log.warning("worker %s %s", worker.name, m.plain_text(died.how), extra={"worker": worker.name})
        self.rounds.history.death_count += 1
        is_own_timeout = died.timed_out and any(suspect.job == worker.last_gang for suspect in died.suspects)
        self._gangs.lose(worker, died.how, now_s, timed_out=is_own_timeout)
        for seat in list(worker.seats.values()):
            self._reports.blame(seat, died, now_s)
        self.expel(worker.connection, "its supervisor reported it dead", now_s)
        self._bury(worker, now_s)

    def _bury(self, worker: Worker, now_s: float) -> None:
        if self.workers.get(worker.hello.id) is not worker:
            return
        log.info("worker %s left", worker.name, extra={"worker": worker.name})
        self._gangs.lose(worker, "fell silent, or lost its link to the broker", now_s)
        del self.workers[worker.hello.id]
        self._missing.pop(worker, None)
        self._draining.pop(worker, None)
        while worker.seats:
            self._reports.lose(next(iter(worker.seats.values())), now_s)
        for job in [job for job in self.rounds.running if job.waiting_for]:
            self.rounds.review_seats(job)  # its reason may name this worker

    def _drain(self, worker: Worker, now_s: float) -> None:
        if worker.flight_count:
            return
        is_empty = True
        for seat in worker.seats.values():
            flush(seat)
            is_empty &= moves.evacuate(seat, now_s) and not seat.held
        if is_empty:
            worker.send(m.Dismiss())
            self._hang_up(worker.connection, now_s)


def _out_of_turn(message: m.Message) -> ProtocolError:
    return ProtocolError(f"{type(message).__name__} is out of turn")
