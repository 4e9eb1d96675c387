"""The classes that a grain's code sees: `Device`, `Buffer` and `Grain`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar


class DeviceFull(MemoryError):
    """A buffer does not fit on the device, even with all that may move swapped out."""


class Buffer(ABC):
    """An array that may be swapped out to the host whenever it is not in use. `device.buffer` makes one."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, priority: float | None, is_writable: bool) -> None:
        self.shape = shape
        self.dtype = dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize
        self._priority = priority
        self._is_writable = is_writable

    @property
    def priority(self) -> float | None:
        """The priority given to `device.buffer`. A job's buffers of the lowest priority are swapped out first."""
        return self._priority

    @property
    @abstractmethod
    def is_resident(self) -> bool:
        """Whether the buffer is on the device at this moment."""

    def resident(self, write: bool = True) -> AbstractContextManager[Any]:
        """Bring the buffer to the device: `with buffer.resident() as array`.

        It stays there for all the work that the block enqueues. `write=False` promises not to change it, which saves
        the copy back to the host.
        """
        if write and not self._is_writable:
            raise ValueError("this buffer is read-only: use resident(write=False)")
        return self._resident(bool(write))

    @abstractmethod
    def _resident(self, write: bool) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def get(self) -> Any:
        """Return a NumPy copy, once queued work on the buffer has ended. It does not bring it to the device."""

    def __repr__(self) -> str:
        return f"<Buffer {self.shape} {self.dtype} on the {'device' if self.is_resident else 'host'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_buffer, (self.get(), self._priority)


class _HostBuffer(Buffer):
    """What a buffer becomes when it is unpickled in a client, which may have no device."""

    def __init__(self, array: Any, priority: float | None) -> None:
        super().__init__(array.shape, array.dtype, priority, array.flags.writeable)
        self._array = array

    @property
    def is_resident(self) -> bool:
        return False

    def _resident(self, write: bool) -> AbstractContextManager[Any]:
        view = self._array.view()
        view.flags.writeable = write
        return nullcontext(view)

    def get(self) -> Any:
        return self._array.copy(order="K")


def _load_buffer(array: Any, priority: float | None) -> Buffer:
    from grainflow_protocol.current import device_if_any

    device = device_if_any()
    return _HostBuffer(array, priority) if device is None else device._land_buffer(array, priority)


class Device(ABC):
    """The GPU or CPU core that a grain runs on."""

    name: str
    """The worker's name."""
    kind: str
    """`"cuda"` or `"cpu"`."""
    memory: int
    """Bytes of memory that this worker may count on."""
    state: Any = None
    """What the job's `setup(device)` returned."""

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The array module: CuPy on a GPU, NumPy on a CPU."""

    @property
    @abstractmethod
    def stream(self) -> Any:
        """This lane's CUDA stream, which is already current. `None` on a CPU."""

    @abstractmethod
    def upload(self, array: Any) -> Any:
        """Enqueue a copy of `array` to the device. The source may be changed as soon as this returns."""

    @abstractmethod
    def download(self, array: Any) -> Any:
        """Enqueue a copy of `array` to the host. It is valid once this grain's lane has finished."""

    @abstractmethod
    def buffer(self, array: Any, priority: float | None = None) -> Buffer:
        """Make a swappable copy of `array`. Buffers may add up to more than `memory`.

        Of a job's buffers, those of the lowest `priority` leave the device first, and `None` counts as 0.
        Among equals the order is learned from how they are used.
        """

    def _land_buffer(self, array: Any, priority: float | None) -> Buffer:
        """Build the buffer that an unpickled one becomes in this process."""
        return _HostBuffer(array, priority)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work that this lane has enqueued. Other lanes keep running."""

    @abstractmethod
    def generator(self, key: bytes) -> Any:
        """A new random generator that depends on nothing but the 32 bytes of `key`."""

    def __repr__(self) -> str:
        return f"<Device {self.name!r} ({self.kind})>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A device unpickles as the local one, so that a grain that has moved refers to its new device.
        from grainflow_protocol.current import device_if_any

        return device_if_any, ()


class Grain:
    """A grain that keeps state between rounds. Every stage is optional.

    Its attributes are its state: they move with it, and device arrays land on the new device.
    """

    rebuildable: ClassVar[bool] = False
    """Set it if the attributes are only a cache. Then they are not moved, and `init` runs again after a move."""

    item: Any
    index: int
    round: int
    """The number of the running round, counted from 0."""

    def __init__(self, item: Any = None, index: int = 0) -> None:
        """Build a grain by hand, to debug its stages. Workers do not call this: set state up in `init`."""
        self.item = item
        self.index = index
        self.round = 0

    @property
    def device(self) -> Device:
        """The device that this grain is running on, as `gf.device()` returns it."""
        from grainflow_protocol.current import device

        return device()

    def init(self) -> None:
        """Build the state, once. Its random stream does not depend on the round."""

    def input(self, *args: Any, **kwargs: Any) -> None:
        """Take the round's arguments, and enqueue copies to the device."""

    def compute(self) -> None:
        """Enqueue kernels."""

    def output(self) -> None:
        """Enqueue copies to the host."""

    def result(self) -> Any:
        """Return this round's result. The lane has been synchronised."""
        return None


def run_stages(grain: Grain, round: int, args: tuple[Any, ...], kwargs: dict[str, Any], device: Device) -> Any:
    """Take a grain through one round, and return its result."""
    grain.round = round
    # Stages are called through the class, since `self.input` and `self.result` are natural names for state.
    kind = type(grain)
    compute: Any = kind.compute
    kind.input(grain, *args, **kwargs)
    if compute(grain) is not None and kind.result is Grain.result:
        raise TypeError(
            f"what {kind.__name__}.compute returns is not used: keep it on self, and return it from result()"
        )
    kind.output(grain)
    device.synchronize()
    return kind.result(grain)
