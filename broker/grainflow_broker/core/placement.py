"""Which jobs may use a worker now. Declared memory must fit, and an exclusive job or a gang has the device alone.

A seat that must wait is closed: it is dealt nothing. Every wait is first come, first served, and what an idle
job holds passes to a job that waits for it.
"""

from __future__ import annotations

import math

from grainflow_broker.core import needs
from grainflow_broker.core.gathering import Gang, Gathering
from grainflow_broker.core.jobs import Job, Seat
from grainflow_broker.core.peers import Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import BlobKind, Reading, Recall, Requirements, State, WaitReason, Warn

_LEAST_TURN = 0.1  # of `limits.TURN_S`
_SETTLED_S = 3.0  # by then an idle worker has freed its cached memory, and a reading has shown it


class _Turn:
    """Whose a device is: one exclusive job's, or with `None` that of all the others together."""

    def __init__(self, owner: Job | None, promised_s: float) -> None:
        self.owner = owner
        self.promised_s = promised_s  # how long it is safe from a job that waits
        self.began_s: float | None = None  # once the batches of the turn before have ended
        self.worked_s = 0.0  # when it was last seen to be in use


class Placement:
    def __init__(self, workers: dict[int, Worker]) -> None:
        self.is_active = False  # only while some job declares memory, is exclusive or is a gang
        self.is_due = False
        self.has_closed_seats = False
        self.gathering = Gathering(workers)
        self._jobs: set[Job] = set()
        self._workers = workers
        self._turns: dict[object, _Turn] = {}  # by device
        self._reviewed_s = 0.0

    def add(self, job: Job, requirements: Requirements) -> None:
        if job.spec.gang is not None:
            job.gang = Gang(job, job.spec.gang)
            self.gathering.gangs[job.gang] = None
        if requirements.exclusive or requirements.memory or job.gang is not None:
            self._jobs.add(job)
            self.is_active = self.is_due = True

    def remove(self, job: Job) -> None:
        self._jobs.discard(job)
        if job.gang is not None:
            self.gathering.remove(job.gang)
        self.is_due = True

    def review(self, now_s: float) -> list[Job]:
        """Open and close seats. Returns the jobs that this changed."""
        devices: dict[object, list[Seat]] = {}
        wanting: dict[Job, bool] = {}
        claiming = self.gathering.line_up()
        for worker in self._workers.values():
            seats = list(worker.seats.values())
            ordinary = devices.setdefault(worker.device, [])
            for seat in seats:
                if seat.job.gang is not None:
                    _claim_for_gang(seat, seat in claiming, now_s)
                    continue
                ordinary.append(seat)
                if (wants := wanting.get(seat.job)) is None:
                    wants = wanting[seat.job] = _has_grains_ready(seat.job) or _must_move(seat.job)
                if not wants or seat.is_benched or not worker.takes_work:
                    seat.asked_s = None
                elif seat.asked_s is None or not seat.waits_for:
                    seat.asked_s = now_s
                elif seat.has_memory:  # waiting for a turn is not idling
                    seat.granted_s = max(seat.granted_s, seat.anchor_s) + now_s - self._reviewed_s
            _admit(worker, seats, now_s)
        exclusive = {
            device for device, turn in self._turns.items() if turn.owner and now_s - turn.worked_s < limits.IDLE_TURN_S
        }
        held = self.gathering.review(devices, exclusive, now_s)
        turns, self._turns = self._turns, {}
        changed: dict[Job, None] = {}
        self.has_closed_seats = bool(self.gathering.gangs)
        for device, seats in devices.items():
            gang = held.get(device)
            if (turn := turns.get(device) if gang else _take_turns(turns.get(device), seats, now_s)) is not None:
                self._turns[device] = turn
            for seat in seats:
                if _set(seat, _obstacle(seat, turn, gang)):
                    changed[seat.job] = None
                self.has_closed_seats |= bool(seat.waits_for)
        self.is_active, self._reviewed_s = bool(self._jobs) or self.has_closed_seats, now_s
        return list(changed)


def _claim_for_gang(seat: Seat, is_claiming: bool, now_s: float) -> None:
    if not is_claiming:
        seat.has_memory, seat.asked_s = not _declared(seat), None
    elif seat.asked_s is None:
        seat.asked_s = now_s


def _has_grains_ready(job: Job) -> bool:
    """Not an executor with no calls, a stream that nobody reads, or a job between rounds."""
    round = job.round
    if round is None or not round.undealt:
        return False
    first = round.undealt.first()[0]
    if job.spec.in_order and not job.blocks.find(first):
        for (kind, start), stop in job.pulls.items():
            if kind is BlobKind.ITEMS and start <= first < stop:
                return False
    return job.unread_bytes < job.spec.window_bytes or job.wanted in round.undealt


def _must_move(job: Job) -> bool:
    """Even an idle job needs room for the state of a worker that is leaving."""
    return job.spec.state is State.CARRIED and any(s.is_loaded and s.worker.is_draining for s in job.seats.values())


def _declared(seat: Seat) -> int:
    requirements = seat.job.spec.requirements
    return 0 if requirements is None else requirements.memory


def declared_bytes(worker: Worker) -> int:
    return sum(_declared(seat) for seat in worker.seats.values() if seat.has_memory)


def _party(seat: Seat) -> Job | None:
    requirements = seat.job.spec.requirements
    return seat.job if requirements is not None and requirements.exclusive else None


def _idle_s(seat: Seat, since_s: float, now_s: float) -> float:
    if seat.flights or seat.moves_in or seat.job.gang is not None:
        return 0.0
    if not seat.is_loaded and seat.asked_s is None:
        return math.inf  # it has never used this worker, and has no use for it now
    return now_s - max(seat.anchor_s, since_s)


def _admit(worker: Worker, seats: list[Seat], now_s: float) -> None:
    queue = [seat for seat in seats if not seat.has_memory and seat.asked_s is not None]
    if not queue:
        return
    holders = [seat for seat in seats if seat.has_memory and _declared(seat)]
    first: Seat | None = None  # of those that do not fit yet
    for seat in sorted(queue, key=lambda seat: seat.asked_s or 0.0):
        size = _declared(seat)
        if size > worker.free_bytes:
            continue
        if first is not None:
            # It may pass only if the one in front will still fit when those that were there before it have gone.
            passed = sum(_declared(other) for other in holders if other.queued_s >= (first.asked_s or 0.0))
            if passed + size + _declared(first) > worker.free_bytes:
                continue
        lacking = size + sum(map(_declared, holders)) - worker.free_bytes
        idle = [other for other in holders if _idle_s(other, other.granted_s, now_s) >= limits.IDLE_MEMORY_S]
        if lacking > sum(map(_declared, idle)):
            first = first or seat
            continue
        for other in sorted(idle, key=lambda other: (other.is_loaded, other.anchor_s)):
            if lacking > 0:
                lacking -= _declared(other)
                holders.remove(other)
                _take_memory(other, seat.job, now_s)
        seat.has_memory, seat.granted_s, seat.queued_s = True, now_s, seat.asked_s or 0.0
        holders.append(seat)


def _take_memory(idle: Seat, taker: Job, now_s: float) -> None:
    idle.has_memory = False
    if idle.asked_s is not None:
        idle.asked_s = now_s
    if idle.is_loaded and idle.job.is_staged and not taker.has_borrowed:
        taker.has_borrowed = True
        name, other = taker.spec.name, idle.job.spec.name
        taker.client.send(Warn(f"{name} gets the memory of {other}, which is idle but keeps its state on the device"))


def _take_turns(turn: _Turn | None, seats: list[Seat], now_s: float) -> _Turn | None:
    """`None` for a device that no exclusive job has a seat on."""
    # A turn that was waited for is still owed, in case one exclusive job follows another.
    is_spent = turn is None or (not turn.owner and turn.began_s is not None and now_s > turn.began_s + turn.promised_s)
    if is_spent and not any(map(_party, seats)):
        return None
    turn = turn or _Turn(None, 0.0)
    own = [seat for seat in seats if _party(seat) is turn.owner]
    rivals = [seat for seat in seats if _party(seat) is not turn.owner and seat.has_memory and seat.asked_s is not None]
    if any(seat.flights or (seat.has_memory and seat.asked_s is not None) for seat in own):
        turn.worked_s = now_s
    if rivals:
        rival = min(rivals, key=lambda seat: seat.asked_s or 0.0)
        waited_s = now_s - (rival.asked_s or 0.0)
        if _is_over(turn, own, waited_s, now_s):
            least_s = _LEAST_TURN * limits.TURN_S if turn.owner else 0.0
            turn = _Turn(_party(rival), min(max(waited_s, least_s), limits.TURN_S))
            for seat in own:
                seat.asked_s = None if seat.asked_s is None else now_s  # to the back of the queue
    elif turn.owner and not own:
        turn = _Turn(None, 0.0)
    if turn.began_s is None and not any(seat.flights for seat in seats if _party(seat) is not turn.owner):
        turn.began_s = turn.worked_s = now_s
    return turn


def _is_over(turn: _Turn, own: list[Seat], waited_s: float, now_s: float) -> bool:
    if turn.began_s is None:
        return turn.worked_s < now_s or not (turn.owner or turn.promised_s)
    lasted_s = now_s - turn.began_s
    if turn.owner is None:
        return now_s - turn.worked_s >= limits.IDLE_TURN_S or lasted_s >= turn.promised_s
    is_idle = all(_idle_s(seat, turn.began_s, now_s) >= limits.IDLE_TURN_S for seat in own)
    return is_idle or min(lasted_s, waited_s) >= limits.TURN_S


def _obstacle(seat: Seat, turn: _Turn | None, gang: Gang | None) -> str:
    """Why the seat is closed, as it reads after its worker's name."""
    worker = seat.worker
    if not seat.has_memory:
        wanted = needs.size(_declared(seat))
        if _declared(seat) > worker.free_bytes:
            return f"memory {needs.size(worker.free_bytes)} free beside other programs, not {wanted}"
        others = [other for other in worker.seats.values() if other.has_memory and _declared(other)]
        names = needs.some(dict.fromkeys(other.job.spec.name for other in others))
        return f"memory declared by {names or 'other jobs'} leaves no room for {wanted}"
    if gang is not None:
        return f"the gang {gang.job.spec.name} has the device"
    if turn is None or (_party(seat) is turn.owner and turn.began_s is not None):
        return ""
    if turn.owner is None or turn.owner is seat.job:
        return "other jobs are using the device"
    return f"{turn.owner.spec.name} has the device to itself"


def _set(seat: Seat, obstacle: str) -> bool:
    if obstacle and not seat.waits_for and seat.flights:
        seat.worker.send(Recall(seat.job.handle))
    seat.waits_for = obstacle
    # State that lives on the worker keeps its share there, and moves only if that beats the wait.
    stays = seat.job.spec.state is State.CARRIED and (seat.is_loaded or bool(seat.moves_in))
    before = seat.is_shut_out, seat.delay_s
    seat.is_shut_out = bool(obstacle) and not stays
    seat.delay_s = limits.TURN_S if obstacle and stays else 0.0
    return before != (seat.is_shut_out, seat.delay_s)


def note_reading(worker: Worker, reading: Reading, now_s: float) -> None:
    """What is in use on a device while no job is there belongs to other programs."""
    if reading.memory_total is None or reading.memory_used is None:
        return
    free = min(max(reading.memory_total - reading.memory_used, 0), worker.hardware.memory)
    is_empty = not any(seat.is_loaded for seat in worker.seats.values()) and not worker.cancelled
    if free > worker.free_bytes or (is_empty and (not worker.grains or now_s - worker.heard_s > _SETTLED_S)):
        worker.free_bytes = free


def why_closed(job: Job, seats: list[Seat]) -> tuple[str, WaitReason]:
    """Empty unless closed seats are all that keeps the job from running."""
    if job.gang is not None:
        return job.gang.waits_for
    closed = [seat for seat in seats if seat.waits_for]
    if not closed or job.round is None or not _has_grains_ready(job):
        return "", WaitReason.ROOM
    if len(closed) < len(seats) and (job.round.flight_count or not any(seat.queue for seat in closed)):
        return "", WaitReason.ROOM
    # Somebody else's exclusive job must not fail a job that is under way, or hide a worker from `on_each_worker`.
    is_paused = any(seat.has_memory and (seat.is_loaded or job.spec.only) for seat in closed)
    reasons = needs.by_reason((seat.worker.name, seat.waits_for) for seat in closed)
    return f"no worker is free for it ({reasons})", WaitReason.TURN if is_paused else WaitReason.ROOM
