"""A slot under supervision."""

from __future__ import annotations

from grainflow_gpuworker.host.process import WorkerProcess
from grainflow_gpuworker.host.slots import Slot


class SupervisedSlot:
    """A slot, with the process that currently fills it and the history that decides its restarts."""

    def __init__(self, slot: Slot, name: str) -> None:
        self.slot = slot
        self.name = name
        self.process: WorkerProcess | None = None
        self.start_at_s = 0.0
        self.deaths = 0  # how often its process has died in quick succession
        self.has_started = False
        self.has_worked = False
        self.is_leaving = False
        self.start_error = ""

    def retire(self) -> None:
        """Have the slot removed, once its worker has finished its running grains and moved its state away."""
        self.is_leaving = True
        if self.process is not None:
            self.process.drain()
