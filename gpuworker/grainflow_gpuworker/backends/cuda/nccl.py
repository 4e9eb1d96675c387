"""An NCCL communicator that enqueues its calls on the lane, and is aborted when the gang fails."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Protocol

import cupy

from grainflow_gpuworker.backends.cuda.lane import CudaLane
from grainflow_protocol.comm import CommError
from grainflow_protocol.errors import DeviceError

START_S = 120.0
WATCH_S = 0.1

_TYPES = {"i1": "INT8", "u1": "UINT8", "i4": "INT32", "u4": "UINT32", "i8": "INT64", "u8": "UINT64"}
_TYPES |= {"f2": "FLOAT16", "f4": "FLOAT32", "f8": "FLOAT64"}
_HALVES = {"c8": "f4", "c16": "f8"}


class GangStatus(Protocol):
    def check(self) -> None:
        """Raises once the gang has failed or ended."""

    def await_end(self, timeout_s: float) -> bool: ...

    def suspect(self, error: BaseException) -> None:
        """Fail the gang with `error`, unless a more informative cause is reported soon."""


class Nccl:
    """A communicator with a thread that aborts it on failure, since NCCL's kernels wait for a dead peer for ever."""

    def __init__(self, lane: Callable[[], CudaLane]) -> None:
        """Raises `DeviceError` if NCCL is not installed."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from cupy.cuda import nccl
        if not nccl.available:
            major = cupy.cuda.runtime.runtimeGetVersion() // 1000
            raise DeviceError(f"NCCL is not installed (pip install nvidia-nccl-cu{major})")
        self._nccl, self._lane = nccl, lane
        self._device = cupy.cuda.Device()
        self.bus_id: str = self._device.pci_bus_id
        self._communicator: Any = None
        self._is_drained = self._is_closed = False
        self._in_call = threading.Lock()

    def new_id(self) -> bytes:
        return bytes(self._nccl.get_unique_id())

    def start(self, size: int, rank: int, shared_id: bytes, gang: GangStatus) -> None:
        self._gang = gang
        started: Future[Any] = Future()
        arguments = size, rank, shared_id, started
        threading.Thread(target=self._watch, args=arguments, name="grainflow-nccl", daemon=True).start()
        for _ in range(int(START_S / WATCH_S)):  # NCCL's own start has no time limit, and cannot be aborted
            if wait([started], WATCH_S).done:
                self._communicator = started.result()
                return
            gang.check()
        raise CommError(f"NCCL has not connected the ranks in {START_S:.0f} s: set NCCL_DEBUG=INFO on the workers")

    def _watch(self, size: int, rank: int, shared_id: bytes, started: Future[Any]) -> None:
        try:
            self._device.use()
            communicator = self._nccl.NcclCommunicator(size, shared_id, rank)
        except Exception as error:
            started.set_exception(DeviceError(f"NCCL cannot start ({error}): set NCCL_DEBUG=INFO on the workers"))
            return
        started.set_result(communicator)
        try:
            while not self._gang.await_end(WATCH_S):
                communicator.check_async_error()
        except self._nccl.NcclError as error:
            self._gang.suspect(CommError(f"NCCL failed on rank {rank}: {error}"))
        # NCCL forbids an abort during a call. If that call never returns, the supervisor restarts the worker.
        with self._in_call:
            self._is_closed = True
            if self._is_drained:
                communicator.destroy()
            else:
                communicator.abort()

    def send(self, array: Any, dest: int) -> None:
        compact = array if array.flags.forc else array.copy("C")
        self._enqueue("send", [compact], compact.nbytes, self._nccl.NCCL_UINT8, dest)

    def receive(self, target: Any, source: int, stream: Any) -> None:
        with stream:
            self._enqueue("recv", [target], target.nbytes, self._nccl.NCCL_UINT8, source)

    def can_reduce(self, dtype: Any, op: str) -> bool:
        if dtype.kind == "f" and op in ("min", "max"):
            return False  # unlike NumPy, NCCL does not promise to keep a NaN
        return dtype.str[1:] in _TYPES or (op == "sum" and dtype.str[1:] in _HALVES)

    def allreduce(self, array: Any, op: str) -> Any:
        compact, total = cupy.ascontiguousarray(array), cupy.empty(array.shape, array.dtype)
        code = array.dtype.str[1:]
        count = array.size * (2 if code in _HALVES else 1)
        kind = getattr(self._nccl, f"NCCL_{_TYPES[_HALVES.get(code, code)]}")
        self._enqueue("allReduce", [compact, total], count, kind, getattr(self._nccl, f"NCCL_{op.upper()}"))
        return total

    def _enqueue(self, call: str, arrays: list[Any], *arguments: int) -> None:
        lane, current = self._lane(), cupy.cuda.get_current_stream()
        lane.make_room()
        lane.follow(current)
        lane.hold(arrays[0].nbytes, *arrays)
        with self._in_call:
            self._gang.check()
            if self._is_closed:
                raise CommError("NCCL has failed on this rank")
            getattr(self._communicator, call)(*(array.data.ptr for array in arrays), *arguments, lane.stream.ptr)
        if current.ptr != lane.stream.ptr:
            current.wait_event(lane.stream.record())

    def drain(self) -> None:
        self._lane().wait()
        self._is_drained = True
