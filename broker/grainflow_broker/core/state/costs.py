"""What each grain costs, apart from who runs it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from grainflow_protocol.wire.spans import Span

Sample = tuple[int, int, float]  # consecutive grains, and a figure for them

_CHEAPEST = 1e-6
_JITTER = 0.2
_NEGLIGIBLE = 0.01
_OPEN_ROUNDS = 2  # costs from this many rounds are taken as they are, and later ones must recur


class Costs:
    """Work per grain, averaging 1. It is kept for a bounded number of bins, and is even until learned."""

    def __init__(self) -> None:
        self._width = 1
        self._costs: list[float] = []
        self._before: list[float] = []  # work in all earlier bins
        self._last_seen: list[float] = []
        self._rounds_seen = 0

    def work(self, start: int, stop: int) -> float:
        if not self._costs:
            return stop - start
        return self._position(stop) - self._position(start)

    def total(self, spans: Iterable[Span]) -> float:
        work = 0.0
        for start, stop in spans:
            work += self._position(stop) - self._position(start) if self._costs else stop - start
        return work

    def index_after(self, start: int, work: float) -> float:
        """Where `work` more, or if negative less, than `start` lies. It may be past either end."""
        if not self._costs:
            return start + work
        target = self._position(start) + work
        at = min(max(bisect_right(self._before, target) - 1, 0), len(self._costs) - 1)
        return at * self._width + (target - self._before[at]) / self._costs[at]

    def _position(self, index: int) -> float:
        at = min(index // self._width, len(self._costs) - 1)
        return self._before[at] + (index - at * self._width) * self._costs[at]

    def learn(self, total: int, most_bins: int, ratios: list[Sample]) -> float:
        """Take each sample's cost over what was expected. Returns the factor by which every pace must grow."""
        self._rounds_seen += 1
        if not self._costs:
            if _is_noise(ratios):
                self._last_seen = []
                return 1.0
            if not self._last_seen:
                self._width = -(-total // most_bins)
                self._last_seen = [1.0] * -(-total // self._width)
            self._costs = [1.0] * len(self._last_seen)
        width, costs = self._width, self._costs
        weighted, covered = [0.0] * len(costs), [0] * len(costs)
        for start, stop, ratio in ratios:
            for at in range(start // width, (stop - 1) // width + 1):
                overlap = min(stop, (at + 1) * width) - max(start, at * width) if width > 1 else 1
                weighted[at] += ratio * overlap
                covered[at] += overlap
        seen = [cost * ratio / n if n else cost for cost, ratio, n in zip(costs, weighted, covered, strict=True)]
        if self._rounds_seen <= _OPEN_ROUNDS:
            costs = seen
        else:
            # One slow round of a worker must not make its grains look expensive.
            costs = [sorted(three)[1] for three in zip(costs, self._last_seen, seen, strict=True)]
        mean = max((sum(costs) * width - costs[-1] * (len(costs) * width - total)) / total, _CHEAPEST)
        self._costs = [max(cost / mean, _CHEAPEST) for cost in costs]
        self._last_seen = [cost / mean for cost in seen]
        self._before = [0.0, *accumulate(cost * width for cost in self._costs[:-1])]
        if min(costs) == max(costs):
            self._costs = []
        return mean


def _is_noise(ratios: list[Sample]) -> bool:
    """Whether the grains that stand out add up to too little to plan for."""
    grains = odd = 0.0
    for start, stop, ratio in ratios:
        grains += stop - start
        if abs(ratio - 1) > _JITTER:
            odd += (stop - start) * abs(ratio - 1)
    return odd <= _NEGLIGIBLE * grains
