"""How fast workers are beside one another, for a gang, whose own ranks cannot be timed."""

from __future__ import annotations

from statistics import fmean

from grainflow_broker.core.state.model import Worker
from grainflow_broker.core.state.paces import PaceMemory

_EVIDENCE_S = 0.02  # a worker's speed is not taken from less work than this


def relative_speeds(paces: PaceMemory, workers: list[Worker]) -> dict[Worker, float]:
    """Each worker's speed over the fastest one's, in the latest function that was timed on the most of them.

    A worker that it was not timed on is taken to be like those of its model, or else like the rest.
    """
    best: dict[Worker, float] = {}
    for by_name in paces.latest_first():
        if len(by_name) <= len(best):
            continue
        timed = {
            worker: pace.seconds
            for worker in workers
            if (pace := by_name.get(worker.name)) and pace.is_trusted and pace.grains * pace.seconds >= _EVIDENCE_S
        }
        if len(timed) > max(len(best), 1):
            least_s = min(timed.values())
            best = {worker: max(least_s / seconds, 1e-9) for worker, seconds in timed.items()}
        if len(best) == len(workers):
            break
    if not best:
        return {}
    models: dict[str, list[float]] = {}
    for worker, speed in best.items():
        models.setdefault(worker.hardware.model, []).append(speed)
    return {worker: best.get(worker) or fmean(models.get(worker.hardware.model) or best.values()) for worker in workers}
