"""The worker process."""

from __future__ import annotations

import ctypes
import importlib
import os
import signal
import sys
from typing import NoReturn

import msgspec

from grainflow_gpuworker.backends.selection import open_backend
from grainflow_gpuworker.host import launch
from grainflow_gpuworker.run.loop import Worker
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.wire.messages import plain_text

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> NoReturn:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches every process, and the supervisor acts on it
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if not (data := sys.stdin.buffer.read()):
        os._exit(1)
    settings = msgspec.msgpack.decode(data, type=launch.Launch)
    if os.getppid() != settings.parent:
        os._exit(1)
    os.set_inheritable(settings.status, False)

    def write_status(line: str) -> None:
        os.write(settings.status, plain_text(" ".join(line.split()), 4000).encode() + b"\n")

    try:
        backend = open_backend(settings.slot, settings.name)
    except DeviceError as error:
        write_status(f"{launch.CANNOT_START}{error}")
        os._exit(1)
    importlib.import_module("grainflow")  # nearly every job imports it, and its first round should not wait
    # The user's paths are added last, so that a user's `random.py` cannot replace a module that the worker needs.
    sys.path[:0] = filter(None, os.environ.get("GRAINFLOW_IMPORT_PATH", "").split(os.pathsep))
    Worker(settings, backend, write_status).run()


if __name__ == "__main__":
    main()
