"""What ranks say to one another. A frame is a head, and after `BEGIN` and `CHUNK` a body."""

from __future__ import annotations

import struct
from typing import Any

from grainflow_protocol.wire.limits import KIB

# A head holds the frame's kind, the length of the label that follows, and two numbers whose meaning is given below.
HEAD = struct.Struct("<BxxxIqq")
HEAD_BYTES = HEAD.size
INLINE_BYTES = 64 * KIB  # the data of a message up to this size travels in its head

# These two kinds have a body. Both ends number the messages that are not WHOLE, in the order sent.
BEGIN = 1  # tag, size: a message and its first chunk
CHUNK = 2  # number, offset

WHOLE = 3  # tag, size: a message, with its data after the label
OFFER = 4  # tag, size: a message whose data waits for credit or for GO
GO = 5  # number: an offer has met its receive
CREDIT = 6  # size: this many bytes have been received
BYE = 7  # count and digest of collectives: no more messages or receives will come
PROPOSE = 8  # number, count of NCCL collectives: may this message go by NCCL now?
ACCEPT = 9
BUSY = 10

# These kinds are outside the order of messages, and are left out of the counts that detect deadlocks.
PROBE = 11  # the label is a list of ranks that wait
PING = 12
HELLO = 13  # rank; the label is the receiver's secret
CHOSEN = 14  # the pair of ranks will use the link that this frame came by
UNREACHED = 15  # the sender has failed to dial the receiver

Bytes = Any  # anything flat with the buffer protocol: bytes, a memoryview, an array of uint8
Frame = tuple[int, bytes, Bytes]  # source, head, body or None


def head(kind: int, first: int = 0, second: int = 0, label: bytes = b"") -> bytes:
    return HEAD.pack(kind, len(label), first, second) + label
