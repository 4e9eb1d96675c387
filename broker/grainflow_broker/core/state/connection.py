"""One link to a peer, with the output that waits on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from grainflow_protocol.wire.link import NO_PAYLOAD, Buffer, Link, Payload
from grainflow_protocol.wire.messages import Introduce, Message, Reach, Unfetched

_ABOUT_DIRECT_LINKS = frozenset({Introduce, Reach, Unfetched})


class Connection:
    """What is sent on it waits until the server takes the core's output."""

    def __init__(self, address: Hashable, unsent: dict[Connection, None]) -> None:
        self.address = address
        self.is_open = True
        self.heard_s = 0.0
        self.relayed_clients: set[int] = set()  # that its worker has no direct link to
        self._on_direct: Callable[[Message], None] | None = None
        self._link = Link(join_parts=False)
        self._unsent = unsent

    def receive(self, frame: Buffer, now_s: float) -> Iterator[tuple[Message, Payload]]:
        self.heard_s = now_s
        for message, payload in self._link.receive(frame):
            if type(message) in _ABOUT_DIRECT_LINKS and self._on_direct is not None:
                self._on_direct(message)
            else:
                yield message, payload

    def divert(self, on_direct: Callable[[Message], None]) -> None:
        """Give `on_direct` the messages about direct links, which change no schedule."""
        self._on_direct = on_direct

    def note_reach(self, client: int, *, is_direct: bool) -> None:
        if is_direct:
            self.relayed_clients.discard(client)
        else:
            self.relayed_clients.add(client)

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
        self.is_open, self._on_direct = False, None
