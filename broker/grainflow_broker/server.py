"""The broker's I/O: one ROUTER socket on an asyncio loop, around the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import os
import socket as unix
import stat
import time
from collections.abc import Callable, Hashable

import zmq
from zmq.utils import z85

from grainflow_broker import shortages
from grainflow_broker.core.scheduler import Scheduler
from grainflow_protocol.errors import ConnectError
from grainflow_protocol.wire import heap, limits, sockets
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import GREETING, Buffer, ChunkHeader
from grainflow_protocol.wire.messages import Goodbye, Ping

log = logging.getLogger("grainflow.broker")

_ZAP_ENFORCE_DOMAIN = 93  # should the handler ever be missing, everyone is refused
_SOURCE_DESCRIPTOR = int(zmq.SRCFD)
_MORE_PARTS = int(zmq.RCVMORE)
_FRAMES_PER_PASS = 64
_SWEEP_S = 5.0
_TRIM_AFTER_S = 0.5
_SAY_AGAIN_S = 60.0


class Server:
    def __init__(
        self, address: str, keys: Keys | None, silence_s: float = sockets.SILENCE_S, grace_s: float = limits.GRACE_S
    ) -> None:
        """Binds at once, so that `address` is the real one even for port 0."""
        self._keys = keys
        self._silence_s, self._grace_s = silence_s, grace_s
        self.scheduler = self._new_scheduler()
        self._descriptors: dict[Hashable, int] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._tick_due_s = 0.0
        self._may_complain_at_s = 0.0
        self._unchecked_bytes = 0

        heap.recycle()
        # Copying and encryption run on libzmq's I/O threads, each link on one of them.
        threads = min(os.cpu_count() or 1, 8)
        self._context: zmq.Context[sockets.Socket] = zmq.Context(threads)
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.linger = 0
        self._router = router = sockets.open_socket(self._context, zmq.ROUTER, address, silence_s)
        router.router_mandatory = True
        router.backlog = 1024
        if keys is not None:
            # With no handler, CURVE would admit anyone who knows the broker's public key.
            self._authenticator.bind("inproc://zeromq.zap.01")
            router.zap_domain = b"grainflow"
            router.setsockopt(_ZAP_ENFORCE_DOMAIN, 1)
            router.curve_server = True
            router.curve_secretkey = keys.broker_secret
        self._monitor = sockets.open_monitor(router, int(zmq.EVENT_DISCONNECTED))
        try:
            self.address = self._bind(address)
        except BaseException:
            self.close()
            raise

    def _new_scheduler(self) -> Scheduler:
        # Random, so that a handle from before a restart is never taken for a new one.
        return Scheduler(self._silence_s, first_handle=int.from_bytes(os.urandom(7)), grace_s=self._grace_s)

    def _bind(self, address: str) -> str:
        if address.startswith("ipc://"):
            _refuse_if_in_use(address.removeprefix("ipc://"))
        umask = os.umask(0o177)  # an ipc link is not encrypted, so only its owner may open it
        try:
            self._router.bind(_with_numeric_host(address))
        except (zmq.ZMQError, OSError) as error:
            hint = ": is another broker running?" if error.errno == errno.EADDRINUSE else ""
            reason = os.strerror(error.errno) if error.errno == errno.EADDRINUSE else error.strerror
            raise ConnectError(f"cannot listen on {address}: {reason}{hint}") from None
        finally:
            os.umask(umask)
        return self._router.getsockopt_string(zmq.LAST_ENDPOINT)

    async def serve_until(self, stop: asyncio.Event) -> None:
        self._loop = loop = asyncio.get_running_loop()
        readers = {self._router: self._serve, self._monitor: self._on_monitor, self._authenticator: self._authenticate}
        for socket, reader in readers.items():
            loop.add_reader(socket.fileno(), reader)
            reader()
        try:
            while not stop.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _SWEEP_S)
                self._probe(list(self._descriptors), 0)
                self._trim()
                self._check_descriptors()
        finally:
            for socket in readers:
                loop.remove_reader(socket.fileno())

    def close(self) -> None:
        sockets.close(self._router, self._monitor)
        self._authenticator.close()
        self._context.term()

    def _authenticate(self) -> None:
        while sockets.is_readable(self._authenticator):
            version, request, _, origin, _, mechanism, *credentials = self._authenticator.recv_multipart()
            assert self._keys is not None
            admitted = mechanism == b"CURVE" and credentials == [z85.decode(self._keys.peer_public)]
            if not admitted:
                log.warning("refused a connection from %s: wrong token", origin.decode(errors="replace"))
            self._authenticator.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])

    def _on_monitor(self) -> None:
        # Only a hint: descriptors are reused at once, and the router may not know yet.
        closed = {descriptor for _, descriptor in sockets.monitor_events(self._monitor)}
        if closed:
            self._serve()
            self._probe([address for address, descriptor in self._descriptors.items() if descriptor in closed], 8)
            self._loop.call_later(_TRIM_AFTER_S, self._trim)

    def _check_descriptors(self) -> None:
        """Tell the clients too, whose users may never see the log."""
        if (now_s := time.monotonic()) >= self._may_complain_at_s and (text := shortages.of_descriptors()):
            self._may_complain_at_s = now_s + _SAY_AGAIN_S
            log.error("%s", text)
            self._loop.call_soon(self._serve, lambda: self.scheduler.warn_clients(text))

    def _count_received(self, address: Hashable, size: int, now_s: float) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes >= shortages.CHECK_EVERY_BYTES:
            self._unchecked_bytes = 0
            if self.scheduler.connections[address].is_open and shortages.is_memory_short():
                log.error("dropping a link, since %s", shortages.NO_MEMORY)
                self.scheduler.expel(self.scheduler.connections[address], shortages.NO_MEMORY, now_s)

    def _trim(self) -> None:
        if not self.scheduler.cluster.running:
            heap.release()

    def _probe(self, addresses: list[Hashable], repeats: int, delay_s: float = 0.001) -> None:
        """Sending is the one sure way to learn that a peer has gone."""
        addresses = [address for address in addresses if address in self._descriptors]
        self._serve(lambda: self._ping(addresses))
        if addresses and repeats:
            self._loop.call_later(delay_s, self._probe, addresses, repeats - 1, 2 * delay_s)

    def _ping(self, addresses: list[Hashable]) -> None:
        for address in addresses:
            connection = self.scheduler.connections[address]
            if connection.is_open:
                connection.send(Ping())
            else:
                self._send(address, [GREETING])

    def _serve(self, first: Callable[[], None] | None = None) -> None:
        """Every call into the scheduler is made from here."""
        if self._router.closed:
            return
        try:
            if first is not None:
                first()
            self._exchange()
        except Exception as error:
            log.exception("the scheduler failed, so every peer is told to start afresh")
            self._start_afresh(_reason_for(error))

    def _start_afresh(self, reason: str) -> None:
        """As safe as a restart, since the clients hold all that matters. Going on could lose a grain."""
        connections = self.scheduler.connections
        self.scheduler = self._new_scheduler()
        self._descriptors.clear()
        while sockets.get(self._router, _MORE_PARTS):
            sockets.receive(self._router)
        for address, connection in connections.items():
            connection.send(Goodbye(reason))
            self._send(address, connection.take_frames())
        self._loop.call_soon(self._serve)

    def _exchange(self) -> None:
        router, scheduler = self._router, self.scheduler
        now_s = time.monotonic()
        budget = _FRAMES_PER_PASS
        while budget and sockets.get(router, sockets.EVENTS) & sockets.READABLE:
            budget -= 1
            self._receive(now_s)
        needs_another_look = not budget
        while output := scheduler.take_output(now_s):
            needs_another_look = True  # sending may swallow the edge on the descriptor
            known = len(scheduler.connections)
            for address, frames in output:
                self._send(address, frames)
            if len(scheduler.connections) == known:  # or a peer has gone, and its grains must be sent elsewhere
                break
        if needs_another_look and sockets.get(router, sockets.EVENTS) & sockets.READABLE:
            self._loop.call_soon(self._serve)  # after timers and signals have had their turn
        if (tick_s := scheduler.tick_s(now_s)) is not None and (
            self._timer is None or now_s + 2 * tick_s < self._tick_due_s
        ):
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(tick_s, self._tick)
            self._tick_due_s = now_s + tick_s

    def _tick(self) -> None:
        self._timer = None
        self._serve(lambda: self.scheduler.tick(time.monotonic()))

    def _receive(self, now_s: float) -> None:
        address = sockets.receive(self._router, sockets.NO_WAIT)
        while True:
            frame = sockets.receive(self._router, sockets.NO_WAIT, False)
            if address not in self._descriptors:
                self._descriptors[address] = _source_descriptor(frame)
                self._check_descriptors()
            try:
                # A chunk stays libzmq's own frame, which is sent on with no copy and no Python thread to free it.
                self.scheduler.receive(address, frame, now_s)
            except Exception as error:
                # Whatever one peer sends, the others go on. A client that is dropped submits afresh.
                log.exception("dropping a link whose message could not be handled")
                self.scheduler.expel(self.scheduler.connections[address], _reason_for(error), now_s)
            if not frame.more:
                if len(frame) > sockets.COPIED_BYTES:
                    self._count_received(address, len(frame), now_s)
                return

    def _send(self, address: Hashable, frames: list[Buffer]) -> None:
        try:
            flags = sockets.NO_WAIT
            for frame in frames:
                if flags == sockets.NO_WAIT:
                    sockets.send(self._router, address, sockets.MORE_NO_WAIT)
                flags = sockets.MORE_NO_WAIT if type(frame) is ChunkHeader else sockets.NO_WAIT
                sockets.send(self._router, frame, flags, len(frame) < sockets.COPIED_BYTES)
        except zmq.ZMQError as error:
            # With no high-water mark, "try again" can only mean that the pipe is being closed.
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            self._descriptors.pop(address, None)
            self.scheduler.disconnected(address, time.monotonic())


def _reason_for(error: Exception) -> str:
    is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return shortages.NO_MEMORY if is_memory else "an internal error"


def _source_descriptor(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(_SOURCE_DESCRIPTOR))
    except zmq.ZMQError:
        return -1


def _with_numeric_host(address: str) -> str:
    """ZeroMQ binds to addresses and interfaces, and people also give host names."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not address.startswith("tcp://") or host == "*" or host.startswith("["):
        return address
    if host in [name for _, name in unix.if_nameindex()]:
        return address
    return f"tcp://{unix.gethostbyname(host)}:{port}"


def _refuse_if_in_use(path: str) -> None:
    """ZeroMQ would delete whatever is at the path, even a file or a live broker's socket."""
    if not os.path.lexists(path):
        return
    with unix.socket(unix.AF_UNIX) as probe:
        if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
            raise ConnectError(f"cannot listen on ipc://{path}: the path is in use")
