"""What a lane did, and when. Workers pack these, the broker passes them on unread, and `job.trace` unpacks them."""

from __future__ import annotations

import struct
from typing import NamedTuple

LOADING = -1  # in place of a count of grains, this marks the loading of the job


class TraceEvent(NamedTuple):
    lane: int
    start: int
    grains: int
    began_s: float  # on the worker's own clock
    ended_s: float
    device_s: float
    transfer_s: float
    init_s: float


_FORMAT = struct.Struct("<Bqiddfff")
pack = _FORMAT.pack


def unpack(data: bytes) -> list[TraceEvent]:
    whole = data[: len(data) - len(data) % _FORMAT.size]
    return [
        event for event in map(TraceEvent._make, _FORMAT.iter_unpack(whole)) if all(abs(s) < 1e12 for s in event[3:])
    ]
