"""Calls a vectorized function. An item's result comes from a call on its whole group, whatever has gone wrong before.

So a slice that holds only part of a group, as a retry does, still calls the function on all of it. Only a group that
keeps failing is halved, always at the same places, until the bad item is alone. With `vectorize="auto"` there are
no fixed groups, and each call gets as many items as the worker's `Tuner` says.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from grainflow_gpuworker.backends.base import Fault
from grainflow_gpuworker.memory import host
from grainflow_gpuworker.models.tuning import Tuner
from grainflow_gpuworker.run.jobs import Slice
from grainflow_protocol import failures
from grainflow_protocol.current import Identity, Running
from grainflow_protocol.errors import Stopped
from grainflow_protocol.wire.spans import Span

log = logging.getLogger("grainflow.worker")


class _Caller:
    """Serves one slice. An error that is `FATAL` ends the halving. `make_room` says whether a kept value gave way."""

    def __init__(
        self,
        slice: Slice,
        running: Running,
        call: Callable[[Span], list[Any]],
        diagnose: Callable[[Exception], Fault],
        make_room: Callable[[], bool],
    ) -> None:
        self._slice, self._job, self._running = slice, slice.batch.job, running
        self._call, self._diagnose, self._make_room = call, diagnose, make_room

    def _is_shortage(self, error: Exception, count: int) -> bool:
        """Call it in the `except` block. It raises the error again if smaller calls could not help."""
        if count == 1 or isinstance(error, Stopped) or (fault := self._diagnose(error)) is Fault.FATAL:
            raise
        return fault is Fault.OUT_OF_MEMORY or host.is_shortage(error)


class GroupCaller(_Caller):
    """There are no items from `limit` on."""

    def __init__(self, limit: int, *others: Any) -> None:
        super().__init__(*others)
        self._limit = limit
        self._part = 0, 0
        self._has_drawn = False
        self._cause = "kept ending its worker, or timing out"

    def next_results(self) -> Iterator[Any] | None:
        """Take the slice's grains up to the end of a group. Their results are made as they are read."""
        slice, message, job = self._slice, self._slice.batch.message, self._job
        assert slice.source is not None
        size, first = 1 if message.isolated and not message.keeps_groups else job.spec.group, slice.index
        if not (count := len(list(itertools.islice(slice.source, size - first % size)))):
            return None
        start = first - first % size
        # The cause may pass, and halves would get other random numbers. So the group has all the tries first.
        key = message.round.serial, start
        tries = 1 if job.halved_group == key else 1 + max(job.spec.retries, 1)
        return self._results((start, min(start + size, self._limit)), (first, first + count), tries)

    def _results(self, part: Span, wanted: Span, tries: int = 1) -> Iterator[Any]:
        start, stop = part
        for _ in range(tries):
            if (results := self._try(part)) is not None:
                yield from results[max(wanted[0] - start, 0) : wanted[1] - start]
                return
        if tries > 1:
            self._job.halved_group = self._slice.batch.round.serial, start
        middle = (start + stop) // 2
        for half in (start, middle), (middle, stop):
            if half[0] < wanted[1] and wanted[0] < half[1]:
                yield from self._results(half, wanted)

    def _try(self, part: Span) -> list[Any] | None:
        while True:
            self._part, self._has_drawn = part, False
            self._running.follow(self._identify)
            try:
                results = self._call(part)
                break
            except Exception as error:
                is_short = self._is_shortage(error, part[1] - part[0])
                self._cause = f"raised {failures.summary(error)[:300]}"
            if not (is_short and self._make_room()):
                return None
        if self._has_drawn and not self._job.has_warned_of_halving:
            self._warn_if_partial(part)
        return results

    def _identify(self) -> Identity:
        self._has_drawn = True
        return self._slice.identify(self._part[0])

    def _warn_if_partial(self, part: Span) -> None:
        spec = self._job.spec
        start = part[0] - part[0] % spec.group
        if part != (group := (start, min(start + spec.group, self._limit))):
            self._job.has_warned_of_halving = True
            log.warning(
                "grainflow: %s was called on parts of items %d to %d, since the whole call %s. "
                "Those items got other random numbers than one call would have drawn",
                spec.name,
                start,
                group[1] - 1,
                self._cause,
            )


class TunedCaller(_Caller):
    """For a job with `vectorize="auto"`. `collect` frees garbage and caches."""

    def __init__(self, tuner: Tuner, collect: Callable[[], None], *others: Any) -> None:
        super().__init__(*others)
        self._tuner, self._collect = tuner, collect

    def next_results(self) -> Iterator[Any] | None:
        """Take the grains of the next call. Their results are made as they are read."""
        slice, start = self._slice, self._slice.index
        assert slice.source is not None
        if slice.results and slice.stop - start < self._tuner.size:
            return None  # the rest joins the next slice, and makes a whole call there
        count = len(list(itertools.islice(slice.source, self._tuner.size_for(slice.stop - start))))
        return self._results(start, start + count) if count else None

    def _results(self, start: int, stop: int) -> Iterator[Any]:
        most = stop - start
        while start < stop:
            results, most = self._try(start, min(most, stop - start))
            yield from results
            start += len(results)

    def _try(self, start: int, count: int) -> tuple[list[Any], int]:
        """The results, or none if the call failed; and the most items for the next call."""
        slice, tuner = self._slice, self._tuner
        self._running.follow(slice.identify)
        began_s = time.perf_counter() - slice.compile_s
        try:
            results = self._call((start, start + count))
        except Exception as error:
            if not self._is_shortage(error, count):
                return [], count // 2  # until the bad item is alone
        else:
            tuner.observe(count, time.perf_counter() - slice.compile_s - began_s)
            return results, count
        # Outside the `except`, whose traceback holds the failed call's arrays.
        if count <= tuner.best:  # a mere trial is not worth a collection, or another job's model
            self._collect()
            if self._make_room():
                return [], count
        tuner.ran_out(count)
        return [], tuner.best
