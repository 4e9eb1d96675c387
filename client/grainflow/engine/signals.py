"""Holds signals back while the main thread works on the link.

A handler that raised there would leave the link half updated, and one that used the client would wait for itself.
"""

from __future__ import annotations

import itertools
import signal
import threading
from collections.abc import Callable, Sized
from typing import Any

# Those that programs stop or save their work on. Asking after every signal would cost too much.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_HELD = tuple(int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name))
# The public functions try to turn each handler into an enum, which costs more than a small job's pickling.
_raw_signal: Any = getattr(signal, "_signal", signal)
_get_handler, _set_handler = _raw_signal.getsignal, _raw_signal.signal


class SignalGuard:
    """Any thread may call it. Only the main thread runs handlers, so for the others it does nothing."""

    def __init__(self) -> None:
        self._main_thread = threading.main_thread().ident
        self._handlers: dict[int, Any] = {}
        self._frames: dict[int, Any] = {}  # of the signals that have come

    def pending_here(self) -> Sized:
        """The signals that wait for this thread to call `release`. It fills as they come."""
        return self._frames if threading.get_ident() == self._main_thread else ()

    def hold(self, wake: Callable[[], None]) -> None:
        if threading.get_ident() != self._main_thread:
            return
        self._wake = wake
        try:
            for number in itertools.compress(_HELD, map(callable, map(_get_handler, _HELD))):
                self._handlers[number] = _get_handler(number)
                _set_handler(number, self._note)
        except ValueError:  # a subinterpreter has no signals
            self._handlers.clear()
        except BaseException:  # raised by a handler that had not yet been replaced
            self.release()
            raise

    def _note(self, number: int, frame: Any) -> None:
        self._frames[number] = frame
        self._wake()

    def release(self) -> None:
        """Put the handlers back, and run those whose signals came."""
        if not self._handlers or threading.get_ident() != self._main_thread:
            return
        handlers, self._handlers = self._handlers, {}
        self._restore(handlers, list(handlers))

    def _restore(self, handlers: dict[int, Any], numbers: list[int]) -> None:
        """Each is put back and run even if another raises."""
        number = numbers.pop()
        try:
            _set_handler(number, handlers[number])
        finally:
            if numbers:
                self._restore(handlers, numbers)
            elif self._frames:
                frames, self._frames = self._frames, {}
                _run(handlers, frames)


def _run(handlers: dict[int, Any], frames: dict[int, Any]) -> None:
    number, frame = frames.popitem()
    try:
        handlers[number](number, frame)
    finally:
        if frames:
            _run(handlers, frames)
