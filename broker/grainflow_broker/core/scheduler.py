"""Entry point of the core: takes frames, disconnections and ticks, and returns the frames to send."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from msgspec.structs import replace

from grainflow_broker.core import status
from grainflow_broker.core.balance.forecast import sweep_s
from grainflow_broker.core.control import gangs, hosts, migration, progress
from grainflow_broker.core.control.assets import AssetCache
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.departures import Departures
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.faults import Faults
from grainflow_broker.core.control.inputs import InputCache
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.control.loading import Loader
from grainflow_broker.core.control.membership import Membership
from grainflow_broker.core.control.provisioning import Provisioner
from grainflow_broker.core.control.reports import Reports
from grainflow_broker.core.control.stopping import Stopper
from grainflow_broker.core.placement.placement import Placement
from grainflow_broker.core.state.connection import Connection
from grainflow_broker.core.state.model import Assignment, Client, Cluster, Fetcher, Job, Supervisor, Worker
from grainflow_protocol.errors import ProtocolError, VersionMismatch
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Buffer, Payload

log = logging.getLogger("grainflow.broker")

_SHORTEST_TICK_S = 0.005
_LONGEST_TICK_S = 0.1
_MANY_JOBS = 32  # with more running jobs than this, skip the scan and assume that some worker wants work


class Scheduler:
    """Builds the services and routes messages to them. The same calls at the same times give the same output."""

    def __init__(
        self,
        silence_s: float,
        first_handle: int = 1,
        cache_bytes: int = limits.BROKER_CACHE_BYTES,
        grace_s: float = limits.GRACE_S,
    ) -> None:
        self.connections: dict[Hashable, Connection] = {}
        self.cluster = cluster = Cluster()
        self.inputs = inputs = InputCache(cache_bytes)
        self.assets = assets = AssetCache()
        self.placement = placement = Placement(cluster.workers)
        self.dispatcher = dispatcher = Dispatcher(inputs)
        self._assigner = assigner = Assigner(cluster, placement, dispatcher)
        self._stopper = Stopper(cluster)
        self._lifecycle = lifecycle = JobLifecycle(
            cluster, inputs, assets, placement, dispatcher, assigner, self._stopper, first_handle, grace_s
        )
        self._loader = Loader(lifecycle, dispatcher, assigner)
        self._faults = Faults(cluster, lifecycle, dispatcher, assigner, self._loader)
        self._reports = Reports(lifecycle, dispatcher, self._faults)
        self._departures = departures = Departures(cluster, assigner)
        self._gangs = gangs.Gangs(cluster, placement.gang_queue, inputs, lifecycle, self._reports, departures)
        self._membership = Membership(cluster, lifecycle, assigner, self._faults, self._gangs, departures, silence_s)
        self._provisioner = Provisioner(cluster, assigner)
        self._silence_s = silence_s
        self._ticked_s = 0.0
        self._unsent: dict[Connection, None] = {}

    def receive(self, address: Hashable, frame: Buffer, now_s: float) -> None:
        if (connection := self.connections.get(address)) is None:
            connection = self.connections[address] = Connection(address, self._unsent)
        if not connection.is_open:
            return
        try:
            for message, payload in connection.receive(frame, now_s):
                if connection.is_open:
                    self._route(connection, message, payload, now_s)
        except (ProtocolError, VersionMismatch) as error:
            has_joined = connection in self._membership.peers
            log.log(logging.WARNING if has_joined else logging.INFO, "dropping a link: %s", error)
            self.expel(connection, str(error), now_s)
        connection.flush()

    def expel(self, connection: Connection, reason: str, now_s: float) -> None:
        """Ignore a connection from now on. It stays listed until it has gone, since its address stays in use."""
        self._membership.expel(connection, reason, now_s)

    def warn_clients(self, text: str) -> None:
        for client in self.cluster.clients.values():
            client.send(m.Warn(text))

    def disconnected(self, address: Hashable, now_s: float) -> None:
        if (connection := self.connections.pop(address, None)) is not None:
            self._unsent.pop(connection, None)
            # A process that ends has its link closed at once. One that was silent first is asleep or cut off.
            self._membership.hang_up(connection, now_s, may_return=now_s - connection.heard_s > self._silence_s / 2)

    def take_output(self, now_s: float) -> list[tuple[Hashable, list[Buffer]]]:
        """Act on all that has been received, and return the frames for each address."""
        self._lifecycle.check_deferred(now_s)
        if self.cluster.environments.changed:
            self._provisioner.tell_supervisors(now_s)
        if self._lifecycle.ended_gangs:
            self._gangs.restart_after_failures(now_s)
        if self.placement.is_active and self.placement.is_due:
            self._assigner.place(now_s)
        if self.placement.gang_queue.ready:
            self._gangs.start_ready(now_s)
        for worker in self._departures.release_drained(now_s) if self._departures.draining else ():
            self._membership.hang_up(worker.connection, now_s)
        self.dispatcher.dispatch(now_s)
        output = [(connection.address, connection.take_frames()) for connection in self._unsent]
        self._unsent.clear()
        return output

    def tick_s(self, now_s: float) -> float | None:
        """How soon `tick` is due. `None`: not until something else happens."""
        if self.dispatcher.has_backlog:
            return 0.0
        running, has_deadlines = self.cluster.running, self._stopper.watched or self._membership.missing
        if not running:
            is_waiting = self._lifecycle.suspended or self.cluster.jobs  # a round may be waiting for state to move
            return 4 * _SHORTEST_TICK_S if has_deadlines else 1.0 if is_waiting else None
        if has_deadlines or self.placement.is_active or len(running) > _MANY_JOBS or self.dispatcher.has_unmet_demand:
            age_s = now_s - next(reversed(running.values())).started_s
            return min(max(age_s / 200, _SHORTEST_TICK_S, sweep_s(len(self.cluster.workers))), _LONGEST_TICK_S)
        return _LONGEST_TICK_S  # each tick takes a core from some worker, where they share a host

    def tick(self, now_s: float) -> None:
        if self.dispatcher.has_backlog and now_s < self._ticked_s + _LONGEST_TICK_S:
            return  # this tick is only for `take_output` to go on with it
        self._ticked_s = now_s
        self._membership.remove_missing(now_s)
        if self.cluster.restarting:
            self._departures.tick(now_s)
        self._lifecycle.expire_suspended(now_s)
        self.assets.release_stalled(self.cluster.running, now_s)
        if self.placement.is_active:
            self._assigner.place(now_s)
        for job, round in list(self.cluster.running.items()):
            self.dispatcher.tick(job, now_s)
            if job.has_doubts and job.gang is None:
                self._loader.tick(job, round, now_s)
        self._stopper.tick(now_s)

    def _route(self, connection: Connection, message: m.Message, payload: Payload, now_s: float) -> None:
        peer = self._membership.peers.get(connection)
        if isinstance(peer, Worker):
            self._from_worker(peer, message, payload, now_s)
        elif isinstance(peer, Client):
            self._from_client(peer, message, payload, now_s)
        elif isinstance(peer, Supervisor) and isinstance(message, m.Died):
            self._membership.died(message, now_s)
        elif isinstance(peer, Supervisor) and isinstance(message, m.Readings):
            self._membership.note_readings(peer, message, now_s)
        elif isinstance(peer, Supervisor) and isinstance(message, m.HostAnswer):
            hosts.answer(peer, message, payload)
        elif isinstance(peer, Supervisor) and isinstance(message, m.Provided):
            self._provisioner.provided(peer, message, now_s)
        elif isinstance(peer, Fetcher) and isinstance(message, m.Want):
            self.assets.want(peer, self.cluster.jobs.get(message.job), message, payload, now_s)
        elif peer is None and isinstance(message, m.Hello):
            self._membership.admit(connection, message, now_s)
        else:
            raise _out_of_turn(message)

    def _from_client(self, client: Client, message: m.Message, payload: Payload, now_s: float) -> None:
        match message:
            case m.Open():
                if message.job in client.jobs or len(client.jobs) >= 2 * limits.JOBS_PER_CLIENT:
                    raise ProtocolError("a job is opened twice, or past the limit")
                if message.spec.gang is not None:
                    gangs.check_spec(message.spec)
                self._lifecycle.open(client, message, now_s)
            case m.JobMessage():
                # A client can name only its own jobs. It may still speak of one that has just ended.
                if (job := client.jobs.get(message.job)) is not None:
                    self._about_job(job, message, payload, now_s)
                elif type(message) is m.AskHost:
                    hosts.ask(self.cluster, client, message, payload)
                if type(message) is m.Close:
                    client.send(message)  # which also drops the results that are still queued for it
            case m.StatusRequest():
                self._provisioner.tell_supervisors(now_s)
                client.send(status.of(self.cluster, now_s, message.request, client.hello.environment))
            case m.Cancel():
                for job in [job for job in self.cluster.jobs.values() if job.id == message.id]:
                    self._lifecycle.close(job, now_s, cancelled_by="on request")
                    job.client.send(m.Close(job.id))  # drops the results that are still queued for it
                    job.client.send(m.Revoked(job.id))
            case m.Restart():
                for worker in list(self.cluster.workers.values()):
                    if message.workers.get(worker.name) == worker.hello.pid:
                        self._departures.restart(worker, "was stopped on request", now_s, force=message.force)
            case m.Ping():
                pass
            case _:
                raise _out_of_turn(message)

    def _about_job(self, job: Job, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        if job.gang is not None:
            self._gangs.check_turn(job.gang, message)
        match message:
            case m.Blob():
                supplied = job.blobs.supplied
                self.inputs.store(job, message, payload)
                if job.blobs.supplied != supplied:
                    self.dispatcher.invalidate(job)
                self.dispatcher.wake_job(job)
            case m.Submit():
                self._lifecycle.submit(job, message, now_s)
            case m.Pulled():
                job.blobs.answered(message.kind, message.start)
                self.dispatcher.wake_job(job)
                if self.placement.is_blocking:
                    self.placement.set_due(True)
                if message.total is not None:
                    self._lifecycle.set_total(job, message.total, now_s)
            case m.Credit():
                job.results.credit(message.size, message.wanted)
                self.dispatcher.wake_job(job)
            case m.Asset():
                self.assets.answer(job, message, payload, now_s)
                self.dispatcher.wake_job(job)
            case m.Stop():
                if job.round is None or job.round.spec.serial == message.serial:
                    self._lifecycle.stop_round(job, now_s)
            case m.Close():
                self._lifecycle.close(job, now_s)
            case m.ProgressRead():
                job.results.credit_reports(message.size)
            case m.StopGrain():
                progress.stop(job, message)
            case m.Withdraw():
                self._withdraw(job, message, now_s)
            case _:
                raise _out_of_turn(message)

    def _from_worker(self, worker: Worker, message: m.Message, payload: Payload, now_s: float) -> None:
        if type(message) is m.Close:
            worker.note_stopped(message.job)
            worker.timing.heard(now_s)
        elif isinstance(message, m.JobMessage):
            if (assignment := worker.assignments.get(message.job)) is not None:
                self._about_assignment(assignment, message, payload, now_s)
        elif isinstance(message, m.Kept):
            self.cluster.note_kept(worker, message.values, now_s)
        elif isinstance(message, m.Drain):
            self._departures.drain(worker, now_s)
            self._gangs.lose(worker, "was told to leave", now_s)
        else:
            raise _out_of_turn(message)

    def _about_assignment(self, assignment: Assignment, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        job = assignment.job
        match message:
            case m.Report() if job.gang is None:
                self._reports.report(assignment, message, payload, now_s)
            case m.Printed():
                job.client.send(replace(message, job=job.id, worker=assignment.worker.name))
            case m.Progress():
                progress.forward(assignment, message, payload)
            case m.Withdraw():
                self._withdraw(job, message, now_s)
            case m.Loading():
                self._loader.loading(assignment, message, now_s)
            case _ if job.gang is not None:
                self._gangs.receive(assignment, message, payload, now_s)
            case m.Folded():
                self._reports.folded(assignment, message, payload, now_s)
            case m.Raised():
                self._faults.raised(assignment, message, payload, now_s)
            case m.Exported():
                self._after_move(migration.exported(assignment, message, payload, now_s), now_s)
            case m.Adopted():
                migration.adopted(assignment, message, now_s)
                self._after_move(assignment, now_s)
            case _:
                raise _out_of_turn(message)

    def _withdraw(self, job: Job, request: m.Withdraw, now_s: float) -> None:
        if progress.withdraw(job, request):
            self.dispatcher.invalidate(job)
            self._lifecycle.check_progress(job, now_s)

    def _after_move(self, assignment: Assignment, now_s: float) -> None:
        self.dispatcher.wake(assignment)
        self.dispatcher.wake_job(assignment.job)
        self._lifecycle.start_when_settled(assignment.job, now_s)


def _out_of_turn(message: m.Message) -> ProtocolError:
    return ProtocolError(f"{type(message).__name__} is out of turn")
