"""Runs on a host for as long as its ssh connection lasts, and does what the other end asks."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import os
import signal
from typing import Any

import psutil

from grainflow.ssh import services, staying
from grainflow.ssh.channel import LOOPBACK, Channel, Message, entrance, spawn
from grainflow_protocol.errors import GrainflowError

_FIRST_SILENCE_S = 60.0


class _Agent:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._broker: asyncio.Task[None] | None = None
        self._worker: asyncio.Task[None] | None = None
        self._address = self._tunnel = ""

    async def serve(self) -> None:
        self._tunnel = f"tcp://{LOOPBACK}:{await entrance(lambda: self._channel)}"
        self._channel.send(
            process=_identity(psutil.Process()),
            machine=os.uname().nodename,
            user=getpass.getuser(),
            addresses=services.own_addresses(),
            ssh_port=os.environ.get("SSH_CONNECTION", "22").split()[-1],
        )
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await self._obey(await self._channel.receive())
        finally:
            await _cancel(self._worker, self._broker)

    async def _obey(self, order: Message) -> None:
        try:
            answer = await getattr(self, order.pop("do"))(**order)
        except (GrainflowError, OSError) as error:
            answer = {"cause": str(error)}
        if answer is not None:
            self._channel.send(**answer)

    async def begin(self, grace_s: float, earlier: list[float] | None) -> None:
        """The `earlier` agent may not have noticed that its connection is gone, and would hold the devices."""
        self._channel.silence_s = grace_s
        with contextlib.suppress(psutil.Error):
            if earlier and _identity(process := psutil.Process(int(earlier[0]))) == earlier:
                process.terminate()

    async def lead(self, token: str) -> None:
        """Run the broker. Each time that it listens, that is reported."""
        self._channel.port = port = services.free_port()
        broker = {"port": port, "addresses": services.own_addresses(), "token": token}

        def report(cause: str) -> None:
            self._channel.send(**({"broker_failed": cause} if cause else {"broker": broker}))

        self._broker = spawn(services.run_broker(broker, report))

    async def work(self, token: str, broker: Message | None, flags: list[str]) -> None:
        """Run a supervisor for `broker`, or else for this host's own. One that dials the right place is kept."""
        if broker is None:
            address = f"tcp://{LOOPBACK}:{self._channel.port}"
        else:
            from grainflow.ssh import direct

            address = await direct.address_of(broker) or self._tunnel
        if address != self._address:
            await _cancel(self._worker)

            def report(cause: str) -> None:
                self._channel.send(**({"failed": cause} if cause else {"ready": address != self._tunnel}))

            self._address, self._worker = address, spawn(services.run_worker(address, token, flags, report))

    async def visit(self) -> Message:
        broker = await staying.running_broker()
        self._channel.port = broker["port"]
        return broker

    async def stay(self, role: str, **plan: Any) -> Message:
        return await staying.start(role, plan)

    async def enrol(self, hosts: list[str]) -> Message:
        return staying.enrol(hosts)

    async def down(self) -> Message:
        return await staying.stop_all()


def _identity(process: psutil.Process) -> list[float]:
    return [process.pid, round(process.create_time() - psutil.boot_time(), 2)]


async def _cancel(*tasks: asyncio.Task[None] | None) -> None:
    if started := [task for task in tasks if task is not None]:
        for task in started:
            task.cancel()
        await asyncio.wait(started)


async def _main() -> None:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(1 << 20)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a stray print cannot break the channel
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(0, "rb"))
    transport, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, output)
    channel = Channel(reader, asyncio.StreamWriter(transport, protocol, None, loop), _FIRST_SILENCE_S)
    for number in (signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, channel.close)
    await _Agent(channel).serve()


if __name__ == "__main__":
    asyncio.run(_main())
