"""Finds out whether a broker can be dialled without a tunnel."""

from __future__ import annotations

import asyncio
import socket
import time

from grainflow.ssh.channel import Message
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys, sockets
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Hello, Welcome
from grainflow_protocol.wire.messages import Message as LinkMessage

_CONNECT_S = 0.5  # a firewall may drop the attempt in silence, and each start then waits this long
_HANDSHAKE_S = 3.0


async def address_of(broker: Message) -> str | None:
    """The first of the broker's addresses at which it answers. Another machine may have the same private address."""
    port = broker["port"]
    for attempt in asyncio.as_completed([_if_open(host, port) for host in broker["addresses"]]):
        if address := await attempt:
            is_there = await asyncio.to_thread(_answers, address, broker["token"])
            if is_there:
                return address
    return None


async def _if_open(host: str, port: int) -> str | None:
    with socket.socket() as probe:
        probe.setblocking(False)
        try:
            await asyncio.wait_for(asyncio.get_running_loop().sock_connect(probe, (host, port)), _CONNECT_S)
        except OSError:
            return None
    return f"tcp://{host}:{port}"


class _Unheard:
    def on_welcome(self, welcome: Welcome) -> None: ...

    def on_message(self, message: LinkMessage, payload: Payload) -> None: ...

    def on_lost(self) -> None: ...

    def on_refused(self, error: GrainflowError) -> None: ...


def _answers(address: str, token: str) -> bool:
    dialer = Dialer(address, keys.derive_keys(token), Hello("client", new_id(), PYTHON), _Unheard())
    until_s = time.monotonic() + _HANDSHAKE_S
    try:
        while not dialer.is_up and time.monotonic() < until_s:
            if not dialer.serve():
                sockets.watcher(dialer.descriptors)(20)
        return dialer.is_up
    finally:
        dialer.close()
