"""What journals of grainflow 0.1.0 need, now that some values are pickled in another form."""

from __future__ import annotations

import io
import pickle
from typing import Any

from grainflow_protocol import arrays, payloads
from grainflow_protocol.grain import Device
from grainflow_protocol.reducers import script_classes, standard, tables
from grainflow_protocol.wire.link import Payload


class Dump(payloads.Dump):
    """Gives the bytes that 0.1.0 gave. Its journals know a broadcast value by their digest."""

    _reduce_class = staticmethod(script_classes.reduce_plainly)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_new = kind.__module__ in tables.MODULES or not standard.KINDS.isdisjoint(kind.__mro__)
        return NotImplemented if is_new else super().reducer_override(value)


class _Unpickler(pickle._Unpickler):
    def _build(self: Any) -> None:
        instance, state = self.stack[-2:]
        if not hasattr(instance, "__dict__") and not hasattr(instance, "__setstate__"):
            attributes, slots = state if type(state) is tuple else (state, None)
            self.stack[-1] = None, (attributes or {}) | (slots or {})
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: _build}


def load(payload: Payload, device: Device) -> Any:
    """Load a snapshot whose instances with `__slots__` had a `__dict__` too, and so saved each value twice.

    It is far slower than `payloads.load`, so call it only once that has failed.
    """
    token = arrays.landing.set((device, False))
    try:
        return _Unpickler(io.BytesIO(payload[0]), buffers=payload[1:]).load()
    finally:
        arrays.landing.reset(token)
