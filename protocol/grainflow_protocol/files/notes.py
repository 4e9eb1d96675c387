"""What a worker must know of a block's items before it unpickles them. It is an extra part at the end of the block."""

from __future__ import annotations

import msgspec

from grainflow_protocol.wire.link import Payload

_MARK = bytes.fromhex("8f1c5be0a7d3426d9b64e2170c3af958")  # no array begins with this by chance


class Notes(msgspec.Struct, array_like=True):
    """Each list is empty, or has an entry for each item."""

    files: list[list[bytes]] = []  # the client's paths that the item mentions
    keys: list[int] = []  # they stand for the indices in seeding the random streams


def pack(notes: Notes) -> bytes:
    return _MARK + msgspec.msgpack.encode(notes)


def of(block: Payload) -> Notes | None:
    if len(block) < 2 or block[-1][: len(_MARK)] != _MARK:
        return None
    return msgspec.msgpack.decode(block[-1][len(_MARK) :], type=Notes)
