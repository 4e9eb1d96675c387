"""Pickles the objects that the standard library's decorators and class helpers put in functions and classes."""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import functools
import gc
import operator
import struct
import sys
import typing
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle

from grainflow_protocol.reducers import loaders

# The code that uses these compares them by identity.
_MARKS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}
# For each kind of descriptor, the attributes that hold the arguments of its `__init__`.
_DESCRIPTORS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel", "__doc__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("func",),
}
_MADE_BY_INIT = {"lock", "_method_cache"}
_TYPE_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance", "default")


def reduce(value: Any) -> Any:
    """For an instance of one of `KINDS`, or of a subclass. `NotImplemented` leaves it to cloudpickle."""
    kind = type(value)
    if kind in copyreg.dispatch_table:
        return NotImplemented
    if (reducer := _REDUCERS.get(kind)) is not None:
        return reducer(value)
    base = next((base for base in kind.__mro__ if base in _DESCRIPTORS), None)
    if base is None or kind in (property, classmethod, staticmethod):
        return NotImplemented
    if any({"__reduce__", "__reduce_ex__", "__getstate__"} & vars(each).keys() for each in kind.__mro__[:-1]):
        return NotImplemented
    arguments = tuple(getattr(value, name) for name in _DESCRIPTORS[base])
    made_by_init = _MADE_BY_INIT if base.__module__ == "functools" else ()
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in made_by_init}
    return loaders.make_descriptor, (kind, base, arguments), state or None


def _reduce_mark(mark: Any) -> Any:
    return (getattr, (dataclasses, _MARKS[id(mark)])) if id(mark) in _MARKS else NotImplemented


def _reduce_context_manager(manager: Any) -> Any:
    """One that decorates a function is never entered, so it can be made again."""
    return (type(manager), (manager.func, manager.args, manager.kwds)) if hasattr(manager, "args") else NotImplemented


def _reduce_partial_method(method: Any) -> Any:
    return functools.partialmethod, (method.func,), vars(method)  # from Python 3.14, its `__new__` needs the function


def _reduce_sort_key(key: Any) -> Any:
    compare, *wrapped = (each for each in gc.get_referents(key) if each is not type(key))  # no attribute has `compare`
    return (operator.call, (functools.cmp_to_key(compare), *wrapped)) if wrapped else (functools.cmp_to_key, (compare,))


def _is_importable(value: Any) -> bool:
    found = cloudpickle._lookup_module_and_qualname(value, value.__name__)
    return found is not None and not cloudpickle._is_registered_pickle_by_value(found[0])


def _reduce_named_type(value: Any) -> Any:
    if _is_importable(value):
        return NotImplemented
    more = (value.__supertype__,) if type(value) is typing.NewType else getattr(value, "__constraints__", ())
    unset = (None, False, getattr(typing, "NoDefault", None))
    options = {name: getattr(value, f"__{name}__", None) for name in _TYPE_OPTIONS}
    given = {name: option for name, option in options.items() if not any(option is each for each in unset)}
    type_id = cloudpickle._get_or_create_tracker_id(value)
    return loaders.make_named_type, (type(value), (value.__name__, *more), given, value.__module__, type_id)


def _reduce_type_alias(alias: Any) -> Any:
    if _is_importable(alias):
        return NotImplemented
    if alias.__type_params__:
        kind: Any = type(alias)
        return functools.partial(kind, type_params=alias.__type_params__), (alias.__name__, alias.__value__)
    scope = {"__name__": alias.__module__}
    arguments, state = (alias.__name__, scope), (scope, alias.__value__)
    return loaders.make_type_alias, arguments, state, None, None, loaders.fill_type_alias


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    **{type(getattr(dataclasses, name)): _reduce_mark for name in _MARKS.values()},
    contextlib._GeneratorContextManager: _reduce_context_manager,
    contextlib._AsyncGeneratorContextManager: _reduce_context_manager,
    type(functools.cmp_to_key(operator.sub)): _reduce_sort_key,
    functools.partialmethod: _reduce_partial_method,
    struct.Struct: lambda compiled: (struct.Struct, (compiled.format,)),
    typing.NewType: _reduce_named_type,
    typing.ParamSpec: _reduce_named_type,
    typing.TypeVarTuple: _reduce_named_type,
}
if sys.version_info >= (3, 12):
    _REDUCERS |= {typing.TypeAliasType: _reduce_type_alias, typing.TypeVar: _reduce_named_type}

KINDS = frozenset(_REDUCERS) | frozenset(_DESCRIPTORS)
