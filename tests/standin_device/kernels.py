"""Kernels on contiguous float32 arrays, which give the same values on the stand-in and on a GPU.

Importing this does not import CuPy. The functions launch on the current stream and do not wait.
"""

import functools

import numpy as np

from .durations import set_kernel_seconds

THREADS_PER_BLOCK = 256
SOURCE = r"""
__device__ long long element() { return blockIdx.x * (long long)blockDim.x + threadIdx.x; }

// The stand-in models this time, and does not spend it.
__device__ void stay_busy(double seconds) {
#ifdef __CUDA_ARCH__
    unsigned long long start_ns, now_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
    } while (now_ns - start_ns < seconds * 1e9);
#endif
}

extern "C" __global__ void standin_fill(float* out, long long count, float value, double seconds) {
    if (element() == 0) stay_busy(seconds);
    if (element() < count) out[element()] = value;
}

extern "C" __global__ void standin_add(const float* left, const float* right, float* out, long long count) {
    if (element() < count) out[element()] = left[element()] + right[element()];
}

extern "C" __global__ void standin_scale(float* values, long long count, float factor) {
    if (element() < count) values[element()] *= factor;
}
"""

set_kernel_seconds("standin_fill", lambda out, count, value, seconds: seconds)


@functools.cache
def raw_kernel(name: str):
    import cupy

    return cupy.RawKernel(SOURCE, name)


def fill(out, value: float, seconds: float = 0.0):
    """Set every element to `value`, keeping the compute engine busy for `seconds`."""
    _launch("standin_fill", [out], np.float32(value), np.float64(seconds))
    return out


def add(left, right, out):
    _launch("standin_add", [left, right, out])
    return out


def scale(values, factor: float):
    """Multiply in place."""
    _launch("standin_scale", [values], np.float32(factor))
    return values


def _launch(name: str, arrays: list, *scalars: np.generic) -> None:
    count = arrays[0].size
    if not all(array.dtype == np.float32 and array.flags.c_contiguous for array in arrays):
        raise TypeError(f"{name} takes contiguous float32 arrays")
    if any(array.size != count for array in arrays):
        raise ValueError(f"{name} takes arrays of one size")
    blocks = max(1, -(-count // THREADS_PER_BLOCK))
    raw_kernel(name)((blocks,), (THREADS_PER_BLOCK,), (*arrays, np.int64(count), *scalars))
