"""How each worker fares with a function, compared with the others. It goes by name, to outlast a restart.

A worker becomes a suspect after a streak of failures that is unusual among the others. While some other worker can
take its place, it then gets only a trial grain now and then. If its trials fail while the others pass, it is set aside.
Either way, one grain that passes clears it.
"""

from __future__ import annotations

import math
from collections import OrderedDict

from grainflow_protocol.wire import limits

_SHORTEST_STREAK = 3
_UNUSUAL = 0.002  # the chance of a streak that makes a suspect
_RECENT_GRAINS = 100
_LEAST_TRIALS = 3  # they come from other ranges, so they tell a bad worker from a stretch of bad items
_BEYOND_CHANCE = 1e-8  # a long job has many streaks, so one must be this unlikely to set a worker aside
_FIRST_BEYOND_CHANCE = 1e-5  # but a worker starts with only one
_FIRST_TRIAL_S = 2.0
_RAREST_TRIAL_S = 30.0
_SHOWN_S = 300.0  # after its last failure, in case the function never runs again
_MOST_WORKERS = 4096


class Record:
    """All workers' tries of one function."""

    def __init__(self, name: str) -> None:
        self.name = name  # of the function
        self.passes = 0
        self.recovered = 0  # failures whose workers have passed a grain since
        self.workers: dict[str, Health] = {}  # oldest first
        self.suspects = 0

    def of(self, name: str) -> Health:
        if (health := self.workers.get(name)) is None:
            health = self.workers[name] = Health(self)
            if len(self.workers) > _MOST_WORKERS:
                del self.workers[next(iter(self.workers))]
        return health


class Health:
    """One worker's tries of one function."""

    def __init__(self, record: Record) -> None:
        self.has_passed = False
        self.streak = 0  # grains that have failed since the last one passed
        self.limit = _SHORTEST_STREAK
        self.is_suspect = self.is_set_aside = False
        self.trials = 0  # in this streak
        self.error = ""
        self.failed_s = 0.0
        self._record = record
        self._recent_passes = self._recent_failures = 0.0  # the running streak is not in these
        self._before_streak = 0, 0  # the record's passes and recovered failures
        self._trial_after_passes, self._trial_at_s, self._trial_gap_s = 0, 0.0, _FIRST_TRIAL_S

    def passed(self, grains: int) -> None:
        self.has_passed = True
        self._record.passes += grains
        self._recent_passes += grains
        if self.streak:
            self._record.recovered += self.streak
            self._record.suspects -= self.is_suspect
            self._recent_failures += 0 if self.is_set_aside else self.streak
            self.streak, self.trials, self.is_suspect, self.is_set_aside = 0, 0, False, False
        if (recent := self._recent_passes + self._recent_failures) > _RECENT_GRAINS:
            self._recent_passes *= _RECENT_GRAINS / recent
            self._recent_failures *= _RECENT_GRAINS / recent

    def failed(self, error: str, others: list[Health], now_s: float) -> None:
        if not self.streak:
            self._before_streak = self._record.passes, self._record.recovered
            self._trial_after_passes, self._trial_gap_s = 0, _FIRST_TRIAL_S
        self.streak += 1
        self.error, self.failed_s = error, now_s
        if self.is_set_aside:
            return
        failures = sum(other._recent_failures for other in others)
        rate = min(failures / (failures + sum(other._recent_passes for other in others) + 1), 0.99)
        self.limit = max(_SHORTEST_STREAK, math.ceil(math.log(_UNUSUAL, rate)) if rate else 0)
        self._record.suspects += (self.streak >= self.limit) - self.is_suspect
        self.is_suspect = self.streak >= self.limit
        if self.is_suspect and self.trials >= _LEAST_TRIALS and self.passes_elsewhere >= _LEAST_TRIALS:
            self.is_set_aside = self.chance(others) < (_BEYOND_CHANCE if self.has_passed else _FIRST_BEYOND_CHANCE)
            if self.is_set_aside:  # its trials now cost no grain its try, so they need not be rare
                self._trial_gap_s, self._trial_at_s = _FIRST_TRIAL_S / 2, now_s + _FIRST_TRIAL_S / 2

    @property
    def passes_elsewhere(self) -> int:
        """The grains that others have passed since its streak began."""
        return self._record.passes - self._before_streak[0]

    def failures_elsewhere(self, others: list[Health]) -> int:
        """The same for failures, less those of other workers that seem to be broken too."""
        running = sum(other.streak for other in others if other.trials < _LEAST_TRIALS - 1)
        return self._record.recovered - self._before_streak[1] + running

    def chance(self, others: list[Health]) -> float:
        """How likely its streak would be if it were like the others meanwhile, by Laplace's rule of succession."""
        failures, passes = self.failures_elsewhere(others), self.passes_elsewhere
        return math.prod((failures + 1 + n) / (failures + passes + 2 + n) for n in range(min(self.streak, 100)))

    def describe_streak(self) -> str:
        counts = f"failed {self.streak} grains of {self._record.name} in a row, and other workers then passed"
        return f"{counts} {self.passes_elsewhere} ({self.error})"

    def is_due_for_trial(self, now_s: float) -> bool:
        return self._record.passes >= self._trial_after_passes or now_s >= self._trial_at_s

    def start_trial(self, now_s: float) -> None:
        """Trials grow rarer by the others' grains, and by the clock in case those are long."""
        self.trials += 1
        self._trial_after_passes = self._record.passes + 4 ** min(self.trials, 30)
        self._trial_at_s = now_s + self._trial_gap_s
        self._trial_gap_s = min(2 * self._trial_gap_s, _RAREST_TRIAL_S) if self.is_set_aside else 4 * self._trial_gap_s


class Records:
    def __init__(self) -> None:
        self._by_function: OrderedDict[str, Record] = OrderedDict()  # least recently used first
        self._set_aside: dict[str, Health] = {}  # by the worker's name, its latest verdict

    def of(self, function: str, name: str) -> Record:
        if (record := self._by_function.get(function)) is None:
            record = self._by_function[function] = Record(name)
            if len(self._by_function) > limits.REMEMBERED_FUNCTIONS:
                self._by_function.popitem(last=False)
        self._by_function.move_to_end(function)
        return record

    def note_set_aside(self, worker: str, health: Health) -> None:
        self._set_aside[worker] = health

    def set_aside(self, worker: str, now_s: float) -> Health | None:
        """The health for which the worker was last set aside, if that still holds and is recent."""
        health = self._set_aside.get(worker)
        return health if health and health.is_set_aside and now_s - health.failed_s < _SHOWN_S else None
