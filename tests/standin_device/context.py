"""The state of CUDA in one process, shared by the runtime, the driver and the test's controls."""

import itertools
import os
import threading
from dataclasses import dataclass

from .cards import Card, Machine
from .locking import locked
from .memory import Memory
from .nvml_table import pci_bus
from .scheduler import Scheduler, Stream
from .status import INVALID_DEVICE, INVALID_HANDLE, NO_DEVICE, NOT_INITIALIZED, NOT_PERMITTED, CudaError
from .visibility import visible_cards

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2


@dataclass
class Device:
    card: Card
    pci_bus: int
    null_stream: Stream
    copy_bytes_per_s: float | None


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.default_streams: dict[int, Stream] = {}


class Context:
    def __init__(self, machine: Machine) -> None:
        self.devices = [
            Device(card, pci_bus(position), Stream(0, number, blocking=True), card.copy_bytes_per_s)
            for number, (position, card) in enumerate(visible_cards(machine, os.environ))
        ]
        self.memory = Memory()
        self.scheduler = Scheduler(machine.seed)
        self.thread = ThreadState()
        self.device_synchronize_calls = 0
        self.pid = os.getpid()
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x1000, 0x10)

    def check(self) -> None:
        if self.scheduler.fault:
            raise CudaError(self.scheduler.fault)

    def device(self, number: int | None = None) -> Device:
        number = self.thread.device if number is None else number
        if not 0 <= number < len(self.devices):
            raise CudaError(INVALID_DEVICE)
        return self.devices[number]

    def register(self, thing: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = thing
        return handle

    def lookup(self, handle: int, kind: type):
        thing = self._objects.get(handle)
        if not isinstance(thing, kind):
            raise CudaError(INVALID_HANDLE)
        return thing

    def forget(self, handle: int) -> None:
        if self._objects.pop(handle, None) is None:
            raise CudaError(INVALID_HANDLE)

    def stream(self, handle: int) -> Stream:
        if handle in (0, LEGACY_STREAM):
            return self.device().null_stream
        if handle == PER_THREAD_STREAM:
            number = self.thread.device
            return self.thread.default_streams.setdefault(number, Stream(handle, number, blocking=True))
        return self.lookup(handle, Stream)


_context: Context | None = None


def current() -> Context:
    """Made at the first call, not at import, because that is when CUDA reads its variables."""
    global _context
    if _context is None:
        with locked():
            _context = _context or Context(Machine.load())
    return _context


def started() -> Context:
    """For calls that work after a fault."""
    context = current()
    if context.pid != os.getpid():
        raise CudaError(NOT_INITIALIZED)  # CUDA does not survive fork
    if not context.devices:
        raise CudaError(NO_DEVICE)
    return context


def healthy() -> Context:
    """For calls that report a sticky fault."""
    context = started()
    if context.scheduler.in_host_function:
        raise CudaError(NOT_PERMITTED)
    context.check()
    return context
