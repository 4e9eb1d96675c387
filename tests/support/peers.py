"""A peer that speaks to a test's broker frame by frame, so that it can say what no client would."""

import contextlib

import zmq

from clusters import TOKEN
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON
from grainflow_protocol.wire.keys import derive_keys
from grainflow_protocol.wire.link import Link


@contextlib.contextmanager
def dealer(address, keys):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.rcvtimeo = socket.sndtimeo = 30_000
        if keys is not None:
            socket.curve_serverkey = keys.broker_public
            socket.curve_publickey = keys.peer_public
            socket.curve_secretkey = keys.peer_secret
        yield socket, lambda: socket.connect(address)


class RawPeer:
    def __init__(self, socket):
        self.socket = socket
        self._link = Link()
        self._unread = []

    def send(self, message, payload=()):
        self._link.send(message, payload)
        for frame in self._link.take_frames():
            self.socket.send(frame)

    def expect(self, kind):
        """The next message of this kind. Others are skipped."""
        while True:
            self._unread = self._unread or self._link.receive(self.socket.recv())
            if self._unread and isinstance(message := self._unread.pop(0)[0], kind):
                return message


@contextlib.contextmanager
def raw_client(address, id=1):
    """It holds the token, and has been welcomed."""
    with dealer(address, derive_keys(TOKEN)) as (socket, connect):
        connect()
        peer = RawPeer(socket)
        peer.send(m.Hello("client", id, PYTHON))
        peer.expect(m.Welcome)
        yield peer
