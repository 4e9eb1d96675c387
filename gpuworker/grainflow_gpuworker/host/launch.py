"""What a supervisor tells a new worker process, and what the worker says back."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from grainflow_gpuworker.host.slots import Slot
from grainflow_gpuworker.streams.pipes import Ends
from grainflow_protocol.wire.keys import Keys

# Lines on the worker's status pipe. The last two are followed by their cause.
STARTED = "started"
JOINED = "joined"
OUT_OF_TIME = "out of time"
DISMISSED = "dismissed"
CANNOT_START = "cannot start: "
QUIT = "quit: "


class WorkerSettings(NamedTuple):
    """The settings that are the same for every worker of a supervisor."""

    address: str
    keys: Keys | None
    lanes: int | None
    supervisor: int
    cache: str
    cache_bytes: int
    leave_by_s: float | None
    labels: dict[str, str]


class Launch(msgspec.Struct):
    """All that a new worker needs. It is sent over a pipe, since it holds keys and command lines are public."""

    address: str
    keys: Keys | None
    slot: Slot
    name: str
    lanes: int | None
    id: int
    supervisor: int
    parent: int
    page: int
    status: int
    pipes: Ends
    cache: str
    cache_bytes: int
    leave_by_s: float | None  # on the monotonic clock, which the host's processes share
    labels: dict[str, str]
