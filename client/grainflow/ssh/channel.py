"""Messages and tunnelled connections over the standard streams of one ssh command.

This needs no forwarding, which sites may forbid, and no second login. Tunnels have no flow control of their own, since
each carries a link, whose credit bounds what is on its way.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import struct
import time
from collections.abc import Callable, Coroutine
from typing import Any

Message = dict[str, Any]
LOOPBACK = "127.0.0.1"

_HEADER = struct.Struct("!BqI")  # the kind, the tunnel, and the size of what follows
_MESSAGE, _BEAT, _OPEN, _DATA, _CLOSE = range(5)
_BEAT_S = 1.0
_CHUNK_BYTES = 1 << 18

_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Start a task and keep it, since the loop itself holds tasks only weakly."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


class Channel:
    """One end. The tunnels that the other end opens lead to `port` on this machine."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence_s: float) -> None:
        self.port = 0
        self.silence_s = silence_s
        self.why_closed = ""
        self._reader, self._writer = reader, writer
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._tunnels: dict[int, asyncio.StreamWriter] = {}  # those that this end opened have positive numbers
        self._numbers = itertools.count(1)
        self._silent_beats = 0
        self._tasks = [spawn(self._read()), spawn(self._beat())]

    def send(self, **message: Any) -> None:
        self._write(_MESSAGE, 0, json.dumps(message).encode())

    async def receive(self) -> Message:
        """Raises `ConnectionError` once the channel has closed."""
        if (message := await self._messages.get()) is None:
            self._messages.put_nowait(None)
            raise ConnectionError(self.why_closed)
        return message

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Tunnel a connection to the other end's `port`, until either side closes it."""
        number = next(self._numbers)
        self._tunnels[number] = writer
        self._write(_OPEN, number)
        await self._copy(number, reader, writer)

    def close(self, why: str = "the connection was closed") -> None:
        if not self.why_closed:
            self.why_closed = why
            self._messages.put_nowait(None)
            for writer in (self._writer, *self._tunnels.values()):
                writer.close()
            for task in self._tasks:
                task.cancel()

    def _write(self, kind: int, number: int, data: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(_HEADER.pack(kind, -number, len(data)) + data)

    async def _copy(self, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with contextlib.suppress(OSError):
                while not self.why_closed and (data := await reader.read(_CHUNK_BYTES)):
                    self._write(_DATA, number, data)
                    await self._writer.drain()
        finally:
            if self._tunnels.pop(number, None):
                self._write(_CLOSE, number)
            writer.close()

    async def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, number, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                data = await self._reader.readexactly(size)
                self._silent_beats = 0
                if kind == _DATA and (writer := self._tunnels.get(number)) and not writer.is_closing():
                    writer.write(data)
                elif kind == _MESSAGE:
                    self._messages.put_nowait(json.loads(data))
                elif kind == _OPEN:
                    await self._open(number)
                elif kind == _CLOSE and (writer := self._tunnels.pop(number, None)):
                    writer.close()
        self.close("the connection was lost")

    async def _open(self, number: int) -> None:
        try:
            reader, writer = await asyncio.open_connection(LOOPBACK, self.port, limit=_CHUNK_BYTES)
        except OSError:
            self._write(_CLOSE, number)
        else:
            self._tunnels[number] = writer
            spawn(self._copy(number, reader, writer))

    async def _beat(self) -> None:
        # Beats are counted, and not seconds, so that time spent frozen is not held against the other end.
        while self._silent_beats * _BEAT_S < self.silence_s:
            self._write(_BEAT, 0)
            await asyncio.sleep(_BEAT_S)
            self._silent_beats += 1
        self.close(f"it was silent for {self.silence_s:g} s")


async def entrance(current: Callable[[], Channel | None]) -> int:
    """Listen on a free port of this machine, and tunnel each connection through the current channel."""

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if (channel := current()) is None:
            writer.close()
        else:
            spawn(channel.carry(reader, writer))

    server = await asyncio.start_server(accept, LOOPBACK, 0, limit=_CHUNK_BYTES)
    return int(server.sockets[0].getsockname()[1])


class Backoff:
    """The pause before each new try. It grows while tries fail in quick succession."""

    _HEALTHY_S = 10.0

    def __init__(self, longest_s: float = 30.0) -> None:
        self.failures = 0
        self._longest_s = longest_s
        self._worked_since_s: float | None = None

    def works(self) -> None:
        self._worked_since_s = time.monotonic()

    def fails(self) -> None:
        if self._worked_since_s is not None and time.monotonic() - self._worked_since_s > self._HEALTHY_S:
            self.failures = 0
        self._worked_since_s = None
        self.failures += 1

    async def pause(self) -> None:
        await asyncio.sleep(min(0.25 * 2 ** min(self.failures, 10), self._longest_s))
