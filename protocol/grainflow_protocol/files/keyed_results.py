"""The results of a job with `key=`, which its checkpoint keeps one by one.

Each is a dump of its own. After the end of its pickle, where loading does not look, it says how many parts it has.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from grainflow_protocol.wire.link import Buffer, Payload

_TRAILER = struct.Struct("<I?")


def marked(parts: Payload, on_device: bool) -> list[Buffer]:
    return [b"".join((parts[0], _TRAILER.pack(len(parts), on_device))), *parts[1:]]


def split(payload: Payload) -> Iterator[tuple[Payload, bool]]:
    """The parts of each result, and whether it holds arrays from a device."""
    at = 0
    while at < len(payload):
        count, on_device = _TRAILER.unpack(payload[at][-_TRAILER.size :])
        yield payload[at : at + count], on_device
        at += max(count, 1)
