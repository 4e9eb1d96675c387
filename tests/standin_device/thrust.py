"""Replacements for `cupy.cuda.thrust`, in NumPy. Its sorts are compiled into CuPy, and need a CUDA compiler."""

import numpy as np

from .context import current
from .launch import enqueue_on_current_stream


def sort(dtype, data, _scratch, shape):
    enqueue_on_current_stream("thrust_sort", lambda: _array(data, shape, dtype).sort(kind="stable"))


def argsort(dtype, indices, data, _scratch, shape):
    def effect():
        _array(indices, shape, np.intp)[...] = _array(data, shape, dtype).argsort(kind="stable")

    enqueue_on_current_stream("thrust_argsort", effect)


def lexsort(dtype, indices, keys, key_count, length):
    def effect():
        _array(indices, length, np.intp)[...] = np.lexsort(_array(keys, (key_count, length), dtype))

    enqueue_on_current_stream("thrust_lexsort", effect)


def _array(address, shape, dtype):
    return current().memory.array(address, shape, dtype)
