"""Pickling what the user gave, with errors that name the culprit."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

from grainflow_protocol import broadcast, payloads
from grainflow_protocol.errors import GrainflowError, LimitExceeded, PickleError
from grainflow_protocol.program import Program, WithoutItem
from grainflow_protocol.wire.link import Buffer


def cannot_send(what: str, error: Exception) -> GrainflowError:
    kind = LimitExceeded if isinstance(error, LimitExceeded) else PickleError
    failure = kind(f"{what} cannot be {'sent' if kind is LimitExceeded else 'pickled'}: {error}")
    failure.__cause__ = error
    return failure


def first_culprit(candidates: Iterable[tuple[str, Any]], whole: str, error: Exception) -> GrainflowError:
    for what, value in candidates:
        if (own_error := _refusal(value)) is not None:
            return cannot_send(what, own_error)
    return cannot_send(whole, error)


def dump_program(program: Program) -> list[Buffer]:
    try:
        return payloads.Dump(program, payloads.Access.READ_ONLY, snapshot=True, definitions=program.definitions).parts
    except Exception as error:
        parts = {"the function": program.function, "setup": program.setup, "reduce": program.reduce}
        for role, code in parts.items():
            if (own_error := _refusal(code)) is not None:
                raise cannot_send(*_trace(f"{role} {name_of(code)}", code, own_error, {id(code)})) from own_error
        raise cannot_send("the function", error) from error


def make_broadcast(value: Any) -> broadcast.Broadcast[Any]:
    try:
        return broadcast.make(value)
    except Exception as error:
        raise cannot_send(f"the value to broadcast (a {type(value).__qualname__})", error) from error


def _refusal(value: Any) -> Exception | None:
    try:
        payloads.dump(value)
    except Exception as error:
        return error
    return None


def _trace(owner: str, code: Any, error: Exception, seen: set[int]) -> tuple[str, Exception]:
    """Follow what `code` drags along, down to the thing that cannot be pickled."""
    for name, value in captured(code):
        if id(value) not in seen and (own_error := _refusal(value)) is not None:
            seen.add(id(value))
            kind = "" if isinstance(value, types.FunctionType | type) else f" (a {type(value).__qualname__})"
            return _trace(f"{owner} uses {name!r}{kind}, which", value, own_error, seen)
    return owner, error


def captured(code: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(code, types.FunctionType):
        yield from ((name, code.__globals__[name]) for name in names_in(code.__code__) if name in code.__globals__)
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
    elif isinstance(code, types.MethodType):
        yield "self", code.__self__
    elif isinstance(code, functools.partial):
        yield from code.keywords.items()
        yield from ((f"argument {number}", value) for number, value in enumerate(code.args))
        yield from captured(code.func)
    elif not any("__reduce__" in vars(base) for base in type(code).__mro__[:-1]):  # else it has warned
        inside = getattr(code, "__dict__", {})
        yield from ((name, value) for name, value in inside.items() if name not in ("__dict__", "__weakref__"))


def names_in(body: types.CodeType) -> Iterator[str]:
    yield from body.co_names
    for constant in body.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _unwrapped(code: Any) -> Any:
    code = code.function if isinstance(code, WithoutItem) else code
    while isinstance(code, functools.partial | types.MethodType):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def name_of(code: Any) -> str:
    code = _unwrapped(code)
    return str(getattr(code, "__name__", type(code).__name__))


def digest(code: Any) -> str:
    """The same for the same code, whatever values it has captured. The broker remembers speeds under it.

    Flows keep it in an attribute that checkpoints fingerprint, so its value must not change.
    """
    code = _unwrapped(code)
    if not hasattr(code, "__qualname__"):
        code = type(code)
    parts = [f"{getattr(code, '__module__', '')}.{code.__qualname__}".encode(errors="replace")]
    for function in vars(code).values() if isinstance(code, type) else [code]:
        if isinstance(body := getattr(function, "__code__", None), types.CodeType):
            parts += (body.co_code, " ".join(body.co_names).encode())
    return hashlib.blake2b(b"\0".join(parts), digest_size=12).hexdigest()
