"""Notes the environment variables that the user's own code reads, so that its client can say if they differ."""

from __future__ import annotations

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_protocol.script import variables
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import Message, Printed

_PASS_READS_ON = {"os", "collections.abc", "posixpath"}  # as `os.getenv` and `os.path.expandvars` do
_MOST_NAMES = 256


class VariableReads:
    def __init__(self, current_job: Callable[[], LoadedJob | None], by_design: set[str]) -> None:
        """The variables in `by_design` are meant to differ."""
        self.pending: deque[tuple[LoadedJob, str, bytes]] = deque()
        self._read: weakref.WeakKeyDictionary[LoadedJob, set[str]] = weakref.WeakKeyDictionary()
        self._current_job, self._own, self._by_design = current_job, dict(os.environb), by_design
        _watch_environ(self._note)

    def _note(self, name: str, frame: FrameType | None) -> None:
        job = self._current_job()
        if job is None or name in job.spec.environment.variables or name in (read := self._read.setdefault(job, set())):
            return
        while frame is not None and frame.f_globals.get("__name__") in _PASS_READS_ON:
            if frame.f_code.co_name == "expanduser":  # `~` means the home folder of whichever host
                return
            frame = frame.f_back
        if frame is None or not _is_users(frame.f_globals, job) or len(read) >= _MOST_NAMES:
            return
        read.add(name)
        if name in self._by_design or not name.isprintable() or len(name) > limits.NAME_CHARACTERS:
            return
        key = os.fsencode(name)
        if (value := os.environb.get(key)) == self._own.get(key):  # otherwise the job's own code has set it
            self.pending.append((job, name, variables.digest(value, job.spec.environment.client)))

    def send_pending(self, send: Callable[[Message, Payload], None]) -> None:
        while self.pending:
            job, name, digest = self.pending.popleft()
            if not job.is_closed:
                send(Printed(job.handle, "", [], variables={name: digest}), NO_PAYLOAD)


def _is_users(scope: dict[str, Any], job: LoadedJob) -> bool:
    """Whether these are the globals of code that came by value, or of a module that came from the client."""
    name = str(scope.get("__name__"))
    if name.startswith("grainflow"):
        return False
    return "__spec__" not in scope or job.spec.environment.has_module(name.partition(".")[0])


def _watch_environ(note: Callable[[str, FrameType | None], None]) -> None:
    """Change the class of `os.environ`, since modules may already hold the object."""
    listed: dict[str, str] = {}

    usual = type(os.environ)

    class Environ(usual):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> Any:
            # A copy of the whole environment asks for the very strings that it was given, and is no read of each.
            if type(name) is str and listed.get(name) is not name:
                note(name, sys._getframe(1))
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            listed.update(zip(names, names, strict=True))
            return iter(names)

        def __reduce__(self) -> tuple[Any, ...]:
            return object.__new__, (usual,), vars(self)  # a copy is not watched, and needs nothing of the worker

    os.environ.__class__ = Environ
