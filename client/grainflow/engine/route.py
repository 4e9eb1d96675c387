"""What a connection needs to know of a broker that is reached through ssh."""

from __future__ import annotations

from typing import Protocol


class Route(Protocol):
    can_be_joined: bool  # whether its address is of use to another process

    def endpoint(self) -> str:
        """What to dial now. It changes when the broker moves, or the way to it does."""

    def why_unreachable(self) -> str:
        """Empty while ssh reaches the broker's host."""
