"""Loads a snapshot of grainflow 0.1.0 that holds instances of a script's class with `__slots__`.

Its workers gave such instances a `__dict__` too, and saved each value twice: from there, and as a slot.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from grainflow_protocol import arrays
from grainflow_protocol.grain import Device
from grainflow_protocol.wire.link import Payload


class _Unpickler(pickle._Unpickler):
    def _build(self: Any) -> None:
        instance, state = self.stack[-2:]
        if not hasattr(instance, "__dict__") and not hasattr(instance, "__setstate__"):
            attributes, slots = state if type(state) is tuple else (state, None)
            self.stack[-1] = None, (attributes or {}) | (slots or {})
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}


def load(payload: Payload, device: Device) -> Any:
    """Like `payloads.load`, and far slower, so call it only once that has failed."""
    token = arrays.landing.set((device, False))
    try:
        return _Unpickler(io.BytesIO(payload[0]), buffers=payload[1:]).load()
    finally:
        arrays.landing.reset(token)
