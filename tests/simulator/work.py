"""What a simulated job's grains cost, return and do wrong."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from grainflow import Grain


@dataclass
class Work:
    count: int
    cost: Callable[[int], float] = lambda index: 1.0  # times the worker's seconds per grain
    name: str = "work"
    setup_s: float = 0.0
    init_s: float = 0.0
    first_grain_s: float = 0.0  # once per worker, like compiling a kernel
    padding: int = 0  # bytes added to each item, result and state
    value_bytes: int = 8  # what a node of the reduction claims to take
    stride: int = 1  # grains per event; more makes a large world quick
    steps: int = 3  # of a gang

    raises: set = field(default_factory=set)
    raises_once: set = field(default_factory=set)
    crashes: set = field(default_factory=set)
    hangs: set = field(default_factory=set)
    too_large: set = field(default_factory=set)  # for a device whose memory is 1
    kills_host: set = field(default_factory=set)  # with every worker there, and their supervisor
    kills_receiver: set = field(default_factory=set)  # as an item does that is too large to receive

    # These two are by the worker's name.
    fails_on: dict = field(default_factory=dict)  # the chance that a try raises `HostFault`, or "crashes"
    setup_on: dict = field(default_factory=dict)  # its seconds, or "raises", "crashes", "hangs" or "holds the GIL"
    may_meet_host_faults: bool = False  # it has no retries, so a broken worker fails a few of its grains

    runs: Counter = field(default_factory=Counter)  # by (round, index), with a stride of 1
    inits: int = 0

    @property
    def kills(self):
        return self.crashes | self.kills_host | self.kills_receiver

    def item(self, index):
        return (index, bytes(self.padding)) if self.padding else index


class HostFault(Exception):
    """It is raised because of where a grain or `setup` ran."""


class Tally(Grain):
    """Its `total` shows any round that was skipped or applied twice."""

    def start(self, padding):
        self.total, self.padding = 0, bytes(padding)

    def step(self, argument):
        self.total = (self.total * 31 + argument) % 1_000_003


@dataclass
class Run:
    """A reduction's value, which knows the grains that it covers."""

    start: int
    stop: int
    total: int
    nbytes: int


def join(left, right):
    assert left.stop == right.start, "operands out of order"
    return Run(left.start, right.stop, left.total + right.total, left.nbytes)


def mix(left, right):
    """For `reproducible=False`, where any two may meet."""
    return Run(0, left.stop - left.start + right.stop - right.start, left.total + right.total, left.nbytes)
