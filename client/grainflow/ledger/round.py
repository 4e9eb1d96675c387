"""The client's record of one round."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from grainflow_protocol.payloads import Frozen
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.spans import Spans


class Arrival(NamedTuple):
    message: m.Results | m.Failed
    payload: Payload
    cost: int  # in credit
    epoch: int


class Recalled(NamedTuple):
    """Results that are in the checkpoint."""

    first: int  # their lowest index
    read: Callable[[], list[tuple[m.Results, Payload]]]


class RoundLedger:
    def __init__(self, arguments: Frozen | None = None, *, collect: bool = False, snapshot: bool = False) -> None:
        self.arguments = arguments
        self.arguments_digest = ""
        self.spec = m.RoundSpec(collect=collect, snapshot=snapshot)
        self.recalled: deque[Recalled] = deque()
        self.restored = 0
        self.size = 0  # of a snapshot
        self.missing = Spans()
        self.arrivals: deque[Arrival] = deque()
        self.counts: dict[str, int] = {}
        self.delivered = 0
        self.held = 0
        self.failures = 0
        self.started_s = self.ended_s = 0.0
        self.is_over = False
        # At most one of these is set, and says how the round ended.
        self.end: m.RoundEnd | None = None
        self.failure: Arrival | None = None
        self.error: BaseException | None = None
