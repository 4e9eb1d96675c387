"""Workers that are to leave, or to be restarted. Each first finishes what it has begun, and hands its state over."""

from __future__ import annotations

from grainflow_broker.core.control import migration
from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.control.lifecycle import flush
from grainflow_broker.core.state.model import Cluster, Supervisor, Worker
from grainflow_protocol.wire import features
from grainflow_protocol.wire.messages import Dismiss, Kill, Recall

_COMEBACK_S = 60.0  # how long a worker that has been stopped for a restart is still expected


class Departures:
    def __init__(self, cluster: Cluster, assigner: Assigner) -> None:
        self.draining: dict[Worker, None] = {}
        self._cluster = cluster
        self._assigner = assigner
        self._told: dict[Worker, Supervisor] = {}  # one that has connected again may have missed the order

    def drain(self, worker: Worker, now_s: float) -> None:
        worker.drain()
        self.draining[worker] = None
        self._assigner.review_all(now_s)

    def restart(self, worker: Worker, reason: str, now_s: float, *, force: bool = False) -> None:
        """`reason` reads after the worker's name. With `force`, its running grains are not waited for."""
        if not worker.restart_reason:
            if not worker.takes_work or features.RESTART not in worker.hello.features:
                return
            self._cluster.begin_restart(worker, reason)
            for handle, assignment in worker.assignments.items():
                if assignment.share.sent and assignment.job.gang is None:
                    worker.send(Recall(handle))
            self.drain(worker, now_s)
        if force:
            self._stop(worker)

    def release_drained(self, now_s: float) -> list[Worker]:
        """Let go of those that have nothing left. Returns the ones that are not coming back."""
        dismissed = []
        for worker in self.draining:
            if worker.load.batches or worker.gang is not None:
                continue
            is_empty = True
            for assignment in worker.assignments.values():
                flush(assignment)
                is_empty &= migration.evacuate(assignment, now_s) and not assignment.share.held
            if is_empty and not worker.restart_reason:
                worker.send(Dismiss())
                dismissed.append(worker)
            elif is_empty and not worker.cancelled:  # a cancelled grain gets a moment for its `finally`
                self._stop(worker)
        return dismissed

    def _stop(self, worker: Worker) -> None:
        supervisor = self._cluster.supervisors.get(worker.hello.supervisor)
        if supervisor is not None and self._told.get(worker) is not supervisor:
            self._told[worker] = supervisor
            supervisor.send(Kill(worker.hello.id, 0, worker.restart_reason))

    def note_gone(self, worker: Worker, now_s: float) -> None:
        self.draining.pop(worker, None)
        self._told.pop(worker, None)
        if worker.restart_reason:
            worker.expect_back(now_s + _COMEBACK_S)

    def tick(self, now_s: float) -> None:
        for worker in [worker for worker in self._cluster.restarting.values() if worker.back_by_s <= now_s]:
            self._cluster.end_restart(worker.name)
            self._assigner.review_all(now_s)
