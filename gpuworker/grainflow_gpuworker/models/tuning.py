"""Finds how many items one call of a function should get on this device, for `vectorize="auto"`. No I/O, no clock.

It keeps the best size so far, and now and then tries a neighbour. A neighbour that is faster takes its place, and the
search goes on that way at once. Each one that is not makes the next try come later. Time is counted in periods, each
of which measures one size.
"""

from __future__ import annotations

import math
import threading

from grainflow_protocol.wire import limits

_PERIOD_S = 0.01
_PERIOD_CALLS = 2
_GAIN_UP, _GAIN_DOWN = 1.01, 1.05
# A long call is slow to cancel, and keeps other jobs waiting, so each of its seconds must gain this much more.
_GAIN_PER_S, _MOST_GAIN_UP = 0.02, 1.1
_LARGE_GAIN = 1.8  # the cost of a call is still mostly fixed, so the next step is longer
_WORTH_A_RISK = 1.03  # the expected gain for which a size is tried that may not fit
_LEAST_STEP = 1.2
_LONGEST_WAIT = 64
# Until a size that ran out of memory is tried again: one that used to fit, and one that never has.
_PATIENCE_IF_FITTED, _PATIENCE, _MOST_PATIENCE = 16, 64, 4096


class Tuner:
    """Of one function. Lanes may share it."""

    def __init__(self) -> None:
        self.best = self.size = 1  # `size` is for the next call
        self._rate = 0.0  # items a second, at the best size
        self._elasticity = 1.0  # the rate has lately grown as this power of the size
        self._too_large: int | None = None
        self._most = limits.VECTORIZE
        self._patience, self._doubt_in = _PATIENCE, 0
        self._is_rising = True
        self._wait, self._try_in = 1, 0
        self._times: list[float] = []
        self._total_s = 0.0
        self._lock = threading.Lock()

    def size_for(self, available: int) -> int:
        """How many of these items the next call gets."""
        with self._lock:
            if self.best * _LEAST_STEP <= available < self.size:  # the size to be tried may never come
                self._use(available)
            return self.size if available >= self.size else min(available, self.best)

    def expected_s(self, count: int) -> float:
        return max(count, self.best) / self._rate if self._rate else math.inf

    def observe(self, count: int, seconds: float) -> None:
        """A call has returned."""
        with self._lock:
            if self._too_large is not None and count >= self._too_large:
                self._too_large, self._patience = None, _PATIENCE
            if count == self.size:
                self._times.append(seconds)
                self._total_s += seconds
                if len(self._times) >= _PERIOD_CALLS and self._total_s >= _PERIOD_S:
                    self._end_period()

    def ran_out(self, count: int) -> None:
        """A call with this many items has run out of memory."""
        with self._lock:
            self._too_large, self._doubt_in = min(count, self._too_large or count), self._patience
            if count <= self.best:  # memory has shrunk, or the items have grown, so it waits before it grows again
                self.best, self._rate, self._elasticity = max(count // 2, 1), 0.0, 1.0
                self._try_in, self._doubt_in = _PATIENCE_IF_FITTED // 4, _PATIENCE_IF_FITTED
            self._is_rising = True
            self._use(self.best)

    def keep_within(self, most: int) -> None:
        """A larger call has ended a process, which costs too much to try again."""
        with self._lock:
            self._most = most
            if max(self.best, self.size) > most:
                self.best, self._rate = min(self.best, most), 0.0
                self._use(self.best)

    def _end_period(self) -> None:
        first_s, calls = self._times[0], len(self._times)
        rest_s = (self._total_s - first_s) / (calls - 1)
        call_s = rest_s if first_s > 1.3 * rest_s else self._total_s / calls  # libraries warm up for each new shape
        rate = self.size / max(call_s, 1e-9)
        if self.size == self.best:
            self._rate = (self._rate + rate) / 2 if self._rate else rate
            self._rest()
            return
        needed = _GAIN_DOWN if self.size < self.best else min(_GAIN_UP + _GAIN_PER_S * call_s, _MOST_GAIN_UP)
        if (gain := rate / self._rate) < needed:
            self._turn()
            return
        self._elasticity = min(math.log(gain, self.size / self.best), 1.0) if self.size > self.best else 1.0
        self.best, self._rate, self._wait = self.size, rate, 1
        self._try_next(4 if 2**self._elasticity > _LARGE_GAIN else 2)

    def _rest(self) -> None:
        self._try_in, self._doubt_in = self._try_in - 1, self._doubt_in - 1
        if self._too_large is not None and self._doubt_in <= 0:  # whatever took the memory may have gone
            self._doubt_in = self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._is_rising = True
            self._use(min(self._too_large, 2 * self.best, self._most))
        elif self._try_in < 0:
            self._try_next(2)
        else:
            self._use(self.best)

    def _try_next(self, factor: int) -> None:
        best = self.best
        size = min(best * factor, self._most) if self._is_rising else best // 2
        if self._too_large is not None and size >= self._too_large:
            size = (best + self._too_large) // 2
            size = size if (size / best) ** self._elasticity >= _WORTH_A_RISK else best
        if size in (0, best):
            self._turn()
        else:
            self._use(size)

    def _turn(self) -> None:
        self._is_rising = not self._is_rising
        self._try_in, self._wait = self._wait, min(2 * self._wait, _LONGEST_WAIT)
        self._use(self.best)

    def _use(self, size: int) -> None:
        self.size, self._times, self._total_s = size, [], 0.0


_tuners: dict[str, Tuner] = {}  # by the digest of the function, oldest first


def tuner_for(function: str) -> Tuner:
    _tuners[function] = tuner = _tuners.pop(function, None) or Tuner()
    if len(_tuners) > limits.REMEMBERED_FUNCTIONS:
        del _tuners[next(iter(_tuners))]
    return tuner
