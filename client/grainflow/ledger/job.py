"""The record of what a job still lacks. No I/O, no clock, and no unpickling.

The client is the only store. After a broken link the ledger submits what is missing with the same messages
that it sent the first time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from grainflow.ledger.recovery import Recovery
from grainflow.ledger.round import Arrival, RoundLedger
from grainflow.ledger.timeline import Timelines
from grainflow.shipping.items import Block, Items, IteratorItems
from grainflow_protocol.errors import Cancelled, ConnectError, GrainflowError, ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.spans import Span

if TYPE_CHECKING:
    from grainflow.journal.checkpoint import Checkpoint
    from grainflow.shipping.assets import JobAssets

_ROUND_ENDERS = (m.Cause.JOB, m.Cause.SETUP_LOST)


class Ledger:
    def __init__(self, id: int, spec: m.JobSpec, program: Payload, items: Items, tolerated: int | None) -> None:
        """`tolerated` is how many failed grains a round survives, or `None` for any number."""
        self.id = id
        self.spec = spec
        self.items = items
        self.rounds: deque[RoundLedger] = deque()  # the first is under way
        self.is_closed = False
        self.is_revoked = False
        self.timelines = Timelines() if spec.rounds else None
        self.waiting: tuple[str, float] | None = None  # for what, and since when
        self.wait_reason = m.WaitReason.WORKERS
        self.remedy = ""  # for a lack of workers, where the usual one does not suit
        self.wanted_items: Span | None = None  # a pull that only the caller's thread can answer
        self.send: Callable[[m.Message, Payload], None] = lambda message, payload: None
        self.recovery = Recovery(spec, items.total or 0)
        self.assets: JobAssets | None = None
        self.output: deque[m.Printed] = deque(maxlen=1024)
        self._generation = 0
        self._program = program
        self._tolerated = tolerated
        self._serial = self._number = 0
        self._is_known = False  # to the broker, on this link
        self._was_pulled = False
        self._epoch = 0
        self._uncredited = self._consumed = 0
        self._wanted = limits.GRAINS

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.recovery.checkpoint

    def start(self, round: RoundLedger, now_s: float) -> None:
        self.rounds.append(round)
        if len(self.rounds) == 1:
            self._begin_next(now_s)

    @property
    def awaited(self) -> RoundLedger | None:
        """The first round that a user asked for."""
        for round in self.rounds:
            if not round.spec.snapshot:
                return round
        return None

    def _begin_next(self, now_s: float) -> None:
        if self.recovery.wants_snapshot(self._number, bool(self.rounds)):
            self.rounds.appendleft(RoundLedger(collect=True, snapshot=True))
        if not self.rounds:
            return
        round = self.rounds[0]
        round.missing.add(0, limits.GRAINS if self.items.total is None else self.items.total)
        round.started_s = now_s
        try:
            self.recovery.load_snapshot(self._number)
            self._renumber(round)
            self.recovery.recall(round)
        except GrainflowError as error:
            self.close(error, now_s)
            return
        if round.restored and self.spec.state is m.State.CARRIED and not round.spec.collect:
            self._drop_remote_state()
        if round.restored and not round.missing:
            self._finish(round, now_s)
        else:
            self._submit(round, now_s)

    def _renumber(self, round: RoundLedger) -> None:
        self._serial += 1
        spec, base = round.spec, self.recovery.base
        has_arguments = round.arguments is not None
        round.spec = m.RoundSpec(self._serial, self._number, has_arguments, spec.collect, spec.snapshot, base)

    def _drop_remote_state(self) -> None:
        """Grains have stepped in the checkpoint alone, so what the workers have is behind."""
        self._generation += 1
        if self._is_known:
            self.send(m.Close(self.id), NO_PAYLOAD)
            self._forget_link()

    def resume(self, now_s: float) -> None:
        """A new link is up."""
        was_known = self._is_known
        self._forget_link()
        if self.rounds:
            self.rounds[0].held = 0
            self._renumber(self.rounds[0])  # workers that still have the job were told to stop the old serial
            self._submit(self.rounds[0], now_s)
        elif was_known and self.spec.state is not m.State.NONE and not self.is_closed:
            self._open()  # before its grace period ends

    def lose_link(self, now_s: float) -> None:
        """A gang's program is never offered, so only one that was pulled may have begun."""
        if self.spec.gang is not None and self._was_pulled:
            self.close(ConnectError(f"the link to the broker broke, which ended the gang {self.spec.name}"), now_s)

    def _forget_link(self) -> None:
        self._is_known = False
        self._epoch += 1
        self._uncredited = self._consumed = 0
        self._wanted = limits.GRAINS
        self.wanted_items = self.waiting = None

    def _open(self) -> None:
        self._is_known = True
        self.send(m.Open(self.id, self.spec, self._generation), NO_PAYLOAD)
        self._offer(m.BlobKind.PROGRAM, 0, self._program)

    def _submit(self, round: RoundLedger, now_s: float) -> None:
        if not round.missing and not self.spec.rounds:
            self._finish(round, now_s)
            return
        try:
            if not self._is_known:
                self._open()
                if round.missing and not round.spec.base and (block := self.items.block_at(round.missing.first()[0])):
                    self._offer(m.BlobKind.ITEMS, block[0], block[2], block[1])
        except GrainflowError as error:
            self.fail(round, error, now_s)
            return
        if round.arguments is not None:
            self._offer(m.BlobKind.ARGUMENTS, round.spec.serial, round.arguments.parts)
        self.send(m.Submit(self.id, round.spec, list(round.missing), self.items.total), NO_PAYLOAD)

    def _offer(self, kind: m.BlobKind, start: int, payload: Payload, stop: int = 0) -> None:
        """What is small goes with the request, and saves a round trip."""
        if payload_bytes(payload) <= limits.SENT_WITH_REQUEST_BYTES and self.spec.gang is None:
            self.send(m.Blob(self.id, kind, start, stop), payload)

    def receive(self, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        if type(message) is m.Results:
            if self.rounds:
                self._arrive(self.rounds[0], message, message.spans, payload, now_s)
        elif type(message) is m.RoundEnd:
            if self.rounds and message.serial == (round := self.rounds[0]).spec.serial:
                round.end = message
                self._finish(round, now_s)
        elif type(message) is m.Timeline and self.timelines is not None:
            self.timelines.add(message, self._epoch, now_s)
        elif type(message) is m.Printed:
            self.output.append(message)
        elif type(message) is m.Want and self.assets is not None:
            self.send(*self.assets.answer(message))
        elif type(message) is m.Revoked:
            self.is_revoked = True
            self.close(self.closed_error(), now_s)
        elif self.rounds:
            self._receive_for(self.rounds[0], message, payload, now_s)

    def _receive_for(self, round: RoundLedger, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        if isinstance(message, m.Failed):
            # Any failure ends a gang, even the loss of a rank whose result is already here.
            if message.cause not in _ROUND_ENDERS and self.spec.gang is None:
                self._arrive(round, message, [(message.index, message.index + 1)], payload, now_s)
            elif message.serial == round.spec.serial:
                round.failure = Arrival(message, payload, 0, self._epoch)
                self._abort(round, now_s)
        elif isinstance(message, m.Pull):
            self._was_pulled = True
            try:
                self._answer(round, message)
            except GrainflowError as error:
                self.fail(round, error, now_s)
        elif isinstance(message, m.Waiting):
            self.wait_reason = message.wait_reason
            since_s = self.waiting[1] if self.waiting else now_s
            self.waiting = (message.reason, since_s) if message.reason else None

    def _arrive(
        self, round: RoundLedger, message: m.Results | m.Failed, spans: list[Span], payload: Payload, now_s: float
    ) -> None:
        is_stale = message.serial != round.spec.serial
        grains = sum(stop - start for start, stop in spans) if is_stale else round.missing.take(spans)
        if grains is None:
            raise ProtocolError("the broker delivered a grain twice")
        cost = self.spec.credit_cost(payload_bytes(payload), grains)
        self._uncredited += cost
        if is_stale or not self.spec.paced:
            self.consume(cost, self._epoch)
        if is_stale:
            return
        for start, stop in spans:
            self.items.release(start, stop, round.missing)
        arrival = Arrival(message, payload, cost, self._epoch)
        if grains:
            round.delivered += grains
            round.counts[message.worker] = round.counts.get(message.worker, 0) + grains
        if type(message) is m.Results:
            round.held = message.held
            if grains:
                round.arrivals.append(arrival)
                try:
                    self.recovery.keep(round, message, payload)
                except GrainflowError as error:
                    self.fail(round, error, now_s)
                    return
        else:
            round.failures += 1
            tolerated = 0 if round.spec.snapshot else self._tolerated
            if tolerated is not None and round.failures > tolerated:
                round.failure = arrival
                self._abort(round, now_s)
                return
            round.arrivals.append(arrival)
        if not round.missing.count and not self.spec.rounds:
            self._finish(round, now_s)

    def consume(self, cost: int, epoch: int, wanted: int = limits.GRAINS) -> None:
        """The user is done with results, and if `wanted` is given is waiting for that grain."""
        if epoch == self._epoch:
            self._consumed += cost
        # Until a quarter of the window is in use the broker cannot be short of credit, and needs no news.
        is_news = self._consumed or wanted not in (self._wanted, limits.GRAINS)
        if is_news and self._uncredited >= self.spec.window_bytes // 4 and not self.is_closed:
            self.send(m.Credit(self.id, self._consumed, wanted), NO_PAYLOAD)
            self._uncredited -= self._consumed
            self._consumed, self._wanted = 0, wanted

    def _answer(self, round: RoundLedger, pull: m.Pull) -> None:
        kind, items, replay = pull.kind, self.items, self.recovery.replay
        if kind is m.BlobKind.ITEMS:
            if isinstance(items, IteratorItems) and items.total is None and pull.start >= items.count:
                self.wanted_items = pull.start, pull.stop
                return
            index, size = pull.start, 0
            block_at = replay.snapshot.find if replay and round.spec.base else items.block_at
            while index < pull.stop and size < limits.PULL_BYTES and (block := block_at(index)) is not None:
                self.send(m.Blob(self.id, kind, block[0], block[1]), block[2])
                index, size = block[1], size + payload_bytes(block[2])
        elif kind is m.BlobKind.PROGRAM:
            self.send(m.Blob(self.id, kind), self._program)
        elif pull.start != round.spec.serial:
            return
        elif kind is m.BlobKind.ARGUMENTS and round.arguments is not None:
            self.send(m.Blob(self.id, kind, pull.start), round.arguments.parts)
        elif kind is m.BlobKind.HISTORY and replay is not None:
            self.send(m.Blob(self.id, kind, pull.start), replay.payload())
        self.send(m.Pulled(self.id, kind, pull.start, items.total), NO_PAYLOAD)

    def supply(self, blocks: list[Block], has_ended: bool, now_s: float) -> None:
        """Take what the caller's thread has read from an iterator."""
        assert isinstance(self.items, IteratorItems)
        self.items.keep(blocks, has_ended)
        if not self.rounds:
            return
        for start, stop, payload in blocks:
            self.send(m.Blob(self.id, m.BlobKind.ITEMS, start, stop), payload)
        start = self.wanted_items[0] if self.wanted_items else self.items.count
        self.wanted_items = None
        self.send(m.Pulled(self.id, m.BlobKind.ITEMS, start, self.items.total), NO_PAYLOAD)
        if has_ended:
            self.rounds[0].missing.remove(self.items.count, limits.GRAINS)
            if not self.rounds[0].missing:
                self._finish(self.rounds[0], now_s)

    def fail(self, round: RoundLedger, error: BaseException, now_s: float) -> None:
        if round.is_over:
            return
        round.error = error
        if round is self.rounds[0]:
            self._abort(round, now_s)
        else:
            self.rounds.remove(round)
            round.is_over = True

    def _abort(self, round: RoundLedger, now_s: float) -> None:
        if self.spec.rounds:
            self.send(m.Stop(self.id, round.spec.serial), NO_PAYLOAD)
        else:
            self.send(m.Close(self.id), NO_PAYLOAD)
        self._finish(round, now_s)

    def _finish(self, round: RoundLedger, now_s: float) -> None:
        round.is_over, round.ended_s = True, now_s
        self.rounds.popleft()
        self.wanted_items = None
        self._number += not round.spec.collect
        self.recovery.end(round)
        round.arguments = None
        if self.spec.rounds:
            self._begin_next(now_s)
        else:
            self.is_closed = True

    def closed_error(self) -> GrainflowError:
        if self.is_revoked:
            return Cancelled(f"the job {self.spec.name} was cancelled, by `grainflow cancel` or `client.cancel`")
        return GrainflowError(f"the job {self.spec.name} is closed")

    def close(self, error: BaseException, now_s: float) -> None:
        """End the job. Rounds that have not finished fail with `error`."""
        if self.is_closed:
            return
        self.is_closed = True
        for round in self.rounds:
            round.error, round.is_over, round.ended_s = error, True, now_s
        self.rounds.clear()
        self.wanted_items = None
        self.recovery.close()
        if self._is_known:
            self.send(m.Close(self.id), NO_PAYLOAD)
