"""Pickles NumPy arrays as raw buffers, and loads them on the host or on a device."""

from __future__ import annotations

import pickle
import sys
from contextvars import ContextVar
from typing import Any

from grainflow_protocol.grain import Device
from grainflow_protocol.wire.link import check_size


def reduce_array(array: Any, writable: bool, on_device: bool) -> Any:
    check_size(array.nbytes)  # checked first, so that an oversized array is never copied
    if array.dtype.hasobject or not array.itemsize:
        return reduce_its_own_way(array, writable)
    order = "F" if array.flags.fnc else "C"
    # The array is viewed as plain bytes, since the buffer protocol refuses some dtypes, such as dates.
    raw = array.ravel(order).view("u1")
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return _load_array, (pickle.PickleBuffer(raw), dtype, array.shape, order, writable, on_device)


def writes_to_a_file(array: Any) -> bool:
    """Whether it is a memmap in the mode "r+" or "w+", or a view of one."""
    numpy, owner = sys.modules["numpy"], array
    while isinstance(owner, numpy.ndarray):
        if isinstance(owner, numpy.memmap) and owner.mode in ("r+", "w+"):
            return bool(array.flags.writeable)
        owner = owner.base
    return False


def reduce_its_own_way(array: Any, writable: bool) -> Any:
    reduced = array.__reduce__()
    if not isinstance(reduced, tuple) or len(reduced) != 3 or reduced[2] is None:
        return NotImplemented
    return *reduced[:2], (reduced[2], writable), None, None, _set_array_state


def _set_array_state(array: Any, state: tuple[Any, bool]) -> None:
    array.__setstate__(state[0])
    array.flags.writeable = state[1]


# During a load: the device that device arrays are uploaded to, and whether host arrays are uploaded too.
landing: ContextVar[tuple[Device | None, bool]] = ContextVar("landing", default=(None, False))


def _load_array(buffer: Any, dtype: Any, shape: Any, order: Any, writable: bool, on_device: bool) -> Any:
    import numpy

    array: Any = numpy.ndarray(shape, dtype, buffer, order=order)
    device, land_all = landing.get()
    if device is not None and device.kind != "cpu" and (on_device or (land_all and array.dtype.kind in "biufc")):
        return device.upload(array)
    if on_device and not shape:
        return array[()]  # a reduction on a GPU gives a 0-d array where NumPy gives a scalar
    if not writable:
        array.flags.writeable = False
    elif not array.flags.writeable:
        array = array.copy(order="K")
    return array
