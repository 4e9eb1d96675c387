"""A run's keeper, as its supervisor sees it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

import msgspec

from grainflow_gpuworker.detached.folder import RunFolder
from grainflow_gpuworker.host import children
from grainflow_gpuworker.host.launch import WorkerSettings
from grainflow_gpuworker.host.progress import new_descriptor
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol.wire import runs
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import plain_text


class Orders(msgspec.Struct):
    """What a keeper reads from its standard input, since the variables may be secrets."""

    start: runs.Start
    folder: bytes
    lock: int
    parent: int
    address: str
    has_token: bool
    slot: Slot | None = None  # an environment is built as for this device, so that the workers can share it


def refusal(error: Exception) -> Payload:
    return [msgspec.msgpack.encode(runs.Answer(refusal=plain_text(str(error) or repr(error), 2000)))]


class RunProcess:
    def __init__(self, folder: RunFolder, lock: int, start: runs.Start, settings: WorkerSettings) -> None:
        self.id = new_id()
        self.pid = 0
        has_token = settings.keys is not None
        self._orders = Orders(start, os.fsencode(folder.path), lock, os.getpid(), settings.address, has_token)
        self._mark = children.mark(settings.supervisor, self.id)

    def start(self, slot: Slot | None) -> Payload | None:
        """Hand the run's lock to a new keeper. Returns the answer for the client if that fails."""
        try:
            with open(new_descriptor(), "w+b") as orders:  # a pipe could fill, and hold the supervisor up
                orders.write(msgspec.msgpack.encode(msgspec.structs.replace(self._orders, slot=slot)))
                orders.truncate()
                orders.seek(0)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "grainflow_gpuworker.detached.keeper", self._orders.start.id],
                    stdin=orders,
                    pass_fds=[self._orders.lock],
                    env=os.environ | self._mark,
                    start_new_session=True,
                )
        except OSError as error:
            return refusal(error)
        finally:
            os.close(self._orders.lock)
        self.pid = self._process.pid
        return None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        self._process.terminate()

    def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(timeout_s, 0.0))
