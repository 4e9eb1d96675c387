"""Which jobs may use a worker now. Declared memory must fit, and an exclusive job or a gang has the device alone.

An assignment that must wait is blocked: it gets no batches. Every wait is first come, first served.
"""

from __future__ import annotations

from grainflow_broker.core.placement import memory, needs
from grainflow_broker.core.placement.gang_queue import Devices, GangQueue
from grainflow_broker.core.placement.turns import Turn, next_turn
from grainflow_broker.core.state.admission import Exclusion
from grainflow_broker.core.state.model import Assignment, Gang, Job, Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Recall, State, WaitReason, Warn


class Placement:
    def __init__(self, workers: dict[int, Worker]) -> None:
        self.is_active = False  # only while some job declares memory, is exclusive or is a gang
        self.is_due = False  # something has happened since the last review
        self.is_blocking = False
        self.gang_queue = GangQueue(workers)
        self._jobs: set[Job] = set()
        self._warned: set[Job] = set()  # that they got the memory of an idle job
        self._workers = workers
        self._turns: dict[object, Turn] = {}  # by device
        self._reviewed_s = 0.0

    def add(self, job: Job) -> None:
        if job.gang is not None:
            self.gang_queue.add(job.gang)
        if (wanted := job.spec.requirements) is not None and (wanted.exclusive or wanted.memory or job.gang):
            self._jobs.add(job)
            self.is_active = self.is_due = True

    def remove(self, job: Job) -> None:
        if self.is_active:
            self._jobs.discard(job)
            self._warned.discard(job)
            if job.gang is not None:
                self.gang_queue.remove(job.gang)
            self.is_due = True

    def set_due(self, is_due: bool) -> None:
        self.is_due = is_due

    def review(self, now_s: float) -> list[Job]:
        """Block and unblock assignments. Returns the jobs whose shares must be planned again."""
        devices = self._queue_and_admit(now_s)
        exclusive = {
            device for device, turn in self._turns.items() if turn.owner and now_s - turn.worked_s < limits.IDLE_TURN_S
        }
        held = self.gang_queue.review(devices, exclusive, now_s)
        turns, self._turns = self._turns, {}
        changed: dict[Job, None] = {}
        self.is_blocking = bool(self.gang_queue.gangs)
        for device, assignments in devices.items():
            gang = held.get(device)
            if (turn := turns.get(device) if gang else next_turn(turns.get(device), assignments, now_s)) is not None:
                self._turns[device] = turn
            for assignment in assignments:
                if _block(assignment, _obstacle(assignment, turn, gang)):
                    changed[assignment.job] = None
                self.is_blocking |= bool(assignment.admission.waits_for)
        self.is_active, self._reviewed_s = bool(self._jobs) or self.is_blocking, now_s
        return list(changed)

    def _queue_and_admit(self, now_s: float) -> Devices:
        """Note which jobs want each worker, and grant its memory. Returns the ordinary jobs' assignments."""
        devices: Devices = {}
        wanting: dict[Job, bool] = {}
        claiming = self.gang_queue.line_up()
        for worker in self._workers.values():
            ordinary = devices.setdefault(worker.device, [])
            for assignment in worker.assignments.values():
                job, admission = assignment.job, assignment.admission
                if job.gang is not None:
                    _queue_for_gang(assignment, assignment in claiming, now_s)
                    continue
                ordinary.append(assignment)
                if (wants := wanting.get(job)) is None:
                    wants = wanting[job] = _has_grains_ready(job) or _must_move(job)
                if not wants or admission.exclusion is Exclusion.CANNOT_LOAD or not worker.takes_work:
                    admission.withdraw()
                elif admission.asked_s is None or not admission.waits_for:
                    admission.request(now_s)
                elif admission.has_memory:
                    admission.excuse_wait(assignment.timing.anchor_s, self._reviewed_s, now_s)
            for taker, giver in memory.admit(worker, now_s):
                self._warn_of_kept_state(taker.job, giver)
        return devices

    def _warn_of_kept_state(self, taker: Job, giver: Assignment) -> None:
        if giver.is_loaded and giver.job.is_staged and taker not in self._warned:
            self._warned.add(taker)
            name, other = taker.spec.name, giver.job.spec.name
            text = f"{name} gets the memory of {other}, which is idle but keeps its state on the device"
            taker.client.send(Warn(text))

    def why_blocked(self, job: Job, assignments: list[Assignment]) -> tuple[str, WaitReason]:
        """The reason is empty unless blocked assignments are all that keeps the job from running."""
        if job.gang is not None:
            return self.gang_queue.gangs[job.gang].waits_for
        blocked = [each for each in assignments if each.admission.waits_for]
        if not blocked or not _has_grains_ready(job):
            return "", WaitReason.ROOM
        if len(blocked) < len(assignments) and (job.grains.sent_count or not any(each.share.queue for each in blocked)):
            return "", WaitReason.ROOM
        # Somebody else's exclusive job must not fail a job that is under way, or hide a worker from `on_each_worker`.
        is_paused = any(each.admission.has_memory and (each.is_loaded or job.spec.only) for each in blocked)
        reasons = needs.by_reason((each.worker.name, each.admission.waits_for) for each in blocked)
        return f"no worker is free for it ({reasons})", WaitReason.TURN if is_paused else WaitReason.ROOM


def _queue_for_gang(assignment: Assignment, is_claiming: bool, now_s: float) -> None:
    admission = assignment.admission
    if not is_claiming:
        admission.withdraw()
        if assignment.job.declared_bytes:
            admission.revoke()
    elif admission.asked_s is None:
        admission.request(now_s)


def _has_grains_ready(job: Job) -> bool:
    """False for an executor with no calls, a stream that nobody reads, and a job between rounds."""
    unsent, results = job.grains.unsent, job.results
    if job.round is None or not unsent:
        return False
    first = unsent.first()[0]
    if job.spec.in_order and not job.blobs.blocks.find(first) and job.blobs.is_item_requested(first):
        return False
    return results.unread_bytes < job.spec.window_bytes or results.wanted in unsent


def _must_move(job: Job) -> bool:
    """Even an idle job needs room for the state of a worker that is leaving."""
    is_leaving = any(each.is_loaded and each.worker.is_draining for each in job.assignments.values())
    return job.spec.state is State.CARRIED and is_leaving


def _obstacle(assignment: Assignment, turn: Turn | None, gang: Gang | None) -> str:
    """Why the job may not use the worker now, if so. The reason reads after the worker's name."""
    if not assignment.admission.has_memory:
        return memory.why_no_room(assignment)
    if gang is not None:
        return f"the gang {gang.job.spec.name} has the device"
    return "" if turn is None else turn.why_not(assignment)


def _block(assignment: Assignment, obstacle: str) -> bool:
    if obstacle and not assignment.admission.waits_for and assignment.share.sent:
        assignment.worker.send(Recall(assignment.job.handle))
    # State that lives on the worker keeps its share there, and moves only if that beats the wait.
    has_state = assignment.job.spec.state is State.CARRIED and (assignment.is_loaded or assignment.is_receiving_state)
    return assignment.admission.block(obstacle, keeps_share=has_state)
