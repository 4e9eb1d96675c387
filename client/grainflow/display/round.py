"""Where a round's time went: as plain text for `print(round)`, and as HTML for Jupyter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from rich.cells import cell_len

from grainflow.display.figures import counted, duration, percent
from grainflow.display.markup import Html, html_table, html_view
from grainflow_protocol.wire.messages import WorkerTotals, plain_text

_WORTH_MORE_LANES = 0.3  # of the busy time
_EVIDENCE_S = 0.1
_SPENT = "compute", "transfer", "setup", "waiting"  # the fields of `WorkerTimes`
_COLOURS = "#2a78c2", "#e08a1e", "#8a5fc2", "#b8b8b8"


class _Round(Protocol):
    """What is shown of a `Round`, whose module imports this one."""

    @property
    def number(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def moved(self) -> int: ...
    @property
    def counts(self) -> Mapping[str, int]: ...
    @property
    def shares(self) -> Mapping[str, float]: ...
    @property
    def times(self) -> Mapping[str, Sequence[float]]: ...
    @property
    def batch_sizes(self) -> Mapping[str, int]: ...
    @property
    def _parts(self) -> Mapping[str, WorkerTotals]: ...


def describe(round: _Round) -> str:
    times, grains = round.times, sum(round.counts.values())
    title = f"Round {round.number}: {counted(grains, 'grain')} in {duration(round.seconds)}"
    if not times:
        return title

    def cells(spent: Sequence[float]) -> list[str]:
        return [f"{duration(seconds)} {percent(seconds / (round.seconds or 1)):>4}" for seconds in spent]

    rows = [["worker", "grains", *_SPENT, "next share"]]
    for name, spent in times.items():
        rows.append(
            [plain_text(name), f"{round.counts.get(name, 0):,}", *cells(spent), percent(round.shares.get(name))]
        )
    if len(times) > 1:
        rows.append(
            ["mean", "", *cells([sum(column) / len(times) for column in zip(*times.values(), strict=True)]), ""]
        )
    return "\n".join(
        [f"{title}, {round.moved:,} moved", *_aligned(rows), *_batch_sizes(round), *_advice_on_lanes(round)]
    )


def _batch_sizes(round: _Round) -> list[str]:
    sizes = [f"{plain_text(name)} {size:,}" for name, size in round.batch_sizes.items()]
    return [f"Items per call: {', '.join(sizes)}"] if sizes else []


def _advice_on_lanes(round: _Round) -> list[str]:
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


def round_view(round: _Round) -> str:
    summary = f"{counted(sum(round.counts.values()), 'grain')} in {duration(round.seconds)}, {round.moved:,} moved"
    rows = [
        [
            *(name, _bar(spent), f"{round.counts.get(name, 0):,}"),
            *(*map(duration, spent), percent(round.shares.get(name))),
        ]
        for name, spent in round.times.items()
    ]
    kinds = [
        Html(f'<span style="color:{colour}">&#9632;</span> {kind}')
        for kind, colour in zip(_SPENT, _COLOURS, strict=True)
    ]
    table = html_table(["worker", "time", "grains", *kinds, "next share"], rows, 2) if rows else ""
    return html_view(f"Round {round.number}:", ". ".join([summary, *_batch_sizes(round)]), table)


def _bar(spent: Sequence[float]) -> Html:
    pieces = "".join(
        f'<span style="display:inline-block;height:0.8em;width:{12 * seconds / (sum(spent) or 1):.3f}em;'
        f'background:{colour}"></span>'
        for seconds, colour in zip(spent, _COLOURS, strict=True)
    )
    return Html(f'<span style="white-space:nowrap">{pieces}</span>')
