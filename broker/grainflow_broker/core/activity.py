"""When a worker was busy, lately."""

from __future__ import annotations

from array import array
from bisect import bisect_right

from grainflow_protocol.wire import limits

SPELL_S = 0.04  # reports this close together are one spell
_RECENT_S = 5.0


class Activity:
    """Spells of work, each known by when it ended, how long it kept the worker busy, and its grains."""

    __slots__ = ("_open_until_s", "busy", "ends", "grains", "is_cut")

    def __init__(self) -> None:
        self.ends, self.busy, self.grains = array("d"), array("d"), array("d")
        self.is_cut = False  # the oldest have been dropped
        self._open_until_s = float("-inf")

    def note(self, now_s: float, busy_s: float, grains: int) -> None:
        if now_s < self._open_until_s:
            self.ends[-1] = now_s
            self.busy[-1] += busy_s
            self.grains[-1] += grains
            return
        self._open_until_s = now_s + SPELL_S
        if len(self.ends) >= limits.BUSY_INTERVALS:
            self.is_cut = True
            for column in (self.ends, self.busy, self.grains):
                del column[: limits.BUSY_INTERVALS // 4]
        self.ends.append(now_s)
        self.busy.append(busy_s)
        self.grains.append(grains)

    def rates(self, now_s: float, silent_s: float) -> tuple[float, float]:
        """Grains per second, and the fraction of the time that it was busy.

        `silent_s` is how long it has been at work that it has not yet reported. That time is busy, but its grains
        are not known, so speed is taken up to the last report.
        """
        from_s = now_s - _RECENT_S
        first = bisect_right(self.ends, from_s)
        busy_s = silent_s
        if first < len(self.ends):
            busy_s += min(self.busy[first], self.ends[first] - from_s) + sum(self.busy[first + 1 :])
        until_s = now_s - silent_s
        first = bisect_right(self.ends, until_s - _RECENT_S)
        speed = 0.0
        if first < len(self.ends):
            speed = sum(self.grains[first:]) / max(until_s - self.ends[first] + self.busy[first], SPELL_S)
        return speed, min(busy_s / _RECENT_S, 1.0)
