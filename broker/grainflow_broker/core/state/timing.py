"""When each worker was busy, and how long its batches and its link take."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right

from grainflow_broker.core.state.costs import Costs, Sample
from grainflow_broker.core.state.paces import Pace
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Span

_INTERVAL_S = 0.04  # reports this close together make one busy interval
_RECENT_S = 5.0
_LARGE_BYTES = 128 * limits.KIB  # the time that less takes to cross a link says more of its latency
_LINK_MEMORY = 0.7  # of the earlier transfers, at each new one
_MOST_SAMPLES = 4096
_FINE_SAMPLES = 4 * _MOST_SAMPLES  # of all workers. Past its part of these, each report of a worker makes one sample


class Activity:
    """A worker's recent busy intervals: when each ended, how long it kept the worker busy, and its grains."""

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
        self._open_until_s = now_s + _INTERVAL_S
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
            speed = sum(self.grains[first:]) / max(until_s - self.ends[first] + self.busy[first], _INTERVAL_S)
        return speed, min(busy_s / _RECENT_S, 1.0)


class Bandwidth:
    """How fast a worker's link carries items and results. It is an underestimate while the link is not kept full."""

    def __init__(self) -> None:
        self.byte_s = 0.0  # 0 until something large has crossed
        self.crossed_s = -math.inf  # when the last such transfer ended
        self._bytes = self._seconds = 0.0

    def crossed(self, size: int, delay_s: float, now_s: float) -> None:
        gap_s, self.crossed_s = now_s - self.crossed_s, now_s
        self._bytes = _LINK_MEMORY * self._bytes + size
        self._seconds = _LINK_MEMORY * self._seconds + min(delay_s, gap_s)
        # Transfers that are read in a burst seem to take no time, so gaps are averaged. A whole delay is proof.
        self._seconds = min(self._seconds, self._bytes * delay_s / size)
        self.byte_s = self._seconds / self._bytes


class WorkerTiming:
    """One worker's timings, over all jobs."""

    def __init__(self, now_s: float) -> None:
        self.joined_s = now_s
        self.heard_s = 0.0  # its last report, or when it last went from idle to busy
        self.round_trip_s = 0.0005
        self.bandwidth = Bandwidth()
        self.grains = 0
        self.busy_s = 0.0
        self.activity = Activity()

    def heard(self, now_s: float) -> None:
        self.heard_s = now_s

    def reported(self, latency_s: float, grains: int, busy_s: float, setup_s: float, now_s: float) -> None:
        # It rises slowly and falls at once, or a queue that the broker caused would make it queue more.
        self.round_trip_s = min(latency_s, 1.05 * self.round_trip_s) if self.grains else latency_s
        if grains:  # grains that are only given back do not show that another job's long grain has ended
            self.heard_s = now_s
        self.grains += grains
        self.busy_s += busy_s
        self.activity.note(now_s, busy_s + setup_s, grains)

    def raised(self, now_s: float) -> float:
        """No report says how long a grain ran before it raised, so this returns the time since the last one."""
        busy_s, self.heard_s = now_s - self.heard_s, now_s
        self.activity.note(now_s, busy_s, 0)
        return busy_s


class Timing:
    """One worker's timings in one job."""

    def __init__(self, pace: Pace, latency_s: float, lanes: int, *, has_rounds: bool) -> None:
        self.pace = pace
        self.latency_s = latency_s  # from sending a batch to hearing of it, less its time on the worker
        self.link_pace = 0.0  # seconds on the link per grain, once this job has sent something large over it
        self.anchor_s = 0.0  # when the worker is taken to have started on its sent batches
        self.is_stuck = False  # a grain is running far longer than expected
        self.is_recalled = False
        self.is_on_trial = False
        self.samples: list[Sample] = []  # of this round, in seconds
        self.work = self.busy_s = 0.0  # of this round
        self.surprise_s = 0.0  # by how much its reports were longer or shorter than expected
        self._lanes = lanes
        self._most_samples = _MOST_SAMPLES if has_rounds else 2

    @property
    def is_bound_by_link(self) -> bool:
        return self.link_pace > self.pace.seconds

    def sent_to_idle(self, now_s: float) -> None:
        self.anchor_s = now_s + self.latency_s

    def recalled(self) -> None:
        self.is_recalled = True

    def heard(self, now_s: float, *, batch_has_ended: bool, is_stuck: bool = False) -> None:
        self.anchor_s = now_s
        self.is_recalled = False
        self.is_stuck = is_stuck or (self.is_stuck and not batch_has_ended)

    def time_link(self, bandwidth: Bandwidth, delay_s: float, size: int, grains: int, now_s: float) -> float:
        """Take a report's delay, and the bytes that crossed the link for its grains. Returns the latency shown."""
        has_queued = now_s - delay_s < bandwidth.crossed_s
        if size >= _LARGE_BYTES:
            bandwidth.crossed(size, delay_s, now_s)
        if grains and (self.link_pace or size >= _LARGE_BYTES):
            self.link_pace = size * bandwidth.byte_s / grains
        if has_queued and self.pace.is_measured:
            delay_s = min(delay_s, self.latency_s)  # or a queue on the link would call for a longer queue
        # The estimate falls at once, and rises by half of the difference.
        self.latency_s = min(delay_s, (self.latency_s + delay_s) / 2) if self.pace.is_measured else delay_s
        return delay_s

    def observe(
        self, samples: list[Sample], spans: list[Span], grains: int, seconds: float, costs: Costs, workers: int
    ) -> None:
        """Update the pace from a report's samples, whose ranges and sums are also given."""
        work, was_measured = costs.total(spans), self.pace.is_measured
        if was_measured and len(spans) == 1 and (len(self.samples) + len(samples)) * workers > _FINE_SAMPLES:
            samples = [(*spans[0], seconds)]
        if not was_measured and len(samples) > 1:
            # The first sample may have compiled kernels, and here there are others to rely on.
            (start, stop, took_s), *samples = samples
            grains, work, seconds = grains - (stop - start), work - costs.work(start, stop), max(seconds - took_s, 0.0)
        if self.is_on_trial and grains < self._lanes:
            seconds *= grains / self._lanes  # its other lanes were idle, and could have run as much again
        self.work, self.busy_s = self.work + max(work, 1e-9), self.busy_s + seconds
        self.surprise_s += abs(seconds - work * self.pace.seconds) if was_measured else 0.0
        if self.pace.observe(max(work, 1e-9), grains, seconds):
            self.samples.clear()  # they were its warm-up
        if len(self.samples) < self._most_samples:
            self.samples += samples
        self.is_on_trial = False

    def start_trial(self, *, back_off: bool) -> None:
        self.is_on_trial = True
        self.pace.start_trial(back_off=back_off)

    def end_trial(self) -> None:
        self.is_on_trial = False

    def end_round(self) -> None:
        self.samples, self.is_on_trial = [], False
        self.work = self.busy_s = self.surprise_s = 0.0
