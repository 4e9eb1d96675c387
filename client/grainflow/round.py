"""What a round gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grainflow_protocol.wire.messages import WorkerTotals


class WorkerTimes(NamedTuple):
    """The seconds of a round on one worker, in four parts."""

    compute: float
    """Running grains, loading their items and pickling their results. Plain CuPy's copies count here."""
    transfer: float
    """In `device.upload` and `device.download`, and idle while batches and results were on the network."""
    setup: float
    """Loading the job, `setup` and `init`."""
    waiting: float
    """The rest: for slower workers, for other jobs, and for the client."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Round:
    """One pass over all the grains of a job."""

    number: int
    """Counted from 0. Failed and cancelled rounds count too."""
    results: Any = field(repr=False)
    """A list in the items' order, or `None` when reducing."""
    value: Any = field(repr=False)
    """The reduction, or `None` when there is none."""
    seconds: float
    """From start to end, at the client."""
    counts: dict[str, int]
    """Worker name to grains done."""
    shares: dict[str, float]
    """Worker name to its planned fraction of the next round's grains."""
    moved: int
    """How many grains changed worker."""
    device_seconds: float = field(repr=False)
    """Time on the devices, summed over lanes. On a GPU it is measured by CUDA events."""
    transfer_seconds: float = field(repr=False)
    """The part of `device_seconds` spent in copies between host and device."""
    queue_seconds: float = field(repr=False)
    """The mean time that a grain's batch waited on its worker."""
    setup_seconds: float = field(repr=False)
    """Time in loading, `setup` and `init`, summed over workers."""
    restored: int = field(repr=False, default=0)
    """Grains whose results came from the checkpoint. They are not in `counts`."""
    swapped_bytes: int = field(repr=False, default=0)
    """Bytes of buffers that were copied out or back in because memory was short."""
    _parts: dict[str, WorkerTotals] = field(repr=False, default_factory=dict)

    @property
    def times(self) -> dict[str, WorkerTimes]:
        """Worker name to its `WorkerTimes`. `print(round)` shows them as a table."""
        names = sorted(self.counts.keys() | self._parts.keys())
        return {name: _split(self._parts.get(name) or WorkerTotals(0.0), self.seconds) for name in names}

    @property
    def batch_sizes(self) -> dict[str, int]:
        """With `vectorize="auto"`, worker name to the number of items per call that it has found to be fastest."""
        return {name: part.best_group for name, part in sorted(self._parts.items()) if part.best_group}

    def __str__(self) -> str:
        from grainflow.display.round import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from grainflow.display.round import round_view

        return round_view(self)


def _split(part: WorkerTotals, seconds: float) -> WorkerTimes:
    # Lanes overlap, so their sums say only in what proportion the wall time went to copies.
    copies_s = part.busy_s * min(part.transfer_s / part.device_s, 1.0) if part.device_s else 0.0
    # Time on the network costs nothing while the worker has other grains to run.
    link_s = max(min(part.link_s, part.last_s - part.first_s - part.busy_s - part.setup_s), 0.0)
    spent = part.busy_s - copies_s, copies_s + link_s, part.setup_s
    scale = min(seconds / sum(spent), 1.0) if sum(spent) else 1.0
    compute, transfer, setup = (scale * each for each in spent)
    return WorkerTimes(compute, transfer, setup, max(seconds - compute - transfer - setup, 0.0))
