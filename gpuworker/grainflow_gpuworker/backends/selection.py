"""Choosing a back end. CuPy is imported only once a GPU is to be used."""

from __future__ import annotations

import logging
import os
import warnings
from types import ModuleType

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.backends.cpu import CpuBackend
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol.errors import DeviceError

log = logging.getLogger("grainflow.worker")

LOCAL_NAME = "local"


def open_backend(slot: Slot, name: str) -> Backend:
    """The back end of a worker that was started with `slot.environment`. Raises `DeviceError`."""
    if slot.kind == "cpu":
        return CpuBackend(name, slot.memory)
    if slot.kind != "cuda":
        raise DeviceError(f"there is no back end for a device of kind {slot.kind!r}")
    return _open_cuda(slot, name)


def _open_cuda(slot: Slot, name: str) -> Backend:
    from grainflow_gpuworker.host import remedies, visibility

    cuda = _import_cuda().CudaBackend(name, slot.memory)
    cuda.watch_for_torch()
    if slot.index is not None:
        visibility.show_as_index(slot.index)
    if warning := remedies.clash_warning():  # a kernel has just run, so the clash is not fatal
        log.warning("%s: %s", name, warning)
    backend: Backend = cuda
    return backend


def open_local() -> Backend:
    """The device for a grain that runs as an ordinary function: the first visible GPU, else the CPU."""
    from grainflow_gpuworker.host import cpus, visibility

    if os.environ.get("GRAINFLOW_DEVICE", "").strip().lower() != "cpu":
        try:
            if visibility.any_gpu_is_visible():
                backend: Backend = _import_cuda().LocalCudaBackend(LOCAL_NAME)
                return backend
        except DeviceError as error:
            # The third frame up is the caller of gf.device().
            warnings.warn(f"gf.device() is using the CPU, because {error}", RuntimeWarning, stacklevel=3)
    return CpuBackend(LOCAL_NAME, cpus.usable_memory())


def _import_cuda() -> ModuleType:
    try:
        from grainflow_gpuworker.backends.cuda import backend
    except Exception as error:  # a damaged install raises more than ImportError
        from grainflow_gpuworker.host.remedies import cupy_failure

        raise cupy_failure("CuPy cannot be imported", error) from error
    return backend
