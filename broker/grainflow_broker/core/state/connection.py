"""One link to a peer, with the output that waits on it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from grainflow_protocol.wire.link import NO_PAYLOAD, Buffer, Link, Payload
from grainflow_protocol.wire.messages import Message


class Connection:
    """What is sent on it waits until the server takes the core's output."""

    def __init__(self, address: Hashable, unsent: dict[Connection, None]) -> None:
        self.address = address
        self.is_open = True
        self.heard_s = 0.0
        self._link = Link(join_parts=False)
        self._unsent = unsent

    def receive(self, frame: Buffer, now_s: float) -> Iterator[tuple[Message, Payload]]:
        self.heard_s = now_s
        return iter(self._link.receive(frame))

    def send(self, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        if self.is_open:
            self._link.send(message, payload)
            self._unsent[self] = None

    def send_later(self, message: Message, payload: Payload) -> None:
        """Send it with the next message, or at `flush`."""
        if self.is_open:
            self._link.send(message, payload)

    def flush(self) -> None:
        if not self._link.is_flushed:
            self._unsent[self] = None

    def take_frames(self) -> list[Buffer]:
        return self._link.take_frames()

    def close(self) -> None:
        self.is_open = False
