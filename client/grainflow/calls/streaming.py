"""The call behind `imap` and `as_completed`."""

from __future__ import annotations

from collections import deque
from typing import Any

from grainflow.calls import results
from grainflow.calls.base import RoundCall
from grainflow.engine import partial
from grainflow.engine.loader import Loader
from grainflow.ledger.round import Arrival
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Failed


class StreamCall(RoundCall):
    """Hands results on, in order or as they come, and takes more only as those are read."""

    is_lazy = True

    def __init__(self, loader: Loader, *, ordered: bool) -> None:
        self.is_ordered = ordered
        self._early: dict[int, tuple[list[Any], Arrival | None]] = {}
        self._next = 0
        self._ready: deque[tuple[int, list[Any], Arrival | None]] = deque()
        super().__init__(loader)

    def _take(self, arrival: Arrival) -> None:
        chunks = results.chunks_of(arrival, self.loader, self.round)
        chunks.sort(key=lambda chunk: chunk[0])
        for start, chunk in chunks:
            # Reading the arrival's last chunk returns its credit. The pickle is no longer needed.
            receipt = arrival._replace(payload=()) if start == chunks[-1][0] else None
            if self.is_ordered:
                self._early[start] = chunk, receipt
            else:
                self._ready.append((start, chunk, receipt))
        while self._next in self._early:
            chunk, receipt = self._early.pop(self._next)
            self._ready.append((self._next, chunk, receipt))
            self._next += len(chunk)

    def advance(self) -> bool:
        is_over, recalled = super().advance(), self.round.recalled
        while recalled and not self._ready and (not self.is_ordered or recalled[0].first <= self._next):
            self._recall()
        self._give_credit(self._next if self._early and not self._ready else limits.GRAINS)
        return is_over or bool(self._ready)

    def next_chunk(self) -> results.Chunk | None:
        """Call when `advance` was true. `None` ends the stream."""
        if not self._ready:
            self._close_checkpoint()
            self.check()
            return None
        start, chunk, receipt = self._ready.popleft()
        if receipt is not None:
            if not self.ledger.returns_errors and isinstance(receipt.message, Failed):
                self.cancel()
                raise partial.attach(chunk[0], self.salvage)
            self._credit.append(receipt)
        return start, chunk

    def abandon(self) -> None:
        self.hide_progress()
        if not self.round.is_over:
            self.connection.abandon(self.ledger)
        self._close_checkpoint()

    def salvage(self) -> dict[Any, Any]:
        self._take_what_loads()
        unread = [*self._ready, *((start, *rest) for start, rest in self._early.items())]
        return results.by_index(
            (start, chunk)
            for start, chunk, receipt in unread
            if self.ledger.returns_errors or receipt is None or not isinstance(receipt.message, Failed)
        )
