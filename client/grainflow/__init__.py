"""Spread a Python job over GPUs of unequal speed, so that all finish together."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from grainflow.futures import joblib_hook as _joblib_hook
from grainflow_protocol import VERSION as __version__
from grainflow_protocol.comm import ANY_SOURCE, ANY_TAG, PROC_NULL, Comm, CommError, Request
from grainflow_protocol.current import device, report, rng, seed
from grainflow_protocol.errors import (
    AuthError,
    BuildError,
    Cancelled,
    CheckpointError,
    ConnectError,
    DeviceError,
    GrainflowError,
    GrainTimeout,
    LimitExceeded,
    NoWorkers,
    PickleError,
    RemoteError,
    Stopped,
    VersionMismatch,
    WorkerLost,
)
from grainflow_protocol.grain import Buffer, Device, DeviceFull, Grain
from grainflow_protocol.values import add

if TYPE_CHECKING:
    from grainflow.async_client import AsyncClient, AsyncJob, AsyncRoundHandle, AsyncStream
    from grainflow.calls.replay import Failure, failure, replay
    from grainflow.client import Client
    from grainflow.cluster import LocalCluster
    from grainflow.engine.partial import partial
    from grainflow.flow import AsyncFlow, Flow
    from grainflow.futures.executor import Executor
    from grainflow.job import Job, RoundHandle
    from grainflow.journal.reading import read_checkpoint
    from grainflow.keeping import keep
    from grainflow.options import GangOptions, Options
    from grainflow.reports import Report
    from grainflow.round import Round, WorkerTimes
    from grainflow.ssh.cluster import SSHCluster
    from grainflow_protocol.broadcast import Broadcast
    from grainflow_protocol.commands.command import command
    from grainflow_protocol.files.inputs import File, files
    from grainflow_protocol.files.outputs import output
    from grainflow_protocol.logs import JsonFormatter
    from grainflow_protocol.needs import Needs
    from grainflow_protocol.records import JobRecord, KeptRecord, WorkerRecord

# Workers import this package too, for `gf.rng()` and its kin, and have no use for these.
_LOADED_ON_USE = {
    "AsyncClient": "grainflow.async_client",
    "AsyncFlow": "grainflow.flow",
    "AsyncJob": "grainflow.async_client",
    "AsyncRoundHandle": "grainflow.async_client",
    "AsyncStream": "grainflow.async_client",
    "Broadcast": "grainflow_protocol.broadcast",
    "Client": "grainflow.client",
    "Executor": "grainflow.futures.executor",
    "Failure": "grainflow.calls.replay",
    "File": "grainflow_protocol.files.inputs",
    "Flow": "grainflow.flow",
    "GangOptions": "grainflow.options",
    "Job": "grainflow.job",
    "JobRecord": "grainflow_protocol.records",
    "JsonFormatter": "grainflow_protocol.logs",
    "KeptRecord": "grainflow_protocol.records",
    "LocalCluster": "grainflow.cluster",
    "Needs": "grainflow_protocol.needs",
    "Options": "grainflow.options",
    "Report": "grainflow.reports",
    "Round": "grainflow.round",
    "RoundHandle": "grainflow.job",
    "SSHCluster": "grainflow.ssh.cluster",
    "WorkerRecord": "grainflow_protocol.records",
    "WorkerTimes": "grainflow.round",
    "command": "grainflow_protocol.commands.command",
    "failure": "grainflow.calls.replay",
    "files": "grainflow_protocol.files.inputs",
    "keep": "grainflow.keeping",
    "output": "grainflow_protocol.files.outputs",
    "partial": "grainflow.engine.partial",
    "read_checkpoint": "grainflow.journal.reading",
    "replay": "grainflow.calls.replay",
}

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "PROC_NULL",
    "AsyncClient",
    "AsyncFlow",
    "AsyncJob",
    "AsyncRoundHandle",
    "AsyncStream",
    "AuthError",
    "Broadcast",
    "Buffer",
    "BuildError",
    "Cancelled",
    "CheckpointError",
    "Client",
    "Comm",
    "CommError",
    "ConnectError",
    "Device",
    "DeviceError",
    "DeviceFull",
    "Executor",
    "Failure",
    "File",
    "Flow",
    "GangOptions",
    "Grain",
    "GrainTimeout",
    "GrainflowError",
    "Job",
    "JobRecord",
    "JsonFormatter",
    "KeptRecord",
    "LimitExceeded",
    "LocalCluster",
    "Needs",
    "NoWorkers",
    "Options",
    "PickleError",
    "RemoteError",
    "Report",
    "Request",
    "Round",
    "RoundHandle",
    "SSHCluster",
    "Stopped",
    "VersionMismatch",
    "WorkerLost",
    "WorkerRecord",
    "WorkerTimes",
    "__version__",
    "add",
    "command",
    "device",
    "failure",
    "files",
    "keep",
    "output",
    "partial",
    "read_checkpoint",
    "replay",
    "report",
    "rng",
    "seed",
]

# Tracebacks and pickles then name an error as users import it.
_errors: list[type[Exception]] = [GrainflowError, DeviceFull, *GrainflowError.__subclasses__()]
for _error in _errors:
    if _error.__name__ in __all__:
        _error.__module__ = __name__

_joblib_hook.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'grainflow' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LOADED_ON_USE[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
