"""Which devices each gang gets, and when.

A gang takes its devices in one step, and only gangs that came earlier can make it wait, so gangs never deadlock.
It holds them first: other jobs are dealt nothing more there, and it starts once their grains have ended.
"""

from __future__ import annotations

from collections.abc import Iterable

from grainflow_broker.core import needs
from grainflow_broker.core.jobs import Job, Seat
from grainflow_broker.core.peers import Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import GangSpec, WaitReason

# Fractions of `limits.TURN_S`.
_CHOOSY = 0.1  # how long a gang waits for the devices that suit it best, before it takes any
_LEAST_OWED = 0.01

_WATCHED = 4  # further back in the queue, a gang is not looked at while no device is free

Devices = dict[object, list[Seat]]  # the seats of ordinary jobs on each


class Gang:
    def __init__(self, job: Job, spec: GangSpec) -> None:
        self.job = job
        self.spec = spec
        self.memory = job.spec.requirements.memory if job.spec.requirements else 0
        self.speeds: dict[Worker, float] = {}
        self.ranks: list[Seat] = []  # chosen, and free of other jobs' grains
        self.started_s: float | None = None
        self.cards: dict[int, bytes] = {}
        self.relayed_bytes: list[int] = []  # by sender: what has not yet reached another rank's worker

        self.waits_for = "", WaitReason.ROOM
        self.holding_since_s: float | None = None
        self.patience_s = limits.TURN_S
        self.stragglers: set[object] = set()  # devices whose grains outlasted its patience

    def wait(self, reason: str, wait_reason: WaitReason = WaitReason.ROOM) -> None:
        self.waits_for, self.ranks, self.holding_since_s = (reason, wait_reason), [], None

    def room_in(self, seats: Iterable[Seat]) -> int:
        return sum(1 for _ in seats) if self.spec.oversubscribe else len(_devices(seats))


class Gathering:
    def __init__(self, workers: dict[int, Worker]) -> None:
        self.gangs: dict[Gang, None] = {}  # in the order in which they came, which is that of their handles
        self.ready: list[Gang] = []  # to be started before anything is dealt
        self._workers = workers
        self._ended: list[Gang] = []
        self._owed_until_s: dict[object, float] = {}  # by device: other jobs waited through a gang there
        self._busy: set[object] = set()

    def remove(self, gang: Gang) -> None:
        del self.gangs[gang]
        if gang in self.ready:
            self.ready.remove(gang)
        if gang.started_s is not None:
            self._ended.append(gang)
            for seat in gang.ranks:
                seat.worker.gang = None

    def line_up(self) -> set[Seat]:
        """Returns the seats that may have their declared memory. One waiting gang at a time collects it."""
        claiming = {seat for gang in self.gangs if gang.started_s is not None for seat in gang.ranks}
        for gang in self._waiting():
            if gang.memory and (seats := self._fitting_seats(gang)):
                return claiming.union(seats)
        return claiming

    def _waiting(self) -> list[Gang]:
        return [gang for gang in self.gangs if gang.started_s is None and gang.job.round is not None]

    def _fitting_seats(self, gang: Gang) -> list[Seat]:
        """Ranks go in step, so they are all GPUs or all CPUs where that is possible."""
        seats = [s for worker, s in gang.job.seats.items() if worker.takes_work and gang.memory <= worker.free_bytes]
        for usable in [seat for seat in seats if not seat.is_benched], seats:
            for kinds in ("cuda",), ("cpu",), ():
                alike = [seat for seat in usable if not kinds or seat.worker.hardware.kind in kinds]
                if gang.room_in(alike) >= gang.spec.size:
                    return alike
        gang.wait(*self._why_too_large(gang, seats))
        return []

    def _why_too_large(self, gang: Gang, seats: list[Seat]) -> tuple[str, WaitReason]:
        job, size = gang.job, gang.spec.size
        unit = "workers" if gang.spec.oversubscribe else "devices"
        reason = f"the cluster has {gang.room_in(seats)} of the {size} {unit} that its gang needs"
        if len(seats) >= size:
            reason += f" (its {len(seats)} workers share them, and oversubscribe=True lets ranks do so too)"
        fitting = {seat.worker for seat in seats}
        unfit = [worker for worker in self._workers.values() if worker.takes_work and worker not in fitting]
        if not unfit:
            return reason, WaitReason.WORKERS
        return (
            f"{reason} ({needs.by_reason((worker.name, _why_unfit(job, worker)) for worker in unfit)})",
            WaitReason.NEEDS,
        )

    def review(self, devices: Devices, exclusive: set[object], now_s: float) -> dict[object, Gang]:
        """Call after `line_up`. `exclusive` jobs are at work on some devices. Returns which gang holds each."""
        owed = self._owed(devices, now_s)
        self._busy = {worker.device for worker in self._workers.values() if _is_busy(worker)}
        started = [gang for gang in self.gangs if gang.started_s is not None]
        held = {seat.worker.device: gang for gang in started for seat in gang.ranks}
        promised: dict[object, Gang] = {}  # to gangs that are waiting
        self.ready = []
        for place, gang in enumerate(self._waiting()):
            is_queued = gang.waits_for[0] and gang.waits_for[1] is WaitReason.ROOM
            if place >= _WATCHED and is_queued and len(held.keys() | promised.keys()) == len(devices):
                gang.wait("gangs that came earlier have every device, or are waiting too")
            elif fitting := self._fitting_seats(gang):
                is_new = now_s - gang.job.opened_s < limits.TURN_S
                self._serve(gang, fitting, held, promised, owed | exclusive if is_new else owed, now_s)
        self._busy = set()
        return held

    def _serve(
        self,
        gang: Gang,
        fitting: list[Seat],
        held: dict[object, Gang],
        promised: dict[object, Gang],
        owed: set[object],
        now_s: float,
    ) -> None:
        seats, taken = [seat for seat in fitting if seat.has_memory], promised | held
        free = [seat for seat in seats if seat.worker.device not in taken]
        if gang.room_in(free) >= gang.spec.size:
            held |= dict.fromkeys(self._gather(gang, free, owed, now_s), gang)
            is_next = not gang.ranks and not gang.stragglers
        else:
            # Later gangs may pass it only while earlier ones keep it waiting anyway.
            in_reach = [seat for seat in seats if held.get(seat.worker.device, gang).job.handle >= gang.job.handle]
            is_next = gang.room_in(in_reach) >= gang.spec.size
            gang.wait(_why_taken(gang, fitting, taken))
        if gang.ranks:
            self.ready.append(gang)
        for device in _devices(seats) if is_next else ():
            promised.setdefault(device, gang)

    def _owed(self, devices: Devices, now_s: float) -> set[object]:
        """Jobs that waited through a gang get the device for as long again, up to a turn, if they use it."""
        for gang in self._ended:
            lasted_s = min(max(now_s - (gang.started_s or 0.0), _LEAST_OWED * limits.TURN_S), limits.TURN_S)
            for device in _devices(gang.ranks):
                if any(seat.asked_s is not None for seat in devices.get(device, ())):
                    self._owed_until_s[device] = now_s + lasted_s
        self._ended = []
        self._owed_until_s = {device: until_s for device, until_s in self._owed_until_s.items() if until_s > now_s}
        return {
            device
            for device in self._owed_until_s
            for seat in devices.get(device, ())
            if seat.asked_s is not None or seat.flights or now_s - seat.anchor_s < limits.IDLE_TURN_S
        }

    def _gather(self, gang: Gang, free: list[Seat], owed: set[object], now_s: float) -> set[object]:
        """Returns the devices to hold, and sets the gang's ranks if it can start."""
        size, busy = gang.spec.size, self._busy
        kept, gang.ranks = gang.ranks, []
        gang.waits_for = "", WaitReason.ROOM
        gang.stragglers &= busy & _devices(free)
        if gang.room_in(seat for seat in free if seat.worker.device not in gang.stragglers) < size:
            gang.waits_for = _why_busy(free, gang.stragglers), WaitReason.ROOM
            return gang.stragglers
        gang.stragglers = set()
        seats = [seat for seat in free if seat.worker.device not in owed]
        if gang.room_in(seats) < size:
            gang.wait(_why_busy(free, owed))
            return set()
        if gang.holding_since_s is None:
            gang.holding_since_s = now_s
        waited_s = now_s - gang.holding_since_s
        idle = [seat for seat in seats if seat.worker.device not in busy]
        if kept and set(kept) <= set(idle):  # its program is on the way
            chosen = kept
        elif waited_s < _CHOOSY * limits.TURN_S:
            chosen = _choose(gang, seats, busy)
        elif gang.room_in(idle) >= size:
            chosen = _choose(gang, idle, busy)
        else:
            gang.waits_for = _why_busy(free, busy), WaitReason.ROOM
            if waited_s < gang.patience_s:
                return _devices(seats)
            # Idle devices go back to work until the long grains have ended. The next try waits twice as long.
            gang.stragglers, gang.holding_since_s = _devices(seats) & busy, None
            gang.patience_s *= 2
            return gang.stragglers
        if busy.isdisjoint(_devices(chosen)):
            gang.ranks = chosen
        return _devices(chosen)


def _devices(seats: Iterable[Seat]) -> set[object]:
    return {seat.worker.device for seat in seats}


def _is_busy(worker: Worker) -> bool:
    return bool(worker.flight_count or worker.cancelled) or any(seat.moves_in for seat in worker.seats.values())


def _place(seat: Seat) -> tuple[str, int, int, str]:
    worker = seat.worker
    return worker.hello.host, worker.hello.supervisor, len(worker.name), worker.name


def _choose(gang: Gang, seats: list[Seat], busy: set[object]) -> list[Seat]:
    """By rank. As few hosts as will do; among equals the idle, and then the fast."""

    def drawback(seats: list[Seat]) -> tuple[int, float]:
        return sum(s.worker.device in busy for s in seats), -sum(gang.speeds.get(s.worker, 0.0) for s in seats)

    chosen: list[Seat] = []
    seats = sorted(seats, key=lambda seat: (drawback([seat]), _place(seat)))
    while len(chosen) < gang.spec.size:  # a card gets a second rank only once every card has one
        hosts: dict[str, list[Seat]] = {}
        seen: set[object] = set()
        for seat in seats:
            if seat.worker.device not in seen:
                seen.add(seat.worker.device)
                hosts.setdefault(seat.worker.hello.host, []).append(seat)
        offers = sorted(hosts.values(), key=lambda own: (len(own), -drawback(own)[0], -drawback(own)[1]))
        while offers and len(offers[-1]) < gang.spec.size - len(chosen):
            chosen += offers.pop()
        if offers:
            lacking = gang.spec.size - len(chosen)
            enough = (own[:lacking] for own in offers if len(own) >= lacking)
            chosen += min(enough, key=drawback)  # on a tie the smallest host, which leaves the large ones whole
        used = set(chosen)
        seats = [seat for seat in seats if seat not in used]
    return sorted(chosen, key=_place)


def _why_unfit(job: Job, worker: Worker) -> str:
    requirements, python = job.spec.requirements, job.client.hello.python
    failed = needs.unmet(requirements, worker.hardware) if requirements else []
    if worker.hello.python != python:
        failed.append(f"Python {worker.hello.python}, not {python}")
    return ", and ".join(failed) or f"memory {needs.size(worker.free_bytes)} free beside other programs"


def _why_taken(gang: Gang, seats: list[Seat], taken: dict[object, Gang]) -> str:
    reasons = []
    for seat in seats:
        if (other := taken.get(seat.worker.device)) is not None:
            verb = "is next in line" if other.started_s is None else "has the device"
            reasons.append((seat.worker.name, f"the gang {other.job.spec.name} {verb}"))
        elif not seat.has_memory:
            reasons.append((seat.worker.name, "memory declared by other jobs leaves no room"))
    return f"fewer than {gang.spec.size} devices are free for its gang ({needs.by_reason(reasons)})"


def _why_busy(seats: list[Seat], busy: set[object]) -> str:
    names = needs.some(sorted(seat.worker.name for seat in seats if seat.worker.device in busy))
    return f"other jobs are at work on devices that its gang needs ({names})"
