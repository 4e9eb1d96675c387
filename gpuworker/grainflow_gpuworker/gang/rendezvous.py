"""How the ranks of a gang find their direct links, and agree to relay where there is none.

Both ranks of a pair may dial, since only one may be reachable. The lower rank picks the first link that greets it.
"""

from __future__ import annotations

import contextlib
import hmac
import time
from collections.abc import Sequence

import zmq

from grainflow_gpuworker.gang import frames
from grainflow_gpuworker.gang.frames import HEAD, HEAD_BYTES, Frame
from grainflow_gpuworker.gang.links import NEAR_FRAME_BYTES, Links
from grainflow_protocol.comm import CommError
from grainflow_protocol.errors import ConnectError
from grainflow_protocol.transfer import addresses
from grainflow_protocol.transfer.gate import Card, Gate
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.keys import Keys

HEAD_START_S = 0.1  # the lower rank dials this much earlier, so that most pairs make only one connection
ANSWER_S = 10.0  # how long to wait for a greeting from a listener that has accepted
GIVE_UP_S = 120.0

_DIAL_FAILED = int(zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED)


class Rendezvous:
    def __init__(self, links: Links, broker_address: str, keys: Keys | None, listen: str, advertise: str | None):
        self._links, self._socket = links, links.socket
        self._gate = Gate(links.socket, keys)
        self.card = self._gate.card
        if keys is None:
            self._socket.maxmsgsize = NEAR_FRAME_BYTES
        try:
            if listen != addresses.OFF:
                self._gate.listen(broker_address, listen, advertise)
        except (OSError, zmq.ZMQError) as error:
            if listen != addresses.AUTO:  # otherwise the rank can still dial others, or use the relay
                raise ConnectError(f"a gang cannot listen on {listen} (--gang-listen): {error.strerror}") from None

        self._cards: Sequence[Card] = ()
        self._undecided: set[int] = set()
        self._undialled: set[int] = set()
        self._dialled: dict[int, str] = {}
        self._unreached: set[int] = set()
        self._unreached_by: set[int] = set()
        self._heard: dict[bytes, int] = {}
        self._early: list[Frame] = []

    def connect(self, cards: Sequence[Card], relay_all: bool) -> None:
        """Agree on a link with each other rank. On return, `links.identities` holds the direct links."""
        links = self._links
        self._cards = cards
        self._undecided = set() if relay_all else set(range(len(cards))) - {links.rank}
        self._undialled = set(self._undecided)
        monitor = sockets.open_monitor(self._socket, _DIAL_FAILED)
        try:
            self._run(monitor)
        finally:
            self._socket.disable_monitor()
            monitor.close()
            self._gate.authenticator.close(linger=0)
        links.inbox.extendleft(reversed(self._early))
        self._early.clear()

    def _run(self, monitor: sockets.Socket) -> None:
        links, began_s = self._links, time.monotonic()
        watched = [(socket, sockets.READABLE) for socket in (self._socket, self._gate.authenticator, monitor)]
        while self._undecided:
            links.check()
            waited_s = time.monotonic() - began_s
            for peer in sorted(self._undialled & self._undecided):
                if peer > links.rank or waited_s > HEAD_START_S or not self.card.is_dialable_from(self._cards[peer]):
                    self._dial(peer)
            self._gate.authenticate()
            while sockets.is_readable(monitor):
                address = monitor.recv_multipart()[1].decode()
                for peer in [peer for peer, dialled in self._dialled.items() if dialled == address]:
                    self._give_up(peer)
            while self._undecided and sockets.is_readable(self._socket):
                self._read()
            while self._undecided and links.inbox:
                self._handle(None, links.inbox.popleft())
            for peer in sorted(self._undecided):
                if peer > links.rank and (waited_s > ANSWER_S or peer in self._unreached & self._unreached_by):
                    self._choose(peer, None)
            if self._undecided and waited_s > GIVE_UP_S:
                links.fail(CommError(f"rank {links.rank} heard nothing from rank {min(self._undecided)} as they met"))
            if self._undecided:
                zmq.zmq_poll(watched, int(HEAD_START_S * 1000))

    def _dial(self, peer: int) -> None:
        self._undialled.remove(peer)
        if (address := self._gate.dial(self._cards[peer], identity := b"dialled %d" % peer)) is None:
            return self._give_up(peer)
        self._dialled[peer] = address
        return self._greet(peer, identity)

    def _greet(self, peer: int, identity: bytes) -> None:
        hello = frames.head(frames.HELLO, self._links.rank, label=self._cards[peer].secret)
        with contextlib.suppress(zmq.ZMQError):  # the rank that dialled sees the failure on its monitor
            self._socket.send_multipart([identity, hello], sockets.NO_WAIT)

    def _give_up(self, peer: int) -> None:
        self._dialled.pop(peer, None)
        self._unreached.add(peer)
        if peer < self._links.rank and peer in self._undecided:
            self._links.post(peer, frames.head(frames.UNREACHED))

    def _read(self) -> None:
        links, socket = self._links, self._socket
        identity, head = socket.recv(), socket.recv()
        if identity in self._heard:
            self._handle(identity, (self._heard[identity], head, socket.recv(copy=False) if socket.rcvmore else None))
            return
        links.skip(identity)
        if not hmac.compare_digest(head[HEAD_BYTES:], self.card.secret):
            return
        if (peer := HEAD.unpack_from(head)[2]) in self._undecided:
            self._heard[identity] = peer
            if peer > links.rank:
                self._choose(peer, identity)
            elif identity != b"dialled %d" % peer:
                self._greet(peer, identity)

    def _handle(self, identity: bytes | None, frame: Frame) -> None:
        peer, kind = frame[0], frame[1][0]
        if kind == frames.CHOSEN:
            self._settle(peer, identity)
        elif kind == frames.UNREACHED:
            self._unreached_by.add(peer)
        elif kind != frames.HELLO:
            self._early.append(frame)  # the sender has finished connecting, and is already running

    def _choose(self, peer: int, identity: bytes | None) -> None:
        self._settle(peer, identity)
        if identity is not None and identity != b"dialled %d" % peer:
            self._greet(peer, identity)
        self._links.post(peer, frames.head(frames.CHOSEN))

    def _settle(self, peer: int, identity: bytes | None) -> None:
        self._undecided.remove(peer)
        if identity is not None:
            self._links.identities[peer], self._links.ranks[identity] = identity, peer
