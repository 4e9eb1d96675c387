"""`numpy.random.Generator`'s methods on a GPU.

The common ones run on the device. The rest draw from a host generator of the same key, and upload.
Calling the host generator for no samples checks arguments by NumPy's rules, and leaves its state alone.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from grainflow_gpuworker.backends import cpu_random, load_generator
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.grain import Device

# Element i of a draw comes from state i modulo this number, so changing it changes every stream. CuPy's default depends
# on the card. It must be a multiple of 256, as CuPy's kernels do not bound their last block.
PHILOX_STATES = 128 * 256
PHILOX_STATE_BYTES = 64
PHILOX_FIRST_UNIFORM = 0x6627E8D5 / 2**32  # the published answer for a key and a counter of zero
# Below this size, the host shuffles in less time than it takes to launch a sort on the device and wait for it.
MIN_DEVICE_PERMUTATION = 1 << 14
MAX_DEVICE_TRIALS = 2**31 - 1  # CuPy's binomial kernel reads `n` as a C int


class _WideSeed(np.random.SeedSequence):
    """Gives CuPy a 64-bit seed. With the 32 bits that it asks for, about 100 in a million grains would collide."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def generate_state(self, n_words: int, dtype: Any = None) -> Any:
        return np.frombuffer(self._key, np.uint64, n_words)


@functools.cache
def _check_random_kernels() -> None:
    """Check a known draw. CuPy ignores a failed launch of its precompiled kernels, and would return rubbish."""
    states = cupy.random.Philox4x3210(_WideSeed(bytes(32)), size=256)
    if not math.isclose(float(cupy.random.Generator(states).random(1)[0]), PHILOX_FIRST_UNIFORM, abs_tol=1e-6):
        raise DeviceError(
            "CuPy's random kernels do not run on this GPU: its wheel has no code for the card, or the card is full. "
            "Run `grainflow doctor` on that host"
        )


class CudaGenerator:
    """Results are device arrays, 0-d where NumPy gives a scalar. Parameters on the device are not checked."""

    def __init__(self, key: bytes, device: Device) -> None:
        self._key = key
        self._device = device
        self._host: Any = cpu_random.generator(key)
        self._built: Any = None

    @property
    def _philox(self) -> Any:
        if self._built is None:
            _check_random_kernels()
            states = cupy.random.Philox4x3210(_WideSeed(self._key), size=PHILOX_STATES)
            self._built = cupy.random.Generator(states)
        return self._built

    @property
    def bit_generator(self) -> Any:
        return self._philox.bit_generator

    @property
    def nbytes(self) -> int:
        """The size of the generator's state on the device, which counts in the cost of moving a grain that keeps it."""
        return 0 if self._built is None else PHILOX_STATES * PHILOX_STATE_BYTES

    def spawn(self, n_children: int) -> list[CudaGenerator]:
        return [CudaGenerator(child.bytes(32), self._device) for child in self._host.spawn(n_children)]

    def __reduce__(self) -> tuple[Any, ...]:
        states = None if self._built is None else self._to_host(self.bit_generator._state)
        return load_generator, (self._key, self._host, states)

    def resume(self, host_generator: Any, device_states: Any) -> CudaGenerator:
        """Go on from where a pickled generator stopped."""
        self._host = host_generator
        if device_states is not None:
            self.bit_generator._state[...] = self._device.upload(device_states)
        return self

    # Distributions

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        self._host.random(0, dtype)
        return self._philox.random(_shape(size, out), dtype, out)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        self._host.standard_normal(0, dtype)
        return self._philox.standard_normal(_shape(size, out), dtype, out)

    def standard_exponential(
        self, size: Any = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
    ) -> Any:
        self._host.standard_exponential(0, dtype, method)
        return self._philox.standard_exponential(_shape(size, out), dtype, "inv", out)

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        size, shape = self._parameters("standard_gamma", size if out is None else _shape(size, out), shape)
        return self._philox.standard_gamma(shape, size, dtype, out)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        if np.ndim(low) or np.ndim(high) or np.dtype(dtype).kind not in "iu" or 0 in _shape(size):
            return self._draw_on_host("integers", low, high, size, dtype, endpoint)
        return self._philox.integers(low, high, _shape(size), dtype, endpoint)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        size, low, high = self._parameters("uniform", size, low, high)
        return _rescale(self._philox.random(size), high - low, low)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        size, loc, scale = self._parameters("normal", size, loc, scale)
        return _rescale(self._philox.standard_normal(size), scale, loc)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        values = self.normal(mean, sigma, size)
        return cupy.exp(values, out=values)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        size, scale = self._parameters("exponential", size, scale)
        return _rescale(self.standard_exponential(size), scale)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        size, shape, scale = self._parameters("gamma", size, shape, scale)
        return _rescale(self._philox.standard_gamma(shape, size), scale)

    def chisquare(self, df: Any, size: Any = None) -> Any:
        size, df = self._parameters("chisquare", size, df)
        return _rescale(self._philox.standard_gamma(df / 2, size), 2.0)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        size, a, b = self._parameters("beta", size, a, b)
        return self._philox.beta(a, b, size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        size, lam = self._parameters("poisson", size, lam)
        return self._philox.poisson(lam, size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if not isinstance(n, int | np.integer) or n > MAX_DEVICE_TRIALS:
            return self._draw_on_host("binomial", n, p, size)
        size, n, p = self._parameters("binomial", size, n, p)
        return self._philox.binomial(n, p, size)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Any:
        mean, cov = self._to_host(mean), self._to_host(cov)
        self._host.multivariate_normal(mean, cov, 0, check_valid, tol, method=method)
        variances, axes = np.linalg.eigh(np.asarray(cov, np.float64))
        factor = self._device.upload((axes * np.sqrt(np.abs(variances))).T)
        values = self._philox.standard_normal((*_shape(size), len(variances))) @ factor
        values += self._device.upload(np.asarray(mean, np.float64))
        return values

    # Picking and reordering

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Any:
        if not _fits_device(a):
            return self._host.choice(a, size, replace, self._to_host(p), axis, shuffle)
        count = np.shape(a)[axis] if np.ndim(a) else operator.index(self._to_host(a))
        if not replace or count <= 0:
            picks = self._draw_on_host("choice", count, size, replace, p, shuffle=shuffle)
        elif p is None:
            picks = self.integers(count, size=size)
        else:
            p = self._to_host(p)
            self._host.choice(count, 0, p=p)
            bounds = np.cumsum(p, dtype=np.float64)  # a scan on the device adds in no fixed order
            picks = cupy.searchsorted(self._device.upload(bounds / bounds[-1]), self.random(size), side="right")
        return self._to_device(a).take(picks, axis) if np.ndim(a) else picks

    def permutation(self, x: Any, axis: int = 0) -> Any:
        if not _fits_device(x):
            return self._host.permutation(x, axis)
        if np.ndim(x):
            return self._to_device(x).take(self.permutation(np.shape(x)[axis]), axis)
        count = operator.index(self._to_host(x))
        if count < MIN_DEVICE_PERMUTATION:
            return self._draw_on_host("permutation", count)
        return cupy.argsort(self.integers(2**64, size=count, dtype=np.uint64))

    def shuffle(self, x: Any, axis: int = 0) -> None:
        if isinstance(x, cupy.ndarray):
            x[...] = x.take(self.permutation(x.shape[axis]), axis)
        else:
            self._host.shuffle(x, axis)

    def permuted(self, x: Any, *, axis: int | None = None, out: Any = None) -> Any:
        if not isinstance(out, cupy.ndarray | None):
            return self._host.permuted(self._to_host(x), axis=axis, out=out)
        values = self._draw_on_host("permuted", x, axis=axis)
        if out is None:
            return values
        if out.shape != values.shape:
            raise ValueError("out must have the same shape as x")
        cupy.copyto(out, values, casting="safe")
        return out

    # Moving values between the host and the device

    def _parameters(self, method: str, size: Any, *given: Any) -> tuple[Any, ...]:
        """Return the draw's shape, then each parameter as CuPy takes it: a float, or float64 on the device."""
        common = np.broadcast_shapes(*map(np.shape, given))
        shape = common if size is None else _shape(size)
        if common and np.broadcast_shapes(common, shape) != shape:
            raise ValueError(f"parameters of shape {common} do not fit the size {shape}")
        if not any(isinstance(value, cupy.ndarray) for value in given):
            getattr(self._host, method)(*given, size=(0, *common))
        return shape, *map(self._parameter, given)

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, cupy.ndarray) or np.ndim(value):
            return self._to_device(value).astype(np.float64, copy=False)
        return float(value)

    def _draw_on_host(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        keywords = {keyword: self._to_host(value) for keyword, value in kwargs.items()}
        drawn = getattr(self._host, name)(*map(self._to_host, args), **keywords)
        return self._device.upload(drawn) if _fits_device(drawn) else drawn

    def _to_device(self, value: Any) -> Any:
        return value if isinstance(value, cupy.ndarray) else self._device.upload(value)

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, cupy.ndarray):
            value = self._device.download(value)
            self._device.synchronize()
        return value


def _shape(size: Any, out: Any = None) -> tuple[int, ...]:
    if size is None:
        return () if out is None else tuple(out.shape)
    return tuple(map(operator.index, size)) if np.ndim(size) else (operator.index(size),)


def _fits_device(value: Any) -> bool:
    """Whether `value` can go on the device. Strings and objects cannot."""
    return isinstance(value, cupy.ndarray) or np.asarray(value).dtype.kind in "biufc"


def _rescale(values: Any, scale: Any, shift: Any = 0.0) -> Any:
    if isinstance(scale, cupy.ndarray) or scale != 1:
        values *= scale
    if isinstance(shift, cupy.ndarray) or shift != 0:
        values += shift
    return values


def _host_method(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(np.random.Generator, name))
    def method(self: CudaGenerator, *args: Any, **kwargs: Any) -> Any:
        return self._draw_on_host(name, *args, **kwargs)

    return method


for _name in dir(np.random.Generator):
    if not _name.startswith("_") and not hasattr(CudaGenerator, _name):
        setattr(CudaGenerator, _name, _host_method(_name))
