"""`print(round)`: where the time went. Plain text, so that it reads the same in a terminal, a log and a notebook."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len

from grainflow.display.figures import counted, duration, percent
from grainflow.round import Round, WorkerTimes
from grainflow_protocol.wire.messages import plain_text

_WORTH_MORE_LANES = 0.3  # of the busy time
_EVIDENCE_S = 0.1


def describe(round: Round) -> str:
    times, grains = round.times, sum(round.counts.values())
    title = f"Round {round.number}: {counted(grains, 'grain')} in {duration(round.seconds)}"
    if not times:
        return title

    def cells(spent: Sequence[float]) -> list[str]:
        return [f"{duration(seconds)} {percent(seconds / (round.seconds or 1)):>4}" for seconds in spent]

    rows = [["worker", "grains", *WorkerTimes._fields, "next share"]]
    for name, spent in times.items():
        rows.append(
            [plain_text(name), f"{round.counts.get(name, 0):,}", *cells(spent), percent(round.shares.get(name))]
        )
    if len(times) > 1:
        rows.append(
            ["mean", "", *cells([sum(column) / len(times) for column in zip(*times.values(), strict=True)]), ""]
        )
    return "\n".join([f"{title}, {round.moved:,} moved", *_aligned(rows), *_advice_on_lanes(round)])


def _advice_on_lanes(round: Round) -> list[str]:
    busy_s = sum(part.busy_s for part in round._parts.values())
    overlappable_s = min(sum(part.overlappable_s for part in round._parts.values()), busy_s)
    if overlappable_s < max(_WORTH_MORE_LANES * busy_s, _EVIDENCE_S):
        return []
    return [
        f"The GPUs had no kernel to run for {percent(overlappable_s / busy_s)} of the time, while grains copied or "
        "waited. If the grains are thread-safe, lanes=4 would overlap that."
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers in rows:
        cells = [number.rjust(width) for number, width in zip(numbers, widths[1:], strict=True)]
        lines.append("   ".join([name + " " * (widths[0] - cell_len(name)), *cells]).rstrip())
    return lines
