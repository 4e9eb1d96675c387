"""Sees to it that workers let go of jobs that have ended, and has one restarted if a cancelled grain will not stop."""

from __future__ import annotations

from grainflow_broker.core.state.model import Assignment, Cluster, Worker
from grainflow_protocol.wire.messages import Close, Kill, State, Stop

_CANCEL_GRACE_S = 1.0
_RANK_GRACE_S = 4.0  # on a worker that holds another job's state


class Stopper:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.watched: dict[Worker, None] = {}  # has jobs to close, or cancelled grains that may not stop

    def stop_round(self, assignment: Assignment, serial: int, now_s: float) -> None:
        """Call off what a worker still has of a round. A staged grain is left to end its step."""
        share = assignment.share
        if share.sent or share.held.count:
            assignment.worker.send(Stop(assignment.job.handle, serial))
            if share.sent and not assignment.job.is_staged:
                self._watch_cancelled(assignment, now_s)

    def close_job(self, assignment: Assignment, now_s: float) -> None:
        worker, handle = assignment.worker, assignment.job.handle
        if assignment.share.sent:
            self._watch_cancelled(assignment, now_s)
            worker.send(Close(handle))
        elif assignment.is_loaded:
            # There is no hurry, and a message of its own would compete with the results for a core.
            worker.close_later(handle)
            self.watched[worker] = None

    def _watch_cancelled(self, assignment: Assignment, now_s: float) -> None:
        worker, handle = assignment.worker, assignment.job.handle
        if handle not in worker.cancelled:
            worker.note_cancelled(handle, now_s)
        self.watched[worker] = None

    def tick(self, now_s: float) -> None:
        for worker in list(self.watched):
            worker.close_finished_jobs()
            self._kill_if_stuck(worker, now_s)
            if not worker.cancelled or not worker.connection.is_open:
                del self.watched[worker]

    def _kill_if_stuck(self, worker: Worker, now_s: float) -> None:
        supervisor = self._cluster.supervisors.get(worker.hello.supervisor)
        for handle, since_s in worker.cancelled.items():
            if supervisor is None or now_s - since_s < _CANCEL_GRACE_S:
                continue
            # Another job's state is worth more than the wait, but a rank whose partners have gone may never end.
            others = worker.assignments.values()
            has_state = any(each.job.spec.state is State.CARRIED and each.is_loaded for each in others)
            is_rank = handle == worker.last_gang
            if has_state and is_rank and now_s - since_s < _RANK_GRACE_S:
                continue
            if is_rank or not has_state:
                supervisor.send(Kill(worker.hello.id, handle))
            worker.note_cancelled(handle, now_s)
