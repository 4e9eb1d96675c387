"""How many of an executor's calls may be out on the cluster. No I/O and no clock.

A call that is out takes a round trip to cancel, so few are: enough to keep every lane busy. That is two per lane, and
more of a function whose calls have been seen to be quick.
"""

from __future__ import annotations

_CALLS_PER_LANE = 2
_SECONDS_PER_LANE = 0.2
_MOST_CALLS = 50_000
_AVERAGED_CALLS = 64


class Window:
    def __init__(self, most_calls: int | None) -> None:
        self.lanes = 0
        self._most_calls = most_calls or _MOST_CALLS
        self._timings: dict[str, tuple[int, float]] = {}  # by function: calls that have finished, and recent seconds

    def size(self, name: str) -> int:
        size = max(_CALLS_PER_LANE * self.lanes, 1)
        if (timing := self._timings.get(name)) is not None:
            count, seconds = timing
            size = max(size, min(2 * count, int(self.lanes * _SECONDS_PER_LANE / max(seconds, 1e-9))))
        return min(size, self._most_calls)

    def note(self, name: str, seconds: float) -> None:
        count, mean_s = self._timings.get(name, (0, 0.0))
        self._timings[name] = count + 1, mean_s + (seconds - mean_s) / min(count + 1, _AVERAGED_CALLS)

    def forget(self) -> None:
        """Call when there is nothing to do. What comes next may be of quite another size."""
        self._timings.clear()
