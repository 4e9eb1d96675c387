"""The `cuda` back end: CuPy on the one GPU that this process sees."""

from __future__ import annotations

import ctypes
import importlib
import sys
import threading
from typing import Any

import cupy
import numpy as np

from grainflow_gpuworker.backends.base import Backend, Fault, Staging, order_of
from grainflow_gpuworker.backends.cuda.lane import CAPTURE_STATUSES, MAX_HELD_BYTES, CudaLane
from grainflow_gpuworker.backends.cuda.nccl import Nccl
from grainflow_gpuworker.backends.cuda.pinned import STATUS_OUT_OF_MEMORY, pinned
from grainflow_gpuworker.backends.cuda.random import CudaGenerator
from grainflow_gpuworker.backends.cuda.staging import CudaStaging
from grainflow_gpuworker.backends.cuda.store import CudaStore
from grainflow_gpuworker.backends.cuda.torch import Torch
from grainflow_gpuworker.host.nvml import OR_USE_THE_CPU
from grainflow_gpuworker.host.remedies import cupy_failure
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.grain import DeviceFull

STATUS_DEVICE_BUSY = 46
CAPTURE_MODE_RELAXED = 2
UPLOAD_PIECE_BYTES = 16 << 20


class _Thread(threading.local):
    lane: CudaLane | None = None


class CudaBackend(Backend):
    kind = "cuda"
    # One lane each for the upload, the kernels and the download, and one that runs Python meanwhile.
    default_lanes = 4

    def __init__(self, name: str, memory: int = 0) -> None:
        """`memory` below the card's size limits CuPy's pool, and PyTorch's. 0 stands for the whole card."""
        self.name = name
        self._thread = _Thread()
        try:
            properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
            _run_a_kernel()
        except Exception as error:
            raise _explain(error) from error
        self.model = properties["name"].decode(errors="replace")
        pool = cupy.get_default_memory_pool()
        self.memory = min(properties["totalGlobalMem"], pool.get_limit() or sys.maxsize)
        if 0 < memory < self.memory:
            self.memory = memory
            pool.set_limit(size=memory)  # otherwise the pool's cache would starve other processes on the card
        self._max_held_bytes = min(MAX_HELD_BYTES, self.memory // 16)
        self._torch = Torch(self.memory / properties["totalGlobalMem"])

    def watch_for_torch(self) -> None:
        """Put PyTorch on the lane's stream as soon as a grain or a `setup` imports it."""
        self._torch.watch_for_import(lambda: self._thread.lane and self.lane())

    @property
    def xp(self) -> Any:
        return cupy

    @property
    def stream(self) -> Any:
        return self.lane().stream

    def prepare_for_lanes(self) -> None:
        # CuPy leaves this module to load lazily, which is not thread-safe before Python 3.11.9 and 3.12.3.
        vars(importlib.import_module("cupyx"))

    def lane(self) -> CudaLane:
        lane = self._thread.lane
        if lane is None:
            if threading.current_thread() is not threading.main_thread():
                _allow_calls_during_captures()
            # A blocking stream is ordered with stream 0, where Numba and many extensions launch.
            lane = CudaLane(cupy.cuda.Stream(non_blocking=False), self._max_held_bytes, self._torch)
            lane.follow(cupy.cuda.get_current_stream())  # wait for this thread's earlier work
            # The stream is entered, since the end of any `with stream:`, even inside CuPy, would undo a `use()`.
            lane.stream.__enter__()
            self._thread.lane = lane
        lane.admit_torch()
        return lane

    def upload(self, array: Any) -> Any:
        lane = self.lane()
        source = _as_array(array)
        order = order_of(source)
        if isinstance(source, cupy.ndarray):
            lane.make_room()
            target = _copy_on_device(source)
            lane.hold(target.nbytes, source, target)
            lane.follow(cupy.cuda.get_current_stream())
            return target

        dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
        target = cupy.empty(source.shape, dtype, order)
        self._upload_into(lane, target, source, target)
        return target

    def _upload_into(self, lane: CudaLane, target: Any, source: Any, *kept: object) -> None:
        dtype = target.dtype
        elements = source.reshape(-1, order=order_of(source))
        step = max(1, UPLOAD_PIECE_BYTES // dtype.itemsize)
        for start in range(0, elements.size, step):
            piece = elements[start : start + step]
            lane.make_room()
            # Even a pinned source is staged, since the caller may change it before the copy runs.
            staged = pinned.empty(piece.shape, dtype)
            staged[...] = piece
            lane.copy((target.data + start * dtype.itemsize).copy_from_host_async, staged, *kept)

    def _open_store(self) -> CudaStore:
        return CudaStore(self.memory, _as_array, self._fill_buffer)

    def _fill_buffer(self, target: Any, source: Any) -> None:
        """Copy into a buffer. The lane must not hold `target`, since the swapper orders its reuse and may free it."""
        lane = self.lane()
        if isinstance(source, cupy.ndarray):
            lane.make_room()
            cupy.copyto(target, source)
            lane.hold(source.nbytes, source)
            lane.follow(cupy.cuda.get_current_stream())
        else:
            self._upload_into(lane, target, source)

    def download(self, array: Any) -> Any:
        lane = self.lane()
        source = _as_array(array)
        if not isinstance(source, cupy.ndarray):
            return np.array(source)
        if source.size == 0:
            return np.empty(source.shape, source.dtype)
        lane.make_room()
        order = order_of(source)
        compact = source if source.flags.forc else source.copy(order)
        target = pinned.empty(source.shape, source.dtype, order)
        lane.copy(compact.data.copy_to_host_async, target, source, compact)
        lane.is_downloading = True
        return target

    def staging(self) -> Staging:
        return CudaStaging(self.lane)

    def nccl(self) -> Nccl:
        return Nccl(self.lane)

    def synchronize(self) -> None:
        self.lane().wait()

    def generator(self, key: bytes) -> Any:
        self.lane()
        return CudaGenerator(key, self)

    def diagnose(self, error: BaseException) -> Fault:
        # A fault can surface as any exception, in any later call. Only a sticky fault fails two waits in a row.
        if not (self._can_wait() or self._can_wait()):
            return Fault.FATAL
        return Fault.OUT_OF_MEMORY if _is_out_of_memory(error) or self._torch.is_out_of_memory(error) else Fault.NONE

    def free_caches(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        pinned.release()
        self._torch.release_memory()

    def _can_wait(self) -> bool:
        try:
            self.synchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status not in CAPTURE_STATUSES:
                return False
            self.lane().end_capture()
        return True


class LocalCudaBackend(CudaBackend):
    """The back end for the user's own process. It works on whichever stream is current, and its copies block."""

    def lane(self) -> CudaLane:
        return CudaLane(self.stream, self._max_held_bytes)

    @property
    def stream(self) -> Any:
        return cupy.cuda.get_current_stream()

    def upload(self, array: Any) -> Any:
        return cupy.array(_as_array(array), blocking=True)

    def download(self, array: Any) -> Any:
        source = _as_array(array)
        return source.get(order=order_of(source)) if isinstance(source, cupy.ndarray) else np.array(source)


def _as_array(value: Any) -> Any:
    """A CuPy or NumPy array, on the side where `value` already is."""
    if isinstance(value, cupy.ndarray):
        return value
    try:
        return np.asarray(value)
    except TypeError:  # NumPy refuses a list of device arrays, and another library's device array
        return cupy.asarray(value)


def _copy_on_device(source: Any) -> Any:
    if not (source.flags.forc and source.size):
        return source.copy(order_of(source))
    target = cupy.empty(source.shape, source.dtype, order_of(source))
    target.data.copy_from_device_async(source.data, source.nbytes)  # unlike `copy`, it has no kernel to compile
    return target


def _allow_calls_during_captures() -> None:
    """By default, a wait or an allocation on this thread would break a CUDA graph that another is capturing."""
    if exchange := getattr(ctypes.CDLL("libcuda.so.1"), "cuThreadExchangeStreamCaptureMode", None):
        exchange(ctypes.byref(ctypes.c_int(CAPTURE_MODE_RELAXED)))


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, cupy.cuda.runtime.CUDARuntimeError | cupy.cuda.driver.CUDADriverError):
        return bool(error.status == STATUS_OUT_OF_MEMORY)
    # cuBLAS, cuFFT and the other libraries each have their own type and code, but all say "_ALLOC".
    from_library = type(error).__module__.startswith("cupy") and "_ALLOC" in str(error).partition(":")[0]
    return from_library or isinstance(error, cupy.cuda.memory.OutOfMemoryError | DeviceFull)


def _run_a_kernel() -> None:
    """Check that the driver, NVRTC, a writable kernel cache and, through float16, the toolkit's headers are there."""
    values = cupy.asarray(np.array([1, 2], np.float16))
    if (doubled := (values + values).get().tolist()) != [2, 4]:
        raise ArithmeticError(f"doubling [1, 2] gave {doubled}")


def _explain(error: Exception) -> DeviceError:
    if _is_out_of_memory(error) or getattr(error, "status", None) == STATUS_DEVICE_BUSY:
        return DeviceError(
            f"the GPU is full or taken ({error}). Look for other processes with nvidia-smi, "
            f"lower --procs, {OR_USE_THE_CPU}"
        )
    return cupy_failure("CuPy cannot run a kernel on the GPU", error)
