"""Carries what a log record holds besides its text: its place in the source, its `extra` fields and its exception."""

from __future__ import annotations

import contextlib
import logging
import pickle
import reprlib
from typing import Any

from grainflow_protocol import current, failures, logs, payloads, values
from grainflow_protocol.wire import limits

_PLACE = ("pathname", "filename", "module", "lineno", "funcName", "created", "msecs")
_ORIGIN = ("thread", "threadName", "process", "processName")
_PART_BYTES = limits.LOG_RECORD_BYTES // 4

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


def pack(record: logging.LogRecord) -> bytes:
    """For a record that has been formatted. A field that is too large, or cannot be pickled, goes as a short `repr`."""
    fields = {name: getattr(record, name) for name in (*_PLACE, *_ORIGIN)}
    extra, room = {}, 2 * _PART_BYTES
    for name, value in logs.extra_fields(record).items():
        extra[name] = (pickled := _pickled(value, room)), _short.repr(value)
        room -= len(pickled)
    error = _packed_error(record)
    # If the exception cannot go, its traceback stays in the record's text.
    message = record.message[: limits.OUTPUT_LINE_CHARACTERS] if error else None
    if error and record.stack_info:
        fields["stack_info"] = record.stack_info[-limits.OUTPUT_LINE_CHARACTERS :]
    packed = pickle.dumps((fields, extra, error, message), 5)
    return packed if len(packed) <= limits.LOG_RECORD_BYTES else pickle.dumps((fields, {}, b"", None), 5)


def _pickled(value: Any, room: int) -> bytes:
    with contextlib.suppress(Exception):
        if values.estimate_bytes(value) <= room:
            stream, *buffers = [pickle.dumps(value, 5)] if values.is_atom(value) else payloads.dump(value)
            if not buffers and len(stream) <= room:
                return bytes(stream)
    return b""


def _packed_error(record: logging.LogRecord) -> bytes:
    if not record.exc_info or record.exc_info[1] is None:
        return b""
    stream, *buffers = failures.pack(record.exc_info[1], current.device())
    return bytes(stream) if not buffers and len(stream) <= _PART_BYTES else b""


def unpack(packed: bytes, worker: str) -> tuple[dict[str, Any], str | None]:
    """The attributes to give the record, and its message alone if they include what else its text had."""
    fields, extra, packed_error, message = pickle.loads(packed)
    for name, (pickled, text) in extra.items():
        try:
            fields[name] = payloads.load([pickled]) if pickled else text
        except Exception:
            fields[name] = text
    if packed_error:
        error = failures.unpack([packed_error], f"grainflow: on worker {worker}")
        fields["exc_info"] = type(error), error, error.__traceback__
    return fields, message
