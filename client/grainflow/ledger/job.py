"""The record of what a job still lacks. It holds counts, ranges and bytes, and waits for nothing.

The client is the only store. After a broken link the ledger submits what is missing with the same messages
that it sent the first time. When it needs items, a file or saved results, it queues a request.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

from grainflow.ledger.recovery import Recovery
from grainflow.ledger.requests import Block, CloseJournal, Journal, ReadAsset, ReadItems, ReadSaved, Request
from grainflow.ledger.round import Arrival, Recalled, RoundLedger, UnreadReports
from grainflow.ledger.timeline import Timelines
from grainflow_protocol.errors import Cancelled, ConnectError, GrainflowError, ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.spans import Blocks, Span, Spans

_ROUND_ENDERS = (m.Cause.JOB, m.Cause.SETUP_LOST)


def _ignore(*_: object) -> None:
    pass


class Ledger:
    def __init__(
        self,
        id: int,
        spec: m.JobSpec,
        program: Payload,
        total: int | None,
        tolerated: int | None,
        journal: Journal | None = None,
    ) -> None:
        """`tolerated` is how many failed grains a round survives, or `None` for any number."""
        self.id = id
        self.spec = spec
        self.total = total  # None until an iterator has ended
        self.rounds: deque[RoundLedger] = deque()  # the first is under way
        self.is_closed = False
        self.is_revoked = False
        self.returns_errors = False  # if so, a grain that was stopped is not counted against `tolerated`
        self.timelines = Timelines() if spec.rounds else None
        self.waiting: tuple[str, float] | None = None  # for what, and since when
        self.wait_reason = m.WaitReason.WORKERS
        self.remedy = ""  # replaces the usual advice for a lack of workers
        self.output: deque[m.Printed] = deque(maxlen=1024)
        self.reports: deque[UnreadReports] = deque()
        self.on_unread_reports: Callable[[], None] = _ignore  # no caller has come for them
        self.cancelled_s: float | None = None  # when a round whose grains report was last broken off
        self._has_reported = False
        self.requests: deque[Request] = deque()
        self.wanted_items: Span | None = None  # of an iterator, which only its caller's thread may read
        self.on_request: Callable[[], None] = _ignore
        self.send: Callable[[m.Message, Payload], None] = _ignore
        self.recovery = Recovery(spec, total or 0, journal)
        self._kept: Blocks[Payload] | None = None  # an iterator's items, until their results have arrived
        self._kept_count = 0
        self._first_block: Block | None = None
        self._generation = 0
        self.program = program
        self._tolerated = tolerated
        self._serial = self._number = 0
        self._is_known = False  # the broker has been told of the job on this link
        self._is_restoring = False  # the first round waits for what the journal has of it
        self._was_pulled = False
        self._epoch = 0  # counts the links
        self._uncredited = self._consumed = self._read_report_bytes = 0
        self._wanted = limits.GRAINS

    @property
    def is_new(self) -> bool:
        """Whether no round has been started."""
        return not self._serial

    @property
    def cancel_grace_s(self) -> float:
        return limits.REPORTING_CANCEL_GRACE_S if self.spec.cancel_grace_s is None else self.spec.cancel_grace_s

    def _request(self, request: Request) -> None:
        self.requests.append(request)
        self.on_request()

    def start(self, round: RoundLedger, now_s: float, first_block: Block | None = None) -> None:
        self._first_block = first_block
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

    def lacks(self, start: int, stop: int) -> bool:
        """Whether the round under way still waits for any of these grains."""
        return bool(self.rounds and self.rounds[0].missing.within(start, stop))

    def is_current(self, serial: int) -> bool:
        return bool(self.rounds) and self.rounds[0].spec.serial == serial

    def _begin_next(self, now_s: float) -> None:
        if self.recovery.wants_snapshot(self._number, bool(self.rounds)):
            self.rounds.appendleft(RoundLedger(collect=True, snapshot=True))
        if not self.rounds:
            return
        round = self.rounds[0]
        round.missing.add(0, limits.GRAINS if self.total is None else self.total)
        round.started_s = now_s
        self._renumber(round)
        if self.recovery.begin(round):
            self._is_restoring = True
            self._request(ReadSaved(round, self.recovery.needs_saved_snapshot(self._number)))
        else:
            self._submit(round, now_s)

    def restore(
        self, round: RoundLedger, snapshot: list[Block] | None, done: Spans, recalled: deque[Recalled], now_s: float
    ) -> None:
        """Take what the journal has of a round, and submit the rest."""
        if round.is_over:
            return
        self._is_restoring = False
        self.recovery.restore(round, snapshot, done, recalled)
        self._renumber(round)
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
        if self.rounds and not self._is_restoring:
            self.rounds[0].held = 0
            self._renumber(self.rounds[0])  # workers that still have the job were told to stop the old serial
            self._submit(self.rounds[0], now_s)
        elif was_known and self.spec.state is not m.State.NONE and not self.is_closed:
            self._open()  # claims the state that the broker has kept, before its grace period ends

    def lose_link(self, now_s: float) -> None:
        """A gang's program is never offered, so only one that was pulled may have begun."""
        if self.spec.gang is not None and self._was_pulled:
            self.close(ConnectError(f"the link to the broker broke, which ended the gang {self.spec.name}"), now_s)

    def _forget_link(self) -> None:
        self._is_known = False
        self._epoch += 1
        self._uncredited = self._consumed = self._read_report_bytes = 0
        self._wanted = limits.GRAINS
        self.wanted_items = self.waiting = None

    def _open(self) -> None:
        self._is_known = True
        self.send(m.Open(self.id, self.spec, self._generation), NO_PAYLOAD)
        self._offer(m.BlobKind.PROGRAM, 0, self.program)

    def _submit(self, round: RoundLedger, now_s: float) -> None:
        if not round.missing and not self.spec.rounds:
            self._finish(round, now_s)
            return
        if not self._is_known:
            self._open()
            block, self._first_block = self._first_block, None
            if self._kept is not None and round.missing:
                block = self._kept.find(round.missing.first()[0])
            if block is not None:
                self._offer(m.BlobKind.ITEMS, block[0], block[2], block[1])
        if round.arguments is not None:
            self._offer(m.BlobKind.ARGUMENTS, round.spec.serial, round.arguments.parts)
        self.send(m.Submit(self.id, round.spec, list(round.missing), self.total, self.recovery.can_rebuild), NO_PAYLOAD)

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
        elif type(message) is m.Want:
            self._request(ReadAsset(message, payload, self._epoch))
        elif type(message) is m.Revoked:
            self.is_revoked = True
            self.close(self.closed_error(), now_s)
        elif self.rounds:
            self._receive_for(self.rounds[0], message, payload, now_s)

    def _receive_for(self, round: RoundLedger, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        if isinstance(message, m.Progress):
            self._has_reported = True
            if message.serial == round.spec.serial:
                round.latest_report = message.latest
                if self.spec.has_listener:
                    self.reports.append(UnreadReports(round, message, payload, self._epoch, now_s))
            else:
                self.read_reports(payload_bytes(payload), self._epoch)
        elif isinstance(message, m.Withdraw):
            if message.index in round.withdrawals:
                round.withdrawals[message.index] = False
        elif isinstance(message, m.Failed):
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
        arrival = Arrival(message, payload, cost, self._epoch)
        if self._kept is not None:
            if type(message) is m.Failed:
                arrival = arrival._replace(block=self._kept.find(message.index))
            for first, last, _ in [block for span in spans for block in self._kept.touching(*span)]:
                if not round.missing.within(first, last):
                    self._kept.pop(first)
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
        elif type(message) is m.Failed:
            if not round.failures:
                replay = self.recovery.replay
                round.failed_arguments, round.recipe = round.arguments, None if replay is None else replay.recipe()
            round.failures += 1
            round.stops += message.is_stopped and self.returns_errors
            if message.index in round.withdrawals:
                round.withdrawals[message.index] = message.cause is m.Cause.WITHDRAWN
            tolerated = 0 if round.spec.snapshot else self._tolerated
            if tolerated is not None and round.failures - round.stops > tolerated:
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
            if self.recovery.is_journal_behind:
                return  # a slow disk slows the job, rather than fill the memory
            self.send(m.Credit(self.id, self._consumed, wanted), NO_PAYLOAD)
            self._uncredited -= self._consumed
            self._consumed, self._wanted = 0, wanted

    def read_reports(self, size: int, epoch: int) -> None:
        self._read_report_bytes += size if epoch == self._epoch else 0
        if self._read_report_bytes >= limits.UNREAD_REPORT_BYTES // 8 and not self.is_closed:
            self.send(m.ProgressRead(self.id, self._read_report_bytes), NO_PAYLOAD)
            self._read_report_bytes = 0

    def stop_grain(self, round: RoundLedger, index: int) -> None:
        round.stopped.add(index)
        if not round.is_over and index in round.missing:
            self.send(m.StopGrain(self.id, round.spec.serial, index), NO_PAYLOAD)

    def withdraw(self, round: RoundLedger, index: int) -> None:
        """Ask for a grain to be cancelled unless it has started. The answer comes in `round.withdrawals`."""
        if not round.is_over and index in round.missing:
            round.withdrawals[index] = None
            self.send(m.Withdraw(self.id, round.spec.serial, index), NO_PAYLOAD)

    def release_credit(self) -> None:
        """Call now and then, to send the credit that was withheld while the journal was behind."""
        self.consume(0, self._epoch)

    def _answer(self, round: RoundLedger, pull: m.Pull) -> None:
        kind, replay = pull.kind, self.recovery.replay
        if kind is m.BlobKind.ITEMS:
            blocks = replay.snapshot if replay and round.spec.base else self._kept
            if blocks is None:
                self._request(ReadItems(pull, self._serial))
                return
            if self.total is None and pull.start >= self._kept_count:
                self.wanted_items = pull.start, pull.stop
                return
            index, size = pull.start, 0
            while index < pull.stop and size < limits.PULL_BYTES and (block := blocks.find(index)) is not None:
                self.send(m.Blob(self.id, kind, block[0], block[1]), block[2])
                index, size = block[1], size + payload_bytes(block[2])
        elif kind is m.BlobKind.PROGRAM:
            self.send(m.Blob(self.id, kind), self.program)
        elif pull.start != round.spec.serial:
            return
        elif kind is m.BlobKind.ARGUMENTS and round.arguments is not None:
            self.send(m.Blob(self.id, kind, pull.start), round.arguments.parts)
        elif kind is m.BlobKind.HISTORY and replay is not None:
            self.send(m.Blob(self.id, kind, pull.start), replay.payload())
        self.send(m.Pulled(self.id, kind, pull.start, self.total), NO_PAYLOAD)

    def _send_blocks(self, blocks: list[Block], pull_start: int) -> None:
        for start, stop, payload in blocks:
            self.send(m.Blob(self.id, m.BlobKind.ITEMS, start, stop), payload)
        self.send(m.Pulled(self.id, m.BlobKind.ITEMS, pull_start, self.total), NO_PAYLOAD)

    def send_items(self, request: ReadItems, blocks: list[Block], now_s: float) -> None:
        """An answer that comes after its round or its link has ended is dropped, since the broker asks again."""
        if self.rounds and request.serial == self._serial:
            self._send_blocks(blocks, request.pull.start)

    def send_asset(self, request: ReadAsset, asset: m.Asset, payload: Payload, now_s: float) -> None:
        if request.epoch == self._epoch and not self.is_closed:
            self.send(asset, payload)

    def refuse(self, request: Request, error: GrainflowError, now_s: float) -> None:
        """A request cannot be answered. Without its items a round fails, and without anything else the job does."""
        if not isinstance(request, ReadItems):
            self.close(error, now_s)
        elif self.rounds and request.serial == self._serial:
            self.fail(self.rounds[0], error, now_s)

    def keep_items(self, blocks: Iterable[Block], count: int, *, has_ended: bool = False) -> None:
        """Hold what has been read from an iterator, which has now given `count` items."""
        self._kept = self._kept or Blocks()
        for block in blocks:
            self._kept.put(*block)
        self._kept_count = count
        if has_ended:
            self.total = count

    def supply(self, blocks: list[Block], has_ended: bool, now_s: float) -> None:
        """Answer `wanted_items` with what the caller's thread has read from its iterator."""
        self.keep_items(blocks, blocks[-1][1] if blocks else self._kept_count, has_ended=has_ended)
        if not self.rounds:
            return
        wanted, self.wanted_items = self.wanted_items, None
        self._send_blocks(blocks, wanted[0] if wanted else self._kept_count)
        if has_ended:
            self.rounds[0].missing.remove(self._kept_count, limits.GRAINS)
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
        if self._has_reported or self.spec.cancel_grace_s:
            self.cancelled_s = now_s
        if self.spec.rounds:
            self.send(m.Stop(self.id, round.spec.serial), NO_PAYLOAD)
        else:
            self.send(m.Close(self.id), NO_PAYLOAD)
        self._finish(round, now_s)

    def _finish(self, round: RoundLedger, now_s: float) -> None:
        round.is_over, round.ended_s = True, now_s
        self.rounds.popleft()
        self.wanted_items, self._is_restoring = None, False
        self._number += not round.spec.collect
        self.recovery.end(round)
        round.arguments = None
        if self.spec.rounds:
            self._begin_next(now_s)
        else:
            self.is_closed = True
            self.on_request = self.on_unread_reports = _ignore  # the callbacks would keep the job's items alive

    def closed_error(self) -> GrainflowError:
        if self.is_revoked:
            return Cancelled(f"the job {self.spec.name} was cancelled, by `grainflow cancel` or `client.cancel`")
        return GrainflowError(f"the job {self.spec.name} is closed")

    def close(self, error: BaseException, now_s: float) -> None:
        """End the job. Rounds that have not finished fail with `error`."""
        if self.is_closed:
            return
        self.is_closed = True
        if self.rounds and (self._has_reported or self.spec.cancel_grace_s):
            self.cancelled_s = now_s
        for round in self.rounds:
            round.error, round.is_over, round.ended_s = error, True, now_s
        self.rounds.clear()
        self.wanted_items = None
        if self.recovery.close():
            self._request(CloseJournal())
        self.on_request = self.on_unread_reports = _ignore
        if self._is_known:
            self.send(m.Close(self.id), NO_PAYLOAD)
