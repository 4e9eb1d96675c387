"""Who has which grains.

Every undelivered grain of a round is in one place: the pool, a seat's queue, a move, a flight, or held on a
worker inside a partial reduction.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from grainflow_broker.core.costs import Costs, Stretch
from grainflow_broker.core.paces import Pace
from grainflow_broker.core.peers import Client, Peer, Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import (
    BlobKind,
    Cause,
    JobSpec,
    Open,
    RoundSpec,
    State,
    Submit,
    Times,
    WorkerTotals,
)
from grainflow_protocol.wire.spans import Blocks, Span, SpanMap, Spans

if TYPE_CHECKING:
    from grainflow_broker.core.gathering import Gang
    from grainflow_broker.core.history import PastRound
    from grainflow_broker.core.moves import Move
    from grainflow_broker.core.outlook import Outlook
    from grainflow_broker.core.parking import Steps

Plan = dict["Seat", list[Span]]


class Round:
    def __init__(self, spec: RoundSpec, missing: list[Span], now_s: float) -> None:
        self.spec = spec
        self.started_s = now_s
        self.told_s = now_s  # when the client last heard how many grains are held
        self.undelivered = Spans(missing)
        self.undealt = Spans(missing)  # neither in flight nor held
        self.pool = Spans()  # undealt, and in nobody's share
        self.flight_count = 0
        self.held_count = 0
        self.hungry: dict[Seat, None] = {}  # would take more, and found none
        self.outlook: Outlook | None = None
        self.is_brief = False  # expected to be over in about a round trip
        self.deals_whole_shares = False  # a brief one does, until the first report
        self.moved = 0
        self.times = Times()

        self.troubled = Spans()  # failed before, so they travel alone
        self.suspects = Spans()  # were running when a worker died
        self.failures: dict[int, list[Cause]] = {}
        self.failed_on: dict[int, set[str]] = {}
        self.too_small: dict[int, int] = {}  # the largest device memory that a grain ran out of
        self.setup_deaths = 0

        # For `history`.
        self.parts: dict[str, WorkerTotals] = {}
        self.trace: list[tuple[str, int, float, bytes]] = []
        self.failed_count = 0
        self.is_spoiled = False  # by a failure that is no single grain's


class Flight:
    """A batch that a worker has not yet accounted for."""

    __slots__ = ("has_twin", "remaining", "round", "sent_s", "work")

    def __init__(self, round: Round, start: int, stop: int, work: float, now_s: float) -> None:
        self.round = round
        self.remaining = Spans(((start, stop),))
        self.work = work
        self.sent_s = now_s
        self.has_twin = False


class Seat:
    """One worker's part in one job."""

    def __init__(self, job: Job, worker: Worker, pace: Pace) -> None:
        self.job = job
        self.worker = worker
        self.pace = pace
        self.lanes = worker.hardware.lanes_for(job.spec) * (job.spec.group or 1)  # grains that run at once
        self.is_benched = False
        self.is_too_small = False  # for the job's setup

        # For `placement`.
        self.has_memory = job.spec.requirements is None or not job.spec.requirements.memory
        self.asked_s: float | None = None  # since when it has had grains ready and no way to run them
        self.queued_s = 0.0  # when it asked for the memory that it has
        self.granted_s = 0.0  # when it got it, plus the time that it has since waited for a turn
        self.waits_for = ""  # if it is closed, which is in one of two ways:
        self.is_shut_out = job.gang is not None  # it has no share
        self.delay_s = 0.0  # it keeps its share, and is expected to start this late

        self.queue: deque[Span] = deque()  # its undealt share, run from the front and stolen from the back
        self.moves_in: list[Move] = []
        self.flights: dict[int, Flight] = {}
        self.held = Spans()
        self.anchor_s = 0.0  # when it is taken to have started on what is in flight
        self.lead_s = worker.round_trip_s  # from sending a batch to hearing of it, less its time on the worker
        self.is_stuck = False
        self.is_recalled = False
        self.is_flushing = False
        self.is_on_trial = False
        self.stretches: list[Stretch] = []  # this round's timings

        self.is_loaded = False
        self.is_loading = False
        self.blobs: dict[BlobKind, int] = {}
        self.blocks: Blocks[int] = Blocks()  # their sizes
        self.passing_blocks: list[int] = []  # those that it will not keep
        self.kept_bytes = 0

    @property
    def takes_work(self) -> bool:
        return self.worker.takes_work and not self.is_benched and not self.is_shut_out

    def can_adopt_from(self, home: Seat) -> bool:
        """State made on a CPU cannot land on a GPU, since nothing says which of its arrays belong on the device."""
        return not self.job.is_pinned and (home.worker.hardware.kind != "cpu" or self.worker.hardware.kind == "cpu")

    def load(self) -> None:
        if not self.is_loaded:
            self.is_loaded = True
            self.worker.close_finished_jobs()
            self.worker.send(Open(self.job.handle, self.job.spec))

    def flight_work(self) -> float:
        work = 0.0
        for flight in self.flights.values():
            work += flight.work
        return work

    def flight_grains(self) -> int:
        return sum(flight.remaining.count for flight in self.flights.values())

    def share_work(self) -> float:
        """What is promised to it and not yet dealt."""
        work = self.job.costs.work
        return sum(work(*span) for span in self.queue) + sum(work(*move.span) for move in self.moves_in if move.due)

    def add_flight(self, batch: int, flight: Flight, now_s: float) -> None:
        worker = self.worker
        if not self.flights:
            self.anchor_s = now_s + self.lead_s
        if not worker.flight_count and not worker.cancelled:
            worker.heard_s = now_s
        self.flights[batch] = flight
        worker.flight_count += 1
        flight.round.flight_count += 1

    def remove_flight(self, batch: int) -> None:
        self.worker.flight_count -= 1
        self.flights.pop(batch).round.flight_count -= 1
        self.is_stuck = False


class Job:
    def __init__(self, client: Client, id: int, handle: int, spec: JobSpec, now_s: float) -> None:
        self.client = client
        self.id = id
        self.handle = handle
        self.spec = spec
        self.is_staged = spec.state is not State.NONE
        self.opened_s = now_s
        self.is_open = True
        self.is_parked = False
        self.gang: Gang | None = None
        self.wants: dict[str, list[Peer]] = {}  # asked of the client, and who is waiting for each
        self.has_assets = False
        self.generation = 0
        self.base = 0  # of the blocks that are cached
        self.steps: Steps | None = None
        self.holds_values = True  # until some were lost with a worker
        self.total: int | None = None
        self.supplied = 0  # the end of the last block of items that has come
        self.seats: dict[Worker, Seat] = {}
        self.round: Round | None = None
        self.next_submit: Submit | None = None  # waits for a cancelled round's stragglers, or for moves
        self.rounds_run = 0
        self.waiting_for = ""
        self.has_borrowed = False  # the memory of an idle job
        self.past: deque[PastRound] = deque(maxlen=limits.PAST_ROUNDS)

        self.costs = Costs()
        self.homes: SpanMap[Seat] = SpanMap()  # where each grain last ran, or its state landed
        self.plan: Plan | None = None
        self.has_brief_plan = False
        self.fractions: dict[str, float] = {}  # of the plan

        self.blobs: dict[BlobKind, tuple[int, Payload]] = {}
        self.blocks: Blocks[Payload] = Blocks()
        self.pulls: dict[tuple[BlobKind, int], int] = {}  # (kind, start) to stop
        self.unread_bytes = 0  # of results that the client has not given credit for
        self.wanted = limits.GRAINS

        # Bytes and seconds are per grain, but for `value_bytes`, which is per node of a reduction.
        self.item_bytes = 0.0
        self.result_bytes = 0.0
        self.value_bytes = 0
        self.state_bytes = 0
        self.init_s = 0.0
        self.move_bytes_per_s = 200e6  # a guess, until a move has been timed
        self.move_count = 0
        self.is_pinned = False  # its state cannot be pickled

    @property
    def has_blocks(self) -> bool:
        return not self.spec.indexed or bool(self.base)

    def working_seats(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.takes_work]
