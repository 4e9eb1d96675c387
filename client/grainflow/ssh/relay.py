"""The process that owns a client's ssh commands. It is not a thread, since a busy script would starve its tunnels.

It reads a plan from standard input, writes an event a line, and stops at the end of its input.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from typing import Any

from grainflow.ssh.channel import LOOPBACK, Message, spawn
from grainflow.ssh.fleet import Fleet
from grainflow.ssh.visit import Visit

_PARENT_CHECK_S = 0.25


def _emit(**event: Any) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(event).encode() + b"\n")


class _Relay:
    def __init__(self, plan: Message) -> None:
        self._wants_direct = not plan["is_detached"]
        self._probe: asyncio.Task[None] | None = None
        self.keeper: Fleet | Visit
        if "visit" in plan:
            self.keeper = Visit(plan["visit"], self)
        else:
            self.keeper = Fleet(plan["hosts"], plan["token"], plan["flags"], plan["grace_s"], self)

    def progress(self, text: str) -> None:
        _emit(progress=text)

    def warn(self, text: str) -> None:
        _emit(warning=text)
        self._emit_if_starting()

    def _emit_if_starting(self) -> None:
        _emit(is_starting=isinstance(self.keeper, Fleet) and self.keeper.is_starting())

    def on_broker(self, broker: Message | None, why_none: str = "") -> None:
        if self._probe is not None:
            self._probe.cancel()
        _emit(endpoint=f"tcp://{LOOPBACK}:{self.keeper.port}", why_unreachable=why_none)
        if broker is not None:
            _emit(failure=None)
            self._probe = spawn(self._route(broker))

    async def _route(self, broker: Message) -> None:
        from grainflow.ssh import direct

        if self._wants_direct and (address := await direct.address_of(broker)):
            _emit(endpoint=address, why_unreachable="")
        _emit(token=broker["token"])

    def on_ready(self) -> None:
        self._emit_if_starting()
        _emit(failure="")

    def on_all_failed(self, cause: str) -> None:
        _emit(failure=cause)


async def _main(plan: Message) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def wait_for_the_end_of_input() -> None:
        os.read(0, 1)
        loop.call_soon_threadsafe(stop.set)

    def on_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        loop.default_exception_handler(context)
        if "future" in context:  # a task has died, and the client would wait for it in silence
            stop.set()

    loop.set_exception_handler(on_fault)
    threading.Thread(target=wait_for_the_end_of_input, daemon=True).start()
    await _Relay(plan).keeper.start()
    # A fork of the client may keep the pipe open after the client itself has died.
    while not stop.is_set() and (plan["is_detached"] or os.name == "nt" or os.getppid() == plan["parent"]):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _PARENT_CHECK_S)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the client, and ssh inherits this
    _plan = json.loads(sys.stdin.buffer.readline())
    if not (_plan["is_detached"] and os.fork()):
        asyncio.run(_main(_plan))
