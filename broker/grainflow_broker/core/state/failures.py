"""Which grains have failed in a round and where, and which workers are set aside for it."""

from __future__ import annotations

from typing import NamedTuple

from grainflow_protocol.wire.messages import Cause, JobSpec
from grainflow_protocol.wire.spans import Spans

# One death may be the OOM killer's choice, or a person's. The same grain at three is no accident.
DEATHS = 3
_STRIKES = 3
QUARANTINE_S = 300.0


class Failures:
    """The failures of one round."""

    def __init__(self, retries: int) -> None:
        self.retrying = Spans()  # have failed before, so each travels in a batch of its own
        self.suspects = Spans()  # were running when a worker died, so they run one at a time
        self.count = 0  # of the grains that gave the client an error
        self.is_spoiled = False  # the round has failed as a whole
        self._retries = retries
        self._causes: dict[int, list[Cause]] = {}
        self._failed_on: dict[int, set[str]] = {}  # the workers' names
        self._too_small: dict[int, int] = {}  # the largest device memory that a grain ran out of
        self._setup_deaths = 0

    def failed(self, index: int, worker: str, cause: Cause) -> bool:
        """Returns whether to try the grain again. A death may not be its doing, so deaths use up no retries."""
        self.retrying.add(index, index + 1)
        self._failed_on.setdefault(index, set()).add(worker)
        causes = self._causes.setdefault(index, [])
        causes.append(cause)
        deaths = causes.count(Cause.LOST)
        return deaths < max(self._retries + 1, DEATHS) and len(causes) - deaths <= self._retries

    def ran_out_of_memory(self, index: int, memory: int) -> None:
        self._too_small[index] = memory
        self.retrying.add(index, index + 1)

    def suspect(self, start: int, stop: int) -> None:
        self.suspects.add(start, stop)

    def setup_died(self, workers: int) -> bool:
        """Returns whether to go on trying."""
        self._setup_deaths += 1
        return self._setup_deaths < DEATHS * workers

    def passed(self, index: int) -> set[str]:
        """The grain has now run. Returns the workers that failed it for a cause other than their size."""
        return set() if index in self._too_small else self._failed_on.pop(index, set())

    def give_up(self, index: int, *, was_reported: bool) -> None:
        self._failed_on.pop(index, None)
        self._causes.pop(index, None)
        self.count += was_reported

    def spoil(self) -> None:
        self.is_spoiled = True

    def is_worth_trying(self, index: int, worker: str, memory: int) -> bool:
        """Whether a failed grain might pass on this worker."""
        if index in self._too_small:
            return memory > self._too_small[index]
        return worker not in self._failed_on.get(index, ())

    def batch_stop(self, start: int, stop: int) -> int:
        """Cut a batch, so that a grain that has failed travels alone, and suspects travel apart from the rest."""
        if start in self.retrying:
            return start + 1
        if retrying := self.retrying.within(start, stop):
            stop = retrying[0][0]
        same = self.suspects.within(start, stop) if start in self.suspects else self.suspects.gaps(start, stop)
        return same[0][1]


class Verdict(NamedTuple):
    reason: str
    function: str | None  # None: for every job
    until_s: float


class Quarantine:
    """Sets aside a worker that keeps failing grains that others then pass. It goes by name, to outlast a restart."""

    def __init__(self) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self._streaks: dict[str, tuple[int, str | None]] = {}  # strikes since its last success, and how it died

    def failed(self, name: str, death: str | None) -> None:
        self._streaks[name] = self._streaks.get(name, (0, None))[0], death

    def succeeded(self, name: str) -> None:
        if self._streaks:
            self._streaks.pop(name, None)

    def passed_elsewhere(self, name: str, spec: JobSpec, now_s: float) -> bool:
        """Returns whether that sets the worker aside."""
        if name not in self._streaks:
            return False
        strikes, death = self._streaks[name]
        self._streaks[name] = strikes + 1, death
        if strikes + 1 < _STRIKES:
            return False
        del self._streaks[name]
        reason = f"it failed {_STRIKES} grains of {spec.name} in a row that other workers then passed"
        # An exception may only mean that this host lacks something which this function needs.
        function = None if death else spec.function
        self.verdicts[name] = Verdict(f"{reason} ({death})" if death else reason, function, now_s + QUARANTINE_S)
        return True

    def excludes(self, name: str, spec: JobSpec) -> bool:
        verdict = self.verdicts.get(name)
        return verdict is not None and verdict.function in (None, spec.function)

    def expire(self, now_s: float) -> bool:
        """Returns whether any worker has come back."""
        expired = [name for name, verdict in self.verdicts.items() if verdict.until_s <= now_s]
        for name in expired:
            del self.verdicts[name]
        return bool(expired)
