"""Sees to it that workers let go of jobs that have ended, and restarts one that is stuck in work that is not needed."""

from __future__ import annotations

from grainflow_broker.core.state.model import Assignment, Cluster, Worker
from grainflow_protocol.wire.messages import Close, Kill, Stop

_KILL_AGAIN_S = 1.0
_RANK_GRACE_S = 3.0  # more, on a worker that holds another job's state
_STATE_GRACE_S = 4.0  # the same for any other grain
# For a worker that is still loading a job which the others have finished. It may be filling its caches, so each time
# that it has had to be restarted it gets longer.
_LOADING_GRACES_S = 5.0, 20.0, 80.0, 320.0, 1280.0


class Stopper:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.watched: dict[Worker, None] = {}  # has jobs to close, or cancelled grains that may not stop
        self._check_loading_at_s = 0.0
        self._slow_loaders: dict[str, tuple[int, int]] = {}  # by name: its latest process, and how many came before

    def stop_round(self, assignment: Assignment, serial: int, now_s: float) -> None:
        """Call off what a worker still has of a round. A staged grain gets time to end its step."""
        job, share = assignment.job, assignment.share
        if share.sent or share.held.count:
            assignment.worker.send(Stop(job.handle, serial))
        if share.sent:
            step_s = share.sent_work() / share.sent_grains() * assignment.pace.seconds * assignment.lanes
            self._watch(assignment, now_s + job.cancel_grace_s + (2 * step_s if job.is_staged else 0.0))

    def close_job(self, assignment: Assignment, now_s: float) -> None:
        job, worker = assignment.job, assignment.worker
        if assignment.is_using_worker:
            was_too_slow = not assignment.share.sent and job.past and job.past[-1].state == "done"
            self._watch(assignment, now_s + (self._loading_grace_s(worker) if was_too_slow else job.cancel_grace_s))
            worker.send(Close(job.handle))
        elif assignment.is_loaded:
            # There is no hurry, and a message of its own would compete with the results for a core.
            worker.close_later(job.handle)
            self.watched[worker] = None

    def _loading_grace_s(self, worker: Worker) -> float:
        process, earlier = self._slow_loaders.get(worker.name, (worker.hello.id, 0))
        earlier = min(earlier + (process != worker.hello.id), len(_LOADING_GRACES_S) - 1)
        self._slow_loaders[worker.name] = worker.hello.id, earlier
        return _LOADING_GRACES_S[earlier]

    def _watch(self, assignment: Assignment, until_s: float) -> None:
        worker, handle = assignment.worker, assignment.job.handle
        worker.note_cancelled(handle, min(until_s, worker.cancelled.get(handle, until_s)))
        self.watched[worker] = None

    def tick(self, now_s: float) -> None:
        for worker in list(self.watched):
            worker.close_finished_jobs()
            supervisor = self._cluster.supervisors.get(worker.hello.supervisor)
            for handle, until_s in worker.cancelled.items():
                if supervisor is not None and now_s >= until_s and _is_worth_a_restart(worker, handle, now_s - until_s):
                    supervisor.send(Kill(worker.hello.id, handle))
                    worker.note_cancelled(handle, now_s + _KILL_AGAIN_S)
            if not worker.cancelled or not worker.connection.is_open:
                del self.watched[worker]
        if now_s >= self._check_loading_at_s:
            self._check_loading_at_s = now_s + 1.0
            for worker in self._cluster.workers.values():
                if worker.programs.preparing:
                    self._stop_loading_in_the_way(worker, now_s)

    def _stop_loading_in_the_way(self, worker: Worker, now_s: float) -> None:
        """A `setup` that hangs takes its worker from every job. It is ended if its own job can do without it."""
        assignments = worker.assignments.values()
        supervisor = self._cluster.supervisors.get(worker.hello.supervisor)
        if supervisor is None or any(each.has_state and not each.job.can_rebuild for each in assignments):
            return
        for loading in [each for each in assignments if each.readiness.is_preparing]:
            job = loading.job
            if worker.silent_s(now_s) < job.preparation.patience_s(worker.name) + 2 * job.preparation.quickest_s:
                continue
            is_in_the_way = any(
                _awaits_state(each) or (each is not loading and _is_held_up(each)) for each in assignments
            )
            if is_in_the_way and (job.rounds_run or any(each.readiness.is_ready for each in job.assignments.values())):
                loading.readiness.give_up()
                supervisor.send(Kill(worker.hello.id, job.handle))


def _is_worth_a_restart(worker: Worker, handle: int, overdue_s: float) -> bool:
    """Whether to end a cancelled grain by restarting its worker, at the cost of the state that is there."""
    assignments = worker.assignments.values()
    at_stake = [
        each.job for each in assignments if each.has_state or (each.job.handle == handle and each.job.is_staged)
    ]
    if not at_stake:
        return True
    if handle == worker.last_gang:
        return overdue_s >= _RANK_GRACE_S  # a rank whose partners have gone may never end
    waiting = [each.job for each in assignments if _is_held_up(each)]
    if overdue_s < _STATE_GRACE_S or not waiting:
        return False
    if unrecoverable := [job for job in at_stake if not job.can_rebuild]:
        outcome = f"Restarting it would lose state of {unrecoverable[0].spec.name} that cannot be rebuilt, so it waits"
    else:
        outcome = "It is restarted, and the state that it had is rebuilt"
    for job in dict.fromkeys(waiting + ([] if unrecoverable else at_stake)):
        text = f"worker {worker.name} is stuck in a grain that was cancelled, which holds up {job.spec.name}. {outcome}"
        job.warn_once(f"{worker.hello.id} is stuck", text)
    return not unrecoverable


def _awaits_state(assignment: Assignment) -> bool:
    return any(
        assignment in (move.holder, move.taker) for moves in assignment.job.homes.moves.values() for move in moves
    )


def _is_held_up(assignment: Assignment) -> bool:
    job = assignment.job
    if job.round is None:
        return job.next_submit is not None and (assignment.has_state or assignment.is_using_worker)
    if any(batch.round is job.round for batch in assignment.share.sent.values()) or assignment.has_state:
        return True
    return job.gang is not None or all(
        other.worker.cancelled or other.worker.programs.preparing for other in job.working()
    )
