"""Packs the settings that the script has made, such as `numpy.seterr`, for a job's spec."""

from __future__ import annotations

import functools
import logging
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import msgspec

from grainflow_protocol import payloads
from grainflow_protocol.script import settings, warning_filters

log = logging.getLogger("grainflow")

# NumPy puts a new value in one of these context variables at each change, and they are much quicker to read.
_ERRORS = "numpy._core.umath", "_extobj_contextvar"
_CONTEXT_VARIABLES = {
    "numpy.seterr": _ERRORS,
    "numpy.seterrcall": _ERRORS,
    "numpy.set_printoptions": ("numpy._core.printoptions", "format_options"),
}

_probes: tuple[int, list[Callable[[], Any]]] = 0, []  # with how many modules there were when they were chosen
_last: tuple[list[Any], bytes] = [], b""  # what they last returned, and the settings then


def pack() -> bytes:
    """As they are on the calling thread. Every job calls this, so it only looks for a change if it can."""
    global _probes, _last
    if _probes[0] != (count := len(sys.modules)):
        _probes = count, [_probe(each) for each in settings.ALL if each.module in sys.modules]
    try:
        found = list(map(operator.call, _probes[1]))
    except Exception:  # a library is still being imported, or its version lacks a setting
        _probes = count, [each.read for each in settings.ALL]
        found = [probe() for probe in _probes[1]]
    if found != (last := _last)[0]:
        # Each is pickled apart, so that one that cannot be loaded fails alone.
        pickles = {name: data for name, value in settings.changed().items() if (data := _pickled(name, value))}
        _last = last = found, msgspec.msgpack.encode(pickles)
    return last[1]


def _probe(setting: settings.Setting) -> Callable[[], Any]:
    """A quick function whose result changes when the setting does."""
    module, name = _CONTEXT_VARIABLES.get(setting.name, ("", ""))
    if isinstance(variable := getattr(sys.modules.get(module), name, None), ContextVar):
        return variable.get
    return functools.partial(setting.get, sys.modules[setting.module])


def differ(one: bytes, other: bytes, *, but_for_filters: bool) -> bool:
    """Compare two results of `pack`."""
    if one == other or not but_for_filters:
        return one != other
    ignored = {settings.WARNING_FILTERS.name: None}
    return bool(msgspec.msgpack.decode(one) | ignored != msgspec.msgpack.decode(other) | ignored)


def _pickled(name: str, value: Any) -> list[bytes]:
    try:
        portable = warning_filters.portable(value) if name == settings.WARNING_FILTERS.name else value
        return list(map(bytes, payloads.dump(portable)))
    except Exception as error:
        log.warning("grainflow: what the script set with %s does not hold in grains: %s", name, error)
        return []
