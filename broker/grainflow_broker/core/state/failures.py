"""Which grains have failed or been lost in a round, and where."""

from __future__ import annotations

from typing import NamedTuple

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Cause
from grainflow_protocol.wire.spans import SpanMap, Spans

# One death may be the OOM killer's choice, or a person's. The same grain at three is no accident.
DEATHS = 3
# The same for workers that end with nobody to say what they were running. That is more often chance.
LOSSES = 8
_DOUBTFUL_LOSSES = 2
_SERIOUS_LOSSES = 4
_NARROWING = 16


class Retry:
    """What is known of a grain that is to be tried again."""

    def __init__(self) -> None:
        self.causes: list[Cause] = []  # of the failures that count against it
        self.workers: dict[str, int] = {}  # how often it has failed on each
        self.hosts: set[str] = set()
        self.too_small = 0  # the largest device memory that it ran out of
        self.failed_s = 0.0


class _Loss(NamedTuple):
    weight: float = 0.0  # of all its losses
    most_grains: int = limits.GRAINS  # in the next batch


class Failures:
    """The failures of one round."""

    def __init__(self, retries: int, group: int) -> None:
        self.retrying = Spans()  # have failed before, so each travels in a batch of its own
        self.retries: dict[int, Retry] = {}
        self.suspects = Spans()  # were running when a worker died, so they run one at a time
        self.doubted = Spans()  # may be what ends workers, so a worker has only one batch of them at a time
        self.split = Spans()  # are in groups that keep ending workers, so a vectorized function gets them one by one
        self.count = 0  # of the grains that gave the client an error
        self.is_spoiled = False  # the round has failed as a whole
        self._allowed = retries
        self._group = group
        self._group_losses: dict[int, int] = {}  # by the group's first index
        self._losses: SpanMap[_Loss] = SpanMap()

    def note_failed(self, index: int, worker: str, host: str, now_s: float, *, too_small: int = 0) -> bool:
        """Have the grain's next try avoid this worker. Returns whether it is the grain's first failure there."""
        self.retrying.add(index, index + 1)
        retry = self.retries.get(index) or self.retries.setdefault(index, Retry())
        is_first = worker not in retry.workers
        retry.workers[worker] = retry.workers.get(worker, 0) + 1
        retry.hosts.add(host)
        retry.too_small, retry.failed_s = max(retry.too_small, too_small), now_s
        return is_first

    def use_try(self, index: int, cause: Cause) -> bool:
        """Returns whether the grain has another. A death may not be its doing, so deaths use up no retries."""
        causes = self.retries[index].causes
        causes.append(cause)
        deaths = causes.count(Cause.LOST)
        return deaths < max(self._allowed + 1, DEATHS) and len(causes) - deaths <= self._allowed

    def suspect(self, start: int, stop: int) -> None:
        self.suspects.add(start, stop)
        self.doubted.add(start, stop)

    def group_lost(self, index: int, cause: Cause) -> None:
        """A vectorized call has ended with its worker. It is tried again whole, since its parts draw other numbers."""
        start = index - index % self._group
        self._group_losses[start] = self._group_losses.get(start, 0) + 1
        if self._group_losses[start] >= max(self._allowed + 1, DEATHS if cause is Cause.LOST else 2):
            self._split(start)

    def _split(self, index: int) -> None:
        start = index - index % self._group
        self.suspect(start, start + self._group)
        self.split.add(start, start + self._group)

    def lost(self, batch: Spans, weight: float, *, is_explained: bool) -> bool:
        """A batch has gone with its worker. Returns whether it is one grain that this has happened to too often.

        Batches that are lost again get smaller, until the cause is alone. A loss that `is_explained` by other grains
        goes no further than to part these from them.
        """
        total = 0.0
        for start, stop, loss in [piece for span in batch for piece in self._losses.pieces(*span)]:
            loss = loss or _Loss()
            if is_explained and loss.weight >= _DOUBTFUL_LOSSES:
                continue
            loss = loss._replace(weight=(total := loss.weight + weight))
            if total >= _DOUBTFUL_LOSSES:
                self.doubted.add(start, stop)
                if not is_explained:
                    loss = loss._replace(most_grains=max(batch.count // _NARROWING, 1))
            self._losses.assign(start, stop, loss)
        if not is_explained and weight >= 1 and batch.count <= self._group:
            self.group_lost(batch.first()[0], Cause.LOST)
        elif total >= _SERIOUS_LOSSES and batch.count <= self._group:
            self._split(batch.first()[0])
        return batch.count == 1 and total >= LOSSES

    def may_end_hosts(self, index: int) -> bool:
        return (self._losses.owner(index) or _Loss()).weight >= _SERIOUS_LOSSES

    def forget(self, index: int) -> None:
        if self.retries.pop(index, None) is not None:
            self.retrying.remove(index, index + 1)

    def give_up(self, index: int, *, was_reported: bool) -> None:
        self.forget(index)
        self.count += was_reported

    def spoil(self) -> None:
        self.is_spoiled = True

    def batch_stop(self, start: int, stop: int) -> int:
        """Cut a batch, so that a grain that has failed travels alone, and doubted ones travel apart from the rest."""
        if start in self.retrying:
            return start + 1
        for spans in self.retrying, self.suspects, self.doubted, self.split:
            stop = (spans.within(start, stop) if start in spans else spans.gaps(start, stop))[0][1]
        return min(stop, start + (self._losses.owner(start) or _Loss()).most_grains)
