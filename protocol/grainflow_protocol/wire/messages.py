"""Every message header. `docs/protocol.md` gives the dialogue.

Fields are checked as they are decoded. Their order is the wire format, so a new one goes last and has a default. A new
message goes only to peers that list it in their `features`.
"""

from __future__ import annotations

import enum
import typing
from typing import Annotated, Literal

from msgspec import Meta, Struct

from grainflow_protocol.records import JobRecord, WorkerRecord
from grainflow_protocol.wire import limits

PROTOCOL = 1

Id = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Index = Annotated[int, Meta(ge=0, le=limits.GRAINS)]
Count = Id
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Watts = Annotated[float, Meta(ge=0, le=1e9)]
Name = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
Lanes = Annotated[int, Meta(ge=0, le=limits.LANES)]
Labels = Annotated[dict[Name, Name], Meta(max_length=limits.LABELS)]
Features = Annotated[tuple[Name, ...], Meta(max_length=64)]  # what a peer can do that 0.1.0 could not
KeptNames = Annotated[tuple[Name, ...], Meta(max_length=limits.KEPT_LISTED)]
Ranges = list[tuple[Index, Index]]


def plain_text(text: str, most: int = limits.NAME_CHARACTERS) -> str:
    """Text that is safe in a header and on a terminal: no lone surrogate, no control character."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return text[:most]


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class JobMessage(Message):
    """Messages about one job keep their order. Those of different jobs may pass one another."""

    job: Id


# The link itself


class Chunk(Message):
    """The next frame is raw payload of the transfer under way on this channel."""

    channel: Id


class ChunksRead(Message):
    """Credit for this many more bytes of chunks."""

    size: Count


class Abort(Message):
    channel: Id


class Ping(Message):
    """Sent to learn whether a peer is still connected, or by a client to show that it is. It has no answer."""


# Joining and leaving


class Hardware(Struct, array_like=True, frozen=True):
    kind: Name
    model: Name
    uuid: Name
    memory: Count
    lanes: Annotated[int, Meta(ge=1, le=limits.LANES)]
    compute_capability: tuple[Count, Count] | None = None
    form: Name = ""  # as in `WorkerRecord`
    labels: Labels = {}
    function_lanes: Lanes = 0  # for plain functions, where `lanes` is for `Grain` classes; 0: the same

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    def lanes_for(self, spec: JobSpec) -> int:
        """How many of a job's grains run at once here. Under a `timeout`, other lanes would use up a grain's time."""
        is_staged = spec.state is not State.NONE and not spec.timeout_s
        return spec.lanes or (self.lanes if is_staged else self.function_lanes or self.lanes)


class Hello(Message):
    role: Literal["client", "worker", "supervisor", "fetcher"]
    id: Id  # the same on each new link of one process
    python: Name
    numpy: Name = ""
    name: Name = ""
    host: Name = ""
    pid: Count = 0
    supervisor: Id = 0
    hardware: Hardware | None = None
    silence_s: Seconds = 0.0  # what its socket was opened with; 0: any
    version: Name = ""  # of grainflow; 0.1.0 does not say
    features: Features = ()
    environment: Name = ""  # the one that a client's jobs need, or that a worker runs in; empty: the host's own
    env_spec: bytes = b""  # how to build a client's. It may hold passwords, and the broker only passes it on
    envs_only: bool = False  # a supervisor with no workers in its own environment


class Welcome(Message):
    name: Name  # made unique by the broker
    silence_s: Seconds
    version: Name = ""
    features: Features = ()


class Goodbye(Message):
    """The broker has dropped this link."""

    reason: str


class Drain(Message):
    """A worker takes no more grains, and asks to be dismissed."""


class Dismiss(Message):
    pass


class StatusRequest(Message):
    request: Id


class Host(Struct, array_like=True, frozen=True):
    id: Id  # of its supervisor
    name: str
    hostname: Name
    connected_s: float


class Status(Message):
    request: Id
    workers: list[WorkerRecord]
    jobs: list[JobRecord]
    ended: list[JobRecord] = []  # the latest first
    hosts: list[Host] | None = None  # those that take detached runs; None from a broker that cannot relay to them
    is_building: bool = False  # some host is still setting this client's environment up
    build_error: str = ""  # it has failed on every host


class Cancel(Message):
    """End the job with this id, whichever client owns it."""

    id: Id


class Restart(Message):
    """Replace these workers' processes, given by name and process id. Sending it again does no harm."""

    workers: dict[Name, Count]
    force: bool  # do not wait for their running grains


# Jobs


class State(enum.IntEnum):
    NONE = 0  # a plain function
    REBUILT = 1  # a Grain class that is rebuildable
    CARRIED = 2


class JobEnvironment(Struct, array_like=True, frozen=True):
    """What a job's code finds around it, as on its client. The broker only passes this on."""

    client: Id = 0
    importable: str = ""  # top-level names that the client may have, each between spaces
    versions: dict[str, str] = {}  # the digests of those that workers have used before
    uploads: dict[str, str] = {}  # relative name to digest
    folder: bytes = b""  # to work in, where the workers are on the client's machine
    log_levels: dict[str, int] = {}  # by the logger's name, which for the root is empty
    variables: dict[str, bytes | None] = {}  # those that the user has named; None: not set. Never log them
    lists_uploads: bool = False  # they can be fetched file by file. A broker that cannot relay that drops this field

    def has_module(self, name: str) -> bool:
        return f" {name} " in self.importable


class Requirements(Struct, array_like=True, frozen=True):
    """What a job needs of a worker, as in `Needs`, and how it shares one."""

    gpu: bool = False
    memory: Count = 0
    compute_capability: tuple[Count, Count] | None = None
    profile: Name = ""
    labels: Labels = {}
    weight: Annotated[float, Meta(ge=limits.LEAST_WEIGHT, le=limits.MOST_WEIGHT)] = 1.0
    limit: Annotated[float, Meta(ge=limits.LEAST_LIMIT, le=1)] = 1.0
    exclusive: bool = False


Route = Literal["staged", "relay", "nccl"]


class GangSpec(Struct, array_like=True, frozen=True):
    size: Annotated[int, Meta(ge=1, le=limits.GANG_RANKS)]
    route: Route = "staged"
    oversubscribe: bool = False  # ranks may share a card, each in a process of its own


class JobSpec(Struct, array_like=True, frozen=True):
    name: Name = ""
    function: Name = ""  # a digest of its code, under which speeds are remembered
    seed: Annotated[bytes, Meta(min_length=8, max_length=8)] = bytes(8)
    in_order: bool = False  # grains are sent by index, not by shares
    paced: bool = False  # credit comes back as the user reads, not as results arrive
    rounds: bool = False  # stays loaded until closed
    state: State = State.NONE
    reduces: bool = False
    reproducible: bool = True
    lanes: Lanes = 0  # 0: the worker's own number
    indexed: bool = False  # the items are a range, which travels in the program
    retries: Count = 0
    timeout_s: Seconds = 0.0
    speculate: bool = False
    max_errors: Count = 0  # a round with more failed grains is shown as failed; its client is who stops it
    group: Annotated[int, Meta(ge=0, le=limits.VECTORIZE)] = 0  # grains per call, in aligned ranges; 0: no lists
    only: Name = ""  # the one worker that may run it
    environment: JobEnvironment = JobEnvironment()
    requirements: Requirements | None = None
    gang: GangSpec | None = None  # each grain is a rank
    has_setup: bool = False
    settings: bytes = b""  # what the script has set in its process, such as `sys.argv`; the broker only passes it on
    isolate: bool = False  # it gets worker processes of its own
    id: Id = 0  # the client's own for the job, if it takes direct links
    has_listener: bool = False  # its client wants every `gf.report`, and not only the latest
    cancel_grace_s: Seconds | None = None
    keeps: KeptNames = ()  # the `gf.keep` functions that it names
    tunes_group: bool = False  # each worker chooses how many grains a call gets, and `group` is 1

    @property
    def window_bytes(self) -> int:
        """How much of its results may be on the way to the user."""
        return limits.STREAM_WINDOW_BYTES if self.paced else limits.RESULT_WINDOW_BYTES

    def credit_cost(self, payload_bytes: int, grains: int) -> int:
        return payload_bytes + (limits.STREAM_GRAIN_BYTES * grains if self.paced else 0)


class RoundSpec(Struct, array_like=True, frozen=True):
    serial: Index = 0
    number: Id = 0  # what grains see; collecting them does not advance it
    has_arguments: bool = False
    collect: bool = False  # return the grains themselves, and run no stage but `init`
    snapshot: bool = False  # collect them, with one opaque part for each span
    base: Id = 0  # if not 0, the blocks hold no items but the grains as they were after this many rounds


class BlobKind(enum.IntEnum):
    PROGRAM = 0
    ARGUMENTS = 1  # `start` is the round's serial
    HISTORY = 2  # the arguments of the rounds since `base`; `start` is the round's serial
    ITEMS = 3


class Blob(JobMessage):
    """Opaque data, from the client to the broker's cache and from there to a worker."""

    kind: BlobKind
    start: Index = 0
    stop: Index = 0


class Open(JobMessage):
    """Begins a job on this link: from its client to the broker, and from the broker to a worker."""

    spec: JobSpec
    generation: Count = 0  # state that the broker has kept from an earlier link is used only if this is the same


class Close(JobMessage):
    """Ends a job on this link, in either direction. Whatever is still queued for it is dropped."""

    wants_answer: bool = True


JOB_ENDED = "its job has ended"  # why an `Asset` is refused
MODULE_KEY = "module:"
UPLOADS_KEY = "uploads:"  # answered by an `Entry` of `files/transfers.py` for each uploaded file
FILES_KEY = "files:"  # and a number that is used once. The payload is a request, as in `files/transfers.py`.


class Want(JobMessage):
    """From a worker's fetcher, through the broker, to the job's client."""

    key: Annotated[str, Meta(max_length=512)]  # a digest, or MODULE_KEY and a name to learn the digest of


class Asset(JobMessage):
    """Answers a `Want`. The payload is a broadcast value or an archive of files."""

    key: str
    digest: Name = ""  # of a module; empty if the worker should use its own
    refusal: str = ""
    is_stalled: bool = False  # the client has not answered, and the worker should turn to other jobs


STDOUT, STDERR = -1, -2
Line = tuple[Annotated[int, Meta(ge=STDERR, le=1000)], str, str]  # a stream or a level, the logger's name, the text


class Printed(JobMessage):
    """From a worker to the job's client. The broker fills the name in."""

    worker: Name
    lines: list[Line]
    records: list[bytes] = []  # for each line, the other fields of its log record, pickled; empty if it has none
    variables: dict[Name, bytes] = {}  # a digest of the worker's value of each one that the user's code has read
    packages: dict[Name, Name] = {}  # by top-level module, the versions of installed packages that have been imported


class ClientLeft(Message):
    """To workers, which free its modules and broadcast values."""

    client: Id


# From a client


class Submit(JobMessage):
    """Run the grains of a round that the client lacks. The same message starts and resumes."""

    round: RoundSpec
    missing: Ranges
    total: Index | None
    can_rebuild: bool = False  # lost state can be replayed


class Pulled(JobMessage):
    """Ends the answer to a `Pull`."""

    kind: BlobKind
    start: Index
    total: Index | None = None  # once an iterator has ended


class Credit(JobMessage):
    size: Count  # bytes of results that the client is done with
    wanted: Index  # the lowest grain that it lacks and is waiting for, else GRAINS


class Stop(JobMessage):
    """Cancel one round and keep the job. The broker passes it on to workers."""

    serial: Id


class StopGrain(JobMessage):
    """Make a running grain's next `gf.report` raise. The broker passes it on to the workers that have the grain."""

    serial: Id
    index: Index


class Withdraw(JobMessage):
    """Cancel a grain unless it has started. The answer is a `Raised` and a `Failed`, or else this same message."""

    serial: Id
    index: Index
    batch: Id = 0  # the broker fills this in for the worker


class ProgressRead(JobMessage):
    """Credit for this many more bytes of `Progress`."""

    size: Count


# To a client


class Pull(JobMessage):
    kind: BlobKind
    start: Index = 0
    stop: Index = 0
    by_reference: bool = False  # the worker that needs these blocks can fetch the large ones itself


class Results(JobMessage):
    """The payload has a pickled list per span or, when reducing, one list of tree nodes."""

    serial: Id
    worker: Name
    spans: Ranges
    on_device: bool = False
    held: Count = 0  # grains that have run, whose values still wait on workers


class Cause(enum.IntEnum):
    RAISED = 0  # by the grain; the payload is the exception
    OUT_OF_MEMORY = 1  # the same, and a larger device may do
    JOB = 2  # raised by loading, `setup` or `reduce`, and so no single grain's fault
    LOST = 3
    TIMEOUT = 4
    SETUP_LOST = 5  # loading or `setup` keeps killing workers, which fails the round
    INTERRUPTED = 6  # not the grain's fault, as when other lanes took the memory: it is rebuilt, and runs again
    SETUP_OUT_OF_MEMORY = 7  # like JOB
    WITHDRAWN = 8  # before it started


class Failed(JobMessage):
    serial: Id
    worker: Name
    index: Index
    cause: Cause
    text: str = ""
    is_stopped: bool = False  # as in `Raised`


class WaitReason(enum.IntEnum):
    WORKERS = 0
    NEEDS = 1  # there are workers, and none fits
    ROOM = 2  # some fit, and are taken
    TURN = 3  # the same, but its turn will come, so `wait` does not apply
    BUILD = 4  # its environment has failed on every host


class Waiting(JobMessage):
    reason: str  # empty once the job has a worker again
    wait_reason: WaitReason = WaitReason.WORKERS


class Warn(Message):
    text: str


class Times(Struct, array_like=True):
    """Seconds, summed over grains."""

    device_s: Seconds = 0.0
    transfer_s: Seconds = 0.0
    queue_s: Seconds = 0.0
    setup_s: Seconds = 0.0
    init_s: Seconds = 0.0
    swapped_bytes: Count = 0
    overlappable_s: Seconds = 0.0  # that one lane left a GPU without kernels, where more lanes would not have

    def add(self, other: Times) -> None:
        self.device_s += other.device_s
        self.transfer_s += other.transfer_s
        self.queue_s += other.queue_s
        self.setup_s += other.setup_s
        self.init_s += other.init_s
        self.overlappable_s += other.overlappable_s
        self.swapped_bytes = min(self.swapped_bytes + other.swapped_bytes, (1 << 63) - 1)


class WorkerTotals(Struct, array_like=True, gc=False):
    """What one worker did in a round. The first two are moments on the broker's clock, and the rest are sums."""

    first_s: float  # its first batch was sent
    last_s: float = 0.0  # its last report came
    grains: int = 0
    busy_s: float = 0.0  # wall time, which its lanes share
    device_s: float = 0.0
    transfer_s: float = 0.0
    setup_s: float = 0.0
    link_s: float = 0.0  # its batches and reports were on their way
    overlappable_s: float = 0.0  # as in `Times`
    best_group: int = 0  # the latest in its reports


class Timeline(JobMessage):
    """What the lanes have done since the last of these, in a job that has rounds. Times are on the broker's clock."""

    round: RoundSpec
    started_s: float
    sent_s: float
    reports: list[tuple[Name, Id, float, bytes]]  # the worker's name and id, when its report came, and its trace


class Revoked(JobMessage):
    """Someone has cancelled the job, and the broker has closed it."""


class RoundEnd(JobMessage):
    serial: Id
    shares: dict[str, float]
    moved: Count
    times: Times
    parts: dict[str, WorkerTotals] = {}
    state_bytes: Count = 0  # of one grain
    can_snapshot: bool = True


# To a worker. Here `job` is the broker's own handle, which is new for every submission.


class Prepare(JobMessage):
    """Load the job and run its `setup`. The worker answers with `Loading`, or with `Raised`."""


class Batch(JobMessage):
    batch: Id
    round: RoundSpec
    start: Index
    stop: Index
    expected_s: Seconds  # 0 if unknown
    result_bytes: Count  # past this, give the rest back
    isolated: bool = False  # a crash suspect: one grain at a time, on one lane
    hold: bool = False  # a large partial reduction may wait for `Flush`
    failure_limit: Count = 0  # if not 0, give everything back once this many grains have failed in a row
    keeps_groups: bool = False  # though isolated, a vectorized function still gets whole groups
    most_group: Count = 0  # if not 0, a larger call has ended this worker's process before


class DropBlocks(JobMessage):
    starts: list[Index]


class DropGrains(JobMessage):
    start: Index
    stop: Index


class Recall(JobMessage):
    """Give back every grain that has not started."""


class Flush(JobMessage):
    """Send the partial reduction that is held."""


class Export(JobMessage):
    start: Index
    stop: Index


class Adopt(JobMessage):
    """The payload is the state of these grains."""

    start: Index
    stop: Index


# From a worker


class Report(JobMessage):
    batch: Id
    ran: list[tuple[Index, Index, Seconds]]  # with the busy time of each stretch, one-off costs left out
    returned: Ranges
    delivered: Ranges  # whose values are in the payload; the rest of `ran` is held
    times: Times
    age_s: Seconds = 0.0  # since the batch arrived
    stuck: bool = False  # a grain is running far longer than expected
    value_bytes: Count = 0  # of one node of a reduction
    state_bytes: Count = 0  # of one grain
    trace: bytes = b""  # as `trace.pack` makes them
    best_group: Annotated[int, Meta(ge=0, le=limits.VECTORIZE)] = 0  # with `tunes_group`: the fastest so far
    next_group: Annotated[int, Meta(ge=0, le=limits.VECTORIZE)] = 0  # and how many grains it wants at a time


class Progress(JobMessage):
    """What grains have given to `gf.report`, from a worker to the job's client. The broker fills the name in.

    The payload, if the job has a listener, is a pickled list of each report's index and values.
    """

    serial: Id
    worker: Name
    latest: Name  # as text
    is_dropped: bool = False  # the client was too far behind, so the broker has left the payload out


class KeptValue(Struct, array_like=True, frozen=True):
    name: Name  # of its function
    label: Name  # that, with the arguments
    load_s: Seconds
    left_s: Seconds | None  # until it is dropped; None: it is in use, or has no limit
    functions: KeptNames  # of the jobs that have used it


class Kept(Message):
    """What a worker holds under `gf.keep`. It is sent at each change."""

    values: Annotated[list[KeptValue], Meta(max_length=limits.KEPT_LISTED)]


class Evict(Message):
    """To a worker: another process is short of memory on its device, so it drops its kept values."""


class Loading(JobMessage):
    """Loading the job, or its `setup`, is taking a while or has now succeeded."""

    has_ended: bool


class Folded(JobMessage):
    """The payload is the tree nodes that cover these grains, which were held."""

    serial: Id
    spans: Ranges
    on_device: bool


class Raised(JobMessage):
    """The payload is the exception."""

    batch: Id
    serial: Id
    index: Index
    cause: Cause
    text: str = ""  # the exception's type and message
    is_loading: bool = False  # this worker cannot run the job, and gives its batches back. Others may be able to.
    is_disk_full: bool = False  # another worker may have room
    is_stopped: bool = False  # it raised `gf.Stopped`, which is nobody's fault and is not tried again


class Exported(JobMessage):
    start: Index
    stop: Index
    refusal: str = ""  # why the state cannot be pickled, in which case it stays


class Adopted(JobMessage):
    start: Index
    stop: Index
    landed: bool


# About direct links, through the broker


class Introduce(Message):
    """From a worker or a fetcher to a client, or back. The broker replaces `peer`, its receiver, with its sender."""

    peer: Id
    offer: Annotated[bytes, Meta(max_length=limits.GANG_CARD_BYTES)]  # as in `transfer/switchboard.py`


class Reach(Message):
    """Whether this worker can fetch a client's blocks itself. Until it says so, it is taken to."""

    client: Id
    is_direct: bool


class Unfetched(JobMessage):
    """The worker could not fetch this block, and gives back the batches that need it."""

    start: Index
    stop: Index


# On a direct link. Here `job` is the broker's handle, and `id` the client's own for the job.


class Push(JobMessage):
    """The payload is that of a `Report` or a `Folded`, whose first span this is."""

    key: Id
    id: Id
    start: Index
    stop: Index


class Stored(Message):
    """The client has the payload of this `Push`."""

    key: Id


class Fetch(Message):
    """Ask for the block that a reference stands for."""

    channel: Id  # for the answer
    key: Id
    id: Id
    start: Index


class Fetched(JobMessage):
    """It has no payload if the client no longer has the block."""

    key: Id


# Between the ranks of a gang, through the broker


class Card(JobMessage):
    """A rank has loaded its job, and says how the others can reach it. The broker does not look inside."""

    card: Annotated[bytes, Meta(max_length=limits.GANG_CARD_BYTES)]


class Roster(JobMessage):
    """To every rank, once all have sent their cards."""

    cards: list[bytes]
    weights: list[float]


class Relayed(JobMessage):
    """The payload is a frame for another rank. `rank` is its receiver, which the broker replaces with its sender."""

    rank: Index


class RelayRead(JobMessage):
    """Credit for the sender of relayed frames. `rank` is as in `Relayed`."""

    rank: Index
    size: Count


# Between the broker and a supervisor


class Suspect(Struct, array_like=True, frozen=True):
    """What one lane was running. An empty range means loading or `setup`."""

    job: Id
    start: Index
    stop: Index


class Died(Message):
    worker: Id
    how: str
    suspects: list[Suspect]
    timed_out: bool = False
    is_deliberate: bool = False  # the supervisor ended it, and no grain is to blame


class Reading(Struct, array_like=True, frozen=True):
    """One device's gauges, named as in `WorkerRecord`."""

    utilization: Count | None = None
    memory_used: Count | None = None
    memory_total: Count | None = None
    temperature: int | None = None
    power: Watts | None = None
    power_limit: Watts | None = None
    throttling: Annotated[tuple[Name, ...], Meta(max_length=16)] | None = None


class Readings(Message):
    devices: dict[Name, Reading]  # by UUID


class Kill(Message):
    """Restart this worker if it is still inside a grain of a job that was cancelled."""

    worker: Id
    handle: Id
    reason: str = ""  # if there is one, restart it whatever it is doing


class AskHost(JobMessage):
    """From a client to a supervisor, with a request of `runs.py` as its payload. `job` numbers the request."""

    host: Id


class HostAnswer(JobMessage):
    """It has no payload if the host has gone."""


class Provide(Message):
    """Run workers in this environment, building it if need be. Sending it again retries what has failed."""

    name: Name
    spec: bytes  # empty: the host's own
    is_isolated: bool = False  # it is for one job, and its workers leave as soon as it is released


class Provided(Message):
    """How a host stands with an environment. It is sent after each `Provide`, and at each change."""

    name: Name
    is_pending: bool = False
    has_workers: bool = False
    notes: list[str] = []  # failures, and versions that differ from those asked for. Each reads after the host's name


class Release(Message):
    """No client or job wants this environment any more."""

    name: Name


def _concrete(base: type[Message]) -> list[type[Message]]:
    return [kind for child in base.__subclasses__() for kind in (_concrete(child) if child is JobMessage else [child])]


ANY_MESSAGE: typing.Any = typing.Union[tuple(_concrete(Message))]  # noqa: UP007
