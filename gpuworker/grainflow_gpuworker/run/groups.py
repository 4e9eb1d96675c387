"""Calls a vectorized function. An item's result comes from a call on its whole group, whatever has gone wrong before.

So a slice that holds only part of a group, as a retry does, still calls the function on all of it. Only a group that
keeps failing is halved, always at the same places, until the bad item is alone.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from grainflow_gpuworker.run.jobs import Slice
from grainflow_protocol import failures
from grainflow_protocol.current import Identity, Running
from grainflow_protocol.wire.spans import Span

log = logging.getLogger("grainflow.worker")


class GroupCaller:
    """Serves one slice. There are no items from `limit` on, and an error that `is_final` ends the halving."""

    def __init__(
        self,
        slice: Slice,
        limit: int,
        running: Running,
        call: Callable[[Span], list[Any]],
        is_final: Callable[[Exception], bool],
    ) -> None:
        self._slice, self._limit, self._running, self._call, self._is_final = slice, limit, running, call, is_final
        self._job = slice.batch.job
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
        self._part, self._has_drawn = part, False
        self._running.follow(self._identify)
        try:
            results = self._call(part)
        except Exception as error:
            if part[1] - part[0] == 1 or self._is_final(error):
                raise
            self._cause = f"raised {failures.summary(error)[:300]}"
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
