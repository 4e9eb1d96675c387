"""Carries an exception from a worker to the client with its type, traceback, causes and notes.

Many exceptions cannot be pickled whole, so each is taken apart, and a part that fails is replaced by its `repr`.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from grainflow_protocol import payloads, values
from grainflow_protocol.errors import RemoteError
from grainflow_protocol.grain import Device
from grainflow_protocol.wire.link import Buffer, Payload

_MOST_FRAMES = 200  # of a longer traceback, only the outermost and the innermost frames are kept
_TEXT_CHARACTERS = 2000

_set = BaseException.__setattr__  # a frozen dataclass refuses plain assignment

_Frame = tuple[str, str, str, int]  # module, file, function, line


class _Piece(NamedTuple):
    parts: list[bytes]  # empty if the value needs no pickling, or cannot be pickled
    stand_in: Any


class _Record(NamedTuple):
    """One exception. It refers to others by their place in the list of records."""

    summary: str
    kind: _Piece
    whole: _Piece | None  # the whole exception, if its class defines how to pickle it
    args: list[_Piece]
    attributes: dict[str, _Piece]
    notes: list[str]
    frames: list[_Frame]
    cause: int | None
    context: int | None
    hides_context: bool
    group: tuple[str, list[int]] | None


def add_note(error: BaseException, note: str, *, before_last: bool = False) -> None:
    """Add a note to any exception, even a frozen one. An object that is raised again does not get the note twice."""
    if note not in (notes := _notes(error)):
        notes.insert(len(notes) - before_last, note)
        _set(error, "__notes__", notes)


def _notes(error: BaseException) -> list[str]:
    notes = vars(error).get("__notes__", [])
    return [_text(str, note) for note in (notes if isinstance(notes, list | tuple) else [notes])]


def _text(convert: Callable[[Any], str], value: Any) -> str:
    try:
        return convert(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def pack(error: BaseException, device: Device) -> list[Buffer]:
    errors, places = [error], {id(error): 0}

    def place(other: BaseException) -> int:
        if id(other) not in places:
            places[id(other)] = len(errors)
            errors.append(other)
        return places[id(other)]

    return payloads.dump([_record(each, device, place) for each in errors])  # the list grows as it is read


def summary(error: BaseException) -> str:
    """The exception's type and message, as a traceback ends."""
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}: {_text(str, error)}".removesuffix(": ")


def _record(error: BaseException, device: Device, place: Callable[[BaseException], int]) -> _Record:
    kind = type(error)
    group = (error.message, list(map(place, error.exceptions))) if isinstance(error, BaseExceptionGroup) else None
    pickles_itself = group is None and any(
        {"__reduce__", "__reduce_ex__"} & vars(base).keys() for base in kind.__mro__ if base.__module__ != "builtins"
    )
    return _Record(
        summary=summary(error),
        kind=_piece(kind, device),
        whole=_piece(error, device) if pickles_itself else None,
        args=[] if group else [_piece(value, device) for value in error.args],
        attributes={name: _piece(value, device) for name, value in _attributes(error)},
        notes=_notes(error),
        frames=_frames(error.__traceback__),
        cause=None if error.__cause__ is None else place(error.__cause__),
        context=None if error.__context__ is None else place(error.__context__),
        hides_context=error.__suppress_context__,
        group=group,
    )


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Yield the exception's `__dict__`, its slots, and the fields of a built-in exception, such as `errno`."""
    yield from ((name, value) for name, value in vars(error).items() if name != "__notes__")
    for base in type(error).__mro__:
        if base in (BaseException, BaseExceptionGroup):
            continue
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and (base, name) != (AttributeError, "obj"):
                with contextlib.suppress(AttributeError):
                    # An unset built-in field reads as None. Setting it to None would make it show in the message.
                    if (value := member.__get__(error)) is not None or base.__module__ != "builtins":
                        yield name, value


def _piece(value: Any, device: Device) -> _Piece:
    if type(value) is not tuple and values.is_atom(value):
        return _Piece([], value)
    stand_in = _text(repr, value)[:_TEXT_CHARACTERS]
    try:
        parts = payloads.Dump(value, device=device).parts
        device.synchronize()
    except Exception:
        return _Piece([], stand_in)
    return _Piece(list(map(bytes, parts)), stand_in)


def _frames(traceback: types.TracebackType | None) -> list[_Frame]:
    frames: list[_Frame] = []
    while traceback is not None:
        code, module = traceback.tb_frame.f_code, str(traceback.tb_frame.f_globals.get("__name__"))
        # The worker's own outer frames are skipped, so that the traceback starts at the user's code.
        if (
            frames
            or traceback.tb_next is None
            or not module.startswith(("grainflow_gpuworker.", "grainflow_protocol.grain"))
        ):
            frames.append((module, code.co_filename, code.co_name, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    del frames[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    return frames


def unpack(payload: Payload, note: str) -> BaseException:
    records: list[_Record] = payloads.load(payload)
    built: dict[int, BaseException] = {}

    def build(at: int) -> BaseException:
        if at not in built:
            built[at] = _rebuild(records[at], build)
        return built[at]

    for at, record in enumerate(records):
        error = build(at)
        _set(error, "__traceback__", _traceback(record.frames))
        _set(error, "__cause__", None if record.cause is None else build(record.cause))
        _set(error, "__context__", None if record.context is None else build(record.context))
        _set(error, "__suppress_context__", record.hides_context)
        if record.notes:
            _set(error, "__notes__", record.notes + [note for note in _notes(error) if note not in record.notes])
    add_note(error := built[0], note)
    if isinstance(error, SystemExit) and _means_success(error.code):
        # Python prints a code that is text, and exits with 1. Otherwise the script would seem to have finished.
        error.code = f"{note}: sys.exit({'' if error.code is None else error.code}) was called"
    return error


def _means_success(code: object) -> bool:
    return code is None or (isinstance(code, int) and code % 256 == 0)


def _rebuild(record: _Record, build: Callable[[int], BaseException]) -> BaseException:
    if record.whole is not None and isinstance(whole := _value(record.whole), BaseException):
        return whole
    # The class's own __new__ and __init__ are bypassed, because their arguments are unknown.
    kind = _value(record.kind)
    try:
        group, base = record.group, kind
        args = (group[0], list(map(build, group[1]))) if group else tuple(map(_value, record.args))
        while not isinstance(base.__new__, types.BuiltinFunctionType):
            base = base.__base__
        error: BaseException = base.__new__(kind, *args)
        _set(error, "args", args)
    except Exception:
        error = RemoteError(record.summary)
        error.add_note("It cannot be loaded here as its own type.")
        return error
    for name, piece in record.attributes.items():
        with contextlib.suppress(Exception):
            _set(error, name, _value(piece))
    return error


def _value(piece: _Piece) -> Any:
    if piece.parts:
        with contextlib.suppress(Exception):
            return payloads.load(piece.parts)
    return piece.stand_in


def _traceback(frames: list[_Frame]) -> types.TracebackType | None:
    from tblib import Traceback

    chain = None
    for module, file, function, line in reversed(frames):
        code = {"co_filename": file, "co_name": function}
        frame = {"f_globals": {"__name__": module}, "f_locals": {}, "f_code": code, "f_lineno": line}
        outer = Traceback.from_dict({"tb_frame": frame, "tb_lineno": line, "tb_next": None})
        outer.tb_next, chain = chain, outer
    return None if chain is None else chain.as_traceback()
