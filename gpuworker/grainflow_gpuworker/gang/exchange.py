"""Messages between ranks: sending under credit, receiving, and waiting without hanging.

A message goes at once if the receiver's window has room for it. Otherwise only its envelope goes, and its data follow
when there is room or when a receive has taken it. So unreceived data are bounded, and still no message blocks another.
"""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from typing import Any

from grainflow_gpuworker.gang import deadlocks, frames, signatures
from grainflow_gpuworker.gang.encoding import EncodedValue, Flat, Packer, Sink
from grainflow_gpuworker.gang.frames import (
    BEGIN,
    CHUNK,
    HEAD,
    HEAD_BYTES,
    INLINE_BYTES,
    OFFER,
    PROBE,
    WHOLE,
    Bytes,
    Frame,
)
from grainflow_gpuworker.gang.links import NEAR_FRAME_BYTES, Links
from grainflow_gpuworker.gang.matching import Matcher
from grainflow_protocol.comm import ANY_SOURCE, ANY_TAG, CommError
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.limits import CHUNK_BYTES
from grainflow_protocol.wire.sockets import NO_WAIT

# The most data that may have been sent to a rank and not yet received by it.
UNRECEIVED_BYTES = 1 * limits.GIB
LEAST_WINDOW_BYTES, MOST_WINDOW_BYTES = 4 * limits.MIB, 256 * limits.MIB  # from one other rank
ENVELOPE_BYTES = 1 * limits.KIB  # charged for each message on top of its data
# The most that `isend` may have copied and be unable to send yet.
HELD_BYTES = 4 * limits.GIB
HELD_MESSAGES = 65_536

COPIED_BYTES = 512 * limits.KIB  # up to this size, a copy costs less than waiting for libzmq to release the original
CHUNKS_IN_FLIGHT = 8
FIRST_PROBE_S, LAST_PROBE_S = 0.2, 4.0


class Outgoing:
    """A message that could not be sent as a single frame."""

    __slots__ = ("dest", "encoded", "is_done", "is_offered", "number", "tag")

    def __init__(self, dest: int, tag: int, number: int, encoded: EncodedValue) -> None:
        self.dest, self.tag, self.number, self.encoded = dest, tag, number, encoded
        self.is_done = self.is_offered = False

    def finish(self) -> None:
        self.is_done, self.encoded = True, _NOTHING


class Incoming:
    __slots__ = ("chunks", "head", "is_offered", "is_whole", "label", "number", "receive", "size", "source", "tag")

    def __init__(self, source: int, tag: int, size: int, label: bytes, head: bytes) -> None:
        self.source, self.tag, self.size, self.label, self.head = source, tag, size, label, head
        self.is_whole, self.is_offered, self.number = head[0] == WHOLE, head[0] == OFFER, -1
        self.chunks: list[tuple[int, Bytes]] = []
        self.receive: Receive | None = None


class Receive:
    __slots__ = ("error", "is_done", "message", "out", "sink", "source", "stream", "tag")

    def __init__(self, source: int, tag: int, out: Any, stream: Any) -> None:
        self.source, self.tag, self.out, self.stream = source, tag, out, stream
        self.is_done = False
        self.message: Incoming | None = None
        self.sink: Sink | None = None
        self.error: Exception | None = None


class Peer:
    def __init__(self, window: int, frame_bytes: int) -> None:
        self.frame_bytes = frame_bytes  # a host array up to this size is not cut into chunks
        self.credit, self.owed = window, 0
        self.frames_sent = self.frames_received = 0
        self.numbered_out = self.numbered_in = 0
        self.offers: OrderedDict[int, Outgoing] = OrderedDict()
        self.arriving: dict[int, Incoming] = {}
        self.final_collectives: tuple[int, int] | None = None  # once it returns: its collectives' count and digest


class Exchange:
    def __init__(self, links: Links, size: int, packer: Packer, near: set[int]) -> None:
        """`near` holds the ranks on this host whose link to this rank is direct and not encrypted."""
        self.links, self.rank, self.packer = links, links.rank, packer
        self.window = min(max(UNRECEIVED_BYTES // size, LEAST_WINDOW_BYTES), MOST_WINDOW_BYTES)
        self.peers = [Peer(self.window, NEAR_FRAME_BYTES if rank in near else CHUNK_BYTES) for rank in range(size)]
        self._credit_step = self.window // 8
        self._matcher: Matcher[Incoming, Receive] = Matcher()
        self._due: deque[Outgoing] = deque()
        self._held_bytes = self._held_count = self._returned_count = 0
        self._probe: bytes | None = None
        self._ping_s = 0.0

    def post(self, dest: int, head: bytes) -> None:
        self.peers[dest].frames_sent += 1
        self.links.post(dest, head)

    # Sending

    def send(self, value: Any, dest: int, tag: int, copy: bool = False) -> Outgoing | None:
        """Start a send. Without `copy`, `value` is in use until the result, if any, is passed to `complete`."""
        return self.send_packed(self.packer.pack(value), dest, tag, copy)

    def send_packed(self, packed: Flat | EncodedValue, dest: int, tag: int, copy: bool) -> Outgoing | None:
        peer = self.peers[dest]
        if isinstance(packed, tuple):
            label, data, size = packed
            if size + ENVELOPE_BYTES <= peer.credit and size <= (peer.frame_bytes if tag >= 0 else CHUNK_BYTES):
                peer.credit -= size + ENVELOPE_BYTES
                peer.frames_sent += 1
                if size <= INLINE_BYTES:
                    self.links.post(dest, HEAD.pack(WHOLE, len(label), tag, size) + label + data)
                    return None
                peer.numbered_out += 1
                copy = copy or size <= COPIED_BYTES
                self.links.post_chunk(dest, HEAD.pack(BEGIN, len(label), tag, size) + label, data, copy)
                return None if copy else _GONE
            packed = EncodedValue(label, size, [(0, data)])
        if peer.credit < packed.size + ENVELOPE_BYTES:
            self.poll()
        outgoing = Outgoing(dest, tag, peer.numbered_out, packed)
        if peer.credit < packed.size + ENVELOPE_BYTES or self._is_reserved(outgoing):
            self._offer(outgoing, copy)
        else:
            peer.numbered_out += 1
            peer.credit -= packed.size + ENVELOPE_BYTES
            self._push(outgoing, copy)
            self._flush()
        return outgoing

    def _is_reserved(self, outgoing: Outgoing) -> bool:
        """Whether the message must wait for its receive even if the window has room. Only NCCL's messages do."""
        return False

    def _offer(self, outgoing: Outgoing, copy: bool) -> None:
        peer, encoded = self.peers[outgoing.dest], outgoing.encoded
        if copy:
            if self._held_count >= HELD_MESSAGES or (self._held_count and self._held_bytes + encoded.size > HELD_BYTES):
                raise LimitExceeded(
                    f"isend holds {self._held_count:,} messages of {self._held_bytes:,} bytes in all that nobody has "
                    f"received, and the limits are {HELD_MESSAGES:,} and {HELD_BYTES:,}: wait for some of them"
                )
            self._keep(outgoing)
        self._held_bytes, self._held_count = self._held_bytes + encoded.size, self._held_count + 1
        peer.numbered_out += 1
        peer.offers[outgoing.number], outgoing.is_offered = outgoing, True
        self.post(outgoing.dest, frames.head(OFFER, outgoing.tag, encoded.size, encoded.label))

    def _keep(self, outgoing: Outgoing) -> None:
        self.packer.keep(outgoing.encoded, CHUNK_BYTES)

    def _release(self, outgoing: Outgoing) -> None:
        """Queue an offered message's data for sending, now that it has credit or a receive."""
        peer = self.peers[outgoing.dest]
        del peer.offers[outgoing.number]
        peer.credit -= outgoing.encoded.size + ENVELOPE_BYTES
        self._held_bytes, self._held_count = self._held_bytes - outgoing.encoded.size, self._held_count - 1
        self._due.append(outgoing)

    def _release_what_fits(self, peer: Peer) -> None:
        while peer.offers:
            outgoing = next(iter(peer.offers.values()))
            if peer.credit < outgoing.encoded.size + ENVELOPE_BYTES or self._is_reserved(outgoing):
                return
            self._release(outgoing)

    def _has_work(self) -> bool:
        return bool(self._due)

    def _flush(self) -> None:
        while self._due:
            self._push(self._due.popleft(), False)

    def _push(self, outgoing: Outgoing, copy: bool) -> None:
        dest, encoded, links = outgoing.dest, outgoing.encoded, self.links
        peer = self.peers[dest]
        copy = copy and encoded.array is None  # chunks read from a device are copies already
        pieces = self.packer.pieces(encoded, CHUNK_BYTES) if encoded.size else [(0, b"")]
        try:
            for offset, piece in pieces:
                if offset or outgoing.is_offered:
                    head = HEAD.pack(CHUNK, 0, outgoing.number, offset)
                else:
                    head = frames.head(BEGIN, outgoing.tag, encoded.size, encoded.label)
                peer.frames_sent += 1
                links.post_chunk(dest, head, piece, copy)
                if len(links.in_flight) > CHUNKS_IN_FLIGHT:
                    self._read_all()  # otherwise incoming frames would pile up during the wait
                    links.await_sent(CHUNKS_IN_FLIGHT)
        except BaseException as error:
            links.fail(error)  # the receiver has half a message, so the gang cannot go on
        outgoing.finish()

    def complete(self, outgoing: Outgoing | None) -> None:
        if outgoing is not None:
            if not outgoing.is_done:
                self.wait(outgoing)
            self.links.await_sent()

    # Receiving

    def receive(self, source: int, tag: int, out: Any = None) -> Receive:
        staging = self.packer.staging
        receive = Receive(source, tag, out, None if staging is None else staging.current_stream())
        if (message := self._matcher.post(receive, source, tag)) is not None:
            self._join(message, receive)
        return receive

    def receive_now(self, source: int, tag: int, out: Any = None) -> Any:
        """Do `receive`, `wait` and `value`. It takes a fast path if the next frame is the whole message."""
        matcher, links = self._matcher, self.links
        frame = None
        if not (matcher.messages or matcher.receives or self._returned_count) and (frame := links.take()) is not None:
            origin, head, body = frame
            kind, label_bytes, sent_tag, size = HEAD.unpack_from(head)
            is_whole = kind == WHOLE or (kind == BEGIN and len(body) == size)
            if is_whole and source in (origin, ANY_SOURCE) and (tag == sent_tag or tag == ANY_TAG < sent_tag):
                peer, start = self.peers[origin], HEAD_BYTES + label_bytes
                peer.frames_received += 1
                peer.owed += size + ENVELOPE_BYTES
                if peer.owed >= self._credit_step:
                    self._return_credit(origin, 0)
                try:
                    if body is None:
                        return self.packer.unpack(head[HEAD_BYTES:start], head, start, out, None)
                    peer.numbered_in += 1
                    return self.packer.unpack(head[HEAD_BYTES:], body, 0, out, None)
                except Exception as error:
                    error.add_note(_receiving(origin, sent_tag))
                    raise
        receive = self.receive(source, tag, out)
        if frame is not None:
            self._read(frame)
        self.wait(receive)
        return self.value(receive)

    def value(self, receive: Receive) -> Any:
        """Return the value of a receive that is done. Call it only once."""
        message, sink, receive.sink = receive.message, receive.sink, None
        assert message is not None
        try:
            if receive.error is not None:
                raise receive.error
            if sink is not None:
                return sink.value()
            start = HEAD_BYTES + len(message.label)
            return self.packer.unpack(message.label, message.head, start, receive.out, receive.stream)
        except Exception as error:
            error.add_note(_receiving(message.source, message.tag))
            raise

    def _join(self, message: Incoming, receive: Receive) -> None:
        if receive.tag < ANY_TAG and receive.tag != message.tag:
            self.links.fail(CommError(signatures.difference(self.rank, receive.tag, message.source, message.tag)))
        receive.message = message
        if message.head[0] != WHOLE:
            try:
                receive.sink = Sink(self.packer, message.label, message.size, receive.out, receive.stream)
            except Exception as error:
                receive.error = error
            message.receive, chunks, message.chunks = receive, message.chunks[::-1], []
            while chunks:
                self._write(receive, *chunks.pop())
            if message.is_offered:
                self._ask_for(message, receive)
        if message.is_whole:
            self._arrived(message, receive)

    def _ask_for(self, message: Incoming, receive: Receive) -> None:
        self.post(message.source, frames.head(frames.GO, message.number))

    def _write(self, receive: Receive, offset: int, chunk: Bytes) -> None:
        try:
            if receive.sink is not None:
                receive.sink.write(offset, chunk)
        except Exception as error:
            receive.sink, receive.error = None, error

    def _arrived(self, message: Incoming, receive: Receive) -> None:
        receive.is_done, message.receive = True, None
        self._return_credit(message.source, message.size + ENVELOPE_BYTES)

    def _return_credit(self, source: int, size: int) -> None:
        peer = self.peers[source]
        peer.owed += size
        if peer.owed >= self._credit_step:
            self.post(source, frames.head(frames.CREDIT, peer.owed))
            peer.owed = 0

    def _read(self, frame: Frame) -> None:
        source, head, body = frame
        kind, label_bytes, first, second = HEAD.unpack_from(head)
        if kind >= PROBE:
            if kind == PROBE:
                self._probe = head[HEAD_BYTES:]
            return
        peer = self.peers[source]
        peer.frames_received += 1
        if kind == CHUNK:
            self._read_chunk(peer, peer.arriving[first], second, body)
        elif kind <= OFFER:
            message = Incoming(source, first, second, head[HEAD_BYTES : HEAD_BYTES + label_bytes], head)
            if kind != WHOLE:
                message.number, peer.numbered_in = peer.numbered_in, peer.numbered_in + 1
                peer.arriving[message.number] = message
            if (receive := self._matcher.arrive(message, source, first)) is not None:
                self._join(message, receive)
            if kind == BEGIN:
                self._read_chunk(peer, message, 0, body)
        else:
            self._read_control(source, kind, first, second)

    def _read_chunk(self, peer: Peer, message: Incoming, offset: int, chunk: Bytes) -> None:
        message.is_offered = False
        if (receive := message.receive) is None:
            message.chunks.append((offset, chunk))
        else:
            self._write(receive, offset, chunk)
        if offset + len(chunk) == message.size:
            message.is_whole = True
            del peer.arriving[message.number]
            if receive is not None:
                self._arrived(message, receive)

    def _read_control(self, source: int, kind: int, first: int, second: int) -> None:
        peer = self.peers[source]
        if kind == frames.GO and first in peer.offers:
            self._release(peer.offers[first])
        elif kind == frames.CREDIT:
            peer.credit += first
        elif kind == frames.BYE:
            peer.final_collectives = first, second
            self._returned_count += 1
        self._release_what_fits(peer)

    def _read_all(self) -> None:
        while self.links.has_input() and (frame := self.links.take(NO_WAIT)) is not None:
            self._read(frame)

    def poll(self) -> None:
        """Read and send everything that needs no waiting."""
        self._read_all()
        self._flush()

    # Waiting

    def wait(self, request: Receive | Outgoing) -> None:
        links = self.links
        probe_s, pause_s = 0.0, FIRST_PROBE_S
        while True:
            self._flush()
            if request.is_done:
                return
            if self._returned_count:
                self.check_possible(request)
            if self._probe is not None:
                probe, self._probe = self._probe, None
                self._pass_on(deadlocks.decode(probe), request)
            if (frame := links.take()) is not None:
                self._read(frame)
                if request.is_done and not self._has_work():
                    return
            # Probes are timed by the clock, since other ranks' frames may keep the socket from ever falling silent.
            now_s = time.monotonic()
            if frame is None and not probe_s:
                probe_s = now_s
            if not probe_s:
                probe_s = now_s + pause_s
            elif now_s >= probe_s and not (request.is_done or self._has_work()):
                pause_s = min(2 * pause_s, LAST_PROBE_S)
                probe_s = now_s + pause_s
                self.check_possible(request)
                self.links.ping(self._awaited(request))
                self._pass_on([], request)

    def test(self, request: Receive | Outgoing) -> bool:
        self.poll()
        if not request.is_done:
            self.check_possible(request, is_waiting=False)
            if time.monotonic() > self._ping_s:
                self._ping_s = time.monotonic() + LAST_PROBE_S
                self.links.ping(self._awaited(request))
        return request.is_done

    def _awaited(self, request: Receive | Outgoing) -> list[int]:
        if isinstance(request, Outgoing):
            return [request.dest]
        if request.message is not None:
            return [request.message.source]
        if request.source != ANY_SOURCE:
            return [request.source]
        return [rank for rank, peer in enumerate(self.peers) if peer.final_collectives is None and rank != self.rank]

    def check_possible(self, request: Receive | Outgoing, is_waiting: bool = True) -> None:
        """Raise `CommError` if the request can never complete, because the ranks that it needs have returned."""
        if isinstance(request, Outgoing):
            if (
                self.peers[request.dest].final_collectives is not None
                and request.number in self.peers[request.dest].offers
            ):
                self._abandon(request)
            return
        if request.message is not None or self.links.inbox:
            return
        if request.source == ANY_SOURCE:
            if not is_waiting or self._returned_count < len(self.peers) - 1:
                return
            cause = "every other rank has returned" if self._returned_count else "there is no other rank"
        elif self.peers[request.source].final_collectives is None:
            return
        else:
            cause = f"rank {request.source} has returned"
        self._matcher.withdraw(request, request.source, request.tag)
        raise CommError(f"rank {self.rank} {_doing(request)}, but {cause}")

    def _abandon(self, outgoing: Outgoing) -> None:
        # This fails the whole gang, since an offer cannot be withdrawn and the caller may now change its data.
        self.links.fail(CommError(f"rank {self.rank} {_doing(outgoing)}, but rank {outgoing.dest} has returned"))

    def _pass_on(self, reports: list[deadlocks.Report], request: Receive | Outgoing) -> None:
        sent = {rank: peer.frames_sent for rank, peer in enumerate(self.peers) if peer.frames_sent}
        received = {rank: peer.frames_received for rank, peer in enumerate(self.peers) if peer.frames_received}
        reports.append(deadlocks.Report(self.rank, _doing(request), self._awaited(request), sent, received))
        if not deadlocks.is_quiet(reports):
            return
        if (rank := deadlocks.next_to_ask(reports)) is None:
            self.links.fail(CommError(deadlocks.describe(reports)))
        if len(label := deadlocks.encode(reports)) <= CHUNK_BYTES:
            self.links.post(rank, frames.head(PROBE, label=label))

    def leave(self, count: int, digest: int) -> None:
        """Tell the other ranks that this one has returned, and keep serving them until they all have."""
        self._matcher.receives.clear()
        others = [rank for rank in range(len(self.peers)) if rank != self.rank]
        for rank in others:
            self.post(rank, frames.head(frames.BYE, count, digest))
        ping_s = time.monotonic() + FIRST_PROBE_S
        while self._returned_count < len(others):
            if (frame := self.links.take()) is not None:
                self._read(frame)
                self._flush()
            if time.monotonic() > ping_s:
                self.links.ping([rank for rank in others if self.peers[rank].final_collectives is None])
                ping_s = time.monotonic() + LAST_PROBE_S


_NOTHING = EncodedValue(b"", 0, ())
_GONE = Outgoing(0, 0, 0, _NOTHING)
_GONE.finish()


def _receiving(source: int, tag: int) -> str:
    return f"while receiving from rank {source}" + (f" with tag {tag}" if tag >= 0 else f" in {signatures.name(tag)}")


def _doing(request: Receive | Outgoing) -> str:
    rank = request.dest if isinstance(request, Outgoing) else request.source
    if request.tag < ANY_TAG:
        return f"waits in {signatures.name(request.tag)} for rank {rank}"
    whom = ("any rank" if rank == ANY_SOURCE else f"rank {rank}") + (f" with tag {request.tag}" * (request.tag >= 0))
    if isinstance(request, Receive):
        return f"waits to receive from {whom}"
    return f"waits to send {request.encoded.size:,} bytes to {whom}, which is more than may lie unreceived"
