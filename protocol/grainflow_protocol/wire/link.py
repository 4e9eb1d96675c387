"""One end of a link: greeting, framing, chunks and their credit. No I/O.

Small messages share a frame. A large payload follows its header in chunks, under credit, so that
heartbeats, cancellations and other jobs get through. A link is never repaired: a new one starts afresh.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec

from grainflow_protocol.errors import LimitExceeded, ProtocolError, VersionMismatch
from grainflow_protocol.wire import heap, limits
from grainflow_protocol.wire.messages import (
    ANY_MESSAGE,
    PROTOCOL,
    Abort,
    Blob,
    BlobKind,
    Chunk,
    ChunksRead,
    Close,
    Id,
    JobMessage,
    Message,
    Open,
    Printed,
    Stop,
    Submit,
)

MAGIC = b"grainflow"
# The first frame in each direction. Its form never changes, so that any two versions can report their mismatch.
GREETING = MAGIC + PROTOCOL.to_bytes(2)

Buffer = bytes | bytearray | memoryview


class Pieces:
    """A part of a payload, kept as the chunks that it came in. The broker only forwards parts, and never joins them."""

    __slots__ = ("chunks", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.chunks: list[Buffer] = []

    def __len__(self) -> int:
        return self.size


class Reference(msgspec.Struct, array_like=True, frozen=True):
    """The only part of a payload that travels on a direct link. The broker passes it on, and charges it by `size`."""

    size: Annotated[int, msgspec.Meta(gt=0, le=limits.PAYLOAD_BYTES + limits.GIB)]
    key: Id

    def __len__(self) -> int:
        return self.size


class ChunkHeader(bytes):
    """A frame that announces a chunk. The two are sent as one ZeroMQ message, so that the reader wakes only once."""


# Each part is a `Buffer` whose items are single bytes. In the broker it can also be `Pieces` or a `Reference`.
Payload = Sequence[Any]
NO_PAYLOAD: Payload = ()

_is_all_bytes = frozenset({bytes}).issuperset
_encode = msgspec.msgpack.Encoder().encode
# Each part is its bytes, the size of what follows in chunks, or a reference.
_decode = msgspec.msgpack.Decoder(list[tuple[ANY_MESSAGE, list[bytes | int | Reference]]]).decode


def payload_bytes(payload: Payload) -> int:
    return sum(map(len, payload))


def check_payload(payload: Payload) -> None:
    if len(payload) > limits.PAYLOAD_PARTS:
        raise LimitExceeded(f"it holds more than {limits.PAYLOAD_PARTS:,} large or device arrays")
    check_size(payload_bytes(payload))


def check_size(size: int) -> None:
    if size > limits.PAYLOAD_BYTES:
        raise LimitExceeded(f"it takes {size:,} bytes, and the limit is {limits.PAYLOAD_BYTES:,}")


class _Outgoing:
    """A channel that is sending one message's chunks. Its later messages wait until that has finished."""

    def __init__(self, message: JobMessage, chunks: Iterator[Buffer]) -> None:
        self.message = message
        self.chunks = deque(chunks)
        self.waiting: deque[tuple[JobMessage, Payload]] = deque()

    def is_called_off_by(self, message: JobMessage) -> bool:
        """Whether `message` stops the round whose arguments are being sent, with no `Submit` still waiting."""
        blob = self.message
        return (
            type(message) is Stop
            and type(blob) is Blob
            and (blob.kind, blob.start) in ((BlobKind.ARGUMENTS, message.serial), (BlobKind.HISTORY, message.serial))
            and not any(type(waiting) is Submit for waiting, _ in self.waiting)
        )


class _Incoming:
    def __init__(self, message: Message, parts: list[Any], join: bool) -> None:
        self.message = message
        self.parts = parts
        self._join = join
        self._awaited = deque(at for at, part in enumerate(parts) if type(part) is int)
        self._filled = 0

    def feed(self, chunk: Buffer) -> bool:
        """Add the next chunk. Returns whether the payload is now complete."""
        at = self._awaited[0]
        if type(part := self.parts[at]) is int:
            part = self.parts[at] = heap.allocate(part) if self._join else Pieces(part)
        end = self._filled + len(chunk)
        if end > len(part) or not 0 < len(chunk) <= limits.CHUNK_BYTES:
            raise ProtocolError("a chunk does not fit its part")
        if self._join:
            part[self._filled : end] = memoryview(chunk)  # a bare pyzmq frame has no strides, and would crash this
        else:
            part.chunks.append(chunk)
        self._filled = end
        if end == len(part):
            self._awaited.popleft()
            self._filled = 0
        return not self._awaited


class Link:
    def __init__(self, *, join_parts: bool = True) -> None:
        self._join_parts = join_parts
        self._frames: list[Buffer] = [GREETING]
        self._envelopes: list[tuple[Message, Payload]] = []
        self._envelope_bytes = 0
        self._outgoing: dict[int, _Outgoing] = {}
        self._credit = limits.LINK_WINDOW_BYTES

        self._greeted = False
        self._incoming: dict[int, _Incoming] = {}
        self.chunk_channel: int | None = None  # if the next frame is a chunk, the channel that it belongs to
        self._unacknowledged = 0

    @property
    def is_flushed(self) -> bool:
        return not (self._frames or self._envelopes or self._outgoing)

    def send(self, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        """Queue a message. Large parts are not copied, so they must not change until they have been sent."""
        if self._outgoing and isinstance(message, JobMessage) and message.job in self._outgoing:
            self._send_on_busy_channel(message, payload)
            return
        if not payload:
            self._envelopes.append((message, payload))
            # `Printed` and `Open` can be long, so they end the frame early to keep it under its size limit.
            if (
                len(self._envelopes) >= 1024
                or type(message) is Printed
                or (type(message) is Open and len(self._envelopes) > 16)
            ):
                self._end_frame()
            return
        assert isinstance(message, JobMessage)
        described: list[Any] = []
        large = []
        if _is_all_bytes(map(type, payload)) and (size := sum(map(len, payload))) < limits.INLINE_PART_BYTES:
            # A long batch of small results has many parts, which the broker need not look at one by one.
            described, payload = list(payload), ()
            self._envelope_bytes += size
        for part in payload:
            size = len(part)
            fits = size < limits.INLINE_PART_BYTES and self._envelope_bytes < 4 * limits.CHUNK_BYTES
            if (fits and type(part) is not Pieces) or not size:
                described.append(part)
                self._envelope_bytes += size
            elif type(part) is Reference:
                described.append(part)
            else:
                described.append(size)
                large.append(part)
        self._envelopes.append((message, described))
        if large:
            self._outgoing[message.job] = _Outgoing(message, _cut(large))
        if self._envelope_bytes + 8 * len(described) >= limits.CHUNK_BYTES // 4:
            self._end_frame()

    def _send_on_busy_channel(self, message: JobMessage, payload: Payload) -> None:
        outgoing = self._outgoing[message.job]
        if type(message) is not Close and not outgoing.is_called_off_by(message):
            outgoing.waiting.append((message, payload))
            return
        del self._outgoing[message.job]
        self.send(Abort(message.job))
        self.send(message)  # goes first, so that the waiting batches never run without their arguments
        for waiting in () if type(message) is Close else outgoing.waiting:
            self.send(*waiting)

    def take_frames(self) -> list[Buffer]:
        """Take every frame that may be sent now, in order."""
        while self._outgoing and self._credit > 0:
            self._send_chunk()
        if self._envelopes:
            self._end_frame()
        frames, self._frames = self._frames, []
        return frames

    def _send_chunk(self) -> None:
        # The first channel sends one chunk and moves to the back, so that channels take turns.
        channel = next(iter(self._outgoing))
        outgoing = self._outgoing.pop(channel)
        chunk = outgoing.chunks.popleft()
        if self._envelopes:
            self._end_frame()
        self._frames += ChunkHeader(_encode([(Chunk(channel), NO_PAYLOAD)])), chunk
        self._credit -= len(chunk)
        if outgoing.chunks:
            self._outgoing[channel] = outgoing
            return
        while outgoing.waiting and channel not in self._outgoing:
            self.send(*outgoing.waiting.popleft())
        if outgoing.waiting:
            self._outgoing[channel].waiting = outgoing.waiting

    def _end_frame(self) -> None:
        self._frames.append(_encode(self._envelopes))
        self._envelopes = []
        self._envelope_bytes = 0

    def receive(self, frame: Buffer) -> list[tuple[Message, Payload]]:
        """Return the messages that this frame completes. If it raises, the link must be dropped."""
        if self.chunk_channel is not None:
            return self._receive_chunk(self.chunk_channel, frame)
        if not self._greeted:
            self._receive_greeting(bytes(memoryview(frame)[: len(GREETING) + 1]))
            return []
        try:
            envelopes = _decode(frame)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"malformed frame: {error}") from None
        complete: list[tuple[Message, Payload]] = []
        for message, parts in envelopes:
            kind = type(message)
            if self.chunk_channel is not None:
                raise ProtocolError("a chunk's header is not the last of its frame")
            if kind is Chunk:
                self.chunk_channel = message.channel
            elif kind is ChunksRead:
                self._credit = min(self._credit + message.size, limits.LINK_WINDOW_BYTES)
            elif kind is Abort:
                self._incoming.pop(message.channel, None)
            elif parts and int in map(type, parts):
                self._expect_chunks(message, parts)
            else:
                complete.append((message, parts))
        return complete

    def _receive_greeting(self, frame: bytes) -> None:
        if len(frame) != len(GREETING) or not frame.startswith(MAGIC):
            raise ProtocolError("the first frame is not grainflow's greeting")
        if frame != GREETING:
            theirs = int.from_bytes(frame[len(MAGIC) :])
            raise VersionMismatch(
                f"the other end speaks protocol {theirs} and this one {PROTOCOL}: "
                "install the same version of grainflow on every machine"
            )
        self._greeted = True

    def _expect_chunks(self, message: Message, parts: list[Any]) -> None:
        sizes = [part for part in parts if type(part) is int]
        if not isinstance(message, JobMessage) or message.job in self._incoming:
            raise ProtocolError("a payload is out of turn")
        if min(sizes) <= 0 or sum(sizes) > limits.PAYLOAD_BYTES + limits.GIB:
            raise ProtocolError("a payload's size is out of bounds")
        if len(self._incoming) >= limits.TRANSFERS_PER_LINK:
            raise ProtocolError("too many transfers at once")
        self._incoming[message.job] = _Incoming(message, parts, self._join_parts)

    def _receive_chunk(self, channel: int, chunk: Buffer) -> list[tuple[Message, Payload]]:
        self.chunk_channel = None
        if (incoming := self._incoming.get(channel)) is None:
            raise ProtocolError("a chunk belongs to no payload")
        self._unacknowledged += len(chunk)
        if self._unacknowledged >= limits.LINK_WINDOW_BYTES // 4:
            self.send(ChunksRead(self._unacknowledged))
            self._unacknowledged = 0
        if not incoming.feed(chunk):
            return []
        del self._incoming[channel]
        return [(incoming.message, incoming.parts)]


def _cut(parts: list[Any]) -> Iterator[Buffer]:
    for part in parts:
        if type(part) is Pieces:
            yield from part.chunks
        else:
            view = memoryview(part)
            for start in range(0, len(view), limits.CHUNK_BYTES):
                yield view[start : start + limits.CHUNK_BYTES]
