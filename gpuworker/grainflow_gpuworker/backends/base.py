"""The interface that the `cuda` and `cpu` back ends implement."""

from __future__ import annotations

import enum
import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from grainflow_protocol.current import Identity, Running
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.grain import Buffer, Device

if TYPE_CHECKING:
    from grainflow_gpuworker.memory.store import Store
    from grainflow_gpuworker.memory.swapper import Swapper


class Fault(enum.Enum):
    """What an exception says about the device."""

    NONE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    FATAL = enum.auto()  # only a new process recovers


class Lane(ABC):
    """One thread's queue of device work."""

    is_downloading = False
    """Whether `Device.download` has been called since the last wait."""

    @abstractmethod
    def start_timing(self) -> None:
        """Mark the start of the grains that `finish` will time."""

    @abstractmethod
    def finish(self) -> tuple[float, float]:
        """Wait for this lane only. Returns its device seconds since `start_timing`, and how many were in copies."""

    def finish_later(self) -> Callable[[], tuple[float, float]]:
        """Mark the end of the grains without waiting. Any thread may call the result in place of `finish`."""
        seconds = self.finish()
        return lambda: seconds

    @abstractmethod
    def wait(self) -> None:
        """Wait for all that this lane has enqueued."""

    def await_downloads(self) -> None:
        """Wait until this lane's downloads are complete. If none is under way, it returns at once."""
        if self.is_downloading:
            self.wait()

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether all that was enqueued has run. Any thread may ask; it never waits or raises."""


class Staging(ABC):
    """Moves the bytes of device arrays through the host, in order with a stream. `None` is the current one."""

    @abstractmethod
    def current_stream(self) -> Any: ...

    @abstractmethod
    def read(self, array: Any, step: int) -> Iterator[tuple[int, Any]]:
        """Yield (offset, host copy) in chunks of up to `step` bytes. Later chunks are copied while one is used."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any, order: str, stream: Any) -> Any: ...

    @abstractmethod
    def write(self, target: Any, offset: int, data: Any, stream: Any) -> None:
        """Enqueue a copy of host bytes into a contiguous array. They may be changed as soon as this returns."""

    @abstractmethod
    def assign(self, target: Any, source: Any, stream: Any) -> None:
        """Enqueue `target[...] = source`."""


class _Thread(threading.local):
    running: Running | None = None


_thread = _Thread()
_opening = threading.Lock()


class Backend(Device):
    """A `Device`, plus what the worker needs to drive it."""

    model: str
    """The hardware's name."""
    default_lanes: int
    """How many lanes a `Grain` class gets by default. A plain function gets one."""
    swapper: Swapper | None = None
    """Created with the first buffer, so that a process without buffers pays nothing."""
    _whose_turn: Callable[[], object] | None = None

    def serve_lane(self, running: Running, whose_turn: Callable[[], object]) -> None:
        """Register the calling lane, so that the swapper can tell which grain it runs and which job has the device."""
        _thread.running, self._whose_turn = running, whose_turn

    def buffer(self, array: Any, priority: float | None = None) -> Buffer:
        return self._open_swapper().create(array, priority)

    def _land_buffer(self, array: Any, priority: float | None) -> Buffer:
        if self._whose_turn is None:  # this is a client, which has a back end only because it called gf.device()
            return super()._land_buffer(array, priority)
        return self._open_swapper().land(array, priority, array.flags.writeable)

    def _open_swapper(self) -> Swapper:
        if self.swapper is None:
            from grainflow_gpuworker.memory.swapper import Swapper

            with _opening:
                self.swapper = self.swapper or Swapper(self._open_store(), self._job, _grain)
        return self.swapper

    def _job(self) -> object:
        return self._whose_turn and self._whose_turn()

    @abstractmethod
    def _open_store(self) -> Store: ...

    def prepare_for_lanes(self) -> None:
        """Call before grains first run on several threads."""

    @abstractmethod
    def lane(self) -> Lane:
        """The calling thread's lane. The first call creates it and makes its stream current."""

    def staging(self) -> Staging | None:
        """Return the mover of device arrays for gangs, or `None` if the device's arrays are host arrays."""
        return None

    def nccl(self) -> Any:
        """A new `cuda.nccl.Nccl`. Raises `DeviceError` where there is no GPU or no NCCL."""
        raise DeviceError("its worker has no GPU")

    @abstractmethod
    def diagnose(self, error: BaseException) -> Fault:
        """Classify an exception that was raised on the calling thread's lane."""

    @abstractmethod
    def free_caches(self) -> None:
        """Release cached memory. This may wait for the whole device, so keep it out of normal work."""

    def collect(self) -> None:
        """Release cached memory, and that of garbage, such as a model whose parts refer to one another."""
        gc.collect()
        self.free_caches()

    def release_memory(self) -> None:
        """Call after a job has ended. Swapped buffers return to the room that it left, and the driver gets the rest."""
        if self.swapper is not None:
            self.swapper.tidy()
        self.free_caches()


def order_of(array: Any) -> Any:
    return "F" if array.flags.fnc else "C"


def _grain() -> Identity | None:
    return None if _thread.running is None else _thread.running.identify()
