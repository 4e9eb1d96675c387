"""What `on_report` is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Report:
    """One call of `gf.report` in a grain, as `on_report` gets it."""

    index: int
    """The grain's. For an executor it counts the calls of `submit` from 0, and in a gang it is the rank."""
    worker: str
    """The name of the one that runs it."""
    values: dict[str, Any]
    """The keywords that it gave."""
    round: int
    """Counted from 0."""
    _stop: Callable[[], None] = field(repr=False)

    def stop(self) -> None:
        """Make the grain's next `gf.report` raise `Stopped`. `on_report` hears no more of that grain."""
        self._stop()
