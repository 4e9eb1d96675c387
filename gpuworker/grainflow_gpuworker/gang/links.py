"""One rank's links: a ROUTER socket for the direct ones, and the broker's relay for the rest.

The rank's own thread uses the socket and sleeps on it. Other threads only fill the inbox and wake it.
Each link delivers in order, and is never repaired: what it delivers is a prefix of what was sent.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NoReturn

import zmq

from grainflow_gpuworker.gang import frames
from grainflow_gpuworker.gang.frames import CHUNK, HEAD, HEAD_BYTES, Bytes, Frame
from grainflow_protocol.comm import CommError
from grainflow_protocol.wire import limits, sockets
from grainflow_protocol.wire.sockets import MORE_NO_WAIT, NO_WAIT, receive, send

TICK_S = 0.25
# Within a host, memory bandwidth is the bottleneck, so an array goes as one frame and needs no copy to join it. Above
# this size, malloc maps new pages for each frame, which costs more than that copy.
NEAR_FRAME_BYTES = 32 * limits.MIB - 4 * limits.KIB

_TICKS_PER_PING = 16
_WAKER = b"waker"


class Links:
    def __init__(self, relay: Callable[[int, bytes], None], silence_s: float) -> None:
        self.failure: BaseException | None = None
        self.rank = -1
        self.inbox: deque[Frame] = deque()
        self.identities: dict[int, bytes] = {}
        self.ranks: dict[bytes, int] = {}
        self.in_flight: dict[int, tuple[object, int]] = {}
        self._returned: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._relay = relay
        self._silence_s = silence_s
        self._changed = threading.Condition()
        self._is_woken = False

        self.context: zmq.Context[sockets.Socket] = zmq.Context()
        self.socket = socket = sockets.open_socket(self.context, zmq.ROUTER, "", silence_s)
        socket.router_mandatory = True
        socket.reconnect_ivl = -1  # a reconnection would hide that frames had been lost
        socket.rcvtimeo = int(TICK_S * 1000)
        socket.bind("inproc://waker")
        self._waker = self.context.socket(zmq.DEALER)
        self._waker.linger = 0
        self._waker.routing_id = _WAKER
        self._waker.connect("inproc://waker")

    def post(self, dest: int, head: bytes) -> None:
        if (identity := self.identities.get(dest)) is None:
            return self._post_indirectly(dest, head, None)
        try:
            send(self.socket, identity, MORE_NO_WAIT)
            send(self.socket, head, NO_WAIT)
        except zmq.ZMQError:
            self._broke(dest)
        return None

    def post_chunk(self, dest: int, head: bytes, body: Bytes, copy: bool) -> None:
        """Send a head and a body. Without `copy`, `body` may stay `in_flight` until libzmq has written it out."""
        if (identity := self.identities.get(dest)) is None:
            return self._post_indirectly(dest, head, body)
        if not (copy := copy or len(body) < frames.INLINE_BYTES):
            # pyzmq drops this view once it is sent, which the weak reference reports. Its trackers cost 10x more.
            body = memoryview(body)
            reference = weakref.ref(body, self._returned.put)
            self.in_flight[id(reference)] = reference, dest
        try:
            send(self.socket, identity, MORE_NO_WAIT)
            send(self.socket, head, MORE_NO_WAIT)
            send(self.socket, body, NO_WAIT, copy)
        except zmq.ZMQError:
            self._broke(dest)
        return None

    def await_sent(self, left: int = 0) -> None:
        """Wait until at most `left` bodies are in flight. The receiver's libzmq reads even while its rank is busy."""
        ticks = 0
        while len(self.in_flight) > left:
            try:
                del self.in_flight[id(self._returned.get(True, TICK_S))]
            except queue.Empty:
                self.check()
                if not ticks % _TICKS_PER_PING:
                    self.ping({dest for _, dest in self.in_flight.values()})
                ticks += 1

    def ping(self, ranks: Iterable[int]) -> None:
        """Ping the ranks with direct links, since sending is the only sure way to learn that a link has broken."""
        for rank in ranks:
            if rank in self.identities:
                self.post(rank, frames.head(frames.PING))

    def _post_indirectly(self, dest: int, head: bytes, body: Bytes) -> None:
        if dest == self.rank:
            self.inbox.append((dest, head, None if body is None else bytearray(body)))
            return
        self.check()
        self._relay(dest, head if body is None else b"".join((head, body)))

    def take(self, flags: int = 0) -> Frame | None:
        """Return the next frame, or `None` if none comes within a tick. With `NO_WAIT` it does not wait."""
        socket = self.socket
        while not self.inbox:
            try:
                identity = receive(socket, flags)
            except zmq.Again:
                self.check()
                return None
            head = receive(socket, NO_WAIT)
            if (source := self.ranks.get(identity)) is not None:
                return source, head, receive(socket, NO_WAIT, False) if head[0] <= CHUNK else None
            self.skip(identity)
        return self.inbox.popleft()

    def skip(self, identity: bytes) -> None:
        """Discard the rest of a message that is not from a rank, such as a wake-up."""
        while self.socket.rcvmore:
            receive(self.socket, NO_WAIT, False)
        if identity == _WAKER:
            self._is_woken = False
            self.check()

    def has_input(self, timeout_s: float = 0.0) -> bool:
        if self.inbox or sockets.is_readable(self.socket):
            return True
        return timeout_s > 0 and bool(self.socket.poll(int(timeout_s * 1000) + 1))

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    def _broke(self, dest: int) -> None:
        cause = f"the direct link from rank {self.rank} to rank {dest} broke, and messages may be lost"
        self.suspect(CommError(f'{cause}. On a network that drops links, pass route="relay"'))
        self.check()

    def fail(self, error: BaseException) -> NoReturn:
        self.abort(error)
        raise self.failure or error

    # Any thread may call the methods below.

    def deliver(self, source: int, frame: bytes) -> None:
        kind, label_bytes, _, _ = HEAD.unpack_from(frame)
        view, end = memoryview(frame), HEAD_BYTES + label_bytes
        with self._changed:
            if self.failure is None:
                is_split = kind <= CHUNK
                self.inbox.append((source, bytes(view[:end]), view[end:]) if is_split else (source, bytes(frame), None))
                self._wake()

    def await_end(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.failure is not None, timeout_s)

    def suspect(self, error: BaseException) -> None:
        """Fail with `error` after a short wait. If a rank has died, the broker's report comes first and says more."""
        self.await_end(self._silence_s / 2)
        self.abort(error)

    def abort(self, error: BaseException) -> None:
        with self._changed:
            if self.failure is None:
                self.failure = error
                self._changed.notify_all()
                self._wake()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            with contextlib.suppress(zmq.Again):
                send(self._waker, b"", NO_WAIT)

    def close(self) -> None:
        """Call it after `abort`, when no thread is using the socket."""
        self.inbox.clear()
        self.context.destroy(linger=0)
