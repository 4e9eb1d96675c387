"""A child that a grain has forked must end with that grain, or it would go on as a second copy of the worker."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable

is_child = False


def _note_fork() -> None:
    global is_child
    is_child = True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # otherwise `terminate` would only ask the child to drain


def watch(in_child: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=_note_fork)
    os.register_at_fork(after_in_child=in_child)


def stop_child(error: BaseException | None = None) -> None:
    """In a child, exit as a script would. In the worker itself, do nothing."""
    if not is_child:
        return
    status = error.code if isinstance(error, SystemExit) else error
    if isinstance(status, BaseException):
        traceback.print_exception(status)
    elif not isinstance(status, int | None):
        print(status, file=sys.stderr)
    os._exit(status if isinstance(status, int) else int(status is not None))
