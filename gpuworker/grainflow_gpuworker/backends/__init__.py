"""The `cpu` and `cuda` back ends. `base.py` is their interface, and `selection.py` opens one."""

from __future__ import annotations

from typing import Any

from grainflow_protocol.current import device_if_any


# Checkpoints name this function by its module, so it must not move or be renamed.
def load_generator(key: bytes, host_generator: Any, device_states: Any) -> Any:
    """Unpickle a cuda generator. It is outside `cuda`, so that a process without CuPy can load one."""
    device = device_if_any()
    if device is None or device.kind != "cuda":
        return host_generator
    return device.generator(key).resume(host_generator, device_states)
