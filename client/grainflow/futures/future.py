"""An executor's future, which can be cancelled for as long as its call has not started on a worker."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, _base
from typing import TypeVar

R = TypeVar("R")


class CallFuture(Future[R]):
    """It counts as running from when its call is sent, which is a little before that starts."""

    withdraw: Callable[[], bool] | None = None  # while the call is out: asks for it back, and returns whether it came

    def cancel(self) -> bool:
        if super().cancel():
            return True
        if (withdraw := self.withdraw) is not None and withdraw():
            self.mark_withdrawn()
        return self.cancelled()

    def mark_withdrawn(self) -> None:
        """The standard class has no way from running to cancelled, so this takes the same steps by hand."""
        with self._condition:
            if self._state != _base.RUNNING:
                return
            self._state = _base.CANCELLED
            self._condition.notify_all()
        self.set_running_or_notify_cancel()
        self._invoke_callbacks()  # type: ignore[attr-defined]
