"""An executor's call as one item of a stream, and its result on the way back.

Each is pickled apart from its neighbours, and stays opaque until it is used. So one that cannot be loaded fails alone.
"""

from __future__ import annotations

import functools
import operator
import pickle
import time
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import cloudpickle

from grainflow.shipping import pickling
from grainflow_protocol import current, payloads, values
from grainflow_protocol.classes import Definitions
from grainflow_protocol.errors import GrainflowError, PickleError
from grainflow_protocol.program import Program
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import payload_bytes

# The function's pickle, or `None` if it is with the arguments; and a tuple of atoms, or else a list of pickle parts.
Item = tuple[bytes | None, tuple[Any, ...] | list[Any]]
# Seconds, and an atom or else a list of pickle parts.
Reply = tuple[float, Any]

_SMALL = {int, float, bool, type(None)}
_NO_BROADCASTS: list[Any] = []
_CALL_BYTES = 32
_REMEMBERED_FUNCTIONS = 64
_REMEMBERED_PARTS = 16
_LONGEST_FOOTPRINT = 256
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Packer:
    """Copies calls as they are now. Threads may share one."""

    def __init__(self) -> None:
        self._functions: dict[int, tuple[list[Any], bytes]] = {}
        self._large_parts: deque[bytes] = deque(maxlen=_REMEMBERED_PARTS)

    def pack(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Item, int, list[Any]]:
        """Also gives the item's size in bytes, and the broadcast values that it mentions."""
        try:
            code = self._pickle_if_unchanging(function)
            if code is not None and not kwargs:
                if _SMALL.issuperset(map(type, args)):
                    return (code, args), _CALL_BYTES, _NO_BROADCASTS
                if values.is_atom(args) and (size := values.estimate_bytes(args)) < limits.INLINE_PART_BYTES:
                    return (code, args), _CALL_BYTES + size, _NO_BROADCASTS
            parts = payloads.dump((None if code else function, args, kwargs))
        except Exception as error:
            raise _culprit(function, args, kwargs, error) from error
        return (code, list(map(self._keep, parts))), payload_bytes(parts), payloads.referenced_by(parts)

    def forget(self) -> None:
        self._large_parts.clear()

    def _keep(self, part: Any) -> Any:
        """A thousand calls that wait with the same large array hold one copy of it."""
        copy = bytes(part)
        if len(copy) < limits.INLINE_PART_BYTES:
            return copy
        copy = next((known for known in self._large_parts.copy() if known == copy), copy)
        self._large_parts.append(copy)
        return pickle.PickleBuffer(copy)

    def _pickle_if_unchanging(self, function: Any) -> bytes | None:
        """Pickling a function costs more than all the rest of a call, so the last pickle serves while it is true."""
        footprint: list[Any] = []
        if not _trace(function, footprint):
            return None
        key = id(footprint[0])
        known = self._functions.get(key)
        if known and len(known[0]) == len(footprint) and all(map(operator.is_, known[0], footprint)):
            return known[1]
        code, *buffers = payloads.dump(function)
        if buffers or len(code) >= limits.INLINE_PART_BYTES:
            return None
        if len(self._functions) >= _REMEMBERED_FUNCTIONS:
            self._functions.clear()
        self._functions[key] = footprint, bytes(code)
        return bytes(code)


def _trace(value: Any, footprint: list[Any]) -> bool:
    """List the objects that make up `value`'s pickle. False if one of them could change and stay the same object."""
    kind = type(value)
    if kind is types.FunctionType:
        return _trace_function(value, footprint)
    footprint.append(value)
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is types.ModuleType
    if kind is types.ModuleType:
        by_value = cloudpickle.list_registry_pickle_by_value()
        is_copied = any(f"{value.__name__}.".startswith(f"{name}.") for name in by_value)
        return value.__spec__ is not None and not is_copied
    return bool(value.__flags__ & _IMMUTABLE_TYPE) if kind is type else values.is_atom(value)


def _trace_function(function: types.FunctionType, footprint: list[Any]) -> bool:
    if function.__dict__ or len(footprint) > _LONGEST_FOOTPRINT:
        return False
    body, scope = function.__code__, function.__globals__
    # The code and not the function, so that a lambda that a loop makes afresh each time is known again.
    footprint += body, scope, function.__name__, function.__qualname__, function.__module__, function.__doc__
    for name in _names(body):
        if name in scope:
            footprint.append(name)
            if scope[name] is not function and not _trace(scope[name], footprint):
                return False
    try:
        captured = [cell.cell_contents for cell in function.__closure__] if function.__closure__ else []
    except ValueError:  # a variable that has no value yet
        return False
    captured += function.__defaults__ or ()
    for pair in function.__kwdefaults__.items() if function.__kwdefaults__ else ():
        captured += pair
    return not captured or all(_trace(value, footprint) for value in captured)


@functools.lru_cache(4 * _REMEMBERED_FUNCTIONS)
def _names(body: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pickling.names_in(body)))


def _culprit(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> GrainflowError:
    try:
        pickling.dump_program(Program(function, None, None, None, Definitions()))
    except GrainflowError as refusal:
        return refusal
    call = pickling.name_of(function)
    named: Iterator[tuple[str, Any]] = (
        (f"argument {name!r} of {call} (a {type(value).__qualname__})", value)
        for name, value in (*enumerate(args), *kwargs.items())
    )
    return pickling.first_culprit(named, f"the call of {call}", error)


def run(item: Item) -> Reply:
    """The grain. Every call gets its own copy of the function and of what that captured."""
    began_s = time.perf_counter()
    function, args, kwargs = unpack_call(item, device := current.device())
    result = function(*args, **kwargs)
    if not values.is_atom(result):
        result = _pack_result(result, function, device)
    return time.perf_counter() - began_s, result


def unpack_call(item: Item, device: Any = None) -> tuple[Any, Any, Any]:
    """The function, its arguments and its keywords."""
    code, arguments = item
    function, args, kwargs = (None, arguments, {}) if type(arguments) is tuple else _load(arguments, device)
    return function if code is None else payloads.load([code], device), args, kwargs


def apply(call: tuple[Any, Any, Any]) -> Any:
    return call[0](*call[1], **call[2])


def _load(parts: Any, device: Any) -> Any:
    # Read-only, so that arrays are copied: a call that is tried again must not see what its last try wrote.
    return payloads.load([memoryview(part).toreadonly() for part in parts], device)


def _pack_result(result: Any, function: Any, device: Any) -> list[Any]:
    device.synchronize()  # it may be a download that is still on its way
    try:
        parts = payloads.Dump(result, device=device, snapshot=True).parts
    except Exception as error:
        what = f"the result of {pickling.name_of(function)} (a {type(result).__qualname__})"
        raise pickling.cannot_send(what, error) from None
    device.synchronize()
    return [bytes(part) if len(part) < limits.INLINE_PART_BYTES else pickle.PickleBuffer(part) for part in parts]


def unpack(result: Any, name: str) -> Any:
    if type(result) is not list:
        return result
    try:
        return payloads.load(result)
    except Exception as error:
        raise PickleError(f"the result of {name} cannot be loaded here: {error!r}") from error
