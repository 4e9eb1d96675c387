"""Whether one job may use one worker now."""

from __future__ import annotations

import enum

from grainflow_protocol.wire import limits


class Exclusion(enum.Enum):
    """Why a job goes on without a worker."""

    LATE = enum.auto()  # it is still loading the job
    CANNOT_LOAD = enum.auto()
    FAILING = enum.auto()  # it gets only trials


class Admission:
    def __init__(self, *, needs_memory: bool, is_gang: bool) -> None:
        self.exclusion: Exclusion | None = None
        self.has_memory = not needs_memory
        self.asked_s: float | None = None  # since when the job has had grains ready and no way to run them here
        self.queued_s = 0.0  # when it asked for the memory that it has
        self.granted_s = 0.0  # when it got that memory, plus the time that it has since waited for a turn
        self.waits_for = ""  # why it is blocked. Then one of the next two holds:
        self.is_shut_out = is_gang  # it has no share. A gang never has one.
        self.delay_s = 0.0  # it keeps its share, and is expected to start this late

    @property
    def blocked_s(self) -> float | None:
        """Since when it has waited for memory or a turn, if it does."""
        return self.asked_s if self.waits_for else None

    def exclude(self, exclusion: Exclusion | None) -> None:
        self.exclusion = exclusion

    def request(self, now_s: float) -> None:
        """Join the queue for memory or a turn, at its back."""
        self.asked_s = now_s

    def withdraw(self) -> None:
        self.asked_s = None

    def go_to_back(self, now_s: float) -> None:
        if self.asked_s is not None:
            self.asked_s = now_s

    def grant(self, now_s: float) -> None:
        self.has_memory, self.granted_s, self.queued_s = True, now_s, self.asked_s or 0.0

    def revoke(self) -> None:
        self.has_memory = False

    def excuse_wait(self, last_used_s: float, since_s: float, now_s: float) -> None:
        """Time spent waiting for a turn does not count as holding the memory idle."""
        self.granted_s = max(self.granted_s, last_used_s) + now_s - since_s

    def block(self, reason: str, *, keeps_share: bool) -> bool:
        """An empty reason unblocks it. Returns whether the job's shares must be planned again."""
        before = self.is_shut_out, self.delay_s
        self.waits_for = reason
        self.is_shut_out = bool(reason) and not keeps_share
        self.delay_s = limits.TURN_S if reason and keeps_share else 0.0
        return before != (self.is_shut_out, self.delay_s)
