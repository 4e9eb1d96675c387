"""What ranks say to one another. A frame is a head, and after `BEGIN` and `CHUNK` a body."""

from __future__ import annotations

import struct
from typing import Any

from grainflow_protocol.wire.limits import KIB

# Kind, length of the label that follows, and two numbers.
HEAD = struct.Struct("<BxxxIqq")
HEAD_BYTES = HEAD.size
INLINE_BYTES = 64 * KIB  # the data of a message up to this size travels in its head

# With a body. Messages that are not whole are numbered by both ends, in the order sent.
BEGIN = 1  # tag, size: a message and its first chunk
CHUNK = 2  # number, offset

WHOLE = 3  # tag, size: a message, with its data after the label
OFFER = 4  # tag, size: a message whose data waits for credit or for GO
GO = 5  # number: an offer has met its receive
CREDIT = 6  # bytes that have been received
BYE = 7  # count and digest of collectives: no more messages or receives will come
PROPOSE = 8  # number, count of NCCL collectives: may this message go by NCCL now?
ACCEPT = 9
BUSY = 10

# Outside the order of messages, and not counted.
PROBE = 11  # the label is a list of ranks that wait
PING = 12
HELLO = 13  # rank; the label is the receiver's secret
CHOSEN = 14  # the pair uses the link that this came by
UNREACHED = 15  # the sender's own dial has failed

Bytes = Any  # anything flat with the buffer protocol: bytes, a memoryview, an array of uint8
Frame = tuple[int, bytes, Bytes]  # source, head, body or None


def head(kind: int, first: int = 0, second: int = 0, label: bytes = b"") -> bytes:
    return HEAD.pack(kind, len(label), first, second) + label
