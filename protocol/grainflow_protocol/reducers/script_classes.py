"""Pickles a class by value, with what cloudpickle leaves out: slots, the qualified name, and enums' members."""

from __future__ import annotations

import abc
import contextlib
import enum
import sys
import typing
from typing import Any

from cloudpickle import cloudpickle

from grainflow_protocol.reducers import loaders

# No module has these under their own names, and cloudpickle has a way to refer to each.
BUILT_IN = frozenset({type(None), type(Ellipsis), type(NotImplemented), *cloudpickle._BUILTIN_TYPE_NAMES})

_PLAIN_METACLASSES = (type, abc.ABCMeta)
_PLAIN_BASES: tuple[Any, ...] = (object, typing.Generic)
_ENUM_TABLES = {"_generate_next_value_", "_member_names_", "_member_map_", "_member_type_", "_value2member_map_"}
_MEMBER_FIELDS = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}


def reduce_class(cls: type) -> tuple[Any, tuple[Any, ...], Any, Any]:
    """The function that makes the empty class and its arguments, and the function that fills it and its state."""
    if isinstance(cls, enum.EnumType) and _is_plain_enum(cls):  # cloudpickle's form is a tenth of the size
        return reduce_plainly(cls)
    metaclass, name, bases, body, class_id, extra = cloudpickle._class_getnewargs(cls)
    state = cloudpickle._class_getstate(cls)
    body["__qualname__"] = cls.__qualname__
    if sys.version_info >= (3, 14) and cls.__annotate__ is not None:
        with contextlib.suppress(Exception):  # they may mention names that only a type checker imports
            state[0]["__annotations__"] = cls.__annotate__(1)
    if isinstance(cls, enum.EnumType):
        return _reduce_enum(cls, (metaclass, name, bases, body, class_id), state)
    if typing.is_typeddict(cls):
        # Its metaclass has put `dict` in place of its bases, and refuses that as one.
        bases = tuple(base for base in bases if typing.get_origin(base) is typing.Generic)
    elif typing.NamedTuple not in bases and _has_slots(cls):
        body["__slots__"] = vars(cls)["__slots__"]
    details = metaclass, name, bases, body, class_id, extra
    hooked = [base for base in cls.__mro__[1:] if "__init_subclass__" in vars(base) and base not in _PLAIN_BASES]
    if not hooked and metaclass in _PLAIN_METACLASSES:
        return cloudpickle._make_skeleton_class, details, cloudpickle._class_setstate, state
    own = [base for base in hooked if not cloudpickle._should_pickle_by_reference(base)]
    return loaders.make_class, (own, *details), cloudpickle._class_setstate, state


def reduce_plainly(cls: type) -> tuple[Any, tuple[Any, ...], Any, Any]:
    """Like `reduce_class`, with only what cloudpickle itself sends."""
    make, arguments, state, _, _, fill = cloudpickle._dynamic_class_reduce(cls)
    return make, arguments, fill, state


def _has_slots(cls: type) -> bool:
    """A class that plain cloudpickle has loaded lists its slots, but keeps their values in a `__dict__`."""
    members = vars(cls)
    return "__slots__" in members and ("__dict__" not in members or "__dict__" in members["__slots__"])


def _is_plain_enum(cls: Any) -> bool:
    """Whether its members are no more than their names and values."""
    if cls._member_type_ not in (object, int, str) or cls._new_member_ is not cls._member_type_.__new__:
        return False
    has_aliases = len(cls.__members__) != len(cls)
    return not has_aliases and all(_MEMBER_FIELDS.issuperset(vars(member)) for member in cls)


def _reduce_enum(cls: Any, details: tuple[Any, ...], state: Any) -> tuple[Any, tuple[Any, ...], Any, Any]:
    members = cls.__members__  # unlike a loop over the class, this has the aliases and the flags of several bits
    for name in (*_ENUM_TABLES, *members):
        state[0].pop(name, None)
    values = {name: (member._value_, _mixed_in(member)) for name, member in members.items()}
    attributes = {
        name: {key: value for key, value in vars(member).items() if key not in _MEMBER_FIELDS}
        for name, member in members.items()
    }
    return loaders.make_enum, (*details, values), loaders.fill_enum, (state, attributes)


def _mixed_in(member: Any) -> Any:
    """The arguments from which the enum's other base, such as `int`, makes this member."""
    base = member._member_type_
    if base.__new__ is object.__new__:
        return ()
    if hasattr(base, "__getnewargs__"):
        return base.__getnewargs__(member)
    return (member._value_,) if base.__reduce__ is object.__reduce__ else base.__reduce__(member)[1]
