"""Queue kernels on a stream. They compute when the scheduler gets to them."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from . import compiler, durations
from .context import healthy
from .properties import MAX_THREADS_PER_BLOCK
from .status import ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_VALUE, CudaError

Shape = tuple[int, int, int]
Dim3 = ctypes.c_uint * 3


class Parameter(ctypes.Structure):
    """As in include/standin/kernel.h."""

    _fields_ = (("size", ctypes.c_uint), ("kind", ctypes.c_char))

    def decode(self, data: bytes) -> object:
        if self.kind == b"P":
            return ctypes.c_size_t.from_buffer_copy(data).value
        return data if self.kind == b"V" else np.frombuffer(data, f"{self.kind.decode()}{self.size}")[0]


class Kernel(ctypes.Structure):
    """As in include/standin/kernel.h."""

    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(Parameter)),
        ("parameter_count", ctypes.c_uint),
    )


def launch(name: str, kernel: Kernel, grid: Shape, block: Shape, stream: int, argument_pointers: int) -> None:
    if 0 in grid + block or block[0] * block[1] * block[2] > MAX_THREADS_PER_BLOCK:
        raise CudaError(INVALID_VALUE)
    parameters = kernel.parameters[: kernel.parameter_count]
    pointers = (ctypes.c_void_p * len(parameters)).from_address(argument_pointers)
    # The caller frees the arguments when the launch returns, so they are copied now.
    copies = [ctypes.string_at(pointer, each.size) for pointer, each in zip(pointers, parameters, strict=True)]
    values = [parameter.decode(copy) for parameter, copy in zip(parameters, copies, strict=True)]
    addresses = [value for parameter, value in zip(parameters, values, strict=True) if parameter.kind == b"P"]
    # The CPU could follow a pointer to pageable memory, but a GPU cannot. These views also keep the blocks alive.
    blocks = [healthy().memory.bytes_from(address) for address in addresses if address]

    def run() -> None:
        if any(each is None for each in blocks):
            raise CudaError(ILLEGAL_ADDRESS)
        arguments = (ctypes.c_char_p * len(copies))(*copies)
        if status := compiler.runtime().standin_run(ctypes.byref(kernel), Dim3(*grid), Dim3(*block), arguments):
            raise CudaError(status)

    enqueue(name, stream, run, values)


def enqueue(name: str, stream: int, effect: Callable[[], object], arguments: Sequence[object] = ()) -> None:
    """Queue `effect` as a kernel of that name."""
    context = healthy()
    queue = context.stream(stream)
    if queue.device != context.thread.device:
        raise CudaError(INVALID_HANDLE)
    seconds = durations.seconds_of(name, arguments) / context.device().card.speed
    context.scheduler.submit(queue, "kernel", effect, seconds=seconds, name=name)


def enqueue_on_current_stream(name: str, effect: Callable[[], object]) -> None:
    import cupy

    enqueue(name, cupy.cuda.get_current_stream().ptr, effect)
