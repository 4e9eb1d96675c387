"""How the ranks of a gang find their direct links, and agree to relay where there is none.

Both ranks of a pair may dial, since only one may be reachable. The lower rank picks the first link that greets it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import hmac
import os
import platform
import time
from collections.abc import Sequence

import msgspec
import zmq
from zmq.utils import z85

from grainflow_gpuworker.gang import addresses, frames
from grainflow_gpuworker.gang.frames import HEAD, HEAD_BYTES, Frame
from grainflow_gpuworker.gang.links import NEAR_FRAME_BYTES, Links
from grainflow_protocol.comm import CommError
from grainflow_protocol.errors import ConnectError
from grainflow_protocol.settings import host_and_port, is_loopback_host
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.keys import Keys

CONNECT_S = 1.5  # for TCP's handshake, which the kernel answers however busy its host is
HEAD_START_S = 0.1  # the lower rank dials this much earlier, so that most pairs make only one connection
ANSWER_S = 10.0  # how long to wait for a greeting from a listener that has accepted
GIVE_UP_S = 120.0

_DIAL_FAILED = int(zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED)


class Card(msgspec.Struct, array_like=True):
    secret: bytes  # new for each endpoint, so that no rank of another gang, past or present, can connect
    address: str  # empty if the rank does not listen
    network: str  # if not empty, the address is valid only inside this network namespace
    machine: str
    architecture: str


class Rendezvous:
    def __init__(self, links: Links, broker_address: str, keys: Keys | None, listen: str, advertise: str | None):
        self._links, self._socket, self._keys = links, links.socket, keys
        self.card = Card(os.urandom(16).hex().encode(), "", "", addresses.machine(), platform.machine())
        self._authenticator = links.context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket.zap_domain = b"grainflow"
        self._socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # refuses everyone once the authenticator has closed
        self._socket.backlog = 1024
        if keys is None:
            self._socket.plain_server = True
            self._socket.maxmsgsize = NEAR_FRAME_BYTES
        else:
            self._socket.curve_server = True
            self._socket.curve_secretkey = _server_secret(keys, self.card)
        if listen != addresses.OFF:
            self._listen(broker_address, listen, advertise)

        self._cards: Sequence[Card] = ()
        self._undecided: set[int] = set()
        self._undialled: set[int] = set()
        self._dialled: dict[int, str] = {}
        self._unreached: set[int] = set()
        self._unreached_by: set[int] = set()
        self._heard: dict[bytes, int] = {}
        self._early: list[Frame] = []

    def _listen(self, broker_address: str, listen: str, advertise: str | None) -> None:
        card, is_private = self.card, broker_address.startswith("ipc://")
        if is_private and listen == addresses.AUTO and advertise is None:
            # An abstract socket leaves no file behind.
            card.address, card.network = f"ipc://@grainflow-{os.urandom(12).hex()}", addresses.network()
            self._socket.bind(card.address)
            return
        try:
            facing = "127.0.0.1" if is_private else addresses.facing(broker_address)
            place = addresses.listening_place(listen) if listen != addresses.AUTO else addresses.Place(facing, range(0))
            host = addresses.numeric(place.host)
            port = self._bind(host, place.ports)
        except (OSError, zmq.ZMQError) as error:
            if listen == addresses.AUTO:
                return  # the rank can still dial others, or use the relay
            raise ConnectError(f"a gang cannot listen on {listen} (--gang-listen): {error.strerror}") from None
        if advertise is not None:
            place = addresses.advertised_place(advertise)
            card.address = addresses.tcp(place.host, place.ports[0] if place.ports else port)
            return
        host = facing if host in addresses.EVERY_ADDRESS else host
        card.address = addresses.tcp(host, port)
        card.network = addresses.network() if is_loopback_host(host) else ""

    def _bind(self, host: str, ports: range) -> int:
        self._socket.ipv6 = ":" in host
        for port in ports or [0]:
            try:
                self._socket.bind(addresses.tcp(host, port))
                break
            except zmq.ZMQError as error:
                if error.errno != errno.EADDRINUSE or port in (0, *ports[-1:]):
                    raise
        return host_and_port(self._socket.getsockopt_string(zmq.LAST_ENDPOINT))[1]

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
            self._authenticator.close(linger=0)
        links.inbox.extendleft(reversed(self._early))
        self._early.clear()

    def _run(self, monitor: sockets.Socket) -> None:
        links, began_s = self._links, time.monotonic()
        watched = [(socket, sockets.READABLE) for socket in (self._socket, self._authenticator, monitor)]
        while self._undecided:
            links.check()
            waited_s = time.monotonic() - began_s
            for peer in sorted(self._undialled & self._undecided):
                if peer > links.rank or waited_s > HEAD_START_S or not self._can_dial(self.card, self._cards[peer]):
                    self._dial(peer)
            while sockets.is_readable(self._authenticator):
                self._authenticate()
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

    def _can_dial(self, card: Card, dialler: Card) -> bool:
        return bool(card.address) and (not card.network or card.network == (dialler.network or addresses.network()))

    def _dial(self, peer: int) -> None:
        self._undialled.remove(peer)
        card, socket, identity = self._cards[peer], self._socket, b"dialled %d" % peer
        if not self._can_dial(card, self.card):
            return self._give_up(peer)
        # A socket's options are copied by each bind and connect, so the listener stays a server.
        if self._keys is None:
            socket.plain_username, socket.plain_password = b"rank", card.secret
        else:
            socket.curve_serverkey = zmq.curve_public(_server_secret(self._keys, card))
            socket.curve_publickey, socket.curve_secretkey = self._keys.peer_public, self._keys.peer_secret
        try:
            if (address := card.address).startswith("tcp://"):
                host, port = host_and_port(address)
                address = addresses.tcp(addresses.numeric(host), port)
            socket.ipv6, socket.connect_timeout = "[" in address, int(CONNECT_S * 1000)
            socket.setsockopt(zmq.CONNECT_ROUTING_ID, identity)
            socket.connect(address)
        except (OSError, zmq.ZMQError):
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

    def _authenticate(self) -> None:
        version, request, _, _, _, mechanism, *credentials = self._authenticator.recv_multipart()
        wanted = (b"CURVE", z85.decode(self._keys.peer_public)) if self._keys else (b"PLAIN", self.card.secret)
        admitted = mechanism == wanted[0] and hmac.compare_digest(credentials[-1], wanted[1])
        self._authenticator.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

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


def _server_secret(keys: Keys, card: Card) -> bytes:
    return z85.encode(hashlib.blake2b(card.secret, key=keys.broker_secret, digest_size=32).digest())
