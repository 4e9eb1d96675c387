"""How fast each worker runs each function."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from statistics import median

from grainflow_protocol.wire import limits

# A new timing outweighs the old ones once it covers both this many grains and this much time.
_MEMORY_GRAINS = 8
_MEMORY_S = 0.02
_SHORTEST_S = 1e-9
_FAR_FASTER = 20
_STEADY = math.log(1.2)
_FIRST_PATIENCE = 8  # rounds between two trials
_PROMPT_TRIALS = 3  # a cold worker may meet new kernels in each of its first few grains
_LONGEST_COLD_S = 30.0


class Pace:
    """Busy seconds per unit of work, where a grain of average cost is one unit."""

    def __init__(self) -> None:
        self.seconds = 0.0  # 0 until something is known
        self.grains = 0  # the evidence behind it
        self.is_steady = False  # its latest timing in this job was as expected
        self.rounds: list[float] = []  # the paces of its last few rounds
        self.skipped = 0  # rounds since it last ran a grain
        self.trials = 0  # since it last had more than a trial
        self.patience = _FIRST_PATIENCE
        self.group = 0  # how many grains the worker wants for one call, where it tunes that
        self._samples = 0  # in this job
        self._busy_s = 0.0

    @property
    def is_trusted(self) -> bool:
        """One grain proves nothing: it may have compiled a kernel, or have been an expensive one."""
        return self.grains > 1

    @property
    def is_measured(self) -> bool:
        return self._samples > 0

    def observe(self, work: float, grains: int, seconds: float) -> bool:
        """Returns whether this shows that the timing before it was a warm-up."""
        sample = max(seconds / work, _SHORTEST_S)
        surprise = abs(math.log(sample / self.seconds)) if self.seconds else math.inf
        self._samples += 1
        self.is_steady = surprise < _STEADY
        warmed_up = self._samples > 1 and sample * (2 if self._samples == 2 else _FAR_FASTER) < self.seconds
        warmed_up &= self._samples <= _PROMPT_TRIALS + 2
        if self._samples == 1 or warmed_up:
            # What an earlier job measured was for other items, so it counts only where it is borne out.
            self.grains = grains + (self.grains if surprise < math.log(2) else int(warmed_up))
            self.seconds, self._busy_s = sample, seconds
            return warmed_up
        covered_s = max(seconds, work * self.seconds)
        weight = min(
            grains / (grains + min(self.grains, _MEMORY_GRAINS)),
            covered_s / (covered_s + min(self._busy_s, _MEMORY_S)),
        )
        self.seconds += weight * (sample - self.seconds)
        self.grains += grains
        self._busy_s += seconds
        return False

    @property
    def _may_be_cold(self) -> bool:
        return not self.is_trusted or (self.trials < _PROMPT_TRIALS and self.seconds < _LONGEST_COLD_S)

    def is_due_for_trial(self, rounds_missed: float) -> bool:
        return self._may_be_cold or rounds_missed >= self.patience

    def start_trial(self, *, back_off: bool) -> None:
        """Let the next timing replace all that is known. With `back_off`, the wait for another trial doubles."""
        if back_off and not self._may_be_cold:
            self.patience *= 2
        self.trials += 1
        self._samples = self.skipped = 0
        self.rounds = []

    def end_round(self, timings: int) -> None:
        self.skipped = 0 if timings else self.skipped + 1
        if timings > 1 and self._samples > 1:
            self.trials, self.patience = 0, _FIRST_PATIENCE

    def settle(self, seconds: float, *, changed: bool) -> None:
        """Take a whole round's pace. One odd round does not move the estimate, unless the worker has `changed`."""
        self.rounds = [seconds] if changed else [*self.rounds[-2:], seconds]
        self.seconds = max(median(self.rounds), _SHORTEST_S)

    def note_group(self, group: int) -> None:
        self.group = group

    def scale(self, factor: float) -> None:
        self.seconds *= factor
        self.rounds = [seconds * factor for seconds in self.rounds]

    def inherited(self) -> Pace:
        pace = Pace()
        pace.seconds, pace.grains, pace.group = self.seconds, self.grains, self.group
        pace.skipped, pace.trials, pace.patience = self.skipped, self.trials, self.patience
        return pace


class PaceMemory:
    """What earlier jobs learned, by function and worker name."""

    def __init__(self) -> None:
        self._functions: OrderedDict[str, dict[str, Pace]] = OrderedDict()

    def recall(self, function: str, worker: str) -> Pace:
        pace = self._functions.get(function, {}).get(worker)
        return Pace() if pace is None else pace.inherited()

    def latest_first(self) -> Iterator[dict[str, Pace]]:
        return reversed(self._functions.values())

    def remember(self, function: str, paces: dict[str, Pace]) -> None:
        known = self._functions.setdefault(function, {})
        self._functions.move_to_end(function)
        if len(self._functions) > limits.REMEMBERED_FUNCTIONS:
            self._functions.popitem(last=False)
        measured = {name: pace for name, pace in paces.items() if pace.is_measured}
        if len(measured) < len(known):
            # This job's grains may cost more than the last one's: keep the idle workers in proportion.
            ratios = [pace.seconds / known[name].seconds for name, pace in measured.items() if name in known]
            for name, pace in list(known.items()):
                if name in measured:
                    continue
                if ratios and (name in paces or len(known) <= 4 * len(paces) + 16):
                    pace.scale(median(ratios))
                    pace.skipped = paces.get(name, pace).skipped
                elif measured:
                    del known[name]
        for name, pace in measured.items():
            known[name] = pace.inherited()
