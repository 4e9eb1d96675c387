"""Tells each client which versions of installed packages this process has loaded, so that it can say if they differ."""

from __future__ import annotations

import sys
from collections.abc import Callable

from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_protocol.environments.versions import installed_version
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import Message, Printed, plain_text


class LoadedPackages:
    def __init__(self, send: Callable[[Message, Payload], None]) -> None:
        self._send = send
        self._own = {*sys.modules, *sys.stdlib_module_names} - {"numpy", "cupy"}  # no grain's results depend on these
        self._counts: dict[int, int] = {}  # by client, how many modules there were when it was last told
        self._told: dict[int, set[str]] = {}

    def report(self, job: LoadedJob) -> None:
        environment = job.spec.environment
        if self._counts.get(environment.client) == len(sys.modules) or job.is_closed:
            return
        self._counts[environment.client] = len(sys.modules)
        told = self._told.setdefault(environment.client, set())
        names = {name for name in list(sys.modules) if "." not in name} - self._own - told
        told |= names
        installed = [name for name in names if name.isidentifier() and _is_installed(name)]
        if versions := {plain_text(name): plain_text(each) for name in installed if (each := installed_version(name))}:
            self._send(Printed(job.handle, "", [], packages=versions), NO_PAYLOAD)

    def forget(self, client: int | None = None) -> None:
        for each in list(self._told) if client is None else [client]:
            self._counts.pop(each, None)
            self._told.pop(each, None)


def _is_installed(name: str) -> bool:
    """False for a module that came from the client. It avoids `getattr`, which would run one that loads lazily."""
    try:
        return "-packages" in object.__getattribute__(sys.modules[name], "__file__")
    except (AttributeError, KeyError, TypeError):
        return False
