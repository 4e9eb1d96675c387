"""Gives the script's classes and functions to the children that a grain starts with `multiprocessing`.

A forked child inherits them. A spawned one would run the script again to get them, and the script is not on this host.
"""

from __future__ import annotations

import io
import operator
import pickle
import sys
from types import FunctionType
from typing import Any

from cloudpickle import cloudpickle

from grainflow_protocol import payloads
from grainflow_protocol.imports import after_import

_MAIN = "__main__"


def install() -> None:
    for starter in "multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver":
        after_import(starter, _send_by_value)


def _send_by_value(starter: Any) -> None:
    starter.reduction.ForkingPickler.reducer_override = staticmethod(_reduce)


def _reduce(value: Any) -> Any:
    if not isinstance(value, FunctionType | type) or value.__module__ != _MAIN or "<" in value.__qualname__:
        return NotImplemented
    try:
        return _arrive, (value.__qualname__, list(map(bytes, payloads.dump(value))))
    except Exception as error:  # a forked child needs only the name
        return _arrive, (value.__qualname__, f"{type(error).__name__}: {error}")


def _arrive(name: str, parts: list[bytes] | str) -> Any:
    """Runs in the child. A pool would wait for ever for a child that failed here, so an error waits for the call."""
    main = sys.modules[_MAIN]
    try:
        return operator.attrgetter(name)(main)
    except AttributeError:
        if isinstance(parts, str):
            return _failing(name, parts)
    try:
        value = _IntoMain(io.BytesIO(parts[0]), buffers=parts[1:]).load()
    except Exception as error:
        return _failing(name, f"{type(error).__name__}: {error}")
    return vars(main).setdefault(name, value)


def _failing(name: str, cause: str) -> Any:
    def fail(*_: Any, **__: Any) -> None:
        raise pickle.PicklingError(f"{name} cannot be sent to a spawned child: {cause}. Move it to a module")

    return fail


class _IntoMain(pickle.Unpickler):
    """Gives the script's functions this process's `__main__` as their globals, so they see one another's changes."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is cloudpickle._make_function:
            return lambda code, scope, *rest: found(code, _shared(scope), *rest)
        return _set_new_globals if found is cloudpickle._function_setstate else found


def _shared(scope: dict[str, Any]) -> dict[str, Any]:
    return vars(sys.modules[_MAIN]) if scope.get("__name__") == _MAIN else scope


def _set_new_globals(function: FunctionType, state: tuple[Any, dict[str, Any]]) -> None:
    slots = state[1]
    slots["__globals__"] = {
        name: each for name, each in slots["__globals__"].items() if name not in function.__globals__
    }
    cloudpickle._function_setstate(function, state)
