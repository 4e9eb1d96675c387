"""Packs the settings that the script has made, such as `numpy.seterr`, for a job's spec."""

from __future__ import annotations

import logging
from typing import Any

import msgspec

from grainflow_protocol import payloads
from grainflow_protocol.script import settings, warning_filters

log = logging.getLogger("grainflow")

_last: tuple[dict[str, Any], bytes] = {}, b""


def pack() -> bytes:
    """As they are on the calling thread. Each is pickled apart, so that one that cannot be loaded fails alone."""
    global _last
    values, last = settings.changed(), _last
    if values != last[0]:
        pickles = {name: data for name, value in values.items() if (data := _pickled(name, value))}
        _last = last = values, msgspec.msgpack.encode(pickles)
    return last[1]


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
