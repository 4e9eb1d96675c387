"""How one ROUTER socket listens for direct links and dials them. ZeroMQ does the handshake and the encryption."""

from __future__ import annotations

import errno
import hashlib
import hmac
import os
import platform
import sys

import msgspec
import zmq
from zmq.utils import z85

from grainflow_protocol.settings import host_and_port, is_loopback_host
from grainflow_protocol.transfer import addresses
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.keys import Keys

CONNECT_S = 1.5  # for TCP's handshake, which the kernel answers however busy its host is


class Card(msgspec.Struct, array_like=True):
    """What others need in order to dial a gate. It travels through the broker."""

    secret: bytes  # new for each gate, so that nobody who was given another's card can connect
    address: str  # empty if the gate does not listen
    network: str  # if not empty, the address is valid only inside this network namespace
    machine: str
    architecture: str

    def is_dialable_from(self, other: Card) -> bool:
        return bool(self.address) and (not self.network or self.network == (other.network or addresses.network()))


class Gate:
    """Admits only those who have its card and, unless the cluster is insecure, the token. One for each context.

    A socket's options are copied by each bind and connect, so it can be a server and a client at once.
    """

    def __init__(self, socket: sockets.Socket, keys: Keys | None) -> None:
        self._socket, self._keys = socket, keys
        self.card = Card(os.urandom(16).hex().encode(), "", "", addresses.machine(), platform.machine())
        self.authenticator = socket.context.socket(zmq.REP)
        self.authenticator.linger = 0
        self.authenticator.bind("inproc://zeromq.zap.01")
        socket.zap_domain = b"grainflow"
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # refuses everyone once the authenticator has closed
        socket.backlog = 1024

    def listen(self, broker_address: str, listen: str = addresses.AUTO, advertise: str | None = None) -> None:
        """Bind, and put the address on the card. Raises `OSError` or `ZMQError`."""
        if self._keys is None:
            self._socket.plain_server = True
        else:
            self._socket.curve_server = True
            self._socket.curve_secretkey = server_secret(self._keys, self.card)
        card, is_private = self.card, broker_address.startswith("ipc://")
        if is_private and listen == addresses.AUTO and advertise is None and sys.platform == "linux":
            # An abstract socket leaves no file behind.
            self._socket.bind(address := f"ipc://@grainflow-{os.urandom(12).hex()}")
            card.address, card.network = address, addresses.network()
            return
        facing = "127.0.0.1" if is_private else addresses.facing(broker_address)
        place = addresses.listening_place(listen) if listen != addresses.AUTO else addresses.Place(facing, range(0))
        host = addresses.numeric(place.host)
        port = self._bind(host, place.ports)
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

    def dial(self, card: Card, identity: bytes) -> str | None:
        """Begin to connect, under an `identity` that is not in use. Returns the address, or `None` if it is no use."""
        if not card.is_dialable_from(self.card):
            return None
        socket = self._socket
        try:
            if self._keys is None:
                socket.plain_username, socket.plain_password = b"rank", card.secret
            else:
                socket.curve_serverkey = zmq.curve_public(server_secret(self._keys, card))
                socket.curve_publickey, socket.curve_secretkey = self._keys.peer_public, self._keys.peer_secret
            if (address := card.address).startswith("tcp://"):
                host, port = host_and_port(address)
                address = addresses.tcp(addresses.numeric(host), port)
            socket.ipv6, socket.connect_timeout = "[" in address, int(CONNECT_S * 1000)
            socket.setsockopt(zmq.CONNECT_ROUTING_ID, identity)
            socket.connect(address)
        except (OSError, ValueError, zmq.ZMQError):
            return None
        return address

    def authenticate(self) -> None:
        """Answer the handshakes that wait on `authenticator`."""
        while sockets.is_readable(self.authenticator):
            version, request, _, _, _, mechanism, *credentials = self.authenticator.recv_multipart()
            wanted = (b"CURVE", z85.decode(self._keys.peer_public)) if self._keys else (b"PLAIN", self.card.secret)
            admitted = mechanism == wanted[0] and hmac.compare_digest(credentials[-1], wanted[1])
            self.authenticator.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])


def server_secret(keys: Keys, card: Card) -> bytes:
    return z85.encode(hashlib.blake2b(card.secret, key=keys.broker_secret, digest_size=32).digest())
