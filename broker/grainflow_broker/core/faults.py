"""Who is to blame when a grain fails or a worker dies, and where the grain is tried next."""

from __future__ import annotations

from typing import NamedTuple

from grainflow_broker.core.jobs import Job, Round, Seat
from grainflow_protocol.wire.messages import Cause

# One death may be the OOM killer's choice, or a person's. The same grain at three is no accident.
DEATHS = 3
_STRIKES = 3
BENCH_S = 300.0


def batch_stop(round: Round, start: int, stop: int) -> int:
    """A grain that has failed travels alone, and suspects travel apart from the rest."""
    if start in round.troubled:
        return start + 1
    if troubled := round.troubled.within(start, stop):
        stop = troubled[0][0]
    same = round.suspects.within(start, stop) if start in round.suspects else round.suspects.gaps(start, stop)
    return same[0][1]


def deserves_another_try(job: Job, round: Round, index: int, worker_name: str, cause: Cause) -> bool:
    """Note a failure. Deaths are counted apart, since one that was not the grain's doing must not use up a retry."""
    round.troubled.add(index, index + 1)
    round.failed_on.setdefault(index, set()).add(worker_name)
    causes = round.failures.setdefault(index, [])
    causes.append(cause)
    deaths = causes.count(Cause.LOST)
    return deaths < max(job.spec.retries + 1, DEATHS) and len(causes) - deaths <= job.spec.retries


def is_fit(seat: Seat, round: Round, index: int) -> bool:
    if index in round.too_small:
        return seat.worker.hardware.memory > round.too_small[index]
    return seat.worker.name not in round.failed_on.get(index, ())


def fit_seats(job: Job, round: Round, index: int) -> list[Seat]:
    return [seat for seat in job.working_seats() if is_fit(seat, round, index)]


def better_seat(seat: Seat, round: Round, index: int) -> Seat | None:
    """Another seat to try a failed grain on, if it has already failed on this one."""
    if is_fit(seat, round, index) or (seat.job.is_pinned and seat.job.homes.owner(index) is seat):
        return None
    return min(fit_seats(seat.job, round, index), key=lambda other: len(other.queue), default=None)


class Verdict(NamedTuple):
    reason: str
    function: str | None  # None: for every job
    until_s: float


class Bench:
    """Sets aside a device that keeps failing grains that others then pass. By name, so a restart is no escape."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._streaks: dict[str, tuple[int, str | None]] = {}  # strikes since its last success, and how it died

    def failed(self, name: str, death: str | None) -> None:
        self._streaks[name] = self._streaks.get(name, (0, None))[0], death

    def succeeded(self, name: str) -> None:
        if self._streaks:
            self._streaks.pop(name, None)

    def passed_elsewhere(self, name: str, job: Job, now_s: float) -> bool:
        """Returns whether that sets it aside."""
        if name not in self._streaks:
            return False
        strikes, death = self._streaks[name]
        self._streaks[name] = strikes + 1, death
        if strikes + 1 < _STRIKES:
            return False
        del self._streaks[name]
        reason = f"it failed {_STRIKES} grains of {job.spec.name} in a row that other workers then passed"
        # An exception may only mean that this host lacks something which this function needs.
        function = None if death else job.spec.function
        self.verdicts[name] = Verdict(f"{reason} ({death})" if death else reason, function, now_s + BENCH_S)
        return True

    def excludes(self, name: str, job: Job) -> bool:
        verdict = self.verdicts.get(name)
        return verdict is not None and verdict.function in (None, job.spec.function)

    def expire(self, now_s: float) -> bool:
        expired = [name for name, verdict in self.verdicts.items() if verdict.until_s <= now_s]
        for name in expired:
            del self.verdicts[name]
        return bool(expired)
