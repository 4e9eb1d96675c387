"""The client's record of one round."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from grainflow.ledger.replay import Recipe
from grainflow_protocol.payloads import Frozen
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.spans import Spans


class Arrival(NamedTuple):
    message: m.Results | m.Failed
    payload: Payload
    cost: int  # in credit
    epoch: int
    block: tuple[int, int, Payload] | None = None  # of a failed grain's item, if that came from an iterator


class UnreadReports(NamedTuple):
    round: RoundLedger
    message: m.Progress
    payload: Payload
    epoch: int
    arrived_s: float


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
        self.stops = 0  # the failures that were asked for
        self.stopped: set[int] = set()  # grains that have been told to stop
        self.withdrawals: dict[int, bool | None] = {}  # whether each grain was cancelled in time; None: not yet known
        self.latest_report = ""
        # These two are kept from its first failure on, for `gf.replay`.
        self.failed_arguments: Frozen | None = None
        self.recipe: Recipe | None = None
        self.listener_error: BaseException | None = None
        self.started_s = self.ended_s = 0.0
        self.is_over = False
        # At most one of these is set, and says how the round ended.
        self.end: m.RoundEnd | None = None
        self.failure: Arrival | None = None
        self.error: BaseException | None = None
