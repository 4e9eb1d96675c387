"""The client's calls as steps that never block, so that the plain and the async client can both drive them."""

from __future__ import annotations

import contextlib
import operator
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from grainflow.calls import results
from grainflow.engine import partial
from grainflow.engine.connection import Connection
from grainflow.engine.loader import Loader
from grainflow.ledger.round import Arrival, RoundLedger
from grainflow.round import Round
from grainflow.shipping.items import IteratorItems
from grainflow_protocol import failures
from grainflow_protocol.errors import Cancelled, GrainflowError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Times

if TYPE_CHECKING:
    from grainflow.display.progress import Bar

TICK_S = 0.1
_QUIET_TICK_S = 1.0  # with no bar to draw
_BAR_AFTER_S = 0.5  # a short call shows no bar, and imports nothing for one
_FIRST_READ = 16
_FIRST = operator.itemgetter(0)


class Call(ABC):
    """One call of the client. `drive` runs it to its end, and the async client has its own loop for that."""

    tick_s = TICK_S
    loader: Loader | None = None  # of the job whose requests a blocking caller serves as it waits

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether `advance` has something to do. Call it with the lock."""

    @abstractmethod
    def advance(self) -> bool:
        """Do what can be done now, without the lock. Returns whether the caller has something to take."""

    @abstractmethod
    def cancel(self) -> None: ...

    def drive(self, timeout_s: float | None = None) -> bool:
        """Block until `advance` is true, or until time is up. Ctrl-C, like any exception, cancels the call."""
        until_s = None if timeout_s is None else time.monotonic() + timeout_s
        loader = self.loader if until_s is None else None  # slow items would overrun a time limit
        is_ready = self.is_ready if loader is None else lambda: loader.has_work or self.is_ready()
        try:
            if loader is not None:
                loader.attend()
            while not self.advance():
                left_s = self.tick_s if until_s is None else min(self.tick_s, until_s - time.monotonic())
                if left_s <= 0:
                    return False
                with self.connection:
                    self.connection.wait(is_ready, left_s)
                if loader is not None:
                    loader.serve()
        except BaseException as error:
            self.end_early(error)
            raise
        finally:
            if loader is not None:
                loader.leave()
        return True

    def end_early(self, error: BaseException) -> None:
        partial.attach(error, self.salvage)
        self.cancel()

    def salvage(self) -> dict[Any, Any]:
        """What `gf.partial` gives."""
        return {}


class RoundCall(Call):
    """One round of a job. Subclasses say what becomes of its results."""

    is_lazy = False  # it reads saved results from its checkpoint only as they are wanted
    loader: Loader

    def __init__(self, loader: Loader, round: RoundLedger | None = None) -> None:
        """A job without rounds is opened for this call alone."""
        super().__init__(loader.connection)
        self.loader, self.ledger = loader, loader.ledger
        self.round = round or RoundLedger()
        self.error: BaseException | None = None
        self._bar: Bar | None = None
        self._shows_progress = loader.options.get("progress")
        self._credit: list[Arrival] = []
        try:
            self._start()
        except BaseException:
            if self.round in self.ledger.rounds.copy():  # a Ctrl-C that was held back until the request had gone
                self.cancel()
            self._close_checkpoint()
            raise

    def _start(self) -> None:
        loader, ledger, items = self.loader, self.ledger, self.loader.items
        first_block = unreadable = None
        if isinstance(items, IteratorItems):
            blocks = items.read(_FIRST_READ)[0] if items.total is None else []
            ledger.keep_items(blocks, items.count, has_ended=items.total is not None)
        else:
            try:
                first_block = loader.first_block()
            except GrainflowError as error:
                unreadable = error
        loader.attend()
        try:
            with self.connection as connection:
                if not ledger.spec.rounds:
                    loader.open()
                connection.check_open()
                if ledger.is_closed:
                    raise ledger.closed_error()
                ledger.start(self.round, time.monotonic(), first_block)
                if unreadable is not None:
                    ledger.fail(self.round, unreadable, time.monotonic())
            if loader.checkpoint is not None:
                loader.serve()
        finally:
            loader.leave()

    def is_ready(self) -> bool:
        round, ledger = self.round, self.ledger
        return bool(round.arrivals or round.is_over or ledger.wanted_items or ledger.output or ledger.reports)

    def _close_checkpoint(self) -> None:
        if (checkpoint := self.loader.checkpoint) is not None and (
            self.ledger.is_closed or not self.ledger.spec.rounds
        ):
            checkpoint.close()
            self.error = self.error or checkpoint.error

    def _recall(self) -> None:
        for message, payload in self.round.recalled.popleft().read():
            self._take(Arrival(message, payload, 0, -1))

    def _take_all(self) -> None:
        round = self.round
        while round.recalled and not self.is_lazy:
            self._recall()
        while round.arrivals:
            self._take(round.arrivals.popleft())

    def _take_what_loads(self) -> None:
        """For `salvage`, where one result that cannot be loaded must not cost the others."""
        while self.round.arrivals or (self.round.recalled and not self.is_lazy):
            with contextlib.suppress(Exception):
                self._take_all()

    def advance(self) -> bool:
        round = self.round
        if (wanted := self.ledger.wanted_items) is not None:
            self._read(wanted[1] - wanted[0])
        if (checkpoint := self.loader.checkpoint) is not None and checkpoint.error is not None:
            with self.connection:
                self.ledger.fail(round, checkpoint.error, time.monotonic())
        is_over = round.is_over  # read first: nothing arrives after it is set
        if self.ledger.output:
            self._show_output()
        self._take_all()
        if self.loader.listener is not None:  # after the results are taken, so that none is seen before its reports
            self.loader.listener.deliver()
        if is_over and self.error is None:
            self.error = round.listener_error or self._error()
            if not self.ledger.rounds:
                self.loader.discard_drafts()
        if is_over and checkpoint is not None and not self.is_lazy:
            self._close_checkpoint()
        self._show_progress(is_over)
        return is_over

    @abstractmethod
    def _take(self, arrival: Arrival) -> None: ...

    def _error(self) -> BaseException | None:
        round, limit = self.round, self.loader.options.get("max_errors")
        if round.failure is None:
            return round.error or self.loader.items.error
        error = results.error_of(round.failure, self.loader, round)
        if limit is not None and (count := round.failures - round.stops) > limit:
            failures.add_note(error, f"grainflow: {count} grains failed, which is past max_errors={limit}")
        return error

    def _read(self, most: int) -> None:
        items = self.loader.items
        assert isinstance(items, IteratorItems)
        blocks, has_ended = items.read(most)
        with self.connection:
            self.ledger.supply(blocks, has_ended, time.monotonic())

    def _give_credit(self, wanted: int = limits.GRAINS) -> None:
        if not self.round.is_over and (self._credit or wanted != limits.GRAINS):
            with self.connection:
                for arrival in self._credit:
                    self.ledger.consume(arrival.cost, arrival.epoch)
                self.ledger.consume(0, 0, wanted)
        self._credit = []

    @property
    def done_count(self) -> int:
        return self.round.delivered + self.round.held

    def _show_output(self) -> None:
        from grainflow.display.output import show

        with contextlib.suppress(IndexError):  # which ends the loop, whichever thread took the last
            while True:
                show(self.ledger.output.popleft())

    def _show_progress(self, is_over: bool) -> None:
        if self._bar is None and self._shows_progress is not False:
            began_s = self.round.started_s
            if self._shows_progress or (not is_over and began_s and time.monotonic() - began_s > _BAR_AFTER_S):
                from grainflow.display.progress import open_bar

                self._bar = open_bar(self.ledger.spec.name, is_asked_for=bool(self._shows_progress))
                self._shows_progress = False
        if self._bar is None and self._shows_progress is False:
            self.tick_s = _QUIET_TICK_S
        if self._bar is not None:
            self._bar.update(self.done_count, self.loader.items.expected, self.round.latest_report)
            if is_over:
                self.hide_progress()

    def hide_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def cancel(self) -> None:
        self.hide_progress()
        if not self.round.is_over:
            with self.connection as connection:
                self.ledger.fail(self.round, Cancelled("the round was cancelled"), time.monotonic())
                connection.pump.announce()
        if self.ledger.is_closed:
            self.loader.discard_drafts()
        self._close_checkpoint()

    def spoil(self, error: BaseException) -> None:
        """Results were lost to `error`, so whoever asks next must hear of it too."""
        self.error = error if isinstance(error, Exception) else Cancelled("the round was interrupted")

    def check(self) -> None:
        """Raise what ended the round. It is apart from `advance` since a grain may raise StopIteration."""
        if self.error is not None:
            raise partial.attach(self.error, self.salvage)

    def summary(self, listed: list[Any] | None, value: Any) -> Round:
        round, end = self.round, self.round.end
        times = end.times if end else Times()
        shares = end.shares if end else {}
        return Round(
            number=round.spec.number,
            results=listed,
            value=value,
            seconds=round.ended_s - round.started_s,
            counts=dict(sorted((dict.fromkeys(shares, 0) | round.counts).items())),
            shares=dict(sorted(shares.items())),
            restored=round.restored,
            moved=end.moved if end else 0,
            device_seconds=times.device_s,
            transfer_seconds=times.transfer_s,
            queue_seconds=times.queue_s / max(round.delivered, 1),
            setup_seconds=times.setup_s + times.init_s,
            swapped_bytes=times.swapped_bytes,
            _parts=end.parts if end else {},
        )


class ListCall(RoundCall):
    """Keeps every result."""

    def __init__(self, loader: Loader, round: RoundLedger | None = None) -> None:
        self.chunks: list[results.Chunk] = []  # as they arrived
        super().__init__(loader, round)

    def _take(self, arrival: Arrival) -> None:
        self.chunks += results.chunks_of(arrival, self.loader, self.round)

    def salvage(self) -> dict[Any, Any]:
        self._take_what_loads()
        return results.by_index(self.chunks)

    def outcome(self) -> list[Any]:
        self.check()
        listed: list[Any] = []
        for _, chunk in sorted(self.chunks, key=_FIRST):
            listed += chunk
        return listed

    def as_round(self) -> Round:
        return self.summary(self.outcome(), None)
