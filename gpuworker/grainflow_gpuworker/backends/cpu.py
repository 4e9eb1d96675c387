"""The `cpu` back end: NumPy on one core. NumPy is loaded on first use, so that workers start quickly."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from grainflow_gpuworker.backends.base import Backend, Fault, Lane
from grainflow_protocol.grain import DeviceFull

if TYPE_CHECKING:
    from grainflow_gpuworker.memory.store import Store


class CpuLane(Lane):
    _started_s = 0.0

    def start_timing(self) -> None:
        self._started_s = time.perf_counter()

    def finish(self) -> tuple[float, float]:
        return time.perf_counter() - self._started_s, 0.0

    def wait(self) -> None:
        pass

    def is_idle(self) -> bool:
        return True


class CpuBackend(Backend):
    kind = "cpu"
    model = "CPU core"
    default_lanes = 1

    def __init__(self, name: str, memory: int) -> None:
        self.name = name
        self.memory = memory

    @property
    def xp(self) -> Any:
        import numpy

        return numpy

    @property
    def stream(self) -> None:
        return None

    # Upload and download both copy, as on a GPU, so that code that is right on one back end is right on the other.
    def upload(self, array: Any) -> Any:
        return self.xp.array(array)

    def download(self, array: Any) -> Any:
        return self.xp.array(array)

    def synchronize(self) -> None:
        pass

    def generator(self, key: bytes) -> Any:
        from grainflow_gpuworker.backends.cpu_random import generator

        return generator(key)

    def lane(self) -> Lane:
        return CpuLane()

    def diagnose(self, error: BaseException) -> Fault:
        return Fault.OUT_OF_MEMORY if isinstance(error, DeviceFull) else Fault.NONE

    def free_caches(self) -> None:
        pass

    def _open_store(self) -> Store:
        from grainflow_gpuworker.memory.store import Store

        return Store(self.memory)
