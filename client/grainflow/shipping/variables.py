"""The environment variables that a client sends to its grains. They may be secrets, so no message shows a value."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping

from grainflow_protocol.script import variables
from grainflow_protocol.wire.messages import plain_text

Given = Iterable[str] | Mapping[str, str | os.PathLike[str] | None] | None

_CHOOSES_DEVICE = "CUDA_VISIBLE_DEVICES"
_OURS = "GRAINFLOW_"


class Variables:
    """A client's `variables=`, checked."""

    def __init__(self, given: Given = None) -> None:
        if isinstance(given, str | bytes) or not isinstance(given, Iterable | None):
            raise TypeError(f"variables must be a list of names or a dict, not a {type(given).__qualname__}")
        pairs = given.items() if isinstance(given, Mapping) else ()
        self._fixed = {_checked_name(name): _checked_value(name, value) for name, value in pairs}
        self._followed = [] if isinstance(given, Mapping) else list(map(_checked_name, given or ()))
        self._warned_of: set[str] = set()

    def current(self) -> dict[str, bytes | None]:
        """What a job that starts now gets. `None` is for a variable that is not set."""
        if not self._followed:
            return self._fixed
        return {name: _checked_value(name, os.environ.get(name)) for name in self._followed}

    def differences(self, worker: str, read: Mapping[str, bytes], client: int) -> Iterator[str]:
        """Warnings about the variables that a job has read on a worker, given their digests there. Each comes once."""
        for name, theirs in read.items():
            if name not in self._warned_of and theirs != (ours := variables.digest(os.environ.get(name), client)):
                self._warned_of.add(name)
                state = "is not set" if not theirs else "has another value" if ours else "is set"
                name = plain_text(name)
                text = f"your code read the environment variable {name}, which {state} on worker {worker}"
                remedy = f"To send this script's, pass variables=[{name!r}] to the client"
                yield f"{text}. {remedy}" if ours else f"{text} and not here"


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the name of a variable must be text, not a {type(name).__qualname__}")
    if "=" in name:
        raise ValueError(f"a name in variables has '=' after {name.partition('=')[0]!r}: to give values, pass a dict")
    if not name or not name.isprintable():
        raise ValueError(f"{name!r} is not the name of an environment variable")
    if name == _CHOOSES_DEVICE:
        raise ValueError(f"variables cannot send {name}, since each worker has its own device: choose with needs=")
    if name.startswith(_OURS):
        raise ValueError(f"variables cannot send {name}, since names that start with {_OURS} are the worker's own")
    return name


def _checked_value(name: str, value: object) -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"the value of the variable {name} must be text or None, not a {type(value).__qualname__}")
    try:
        encoded: bytes | None = os.fsencode(value)
    except UnicodeError:
        encoded = None  # the error is not passed on, since it holds the value
    if encoded is None or b"\0" in encoded:
        raise ValueError(f"the value of the variable {name} has a character that the environment cannot hold")
    return encoded
