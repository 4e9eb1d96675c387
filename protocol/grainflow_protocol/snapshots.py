"""A snapshot of consecutive grains. It is one part, so that the client can keep it without unpickling."""

from __future__ import annotations

import pickle
from typing import Any

from grainflow_protocol import payloads
from grainflow_protocol.grain import Device
from grainflow_protocol.wire.link import Buffer


def pack(grains: list[Any], device: Device) -> bytes:
    parts = payloads.Dump((device.kind, grains), payloads.Access.AS_THEY_ARE, device=device).parts
    device.synchronize()
    return pickle.dumps([pickle.PickleBuffer(part) for part in parts], 5)


def unpack(part: Buffer, device: Device) -> tuple[str, list[Any]]:
    """The kind of device that they were on, and the grains. Their arrays share nothing with `part`."""
    kind, grains = payloads.load(pickle.loads(part), device)
    device.synchronize()
    return kind, grains
