"""Stands in for the script's `__main__`, where the standard `pickle` looks for its classes and functions.

They reach a worker by value, each pickle with its own copy of the globals, so no one namespace holds them all.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

MAIN = "__main__"


def watch_loads(on_load: Callable[[Any], None]) -> None:
    """Call `on_load` with each function and class that is loaded by value from now on.

    cloudpickle's own loaders are wrapped, because checkpoints and older workers depend on what the pickles say.
    """
    set_state, track_class = cloudpickle._function_setstate, cloudpickle._lookup_class_or_track

    @functools.wraps(set_state)
    def set_function_state(function: FunctionType, state: Any) -> None:
        set_state(function, state)
        on_load(function)

    @functools.wraps(track_class)
    def track(tracking_id: str | None, made: type) -> Any:
        on_load(cls := track_class(tracking_id, made))
        return cls

    cloudpickle._function_setstate, cloudpickle._lookup_class_or_track = set_function_state, track


class ScriptModule(ModuleType):
    """One client's `__main__`. It has no file, so a spawned child does not run anything again."""

    def __init__(self, program_names: Callable[[], dict[str, Any]]) -> None:
        """`program_names` gives those that came with the running job's function, which go before any others."""
        super().__init__(MAIN)
        self.__program_names = program_names
        self.__latest: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            may_be_argument = type(self.__latest.get(name)) is FunctionType
            # A pool pickles on a thread of its own, while the grain waits on the main thread.
            for frame in sys._getframe(1), sys._current_frames().get(threading.main_thread().ident or 0):
                for found in _known_as(name, frame, may_be_argument):
                    return found
            for names in self.__program_names(), self.__latest:
                if (found := names.get(name)) is not None:
                    return found
        raise AttributeError(f"{self!r} has no attribute {name!r}", name=name)

    def __repr__(self) -> str:
        # `pickle` puts this in its error, and drops the one above.
        return "<module '__main__', which on a worker has only those names of the script that the job's code uses>"

    def __note__(self, code: Any) -> None:
        """Remember a class or function of the script. The name is special so that it hides none of the script's."""
        self.__latest[code.__qualname__] = code


def _known_as(name: str, frame: FrameType | None, may_be_argument: bool) -> Iterator[Any]:
    """What the script's running functions have under this name, or have been given, from the innermost outwards."""
    while frame is not None:
        scope = frame.f_globals
        if scope.get("__name__") == MAIN and "__spec__" not in scope:
            # Before Python 3.13, looking at a frame's variables keeps their values alive until it returns.
            for each in list(frame.f_locals.values()) if may_be_argument else ():
                if type(each) is FunctionType and (each.__module__, each.__qualname__) == (MAIN, name):
                    yield each
            if name in scope:
                yield scope[name]
        frame = frame.f_back
