"""Reads the GPUs' gauges through NVML, on a thread of its own: a call to a sick driver may never return."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from grainflow_gpuworker.host.nvml import ask, session
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.wire.messages import Reading, Readings

_INTERVAL_S = 1.0
_RETRY_S = 10.0

# The bits of NVML's clock event reasons that mean throttling. The others mean idleness, or clocks set on purpose.
_THROTTLES = {"power": 0x4, "thermal": 0x20 | 0x40, "power brake": 0x80, "hardware": 0x8, "sync boost": 0x10}


class Gauges:
    def __init__(self) -> None:
        self._uuids: frozenset[str] = frozenset()
        self._fresh: list[Readings] = []

    def watch(self, uuid: str) -> None:
        """Add a GPU to read. The first one starts the thread, so a host with no GPU has none and loads no library."""
        is_first, self._uuids = not self._uuids, self._uuids | {uuid}
        if is_first:
            threading.Thread(target=self._run, name="grainflow-nvml", daemon=True).start()

    def take(self) -> Readings | None:
        """Return the latest readings, or `None` if they have already been taken."""
        return self._fresh.pop() if self._fresh else None

    def _run(self) -> None:
        while True:
            with contextlib.suppress(DeviceError), session() as nvml:
                while nvml is not None:
                    self._fresh[:] = [Readings({uuid: _read(nvml, uuid) for uuid in self._uuids})]
                    time.sleep(_INTERVAL_S)
            time.sleep(_RETRY_S)


def _read(nvml: Any, uuid: str) -> Reading:
    if (device := ask(nvml, nvml.nvmlDeviceGetHandleByUUID, uuid)) is None:
        return Reading()
    # A MIG slice has memory of its own, and shares its card's heat and power.
    card = device
    if ask(nvml, nvml.nvmlDeviceIsMigDeviceHandle, device):
        card = ask(nvml, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, device) or device
    load = ask(nvml, nvml.nvmlDeviceGetUtilizationRates, device)
    # Version 2 is tried first: version 1 counts the driver's reserve as used, and nvidia-smi does not.
    memory = ask(nvml, nvml.nvmlDeviceGetMemoryInfo, device, nvml.nvmlMemory_v2)
    memory = memory or ask(nvml, nvml.nvmlDeviceGetMemoryInfo, device)
    if memory and not memory.used <= memory.total < 1 << 63:  # "not available" comes as the largest number
        memory = None
    power_mw = ask(nvml, nvml.nvmlDeviceGetPowerUsage, card)
    limit_mw = ask(nvml, nvml.nvmlDeviceGetEnforcedPowerLimit, card)
    reasons = _ask_any(nvml, ("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"), card)
    return Reading(
        utilization=load.gpu if load and load.gpu <= 100 else None,
        memory_used=memory.used if memory else None,
        memory_total=memory.total if memory else None,
        temperature=_ask_any(nvml, ("TemperatureV", "Temperature"), card, nvml.NVML_TEMPERATURE_GPU),
        power=None if power_mw is None else power_mw / 1000,
        power_limit=None if limit_mw is None else limit_mw / 1000,
        throttling=None if reasons is None else tuple(name for name, bits in _THROTTLES.items() if reasons & bits),
    )


def _ask_any(nvml: Any, names: tuple[str, ...], *args: Any) -> Any:
    """Try each name of a query. NVML renames calls: an old driver or binding lacks the new, a new one the old."""
    for name in names:
        query = getattr(nvml, f"nvmlDeviceGet{name}", None)
        if query is not None and (answer := ask(nvml, query, *args)) is not None:
            return answer
    return None
