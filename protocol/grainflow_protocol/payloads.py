"""Python objects to payloads and back. Large arrays stay out of the pickle and are not copied.

The broker never imports this. Several dumps may be joined end to end: each load takes only its own parts.
"""

from __future__ import annotations

import enum
import functools
import io
import marshal
import os
import pickle
import pkgutil
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from grainflow_protocol import arrays, classes, tensors
from grainflow_protocol.grain import Device
from grainflow_protocol.reducers import loaders, script_classes, standard, tables
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer, Payload, check_payload, check_size


class Access(enum.Enum):
    """Whether the arrays of a payload are writable once it is loaded."""

    WRITABLE = enum.auto()
    READ_ONLY = enum.auto()
    AS_THEY_ARE = enum.auto()


class Referenced:
    """An object that is pickled as a reference. Every payload that mentions it keeps it alive."""

    def __reduce_for_link__(self) -> Any:
        """How grainflow pickles it, where that differs from the standard way."""
        return NotImplemented


class Unloadable(NamedTuple):
    """Stands in a list of items or results for one that could not be loaded. `partial_loads` makes these."""

    error: Exception


class _Parts(list[Buffer]):
    referenced: list[Any]


def keeping(parts: list[Buffer], referenced: list[Any]) -> list[Buffer]:
    if not referenced:
        return parts
    kept = _Parts(parts)
    kept.referenced = referenced
    return kept


def referenced_by(payload: Payload) -> list[Any]:
    return getattr(payload, "referenced", [])


# A worker sets this. It tells whether a class or function belongs to a client's module that has been taken out of
# `sys.modules` while another job runs.
is_set_aside: Callable[[Any], bool] | None = None


class Dump(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one object into `parts`.

    With a `device`, its arrays are fetched on the calling lane, and the parts are valid once that lane has
    been waited for. With `snapshot`, later writes to the object do not show in the parts. Classes that
    travel by value are added to `definitions`.
    """

    def __init__(
        self,
        value: Any,
        access: Access = Access.WRITABLE,
        *,
        device: Device | None = None,
        snapshot: bool = False,
        definitions: classes.Definitions | None = None,
    ) -> None:
        stream = io.BytesIO()
        self.parts: list[Buffer] = [b""]
        self.has_device_arrays = False
        self.may_have_older_form = False  # whether a journal of 0.1.0 may know this value by another pickle
        self._referenced: list[Any] = []
        self._access = access
        self._device = device
        self._definitions = definitions
        self._dispatch_caches: list[Any] = []
        # The buffer callback is a closure. A bound method would keep the pickler, and its arrays, alive in a cycle.
        self._pending: set[int] = set()
        super().__init__(stream, 5, _buffer_keeper(self.parts, self._pending, snapshot))
        self.dump(value)
        self.parts[0] = stream.getvalue()
        check_payload(self.parts)
        self.parts = keeping(self.parts, self._referenced)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file name from tracebacks
        if kind is types.FunctionType or issubclass(kind, type):
            if kind is type and value.__module__ in _OWN_MODULES:
                return NotImplemented  # every job names these, and they need no looking up
            return self._reduce_code(value)
        if kind is Frozen:
            self._referenced += referenced_by(value.parts)
        elif self._definitions is not None and kind.__module__ in _RANDOM_MODULES and kind.__name__ in _GENERATORS:
            warnings.warn(_COPIED_GENERATOR, RuntimeWarning, stacklevel=1)
        elif kind is os._Environ and (value is os.environ or value is vars(os).get("environb")):
            # After `from os import environ`, a copy would carry all the script's secrets with the function.
            return getattr, (os, "environ" if value is os.environ else "environb")
        elif isinstance(value, Referenced):
            self._referenced.append(value)
            return value.__reduce_for_link__()
        elif not standard.KINDS.isdisjoint(kind.__mro__):
            return standard.reduce(value)
        elif kind.__module__ in tables.MODULES:
            self.may_have_older_form |= (reduced := tables.reduce(value)) is not NotImplemented
            return reduced
        elif self._dispatch_caches and any(value is cache for cache in self._dispatch_caches):
            return weakref.WeakKeyDictionary, ()
        elif kind is _Cached and cloudpickle.cloudpickle._lookup_module_and_qualname(value) is None:
            # A cached function may refer to itself, so the cache is made empty and then given its function.
            return _new_cached, (value.cache_parameters(),), value.__wrapped__, None, None, _fill_cached
        elif (numpy := sys.modules.get("numpy")) is not None:
            if issubclass(kind, getattr(numpy, "ndarray", ())):
                writable = self._stays_writable(value)
                if kind is numpy.ndarray or kind is numpy.memmap:
                    return arrays.reduce_array(numpy.asarray(value), writable, on_device=False)
                return NotImplemented if writable else arrays.reduce_its_own_way(value, writable)
            if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
                self.has_device_arrays = True
                host = value.get(order="A") if self._device is None else self._device.download(value)
                landing = arrays.reduce_array(host, writable=True, on_device=True)
                self._pending.add(id(landing[1][0]))
                return landing
        if tensors.is_tensor(value) and (landing := tensors.reduce_tensor(value, _load_tensor)) is not NotImplemented:
            self.has_device_arrays |= tensors.is_device_tensor(value)
            return landing
        return NotImplemented

    _reduce_class = staticmethod(script_classes.reduce_class)

    def _stays_writable(self, array: Any) -> bool:
        """A copy of a memmap must not take writes that were meant for its file. Only a result is the user's to keep."""
        is_file = array.base is not None and arrays.writes_to_a_file(array)
        if self._access is Access.WRITABLE:
            return not is_file or self._device is not None
        if is_file and self._access is Access.AS_THEY_ARE:
            raise TypeError("a writable memmap cannot be copied, since later writes would miss its file")
        return self._access is Access.AS_THEY_ARE and array.flags.writeable

    def _reduce_code(self, code: Any) -> Any:
        if is_set_aside is not None and is_set_aside(code):
            return pkgutil.resolve_name, (f"{code.__module__}:{code.__qualname__}",)
        if type(code) is types.FunctionType:
            if code.__module__ == loaders.__name__:
                return self._dynamic_function_reduce(code)
            if "_clear_cache" in code.__dict__:  # `singledispatch` made it, and its cache holds weak references
                self._dispatch_caches.append(getattr(code.__dict__["_clear_cache"], "__self__", None))
            return super().reducer_override(code)
        if code in script_classes.BUILT_IN:
            return super().reducer_override(code)
        if cloudpickle.cloudpickle._should_pickle_by_reference(code):
            return NotImplemented
        if classes.before_sending is not None:
            classes.before_sending(code)
        make, arguments, fill, attributes = self._reduce_class(code)
        self.may_have_older_form |= code in classes.with_earlier_ids
        classes.note_sent(code)
        if self._definitions is not None:
            self._definitions.states.append((code, (fill, attributes)))
        return make, arguments, ((fill, attributes), self._device is None), None, None, classes.complete


_OWN_MODULES = "grainflow_protocol.program", "grainflow_protocol.classes", "grainflow_protocol.payloads"
_RANDOM_MODULES = {"random", "numpy.random._generator", "numpy.random.mtrand"}
_GENERATORS = {"Random", "Generator", "RandomState"}
_COPIED_GENERATOR = (
    "the function uses a random generator from outside it. Each worker gets a copy, and draws the same numbers: "
    "call gf.rng() in the grain instead"
)
_Cached = functools._lru_cache_wrapper


def _new_cached(parameters: dict[str, Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached: Any = functools.lru_cache(**parameters)(call)
    return cached


def _fill_cached(cached: Any, function: Any) -> None:
    functools.update_wrapper(cached, function)


def _buffer_keeper(parts: list[Buffer], pending: set[int], snapshot: bool) -> Any:
    size = 0

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        nonlocal size
        raw = buffer.raw()
        if id(buffer) in pending:
            parts.append(raw)  # its download may still be running, so it cannot be copied yet
        elif raw.nbytes < limits.INLINE_PART_BYTES:
            return True
        else:
            check_size(size := size + raw.nbytes)
            parts.append(bytes(raw) if snapshot else raw)
        return False

    return keep_in_band


def _load_tensor(*described: Any) -> Any:
    return tensors.load_tensor(arrays.landing.get()[0], *described)


def dump(value: Any, access: Access = Access.WRITABLE, *, snapshot: bool = False) -> list[Buffer]:
    return Dump(value, access, snapshot=snapshot).parts


def load(payload: Payload, device: Device | None = None, *, land_all: bool = False) -> Any:
    return load_next(iter(payload), device, land_all=land_all)


def load_next(parts: Iterator[Buffer], device: Device | None = None, *, land_all: bool = False) -> Any:
    """Load the next dump in `parts`. Arrays that came from a device go to `device`, or without one to the host."""
    token = arrays.landing.set((device, land_all))
    try:
        return pickle.loads(next(parts), buffers=parts)
    finally:
        arrays.landing.reset(token)


class Frozen:
    """A pickled copy of an object, taken when this is made. It unpickles as the object itself."""

    __slots__ = ("parts",)

    def __init__(self, value: Any, access: Access = Access.WRITABLE) -> None:
        self.parts = dump(value, access, snapshot=True)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _thaw, (self.parts[0], *map(pickle.PickleBuffer, self.parts[1:]))


def _thaw(stream: bytes, *buffers: Any) -> Any:
    return pickle.loads(stream, buffers=buffers)
