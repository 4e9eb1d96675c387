"""CUB's routines over whole arrays, in NumPy. They are compiled into CuPy, and their source needs a CUDA compiler."""

import functools

import numpy as np

from . import compiler
from .build import PACKAGE
from .context import current
from .launch import enqueue
from .precompiled import called_from_cpp

# In CuPy's numbering.
DTYPES = "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", "?"
SUM, MIN, MAX, ARGMIN, ARGMAX, CUMSUM, CUMPROD, PROD = range(8)
UFUNCS = {SUM: np.add, MIN: np.minimum, MAX: np.maximum, PROD: np.multiply, CUMSUM: np.add, CUMPROD: np.multiply}
SEARCHES = {ARGMIN: np.argmin, ARGMAX: np.argmax}


def replace_routines() -> None:
    """Call this before CuPy loads its own."""
    compiler.load_globally("cub.so", (PACKAGE / "cub.cpp").read_text())


def _routine(compute):
    """cub.cpp passes the stream, and then the arguments for `compute`."""

    @called_from_cpp
    @functools.wraps(compute)
    def queue(stream, *arguments):
        enqueue(compute.__name__, stream, functools.partial(np.errstate(all="ignore")(compute), *arguments))

    return compute


def _array(address, shape, dtype):
    return current().memory.array(address, shape, dtype)


@_routine
def cub_device_reduce(source, target, count, operation, type_id):
    if operation in SEARCHES:
        # The target is a pair of an index and a value, and CuPy reads only the index.
        _array(target, 1, "i4")[:] = SEARCHES[operation](_array(source, count, DTYPES[type_id]))
    else:
        cub_device_segmented_reduce(source, target, 1, count, operation, type_id)


@_routine
def cub_device_segmented_reduce(source, target, segments, length, operation, type_id):
    values = _array(source, (segments, length), DTYPES[type_id])
    _array(target, segments, values.dtype)[:] = UFUNCS[operation].reduce(values, axis=1, dtype=values.dtype)


@_routine
def cub_device_scan(source, target, count, operation, type_id):
    values = _array(source, count, DTYPES[type_id])
    _array(target, count, values.dtype)[:] = UFUNCS[operation].accumulate(values, dtype=values.dtype)


@_routine
def cub_device_histogram_range(source, target, edge_count, edges, count, type_id):
    values = _array(source, count, DTYPES[type_id])
    _count_between(_array(edges, edge_count, values.dtype if values.dtype.kind == "f" else "f8"), values, target)


@_routine
def cub_device_histogram_even(source, target, edge_count, lower, upper, count, type_id):
    _count_between(np.linspace(lower, upper, edge_count), _array(source, count, DTYPES[type_id]), target)


def _count_between(edges, values, target):
    """Unlike NumPy's, even the last bin leaves out its upper edge."""
    counts = np.bincount(np.searchsorted(edges, values, side="right"), minlength=edges.size + 1)
    _array(target, edges.size - 1, "i8")[:] = counts[1:-1]
