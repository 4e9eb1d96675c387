"""The functions that rebuild what the other modules of this package have taken apart.

They are pickled by value, and use nothing of grainflow, so a peer of any version can load what this one sends.
A checkpoint's fingerprint includes the code of those that make descriptors and aliases, so do not change these.
"""

from __future__ import annotations

import types
from typing import Any

from cloudpickle import cloudpickle


def make_class(hooked_bases: list[type], *details: Any) -> Any:
    """Make an empty class whose metaclass or bases react to each new class. `details` are cloudpickle's arguments."""
    # Making a second copy of a known class would put that copy in the user's registries.
    if (known := cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(details[4])) is not None:
        return known
    try:
        return cloudpickle._make_skeleton_class(*details)
    except Exception:
        # A hook misses the class's keywords or body. What it set on the class arrives with the other attributes.
        hooks = {base: vars(base)["__init_subclass__"] for base in hooked_bases if "__init_subclass__" in vars(base)}
        try:
            for base in hooks:
                del base.__init_subclass__
            return cloudpickle._make_skeleton_class(*details)
        finally:
            for base, hook in hooks.items():
                base.__init_subclass__ = hook  # type: ignore[method-assign]


def make_enum(
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    names: dict[str, str],
    class_id: str,
    members: dict[str, tuple[Any, tuple[Any, ...]]],
) -> Any:
    """Each member is given as its value, and the arguments for the type that the enum mixes in.

    The enum's own `__new__` and `__init__` are not called, since their arguments are no longer known.
    """
    if (known := cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)) is not None:
        return known
    remaining = iter(members.values())

    def new_member(cls: Any, *_: Any) -> Any:
        value, arguments = next(remaining)
        member = cls._member_type_.__new__(cls, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    def fill(body: dict[str, Any]) -> None:
        body.update(names, __new__=new_member, __init__=lambda *_: None)
        body.update(dict.fromkeys(members, 0))

    made: Any = types.new_class(name, bases, {"metaclass": metaclass}, fill)
    del made.__new_member__, made.__init__
    return cloudpickle._lookup_class_or_track(class_id, made)


def fill_enum(cls: Any, state: tuple[Any, dict[str, dict[str, Any]]]) -> None:
    cloudpickle._class_setstate(cls, state[0])
    for name, attributes in state[1].items():
        vars(cls[name]).update(attributes)


def make_descriptor(kind: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    """The subclass's own `__init__` is not called, since its arguments are not known."""
    descriptor = base.__new__(kind)
    base.__init__(descriptor, *arguments)
    return descriptor


def make_named_type(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], module: str, type_id: str) -> Any:
    made = kind(*arguments, **options)
    made.__module__ = module
    return cloudpickle._lookup_class_or_track(type_id, made)


def make_type_alias(name: str, scope: dict[str, Any]) -> Any:
    """The alias reads `scope["its value"]` on first use. Only the statement can make one that mentions itself."""
    exec(f"type {name} = globals()['its value']", scope)
    return scope[name]


def fill_type_alias(alias: Any, state: tuple[dict[str, Any], Any]) -> None:
    state[0]["its value"] = state[1]
