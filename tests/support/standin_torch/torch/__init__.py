"""The few calls of `torch.cuda` that the `cuda` back end makes, over CuPy. Put the folder above on PYTHONPATH.

Names, arguments and errors follow the source of PyTorch 2.13. As there, each thread has a current stream,
which starts as the null stream and is not CuPy's, and freed memory stays in a cache of PyTorch's own.
`allocate` and `fill` are not PyTorch's: they stand for its tensors and its kernels.
"""

import os
import threading
import types

import cupy

from standin_device import kernels

_pool = cupy.cuda.MemoryPool()
_thread = threading.local()


class OutOfMemoryError(RuntimeError):
    pass


class _ExternalStream:
    def __init__(self, stream_ptr, device=None):
        self.cuda_stream = stream_ptr

    def __cuda_stream__(self):
        return 0, self.cuda_stream


def _init():
    if not cuda.is_available():
        raise AssertionError("Torch not compiled with CUDA enabled")


def _current_stream(device=None):
    _init()
    return getattr(_thread, "stream", _ExternalStream(0))


def _set_stream(stream):
    _init()
    _thread.stream = stream


def _set_per_process_memory_fraction(fraction, device=None):
    _init()
    if not isinstance(fraction, float):
        raise TypeError("the fraction must be a float")
    _pool.set_limit(fraction=fraction)


cuda = types.SimpleNamespace(
    ExternalStream=_ExternalStream,
    OutOfMemoryError=OutOfMemoryError,
    current_stream=_current_stream,
    empty_cache=_pool.free_all_blocks,
    init=_init,
    is_available=lambda: "STANDIN_TORCH_CPU_BUILD" not in os.environ,
    set_per_process_memory_fraction=_set_per_process_memory_fraction,
    set_stream=_set_stream,
)


def _on_current_stream():
    stream = _current_stream()
    return cupy.cuda.Stream.from_external(stream) if stream.cuda_stream else cupy.cuda.Stream.null


def allocate(size):
    with _on_current_stream():
        try:
            return _pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            raise OutOfMemoryError("CUDA out of memory.") from None


def fill(array, value, seconds=0.0):
    with _on_current_stream():
        return kernels.fill(array, value, seconds)
