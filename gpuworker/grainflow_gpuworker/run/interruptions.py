"""Ends a grain, or the loading of a job, for a cause that is not its own. The broker then has it run again."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


class Interruption(BaseException):
    """It is not an `Exception`, so that the user's handlers let it pass."""


class ClientStalled(Interruption):
    """The job's client does not answer, and other jobs are waiting for this worker."""


class HostTrouble(Interruption):
    """This host cannot run the job now. `__cause__` is the error, which the call raises if no other host can."""


class _Thread(threading.local):
    on_interrupt: Callable[[Interruption], None] | None = None  # set while the thread runs the user's code


thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(thread, "on_interrupt", None))


def interrupt(interruption: Interruption, cause: BaseException | None = None) -> None:
    """Raise it if this thread is in a grain or in `setup`. Other threads cannot run again, so there it returns."""
    if thread.on_interrupt is not None:
        thread.on_interrupt(interruption)
        raise interruption from cause
