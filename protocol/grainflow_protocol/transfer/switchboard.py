"""The direct links of one client or worker, on one ROUTER socket that is open only while it has any.

The worker begins: it listens, and sends its card through the broker. The client dials. If that has not worked after a
moment, the client listens too, and the worker dials. The worker takes the first connection that knocks.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Callable, Container
from typing import Any

import msgspec
import zmq

from grainflow_protocol.errors import ProtocolError, VersionMismatch
from grainflow_protocol.transfer import addresses, segment
from grainflow_protocol.transfer.gate import Card, Gate
from grainflow_protocol.transfer.interfaces import LinkListener
from grainflow_protocol.wire import limits, sockets
from grainflow_protocol.wire.dialer import Dialer, new_id
from grainflow_protocol.wire.link import ChunkHeader, Link, Payload
from grainflow_protocol.wire.messages import Id, Introduce, Message

# Each ZeroMQ message begins with the number of its link and one of these. Only `DATA` has further frames.
HEAD = struct.Struct("<QB")
KNOCK, KNOCK_SHARED, DATA, BEAT, BYE = range(5)

_HEAD_START_S = 0.1  # how long a client tries to dial before it also listens
_BEAT_S = 0.2
_LULL_S = 0.05
_MORE_PARTS = int(zmq.RCVMORE)


class Offer(msgspec.Struct, array_like=True):
    """The content of an `Introduce`."""

    number: Id  # of the link, so that nothing of an earlier one is taken for it
    card: Card
    memory: segment.Handle | None = None


class _Peer:
    def __init__(self, id: int, number: int, memory: segment.Segment | None) -> None:
        self.id, self.number, self.memory = id, number, memory
        self.identity: bytes | None = None  # set once the link is up
        self.dialled: str | None = None
        self.link = Link()
        self.has_our_card = False
        self.silent_s = self.idle_s = 0.0


class Switchboard:
    """Its dialer serves it, beside the link to the broker."""

    def __init__(self, dialer: Dialer, listener: LinkListener, listen: str, *, is_client: bool, shares: bool) -> None:
        self._dialer, self._listener, self._listen = dialer, listener, listen
        self._is_client, self._shares = is_client, shares
        self._peers: dict[int, _Peer] = {}
        self._numbered: dict[int, _Peer] = {}
        self._unsent: dict[_Peer, None] = {}
        self._broken: dict[_Peer, None] = {}
        self._beat_in_s = 0.0
        self.is_due = self._is_new = True
        self._is_idle = False  # then small messages to the broker do not pay for a look at this socket
        # Encryption runs on libzmq's I/O threads, each link on one of them.
        self._context: zmq.Context[sockets.Socket] = zmq.Context(min(os.cpu_count() or 1, 8) if is_client else 1)
        try:
            self._socket = socket = sockets.open_socket(self._context, zmq.ROUTER, "", dialer.silence_s)
            socket.router_mandatory = True
            socket.reconnect_ivl = -1  # a reconnection would hide that frames had been lost
            self._gate = Gate(socket, dialer.keys)
        except BaseException:
            self.close()
            raise
        self.descriptors = [socket.fileno(), self._gate.authenticator.fileno()]

    @property
    def is_empty(self) -> bool:
        return not self._peers

    def close(self) -> None:
        self._context.destroy(linger=0)

    def has(self, id: int) -> bool:
        return id in self._peers

    def is_up(self, id: int) -> bool:
        return id in self._peers and self._peers[id].identity is not None

    def connect(self, client: int) -> None:
        self._offer(self._add(client, new_id(), segment.create() if self._shares else None))

    def _add(self, id: int, number: int, memory: segment.Segment | None) -> _Peer:
        self._peers[id] = self._numbered[number] = peer = _Peer(id, number, memory)
        return peer

    def _offer(self, peer: _Peer) -> None:
        peer.has_our_card = True
        if not self._gate.card.address and self._listen != addresses.OFF:
            with contextlib.suppress(OSError, zmq.ZMQError):  # the other end may be able to listen
                self._gate.listen(self._dialer.address, self._listen)
        offer = Offer(peer.number, self._gate.card, peer.memory.handle if peer.memory else None)
        self._dialer.send(Introduce(peer.id, msgspec.msgpack.encode(offer)))

    def introduced(self, message: Introduce) -> None:
        try:
            offer = msgspec.msgpack.decode(message.offer, type=Offer)
        except (ValueError, RecursionError, msgspec.DecodeError):
            return  # the relay still works
        if self._is_client and offer.number not in self._numbered:
            self.drop(message.peer)
            if len(self._peers) < limits.DIRECT_LINKS:
                memory = segment.attach(offer.memory) if offer.memory and self._shares else None
                self._add(message.peer, offer.number, memory)
        if (peer := self._numbered.get(offer.number)) is None or peer.identity or peer.dialled:
            return
        peer.dialled = self._gate.dial(offer.card, identity := b"dialled " + os.urandom(8))
        if peer.dialled is not None:
            self._knock(peer, identity)
        elif self._is_client:
            self._offer(peer)
        elif not self._gate.card.address:
            self._broken[peer] = None

    def _knock(self, peer: _Peer, identity: bytes) -> None:
        self._post(peer, identity, KNOCK if peer.memory is None else KNOCK_SHARED)

    def send(self, id: int, message: Message, payload: Payload) -> None:
        (peer := self._peers[id]).link.send(message, payload)
        self._unsent[peer], peer.idle_s, self._is_idle = None, 0.0, False

    def drop(self, id: int) -> None:
        if (peer := self._peers.pop(id, None)) is None:
            return
        if peer.identity is not None:
            self._post(peer, peer.identity, BYE)
        if peer.dialled is not None:
            with contextlib.suppress(zmq.ZMQError):  # it has broken already
                self._socket.disconnect(peer.dialled)
        if peer.memory is not None:
            peer.memory.close()
        del self._numbered[peer.number]
        self._unsent.pop(peer, None)
        self._broken.pop(peer, None)
        self._listener.on_unlinked(id)

    def drop_all(self) -> None:
        for id in list(self._peers):
            self.drop(id)

    def tick(self, elapsed_s: float, awaited: Container[int], on_silent: Callable[[int], None]) -> None:
        """Silence counts only while a worker waits, since grains and scripts may both hold the GIL for long."""
        self._beat_in_s -= elapsed_s
        if must_beat := self._beat_in_s <= 0:
            self._beat_in_s = _BEAT_S
        for peer in list(self._peers.values()):
            peer.silent_s += elapsed_s if peer.identity is None or peer.id in awaited else 0.0
            peer.idle_s += elapsed_s
            if not self._is_client and peer.silent_s > limits.DIRECT_SILENCE_S:
                on_silent(peer.id)
            elif self._is_client and peer.idle_s > limits.DIRECT_IDLE_S:
                self.drop(peer.id)
            elif peer.identity is None:
                if not peer.has_our_card and peer.idle_s > _HEAD_START_S:
                    self._offer(peer)
            elif must_beat:  # sending is also the one sure way to learn that a connection has closed
                self._post(peer, peer.identity, BEAT)
        self._is_idle = all(peer.idle_s > _LULL_S for peer in self._peers.values())

    def serve(self) -> bool:
        """Send and receive everything that needs no waiting. Returns whether anything happened."""
        socket, happened, self._is_new = self._socket, self._is_new, False
        self._gate.authenticate()
        while True:
            while self._unsent:
                self._flush(self._unsent.popitem()[0])
            if self._broken:
                self.drop(next(iter(self._broken)).id)
            elif sockets.is_readable(socket):
                identity, frames = sockets.receive(socket, sockets.NO_WAIT), []
                while sockets.get(socket, _MORE_PARTS):
                    frames.append(sockets.receive(socket, sockets.NO_WAIT, False))
                self._receive(identity, frames)
            else:
                self.is_due = not self._is_idle
                return happened
            happened = True

    def _flush(self, peer: _Peer) -> None:
        assert peer.identity is not None
        frames: list[Any] = []
        for frame in peer.link.take_frames():
            is_chunk = bool(frames) and type(frames[-1]) is ChunkHeader
            frames.append(peer.memory.write(frame) if is_chunk and peer.memory else frame)
            if is_chunk and not peer.memory:  # a message arrives only whole, so each chunk ends one
                self._post(peer, peer.identity, DATA, *frames)
                frames = []
        if frames:
            self._post(peer, peer.identity, DATA, *frames)

    def _post(self, peer: _Peer, identity: bytes, kind: int, *frames: Any) -> None:
        *leading, last = identity, HEAD.pack(peer.number, kind), *frames
        try:
            for frame in leading:
                sockets.send(self._socket, frame, sockets.MORE_NO_WAIT)
            sockets.send(self._socket, last, sockets.NO_WAIT, len(last) < sockets.COPIED_BYTES)
        except zmq.ZMQError:
            if identity == peer.identity:
                self._broken[peer] = None

    def _receive(self, identity: bytes, frames: list[Any]) -> None:
        number, kind = HEAD.unpack(frames[0]) if len(frames[0]) == HEAD.size else (-1, BYE)
        if (peer := self._numbered.get(number)) is None:
            return
        if peer.identity is None:
            self._meet(peer, identity, kind)
        if identity != peer.identity:
            return
        peer.silent_s = 0.0
        if kind == BYE:
            self._broken[peer] = None
        elif kind == DATA:
            peer.idle_s, self._is_idle = 0.0, False
            self._unsent[peer] = None  # it may return credit, or have been given some
            try:
                self._read(peer, frames[1:])
            except (ProtocolError, VersionMismatch):
                self.drop(peer.id)

    def _meet(self, peer: _Peer, identity: bytes, kind: int) -> None:
        """The worker answers the knock that it takes with the link's greeting, which tells the client its choice."""
        is_knock = kind in (KNOCK, KNOCK_SHARED)
        is_chosen = (kind == DATA) if self._is_client else is_knock
        if self._is_client and is_knock:
            self._knock(peer, identity)
        elif is_chosen:
            if kind == KNOCK and peer.memory is not None:
                peer.memory.close()
                peer.memory = None
            peer.identity, self._unsent[peer] = identity, None
            self._listener.on_linked(peer.id)

    def _read(self, peer: _Peer, frames: list[Any]) -> None:
        link, memory = peer.link, peer.memory
        for frame in frames:
            is_shared = memory is not None and link.chunk_channel is not None
            for message, payload in link.receive(memory.read(frame) if memory and is_shared else frame):
                self._listener.on_direct(peer.id, message, payload)
