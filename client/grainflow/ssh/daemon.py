"""One part of a cluster that stays: a broker, a supervisor, or the ssh connection that keeps another host in.

It prints `ready`, or why it is not, and then closes its output.
"""

from __future__ import annotations

import asyncio
import json
import logging.handlers
import os
import signal
import sys
from collections.abc import Callable

from grainflow.ssh import direct, services, staying
from grainflow.ssh.channel import LOOPBACK, Message, spawn
from grainflow.ssh.fleet import Fleet
from grainflow.ssh.services import log
from grainflow.ssh.visit import Visit

_LOG_BYTES = 1 << 20
_CONNECT_S = 5
_GRACE_S = 60.0


class _Part:
    """It is also the listener of its fleet or its visit."""

    def __init__(self) -> None:
        self.first_report: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._on_ready: Callable[[], None] = lambda: self.report("")

    def report(self, cause: str) -> None:
        if cause:
            log.warning("%s", cause)
        if not self.first_report.done():
            self.first_report.set_result(cause)

    def progress(self, text: str) -> None:
        log.info("%s", text)

    def warn(self, text: str) -> None:
        log.warning("%s", text)

    def on_broker(self, broker: Message | None, why_none: str = "") -> None:
        if why_none:
            log.warning("%s", why_none)

    def on_ready(self) -> None:
        self._on_ready()

    def on_all_failed(self, cause: str) -> None:
        cause = cause.partition(": ")[2]  # there is only one host, whose name comes first
        self.report(cause if cause.startswith("its worker") else staying.UNREACHABLE + cause)

    async def start(self, role: str, plan: Message) -> None:
        how = {"machine": plan.get("machine"), "connect_s": _CONNECT_S}
        if role == staying.BROKER:
            spawn(services.run_broker(plan, self.report))
        elif plan["way"] == "from the broker":
            fleet = Fleet([plan["name"]], plan["token"], plan["flags"], _GRACE_S, self, **how)
            await fleet.start(plan["broker"])
        elif plan["way"] == "to the broker":
            visit = Visit(plan["name"], self, **how)

            def work_once() -> None:
                self._on_ready = lambda: None
                self._work(f"tcp://{LOOPBACK}:{visit.port}", plan)

            self._on_ready = work_once
            await visit.start()
        elif plan["way"] == "here":
            self._work(f"tcp://{LOOPBACK}:{plan['broker']['port']}", plan)
        elif address := await direct.address_of(plan["broker"]):
            self._work(address, plan)
        else:
            self.report(staying.UNREACHABLE + "the broker's port is out of reach")

    def _work(self, address: str, plan: Message) -> None:
        spawn(services.run_worker(address, plan["token"], plan["flags"], self.report))


async def _main(role: str) -> None:
    handler = logging.handlers.RotatingFileHandler(staying.file_of(role, "log"), "a", _LOG_BYTES, 1, "utf-8")
    logging.basicConfig(handlers=[handler], level=logging.INFO, format="%(asctime)s %(message)s")
    stop, part = asyncio.Event(), _Part()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await part.start(role, json.loads(staying.file_of(role, "json").read_bytes()))
    cause = await part.first_report
    os.write(1, (cause or staying.READY).encode())
    for descriptor in (1, 2):
        os.dup2(0, descriptor)  # the null device
    if not cause:
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
