"""The ZeroMQ options and calls that both ends of a link share."""

from __future__ import annotations

import functools
import os
import select
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import zmq

from grainflow_protocol.wire import limits

SILENCE_S = 10.0

# Plain integers: pyzmq's enums cost a microsecond each time that they are combined or compared.
EVENTS = int(zmq.EVENTS)
READABLE = int(zmq.POLLIN)
NO_WAIT = int(zmq.DONTWAIT)
MORE_NO_WAIT = int(zmq.SNDMORE | zmq.DONTWAIT)
COPIED_BYTES = 64 * limits.KIB  # a smaller frame is cheaper to copy than to send zero-copy

Socket = zmq.Socket[bytes]
# The calls beneath pyzmq's Python wrappers, for the hot path.
send: Any = zmq.backend.Socket.send
receive: Any = zmq.backend.Socket.recv
get: Any = zmq.backend.Socket.get


def open_socket(context: zmq.Context[Socket], kind: int, address: str, silence_s: float, ipv6: bool = False) -> Socket:
    """A socket to bind or connect to `address`. A host name gives its IPv4 address, or with `ipv6` its IPv6 one."""
    socket = context.socket(kind)
    socket.linger = 0
    # Credit bounds the queues instead. A full receive queue would also stop heartbeats, and then abort libzmq.
    socket.sndhwm = socket.rcvhwm = 0
    socket.maxmsgsize = limits.FRAME_BYTES
    # libzmq sends heartbeats without the GIL, so a worker with a busy grain is never taken for dead.
    socket.heartbeat_ivl = max(1, int(silence_s * 200))
    socket.heartbeat_timeout = max(1, int(silence_s * 800))
    socket.handshake_ivl = int(max(silence_s, SILENCE_S) * 1000)
    socket.ipv6 = ipv6 or "[" in address
    return socket


def is_readable(socket: Socket) -> bool:
    """Whether a message waits. This rearms the edge-triggered descriptor, so call it after every send and receive."""
    return bool(get(socket, EVENTS) & READABLE)


def watcher(descriptors: Iterable[int]) -> Callable[[int], list[tuple[Any, int]]]:
    """Return a function that waits up to some milliseconds, and gives the readable descriptors with their events."""
    if not hasattr(select, "poll"):  # Windows
        return functools.partial(zmq.zmq_poll, [(descriptor, READABLE) for descriptor in descriptors])
    poller = select.poll()  # libzmq's poller would make two system calls for each wait
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller.poll


def open_monitor(socket: Socket, events: int) -> Socket:
    # The address is random. pyzmq's default holds the descriptor's number, which a new socket may reuse too soon.
    monitor = socket.get_monitor_socket(events, f"inproc://monitor-{os.urandom(8).hex()}")
    monitor.linger = 0
    return monitor


def monitor_events(monitor: Socket) -> Iterator[tuple[int, int]]:
    """Yield (event, value) for each event that is waiting."""
    while is_readable(monitor):
        event, value = struct.unpack("=HI", monitor.recv_multipart()[0])
        yield event, value


def close(socket: Socket, monitor: Socket) -> None:
    # The monitor is disabled first, since libzmq's I/O thread blocks on a monitor that is not being read.
    socket.disable_monitor()
    monitor.close()
    socket.close()
