"""Where each grain of a job is. This is the only file that changes it.

    pool --enqueue--> queued --dispatch--> sent --record--> held --deliver--> delivered
      `--await_state--> awaiting --state_arrived--> queued
    release:  queued -> pool        requeue:  held -> queued or pool        fail:  -> delivered, as an error

Each undelivered grain of the running round is in exactly one place, unless the job speculates. Then a sent grain may
have a copy on another worker, and a queue may still list grains that a copy has delivered.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from grainflow_broker.core.state.costs import Costs
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Span, Spans

Round = TypeVar("Round")


class SentBatch(Generic[Round]):
    """A batch that its worker has not yet reported in full. It may outlive a cancelled round."""

    __slots__ = ("has_copy", "is_doubted", "remaining", "round", "sent_s", "work")

    def __init__(self, round: Round, start: int, stop: int, work: float, now_s: float) -> None:
        self.round = round
        self.remaining = Spans(((start, stop),))
        self.work = work
        self.sent_s = now_s
        self.has_copy = False
        self.is_doubted = False  # its grains may be what has ended other workers


class Load:
    """One worker's sent batches, counted over all jobs."""

    __slots__ = ("batches", "doubted", "weight")

    def __init__(self) -> None:
        self.batches = self.doubted = 0
        self.weight = 0.0  # of the jobs that they belong to


class Share(Generic[Round]):
    """The grains of one job that one worker has, or is meant to get."""

    def __init__(self, load: Load, weight: float) -> None:
        self.load = load
        self.weight = weight
        self.queue: deque[Span] = deque()  # sent from the front, and stolen from the back
        self.awaiting = Spans()  # queued once their state has come from another worker
        self.sent: dict[int, SentBatch[Round]] = {}  # by the batch's number
        self.held = Spans()  # have run, but their values are still on the worker
        self.is_flushing = False  # the worker has been asked for those values

    def slowdown(self) -> float:
        """How many times longer its grains take for having to take turns with other jobs."""
        if self.load.batches == len(self.sent):
            return 1.0
        return self.load.weight / self.weight + (not self.sent)

    def sent_work(self) -> float:
        work = 0.0
        for batch in self.sent.values():
            work += batch.work
        return work

    def sent_grains(self) -> int:
        grains = 0
        for batch in self.sent.values():
            grains += batch.remaining.count
        return grains


class GrainTable(Generic[Round]):
    """Each method is one whole transition, with its counters."""

    def __init__(self, costs: Costs, *, speculates: bool) -> None:
        self.round: Round | None = None
        self.undelivered = Spans()
        self.unsent = Spans()  # in the pool, queued or awaiting
        self.pool = Spans()  # in nobody's share
        self.sent_count = 0  # batches of this round
        self.held_count = 0  # grains
        self._shares: dict[Share[Round], None] = {}
        self._costs = costs
        self._speculates = speculates

    # Workers and rounds

    def add_worker(self, load: Load, weight: float = 1.0) -> Share[Round]:
        share: Share[Round] = Share(load, weight)
        self._shares[share] = None
        return share

    def drop_worker(self, share: Share[Round]) -> bool:
        """Put all that it had in the pool. Returns whether any of that had been sent."""
        del self._shares[share]
        share.load.weight -= share.weight if share.sent else 0.0
        for batch in share.sent.values():
            share.load.batches -= 1
            share.load.doubted -= batch.is_doubted
        if self.round is None:
            return False
        self.release(share)
        for span in share.awaiting:
            self.pool.add(*span)
        batches = [batch for batch in share.sent.values() if batch.round is self.round]
        self.sent_count -= len(batches)
        self.held_count -= share.held.count
        for spans in (share.held, *(batch.remaining for batch in batches)):
            for span in spans:
                self._make_unsent(*span, None)
        return bool(batches or share.held)

    def start_round(self, round: Round, missing: list[Span]) -> None:
        self.round = round
        self.undelivered, self.unsent, self.pool = Spans(missing), Spans(missing), Spans(missing)

    def set_total(self, total: int) -> None:
        """A stream has turned out to have this many grains."""
        for spans in (self.undelivered, self.unsent, self.pool):
            spans.remove(total, limits.GRAINS)

    def end_round(self) -> None:
        """Forget the round, finished or not. Its sent batches stay until their workers report them."""
        self.round, self.sent_count, self.held_count = None, 0, 0
        for share in self._shares:
            share.queue.clear()
            share.is_flushing = False
            if share.held.count or share.awaiting.count:
                share.held, share.awaiting = Spans(), Spans()

    # Unsent grains

    def enqueue(self, share: Share[Round], span: Span) -> None:
        self.pool.remove(*span)
        share.queue.append(span)

    def await_state(self, share: Share[Round], span: Span) -> None:
        self.pool.remove(*span)
        share.awaiting.add(*span)

    def state_arrived(self, share: Share[Round], span: Span, runner: Share[Round] | None) -> None:
        """A move to `share` has ended. If the round awaits its grains, they go to `runner`, or else to the pool."""
        if share.awaiting.take([span]) is None:
            return
        if runner is None:
            self.pool.add(*span)
        else:
            runner.queue.append(span)

    def release(self, share: Share[Round]) -> None:
        """Put the whole queue in the pool."""
        while share.queue:
            self.pool.add(*share.queue.pop())

    def release_first(self, share: Share[Round], stop: int) -> None:
        """Put the queue's first range in the pool, up to `stop`."""
        self.pool.add(share.queue[0][0], stop)
        _cut_front(share.queue, stop)

    def release_last(self, share: Share[Round], first: int) -> None:
        """Put the queue's last range in the pool, from the grain `first` on."""
        start, stop = share.queue.pop()
        if start < first:
            share.queue.append((start, first))
        self.pool.add(first, stop)

    def withdraw(self, index: int) -> None:
        """Give up on a grain in the pool."""
        for spans in (self.undelivered, self.unsent, self.pool):
            spans.remove(index, index + 1)

    def drop_delivered(self, share: Share[Round]) -> None:
        """Clear the front of the queue of grains that a speculative copy has delivered."""
        queue = share.queue
        while queue and not self.unsent.covers(*queue[0]):
            queue.extendleft(reversed(self.unsent.within(*queue.popleft())))

    def complete_groups(self, share: Share[Round], size: int, retrying: Spans) -> Span:
        """Widen the front of the queue to aligned groups of `size`, with unsent grains from the pool or any queue."""
        start, stop = share.queue[0]
        if not start % size and (not stop % size or stop not in self.unsent):
            return start, stop
        around = self.unsent.within(start - start % size, stop + -stop % size)
        low, high = next((span for span in around if span[0] <= start < span[1]), (start, stop))
        # A grain that has failed is left for the worker that should try it next.
        low = max([low, *(last for _, last in retrying.within(low, start))])
        high = min([high, *(first for first, _ in retrying.within(stop, high))])
        self.pool.remove(low, high)
        for other in self._shares:
            rest = (part for first, last in other.queue for part in ((first, min(last, low)), (max(first, high), last)))
            other.queue = deque([(first, last) for first, last in rest if first < last])
        share.queue.appendleft((low, high))
        return low, high

    # Sent grains

    def dispatch(self, share: Share[Round], number: int, start: int, stop: int, now_s: float) -> SentBatch[Round]:
        """Send grains from the front of the queue, or from the pool."""
        if share.queue and share.queue[0][0] == start:
            _cut_front(share.queue, stop)
        else:
            self.pool.remove(start, stop)
        self.unsent.remove(start, stop)
        return self._add_batch(share, number, start, stop, now_s)

    def dispatch_copy(
        self, share: Share[Round], number: int, original: SentBatch[Round], stop: int, now_s: float
    ) -> SentBatch[Round]:
        """Send the first remaining grains of another worker's batch a second time."""
        copy = self._add_batch(share, number, original.remaining.first()[0], stop, now_s)
        original.has_copy = copy.has_copy = True
        return copy

    def doubt(self, share: Share[Round], batch: SentBatch[Round]) -> None:
        batch.is_doubted = True
        share.load.doubted += 1

    def _add_batch(self, share: Share[Round], number: int, start: int, stop: int, now_s: float) -> SentBatch[Round]:
        assert self.round is not None
        share.load.weight += 0.0 if share.sent else share.weight
        batch = share.sent[number] = SentBatch(self.round, start, stop, self._costs.work(start, stop), now_s)
        share.load.batches += 1
        self.sent_count += 1
        return batch

    def record(self, share: Share[Round], number: int, ran: list[Span], returned: list[Span], *, keep: bool) -> None:
        """Take a report. What ran is held. What came back stays in its share if `keep`, or joins the pool."""
        batch = share.sent[number]
        is_current = batch.round is self.round
        if batch.remaining.take(ran + returned) is None:
            raise ProtocolError("a report names grains that are not in its batch")
        if batch.remaining.count:
            batch.work = self._costs.total(batch.remaining)
        else:
            del share.sent[number]
            share.load.weight -= 0.0 if share.sent else share.weight
            share.load.batches -= 1
            share.load.doubted -= batch.is_doubted
            self.sent_count -= is_current
        if is_current:
            self.held_count -= share.held.count
            for span in ran:
                share.held.add(*span)
            self.held_count += share.held.count
            for span in reversed(returned):
                self._make_unsent(*span, share if keep else None)

    # Held grains

    def note_flush(self, share: Share[Round], *, is_pending: bool) -> None:
        share.is_flushing = is_pending

    def deliver(self, share: Share[Round], spans: list[Span]) -> int | None:
        """Returns the number of grains, or `None` if a speculative copy has delivered some of them first.

        Their values come in one payload, which cannot be split, so the others then go back to the pool.
        """
        if (grains := share.held.take(spans)) is None:
            raise ProtocolError("a report delivers grains that did not run")
        self.held_count -= grains
        if self.undelivered.take(spans) is None:
            for span in spans:
                self._make_unsent(*span, None)
            return None
        if self._speculates:
            for span in spans:
                self._mark_delivered(*span)
        return grains

    def requeue(self, share: Share[Round], index: int, *, keep: bool) -> None:
        """A held grain has failed, and is to run again. It stays in the share if `keep`, or joins the pool."""
        self.held_count -= share.held.take([(index, index + 1)]) or 0
        self._make_unsent(index, index + 1, share if keep else None)

    def fail(self, share: Share[Round], index: int) -> bool:
        """Give up on a grain that is held, or sent to a worker that has died. Returns whether it was undelivered."""
        self.held_count -= share.held.take([(index, index + 1)]) or 0
        was_undelivered = index in self.undelivered
        self._mark_delivered(index, index + 1)
        return was_undelivered

    def _mark_delivered(self, start: int, stop: int) -> None:
        self.undelivered.remove(start, stop)
        if self._speculates:
            self.unsent.remove(start, stop)
            self.pool.remove(start, stop)

    def _make_unsent(self, start: int, stop: int, share: Share[Round] | None) -> None:
        for undelivered in self.undelivered.within(start, stop):
            for span in self.unsent.gaps(*undelivered):
                self.unsent.add(*span)
                if share is None:
                    self.pool.add(*span)
                else:
                    share.queue.appendleft(span)

    def check(self) -> None:
        """Assert the rule at the top of this file. It visits every range, so only tests call it."""
        if self.round is None:
            assert not any(share.queue or share.awaiting or share.held for share in self._shares)
            return
        batches = [batch for share in self._shares for batch in share.sent.values() if batch.round is self.round]
        assert self.sent_count == len(batches)
        assert self.held_count == sum(share.held.count for share in self._shares)
        unsent = [*self.pool, *(span for share in self._shares for span in (*share.queue, *share.awaiting))]
        sent = [span for batch in batches for span in batch.remaining]
        everywhere = [*unsent, *sent, *(span for share in self._shares for span in share.held)]
        anywhere = Spans(everywhere)
        assert all(anywhere.covers(*span) for span in self.undelivered), "a grain is nowhere"
        if not self._speculates:
            assert list(Spans(unsent)) == list(self.unsent)
            assert sum(stop - start for start, stop in everywhere) == self.undelivered.count, "a grain is in two places"


def _cut_front(queue: deque[Span], stop: int) -> None:
    end = queue.popleft()[1]
    if stop < end:
        queue.appendleft((stop, end))
