"""What a worker holds for a job: its code, its items, its grains, and the batches it has yet to finish."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from grainflow_gpuworker.models.tuning import tuner_for
from grainflow_gpuworker.run.folding import HeldFold
from grainflow_protocol.files.notes import Notes
from grainflow_protocol.grain import Grain
from grainflow_protocol.program import Program
from grainflow_protocol.wire.link import Buffer, Payload
from grainflow_protocol.wire.messages import Batch, BlobKind, Cause, JobSpec, State, Times
from grainflow_protocol.wire.spans import Blocks, Span, Spans

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Packed:
    """A payload, loaded when first needed."""

    __slots__ = ("notes", "payload", "value")

    def __init__(self, payload: Payload, notes: Notes | None = None) -> None:
        self.payload = payload
        self.value: Any = None
        self.notes = notes

    def get(self, load: Callable[[Payload], Any]) -> Any:
        # Two lanes may both load it at once. That wastes a little time, but each gets a valid copy.
        if (value := self.value) is None:
            value = self.value = load(self.payload)
        return value


ItemBlock = tuple[int, int, Packed]


class Failure(NamedTuple):
    """A pickled exception, with the fields of its `Raised` message."""

    grain: int
    cause: Cause
    parts: list[Buffer]
    text: str
    is_loading: bool = False
    is_disk_full: bool = False
    is_stopped: bool = False
    has_made_room: bool = False  # a kept value has given way, so another try may fit


class Rejected(NamedTuple):
    """Replaces the result of a grain whose outputs have not arrived, or whose vectorized call was stopped."""

    error: Exception

    def __reduce__(self) -> NoReturn:
        raise self.error


class LoadedJob:
    def __init__(self, handle: int, spec: JobSpec, lanes: int) -> None:
        self.handle = handle
        self.spec = spec
        self.seed = int.from_bytes(spec.seed, "little")
        self.lanes = lanes
        self.is_staged = spec.state is not State.NONE
        self.is_closed = False
        self.confirms_close = True
        self.stopped_serial = -1
        self.stopped_grains: set[tuple[int, int]] = set()  # each with its round's serial
        self.tuner = tuner_for(spec.function) if spec.tunes_group else None
        self.weight, self.limit = (
            (1.0, 1.0) if spec.requirements is None else (spec.requirements.weight, spec.requirements.limit)
        )

        self.blobs: dict[BlobKind, Packed] = {}
        self.blocks: Blocks[Packed] = Blocks()
        self.batches: list[ActiveBatch] = []

        self.program: Program | None = None
        self.is_awaited = False  # the broker is waiting to hear that it has loaded
        self.asked_s = 0.0  # when the broker asked for that
        self.queued_s = 0.0  # how long it then waited for other jobs, until a batch takes it
        self.trace = b""  # of its loading, until a batch takes it
        self.state: Any = None
        self.setup_s = 0.0  # time spent loading and in `setup` that has not been reported yet
        self.grains: dict[int, Grain] = {}
        self.unbuilt: set[int] = set()  # grains whose `init` has not succeeded
        self.fold: HeldFold | None = None

        self.pace_s = 0.0  # wall time of a grain on one lane, lately
        self.result_bytes = 0.0
        self.leaves_are_atoms = False
        self.waits_for_device = False  # whether its recent slices left nothing queued on the GPU
        self.failures_in_row = 0
        self.halved_group: tuple[int, int] | None = None  # the round's serial and the start of the latest
        self.has_warned_of_halving = False
        self.was_short_of_memory = False
        self.short_on_one_lane: dict[int, int] = {}  # for grains that ran out of memory: the round's serial

    def free(self) -> None:
        """Drop the job's data now. The cycle through its batches would otherwise keep it until a collection."""
        self.batches, self.grains, self.blobs, self.blocks = [], {}, {}, Blocks()
        self.program = self.state = self.fold = None

    @property
    def group(self) -> int:
        """How many grains one call gets."""
        return self.spec.group or 1 if self.tuner is None else self.tuner.size

    def next_batch(self) -> ActiveBatch | None:
        for batch in self.batches:
            if batch.todo.count:
                return batch
        return None


class ActiveBatch:
    """A batch, from its arrival until each of its grains has been reported."""

    def __init__(self, job: LoadedJob, message: Batch, now_s: float) -> None:
        self.job = job
        self.message = message
        self.id, self.round = message.batch, message.round
        self.arrived_s = self.reported_s = now_s
        self.todo = Spans(((message.start, message.stop),))
        self.slices = 0  # how many of its slices are running
        self.has_started = False
        self.busy_s = 0.0
        self.result_bytes = 0
        self.has_overrun = self.is_retired = False
        self.wishes: dict[bytes, Any] = {}  # for the files that its items mention, by their paths on the client
        # These are taken now, since the broker may replace or drop them before this batch has run.
        self.blocks = job.blocks.touching(message.start, message.stop)
        self.arguments = job.blobs.get(BlobKind.ARGUMENTS) if message.round.has_arguments else None
        self.history = job.blobs.get(BlobKind.HISTORY)
        self.clear_report()

    def clear_report(self) -> None:
        self.ran: list[tuple[int, int, float]] = []
        self.returned: list[Span] = []
        self.delivered: list[Span] = []
        self.parts: list[Buffer] = []
        self.unsent_bytes = 0
        self.times = Times()
        self.state_bytes = 0
        self.trace = b""

    def grain_s(self) -> float:
        """How long the batch's next grain should take, or 0 if there is no estimate."""
        message = self.message
        if self.round.collect:
            return 0.0
        each_s = max(self.job.pace_s, message.expected_s * self.job.lanes / (message.stop - message.start))
        return each_s * self.job.group

    @property
    def lacks_items(self) -> bool:
        """Whether one of its blocks could not be fetched from the client."""
        return not all(block.payload for _, _, block in self.blocks)

    @property
    def is_wanted(self) -> bool:
        return not self.job.is_closed and self.round.serial > self.job.stopped_serial


class Slice:
    """Consecutive grains of a batch that one lane runs without taking the worker's lock."""

    def __init__(self, batch: ActiveBatch, start: int, stop: int, block: ItemBlock | None, now_s: float) -> None:
        self.batch = batch
        self.start = start
        self.stop = stop
        self.block = block
        self.keys = block[2].notes.keys if block and block[2].notes else ()  # of the block's items, with `key=`
        self.began_s = self.checked_s = now_s
        self.long_s = 0.0  # if not 0, the slice may run for this long, and polls the link now and then
        self.marks: list[tuple[int, float]] = []  # at each poll: how many grains were done, and the time
        self.busy_s = 0.0  # its part of the wall time, which lanes share
        self.lane: Any = None
        self.inputs: object = None  # kept alive, or the lane that loaded them could reuse their device memory
        self.may_overlap = False  # the lane may start the next slice before this one has finished on the device
        self.await_device: Callable[[], tuple[float, float]] | None = None  # set if the lane did move on

        # The lane takes items from `source` and appends to `results`. Another thread may empty `source`, to end the
        # slice after the running grain, and may read `results`.
        self.source: Iterator[Any] | None = None
        self.results: list[Any] = []
        self.packing = threading.Lock()
        self.sent = 0  # how many results the lane or the background thread has taken for pickling
        self.accounted = 0  # how many of those have been added to a report
        self.is_building = self.is_compiling = False
        self.round = batch.round.number  # the round number that seeds the random streams

        self.partial: Any = None  # in a reducing job, the `SliceFold` of its results
        self.init_s = self.compile_s = 0.0
        self.device_s = self.transfer_s = self.overlappable_s = 0.0
        self.packed: list[tuple[int, int, list[Buffer]]] = []
        self.failures: list[Failure] = []
        self.copies: dict[tuple[bytes, str], Any] = {}  # of its items' files
        self.outputs: dict[int, Any] = {}  # by index, until they have been delivered

    @property
    def index(self) -> int:
        """The index of the grain that is running."""
        return self.start + len(self.results)

    @property
    def blocks(self) -> list[ItemBlock]:
        """Those that hold its items. Only a tuned call's slice has more than one."""
        if self.block is None or self.stop <= self.block[1]:
            return [] if self.block is None else [self.block]
        return [block for block in self.batch.blocks if block[0] < self.stop and self.start < block[1]]

    def identify(self, index: int | None = None) -> tuple[int, int, int]:
        index = self.index if index is None else index
        if self.block is not None and self.keys:
            index = self.keys[min(index - self.block[0], len(self.keys) - 1)]
        return self.batch.job.seed, self.round, index

    def cut_short(self) -> Span:
        """Remove and return the grains that have not started. `list` empties `source` without releasing the GIL."""
        stop = self.stop
        if self.source is not None:
            self.stop -= len(list(self.source))
        return self.stop, stop
