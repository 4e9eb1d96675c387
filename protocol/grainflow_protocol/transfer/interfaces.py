"""What the ends of a transfer, which do no I/O, and the links beneath them ask of one another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Message

Send = Callable[[Message, Payload], None]


class Links(Protocol):
    """As `DirectLinks` has them."""

    def connect(self, client: int) -> bool: ...

    def is_up(self, peer: int) -> bool: ...

    def send(self, peer: int, message: Message, payload: Payload = ...) -> None: ...


class LinkListener(Protocol):
    def on_linked(self, peer: int) -> None: ...

    def on_unlinked(self, peer: int) -> None:
        """The link is gone, with all that was queued on it, or it could not be made."""

    def on_direct(self, peer: int, message: Message, payload: Payload) -> None:
        """It may raise `ProtocolError`, which drops the link."""
