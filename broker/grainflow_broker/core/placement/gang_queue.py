"""Which devices each gang gets, and when.

A gang takes its devices in one step, and only gangs that came earlier can make it wait, so gangs never deadlock.
It holds them first: other jobs get no more batches there, and it starts once their grains have ended.
"""

from __future__ import annotations

from collections.abc import Iterable

from grainflow_broker.core.placement import needs
from grainflow_broker.core.state.model import Assignment, Gang, Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import WaitReason

# Fractions of `limits.TURN_S`.
_CHOOSY = 0.1  # how long a gang waits for the devices that suit it best, before it takes any
_LEAST_OWED = 0.01

_WATCHED = 4  # further back in the queue, a gang is not looked at while no device is free

Devices = dict[object, list[Assignment]]  # the assignments of ordinary jobs on each


class _Waiter:
    """A gang that has not started."""

    def __init__(self, gang: Gang) -> None:
        self.gang = gang
        self.job = gang.job
        self.size = gang.spec.size
        self.speeds: dict[Worker, float] = {}
        self.chosen: list[Assignment] = []  # by rank, once their devices are free of other jobs' grains
        self.waits_for = "", WaitReason.ROOM
        self.holding_since_s: float | None = None
        self.patience_s = limits.TURN_S
        self.stragglers: set[object] = set()  # devices whose grains outlasted its patience

    def wait(self, reason: str, kind: WaitReason = WaitReason.ROOM) -> None:
        self.waits_for, self.chosen, self.holding_since_s = (reason, kind), [], None

    def room_in(self, assignments: Iterable[Assignment]) -> int:
        """How many ranks these workers could take."""
        return sum(1 for _ in assignments) if self.gang.spec.oversubscribe else len(_devices(assignments))


class GangQueue:
    def __init__(self, workers: dict[int, Worker]) -> None:
        self.gangs: dict[Gang, _Waiter] = {}  # in the order in which they came, which is that of their handles
        self.ready: list[Gang] = []  # to be started before any batch is dispatched
        self._workers = workers
        self._ended: list[Gang] = []
        self._owed_until_s: dict[object, float] = {}  # by device: other jobs waited through a gang there
        self._busy: set[object] = set()

    def add(self, gang: Gang) -> None:
        self.gangs[gang] = _Waiter(gang)

    def note_speeds(self, gang: Gang, speeds: dict[Worker, float]) -> None:
        self.gangs[gang].speeds = speeds

    def take_ready(self) -> list[tuple[Gang, list[Assignment]]]:
        """The gangs that can start, each with its workers by rank."""
        ready, self.ready = self.ready, []
        return [(gang, self.gangs[gang].chosen) for gang in ready]

    def remove(self, gang: Gang) -> None:
        del self.gangs[gang]
        if gang in self.ready:
            self.ready.remove(gang)
        if gang.started_s is not None:
            self._ended.append(gang)

    def line_up(self) -> set[Assignment]:
        """Returns the assignments that may have their declared memory. One waiting gang at a time collects it."""
        claiming = {assignment for gang in self.gangs for assignment in gang.ranks}
        for waiter in self._waiting():
            if waiter.job.declared_bytes and (fitting := self._fitting(waiter)):
                return claiming.union(fitting)
        return claiming

    def _waiting(self) -> list[_Waiter]:
        return [waiter for gang, waiter in self.gangs.items() if gang.started_s is None and gang.job.round is not None]

    def _fitting(self, waiter: _Waiter) -> list[Assignment]:
        """Ranks go in step, so they are all GPUs or all CPUs where that is possible."""
        job = waiter.job
        fitting = [
            assignment
            for worker, assignment in job.assignments.items()
            if worker.takes_work and job.declared_bytes <= worker.free_bytes
        ]
        for usable in [each for each in fitting if each.admission.exclusion is None], fitting:
            for is_gpu in True, False, None:
                alike = [each for each in usable if is_gpu in (None, each.worker.hardware.is_gpu)]
                if waiter.room_in(alike) >= waiter.size:
                    return alike
        waiter.wait(*self._why_too_large(waiter, fitting))
        return []

    def _why_too_large(self, waiter: _Waiter, fitting: list[Assignment]) -> tuple[str, WaitReason]:
        unit = "workers" if waiter.gang.spec.oversubscribe else "devices"
        reason = f"the cluster has {waiter.room_in(fitting)} of the {waiter.size} {unit} that its gang needs"
        if len(fitting) >= waiter.size:
            reason += f" (its {len(fitting)} workers share them, and oversubscribe=True lets ranks do so too)"
        fit = {assignment.worker for assignment in fitting}
        unfit = [
            (worker.name, ", and ".join(needs.unmet(waiter.job, worker)) or _why_too_full(worker))
            for worker in self._workers.values()
            if worker.takes_work and worker not in fit and needs.is_candidate(waiter.job, worker)
        ]
        return (f"{reason} ({needs.by_reason(unfit)})", WaitReason.NEEDS) if unfit else (reason, WaitReason.WORKERS)

    def review(self, devices: Devices, exclusive: set[object], now_s: float) -> dict[object, Gang]:
        """Call after `line_up`. `exclusive` jobs are at work on some devices. Returns which gang holds each."""
        owed = self._owed(devices, now_s)
        self._busy = {worker.device for worker in self._workers.values() if _is_busy(worker)}
        held = {assignment.worker.device: gang for gang in self.gangs for assignment in gang.ranks}
        promised: dict[object, Gang] = {}  # to gangs that are waiting
        self.ready = []
        for place, waiter in enumerate(self._waiting()):
            is_queued = waiter.waits_for[0] and waiter.waits_for[1] is WaitReason.ROOM
            if place >= _WATCHED and is_queued and len(held.keys() | promised.keys()) == len(devices):
                waiter.wait("gangs that came earlier have every device, or are waiting too")
            elif fitting := self._fitting(waiter):
                is_new = now_s - waiter.job.opened_s < limits.TURN_S
                self._serve(waiter, fitting, held, promised, owed | exclusive if is_new else owed, now_s)
        self._busy = set()
        return held

    def _serve(
        self,
        waiter: _Waiter,
        fitting: list[Assignment],
        held: dict[object, Gang],
        promised: dict[object, Gang],
        owed: set[object],
        now_s: float,
    ) -> None:
        """Give one gang what it can have, and add that to `held` and `promised`."""
        gang, taken = waiter.gang, promised | held
        admitted = [each for each in fitting if each.admission.has_memory]
        free = [each for each in admitted if each.worker.device not in taken]
        if waiter.room_in(free) >= waiter.size:
            held |= dict.fromkeys(self._gather(waiter, free, owed, now_s), gang)
            is_next = not waiter.chosen and not waiter.stragglers
        else:
            # Later gangs may pass it only while earlier ones keep it waiting anyway.
            in_reach = [each for each in admitted if held.get(each.worker.device, gang).job.handle >= gang.job.handle]
            is_next = waiter.room_in(in_reach) >= waiter.size
            waiter.wait(_why_taken(gang, fitting, taken))
        if waiter.chosen:
            self.ready.append(gang)
        for device in _devices(admitted) if is_next else ():
            promised.setdefault(device, gang)

    def _owed(self, devices: Devices, now_s: float) -> set[object]:
        """Jobs that waited through a gang get the device for as long again, up to a turn, if they use it."""
        for gang in self._ended:
            lasted_s = min(max(now_s - (gang.started_s or 0.0), _LEAST_OWED * limits.TURN_S), limits.TURN_S)
            for device in _devices(gang.ranks):
                if any(each.admission.asked_s is not None for each in devices.get(device, ())):
                    self._owed_until_s[device] = now_s + lasted_s
        self._ended = []
        self._owed_until_s = {device: until_s for device, until_s in self._owed_until_s.items() if until_s > now_s}
        return {
            device
            for device in self._owed_until_s
            for each in devices.get(device, ())
            if each.admission.asked_s is not None
            or each.share.sent
            or now_s - each.timing.anchor_s < limits.IDLE_TURN_S
        }

    def _gather(self, waiter: _Waiter, free: list[Assignment], owed: set[object], now_s: float) -> set[object]:
        """Returns the devices to hold, and chooses the gang's ranks if it can start."""
        size, busy = waiter.size, self._busy
        kept, waiter.chosen = waiter.chosen, []
        waiter.waits_for = "", WaitReason.ROOM
        waiter.stragglers &= busy & _devices(free)
        if waiter.room_in(each for each in free if each.worker.device not in waiter.stragglers) < size:
            waiter.waits_for = _why_busy(free, waiter.stragglers), WaitReason.ROOM
            return waiter.stragglers
        waiter.stragglers = set()
        candidates = [each for each in free if each.worker.device not in owed]
        if waiter.room_in(candidates) < size:
            waiter.wait(_why_busy(free, owed))
            return set()
        if waiter.holding_since_s is None:
            waiter.holding_since_s = now_s
        waited_s = now_s - waiter.holding_since_s
        idle = [each for each in candidates if each.worker.device not in busy]
        if kept and set(kept) <= set(idle):  # the gang's program is on its way to these
            chosen = kept
        elif waited_s < _CHOOSY * limits.TURN_S:
            chosen = _choose(waiter, candidates, busy)
        elif waiter.room_in(idle) >= size:
            chosen = _choose(waiter, idle, busy)
        else:
            waiter.waits_for = _why_busy(free, busy), WaitReason.ROOM
            if waited_s < waiter.patience_s:
                return _devices(candidates)
            # Idle devices go back to work until the long grains have ended. The next try waits twice as long.
            waiter.stragglers, waiter.holding_since_s = _devices(candidates) & busy, None
            waiter.patience_s *= 2
            return waiter.stragglers
        if busy.isdisjoint(_devices(chosen)):
            waiter.chosen = chosen
        return _devices(chosen)


def _devices(assignments: Iterable[Assignment]) -> set[object]:
    return {assignment.worker.device for assignment in assignments}


def _is_busy(worker: Worker) -> bool:
    is_receiving = any(each.is_receiving_state for each in worker.assignments.values())
    return worker.is_busy or is_receiving


def _rank_order(assignment: Assignment) -> tuple[str, int, int, str]:
    worker = assignment.worker
    return worker.hello.host, worker.hello.supervisor, len(worker.name), worker.name


def _choose(waiter: _Waiter, candidates: list[Assignment], busy: set[object]) -> list[Assignment]:
    """The gang's workers, by rank: on as few hosts as will do, and among equals the idle, and then the fast."""

    def drawback(group: list[Assignment]) -> tuple[int, float]:
        speed = sum(waiter.speeds.get(each.worker, 0.0) for each in group)
        return sum(each.worker.device in busy for each in group), -speed

    chosen: list[Assignment] = []
    candidates = sorted(candidates, key=lambda each: (drawback([each]), _rank_order(each)))
    while len(chosen) < waiter.size:  # a card gets a second rank only once every card has one
        hosts: dict[str, list[Assignment]] = {}
        seen: set[object] = set()
        for each in candidates:
            if each.worker.device not in seen:
                seen.add(each.worker.device)
                hosts.setdefault(each.worker.hello.host, []).append(each)
        offers = sorted(hosts.values(), key=lambda own: (len(own), -drawback(own)[0], -drawback(own)[1]))
        while offers and len(offers[-1]) < waiter.size - len(chosen):
            chosen += offers.pop()
        if offers:
            lacking = waiter.size - len(chosen)
            enough = (own[:lacking] for own in offers if len(own) >= lacking)
            chosen += min(enough, key=drawback)  # a tie goes to the smallest host, which leaves the large ones whole
        used = set(chosen)
        candidates = [each for each in candidates if each not in used]
    return sorted(chosen, key=_rank_order)


def _why_too_full(worker: Worker) -> str:
    return f"memory {needs.size(worker.free_bytes)} free beside other programs"


def _why_taken(gang: Gang, fitting: list[Assignment], taken: dict[object, Gang]) -> str:
    reasons = []
    for each in fitting:
        if (other := taken.get(each.worker.device)) is not None:
            verb = "is next in line" if other.started_s is None else "has the device"
            reasons.append((each.worker.name, f"the gang {other.job.spec.name} {verb}"))
        elif not each.admission.has_memory:
            reasons.append((each.worker.name, "memory declared by other jobs leaves no room"))
    return f"fewer than {gang.spec.size} devices are free for its gang ({needs.by_reason(reasons)})"


def _why_busy(assignments: list[Assignment], busy: set[object]) -> str:
    names = needs.some(sorted(each.worker.name for each in assignments if each.worker.device in busy))
    return f"other jobs are at work on devices that its gang needs ({names})"
