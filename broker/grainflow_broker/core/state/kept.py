"""The values that workers hold under `gf.keep`, and what it would cost a worker without them to join a job."""

from __future__ import annotations

from grainflow_protocol.wire.messages import JobSpec, KeptValue


class KeptValues:
    """Of one worker."""

    def __init__(self) -> None:
        self.values: list[KeptValue] = []
        self.told_s = 0.0
        self._missed_s = 0.0  # how long the rounds took that it has sat out, since it last loaded anything

    def update(self, values: list[KeptValue], now_s: float) -> None:
        if {value.label for value in values} - {value.label for value in self.values}:
            self._missed_s = 0.0
        self.values, self.told_s = values, now_s

    def sat_out(self, seconds: float) -> None:
        self._missed_s += seconds

    def cold_s(self, wanted: dict[str, float]) -> float:
        """What loading `wanted` counts for. The rounds that it has sat out pay that off, so many short jobs warm it."""
        warm = {value.name for value in self.values}
        return max(sum(load_s for name, load_s in wanted.items() if name not in warm) - self._missed_s, 0.0)


def wanted_by(spec: JobSpec, holders: list[KeptValues]) -> dict[str, float]:
    """By name, how long the kept values that a job is likely to use have taken to load."""
    wanted: dict[str, float] = {}
    for holder in holders:
        for value in holder.values:
            if value.name in spec.keeps or spec.function in value.functions:
                wanted[value.name] = min(value.load_s, wanted.get(value.name, value.load_s))
    return wanted
