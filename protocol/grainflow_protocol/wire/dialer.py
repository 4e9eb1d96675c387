"""The connecting end of a link: clients, workers and supervisors all reach the broker through this."""

from __future__ import annotations

import contextlib
import importlib.util
import ipaddress
import os
import re
import socket as tcp
import sys
import time
from typing import Protocol

import zmq

from grainflow_protocol import VERSION, settings
from grainflow_protocol.errors import AuthError, ConnectError, GrainflowError, ProtocolError, VersionMismatch
from grainflow_protocol.wire import features, sockets
from grainflow_protocol.wire.keys import WHERE_TO_GET_IT, Keys
from grainflow_protocol.wire.link import NO_PAYLOAD, ChunkHeader, Link, Payload
from grainflow_protocol.wire.messages import Goodbye, Hello, JobMessage, Message, Ping, Welcome

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_HANDSHAKE_FAILED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_UNREACHABLE = int(zmq.EVENT_CONNECT_RETRIED)
_REDIAL_S = 0.1
_FIRST_BACKOFF_S = 0.02
_LONGEST_BACKOFF_S = 0.5
_WATCH_S = 0.02
_FAILURES_BEFORE_DIAGNOSIS = 2
_PROTOCOL_ERRORS_BEFORE_REFUSAL = 3
_PROTOCOL_ERROR_WINDOW_S = 60.0


def new_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def numpy_version() -> str:
    """Read NumPy's version from its source. Importing it or `importlib.metadata` would double a worker's start-up."""
    spec = importlib.util.find_spec("numpy")
    with contextlib.suppress(OSError):
        if spec is not None and spec.origin is not None:
            with open(os.path.join(os.path.dirname(spec.origin), "version.py"), encoding="utf-8") as file:
                if match := re.search(r"""^version\b.*?["']([\w.+]{1,40})""", file.read(), re.MULTILINE):
                    return match[1]
    return ""


class _SilenceChanged(Exception):
    """The broker has another silence limit. Heartbeats are fixed when a socket connects, so a new one is needed."""


class Listener(Protocol):
    def on_welcome(self, welcome: Welcome) -> None:
        """A new link is up. The broker knows nothing of what was sent on earlier links."""

    def on_message(self, message: Message, payload: Payload) -> None: ...

    def on_lost(self) -> None:
        """The link is gone, with all that was queued on it. Another is being dialled."""

    def on_refused(self, error: GrainflowError) -> None:
        """The broker cannot be used until someone fixes the cause. The dialer keeps trying all the same."""


class Companion(Protocol):
    """Another socket, which whoever serves a dialer serves too."""

    descriptors: list[int]
    is_due: bool  # otherwise it needs serving only when one of its descriptors is readable

    def serve(self) -> bool: ...


class Dialer:
    """Keeps one link up. Every attempt has a new socket, so that nothing stale is ever delivered.

    It never blocks for the broker. Call `serve` when a descriptor is readable, after sending, and every
    so often while `is_up` is false. Only one thread may use it at a time.
    """

    def __init__(
        self,
        address: str,
        keys: Keys | None,
        hello: Hello,
        listener: Listener,
        silence_s: float = sockets.SILENCE_S,
    ) -> None:
        self.address = address
        self.is_up = False
        self.is_flushed = True  # nothing has been queued since the last `serve`
        self.descriptors: list[int] = []
        self.keys = keys
        self._companion: Companion | None = None
        self._hello = hello
        hello.version, hello.features = VERSION, features.ALL
        self._listener = listener
        self.silence_s = silence_s
        self._context: zmq.Context[sockets.Socket] = zmq.Context()
        self._open: tuple[sockets.Socket, sockets.Socket] | None = None
        self._link = Link()
        self._dial_at_s = self._watch_at_s = 0.0
        self._ipv6 = False
        self._backoff_s = _FIRST_BACKOFF_S
        self._handshake_failures = 0
        self._last_diagnosis = ""
        self._protocol_errors_s: list[float] = []
        self._dial()

    def send(self, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        """Queue a message for the next `serve`. If no link is up, the message is dropped."""
        if self.is_up:
            self.is_flushed = False
            self._link.send(message, payload)

    def serve_too(self, companion: Companion | None) -> None:
        self._companion = companion
        self._list_descriptors()

    def _list_descriptors(self) -> None:
        others = [] if self._companion is None else self._companion.descriptors
        self.descriptors = [] if self._open is None else [*(socket.fileno() for socket in self._open), *others]

    def serve(self, *, skip_monitor: bool = False) -> bool:
        """Send and receive everything that needs no waiting. Returns whether anything happened.

        With `skip_monitor`, the check for a disconnection may be skipped, and so may an idle companion. Their
        descriptors then stay readable, so a later call makes up for it.
        """
        if self._open is None:
            if self._context.closed or time.monotonic() < self._dial_at_s:
                return False
            self._dial()
            self.serve()
            return True
        socket, monitor = self._open
        try:
            happened = self._exchange(socket, skip_monitor)
        except _SilenceChanged:
            self.reconnect()
            self.serve()
            return True
        except VersionMismatch as error:
            self._refuse(error)
            return True
        except ProtocolError as error:
            self._on_protocol_error(error)
            return True
        except zmq.Again:  # libzmq has abandoned this socket, as it does after some failed handshakes
            self._hung_up(_HANDSHAKE_FAILED)
            return True
        now_s = time.monotonic()
        if skip_monitor and now_s < self._watch_at_s:
            return happened
        self._watch_at_s = now_s + _WATCH_S
        if sockets.is_readable(monitor):
            self._hung_up(sum({event for event, _ in sockets.monitor_events(monitor)}))
            return True
        return happened

    def _exchange(self, socket: sockets.Socket, may_skip: bool) -> bool:
        link, happened = self._link, False
        while True:
            for frame in link.take_frames():
                flags = sockets.MORE_NO_WAIT if type(frame) is ChunkHeader else sockets.NO_WAIT
                sockets.send(socket, frame, flags, len(frame) < sockets.COPIED_BYTES)
            self.is_flushed = True
            if not sockets.get(socket, sockets.EVENTS) & sockets.READABLE:
                companion = self._companion
                if companion is None or (may_skip and not companion.is_due) or not companion.serve():
                    return happened
                happened = True
                continue
            happened = True
            is_copied = link.chunk_channel is None
            for message, payload in link.receive(sockets.receive(socket, sockets.NO_WAIT, is_copied)):
                if isinstance(message, JobMessage):
                    self._listener.on_message(message, payload)
                else:
                    self._dispatch(message, payload)

    def _dispatch(self, message: Message, payload: Payload) -> None:
        if isinstance(message, Welcome):
            self._handshake_failures, self._last_diagnosis = 0, ""
            if message.silence_s != self.silence_s:
                self.silence_s = message.silence_s
                raise _SilenceChanged
            self.is_up = True
            self._listener.on_welcome(message)
        elif isinstance(message, Goodbye):
            raise ProtocolError(f"the broker dropped the link: {message.reason}")
        elif not isinstance(message, Ping):
            self._listener.on_message(message, payload)

    def _hung_up(self, events: int) -> None:
        if events == _UNREACHABLE:
            if not self.is_up:  # libzmq's own next attempt may have got through meanwhile
                self._try_other_family()
            return
        self._ipv6, self._backoff_s = False, _FIRST_BACKOFF_S
        self.reconnect(0.0 if self.is_up else _REDIAL_S)
        if not events & _HANDSHAKE_FAILED:
            return
        self._handshake_failures += 1
        if self._handshake_failures >= _FAILURES_BEFORE_DIAGNOSIS:
            # The broker may have restarted since the handshake failed, so two diagnoses in a row must agree.
            error, last = self._diagnose(), self._last_diagnosis
            self._last_diagnosis = str(error or "")
            if error is not None and str(error) == last:
                self._refuse(error)

    def _try_other_family(self) -> None:
        """Alternate IPv4 and IPv6, since libzmq tries only one address of a name, and a lookup here could block."""
        self._ipv6 = not self._ipv6
        if self._ipv6:
            self.reconnect()
        else:
            self.reconnect(self._backoff_s)
            self._backoff_s = min(2 * self._backoff_s, _LONGEST_BACKOFF_S)

    def _on_protocol_error(self, error: ProtocolError) -> None:
        """Redial, and give up only if errors repeat: the broker may just have had a late frame from an older link."""
        now_s = time.monotonic()
        self._protocol_errors_s = [
            then_s for then_s in self._protocol_errors_s if now_s - then_s < _PROTOCOL_ERROR_WINDOW_S
        ]
        self._protocol_errors_s.append(now_s)
        if len(self._protocol_errors_s) < _PROTOCOL_ERRORS_BEFORE_REFUSAL:
            self.reconnect(_REDIAL_S)
        else:
            self._protocol_errors_s.clear()
            self._refuse(error)

    def _refuse(self, error: GrainflowError) -> None:
        self._handshake_failures, self._last_diagnosis = 0, ""
        self.reconnect(1.0)
        self._listener.on_refused(error)

    def reconnect(self, after_s: float = 0.0) -> None:
        self._close_socket()
        self._dial_at_s = time.monotonic() + after_s
        if self.is_up:
            self.is_up = False
            self._listener.on_lost()

    def close(self, linger_s: float = 0.0) -> None:
        self.is_up = False
        if self._open is not None:
            self._open[0].linger = int(linger_s * 1000)
        self._close_socket()
        self._context.term()

    def _close_socket(self) -> None:
        if self._open is not None:
            sockets.close(*self._open)
        self._open = None
        self.is_flushed = True
        self.descriptors = []

    def _dial(self) -> None:
        socket = sockets.open_socket(self._context, zmq.DEALER, self.address, self.silence_s, self._ipv6)
        socket.reconnect_ivl = int(_FIRST_BACKOFF_S * 1000)
        socket.reconnect_ivl_max = int(_LONGEST_BACKOFF_S * 1000)
        socket.connect_timeout = 3000  # otherwise the kernel waits minutes for a host that was down
        if self.keys is not None:
            socket.curve_serverkey = self.keys.broker_public
            socket.curve_publickey = self.keys.peer_public
            socket.curve_secretkey = self.keys.peer_secret
        events = int(zmq.EVENT_DISCONNECTED) | _HANDSHAKE_FAILED
        monitor = sockets.open_monitor(socket, events | _UNREACHABLE if _has_host_name(self.address) else events)
        try:
            socket.connect(self.address)
        except zmq.ZMQError as error:
            sockets.close(socket, monitor)
            raise ConnectError(f"cannot connect to {self.address}: {error.strerror}") from None
        self._open = socket, monitor
        self._list_descriptors()
        self._watch_at_s = 0.0  # the monitor's descriptor signals nothing until its events have been read once
        self._link = Link()
        self._hello.silence_s = self.silence_s
        self._link.send(self._hello)

    def _diagnose(self) -> GrainflowError | None:
        """Find out whether a hang-up means a wrong token. A proxy whose broker is restarting hangs up too."""
        mechanism = _security_mechanism(self.address)
        if mechanism == b"CURVE" and self.keys is not None:
            return AuthError(f"the broker at {self.address} has another token: {WHERE_TO_GET_IT}")
        if mechanism == b"CURVE":
            return AuthError(f"the broker at {self.address} requires its token, so turn `insecure` off")
        if mechanism == b"NULL" and self.keys is not None:
            return AuthError(
                f"the broker at {self.address} runs with --insecure: "
                "to accept that, pass --insecure or insecure=True here too"
            )
        return None


def _has_host_name(address: str) -> bool:
    if not address.startswith("tcp://"):
        return False
    try:
        ipaddress.ip_address(settings.host_and_port(address)[0])
    except ValueError:
        return True
    return False


def _security_mechanism(address: str) -> bytes:
    """Return the mechanism that a ZeroMQ listener announces in the clear (ZMTP 3, bytes 12 to 32 of its greeting)."""
    if not address.startswith("tcp://"):
        return b""
    try:
        with tcp.create_connection(settings.host_and_port(address), timeout=1) as connection:
            connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01")
            with connection.makefile("rb") as reply:
                greeting = reply.read(32)
    except OSError:
        return b""
    return greeting[12:].rstrip(b"\0") if greeting[:1] == b"\xff" else b""
