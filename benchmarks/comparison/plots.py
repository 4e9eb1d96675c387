"""The two pictures of the comparison."""

import math
from statistics import median

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullLocator

from .rows import COLUMNS, PEERS, ROWS
from .systems import SYSTEMS

OURS, TUNED, DEFAULT = "#d95f02", "#44617b", "#c3ced8"
PANELS = {
    "coarse": "Unequal workers, 2 to 7 ms: % over the ideal",
    "fine": "Unequal workers, 0.2 to 0.7 ms: % over the ideal",
    "no-ops": "No-ops a second",
    "small grains": "Smallest grain for 90% efficiency, µs",
    "round": "A round of no-ops on 2 workers, ms",
    "arrays": "4 MiB arrays on one host, MB/s",
    "start": "Start to first result, s",
    "memory": "Idle memory, MB",
    "ep": "NAS EP class W, s",
}
BALANCE = "coarse", "fine"
OUTLIER = 5  # times the median of a panel


def _row(figure):
    return next(row for row in ROWS if row.figure == figure)


def _excess(ratio):
    return 100 * (ratio - 1)


def _bars(axes, row, figures):
    """The axis fits the best figures. A figure that is far worse runs off it, and has its number."""
    length = _excess if row.figure in BALANCE else float
    show = (lambda value: f"{_excess(value):,.1f}") if row.figure in BALANCE else row.show
    best = row.best(figures)
    lengths = [length(choice.value) for choice in best.values() if math.isfinite(choice.value)] or [1]
    edge = 1.3 * max(each for each in lengths if row.more_is_better or each <= OUTLIER * abs(median(lengths)))
    for place, name in enumerate(COLUMNS):
        if name not in best:
            continue
        default = figures.default(row.figure, row.columns[name])
        bars = [(place, 0.6, best[name].value, OURS if name == "grainflow" else TUNED if best[name].chunk else DEFAULT)]
        if best[name].chunk and default:
            bars = [(place - 0.21, 0.42, default.value, DEFAULT), (place + 0.21, 0.42, best[name].value, TUNED)]
        for middle, height, value, colour in bars:
            end, is_cut = min(length(value), edge), length(value) > edge
            axes.barh(middle, end, height, color=colour)
            text = f"{show(value)} → " if is_cut else f" {show(value)}"
            ink = "white" if is_cut and colour == TUNED else "black"
            axes.text(end, middle, text, fontsize=8, color=ink, va="center", ha="right" if is_cut else "left")
    axes.set_yticks(range(len(COLUMNS)), COLUMNS.values())
    axes.set(xlim=(0, edge), ylim=(len(COLUMNS) - 0.5, -0.5), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(f"{PANELS[row.figure]}\n{'more' if row.more_is_better else 'less'} is better", loc="left", size=9.5)


def comparison(figures, path):
    picture = Figure(figsize=(12, 9), layout="constrained")
    for axes, figure in zip(picture.subplots(3, 3).flat, PANELS, strict=True):
        _bars(axes, _row(figure), figures)
    keys = {OURS: "grainflow, at its defaults", DEFAULT: "a peer's default", TUNED: "its best chunk size"}
    handles = [Patch(color=colour, label=label) for colour, label in keys.items()]
    picture.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    picture.savefig(path, dpi=100)


def chunk_sizes(figures, path):
    picture = Figure(figsize=(11, 4), layout="constrained")
    for axes, figure in zip(picture.subplots(1, 2), BALANCE, strict=True):
        for name, colour in zip(PEERS, ("C0", "C2", "C4", "C7", "C9", "C5"), strict=True):
            samples = figures.samples(figure, name)
            if None in samples and not SYSTEMS[name].chunks_by_itself:
                samples[1] = samples[None]
            chunks = sorted(filter(None, samples))
            excesses = [_excess(median(samples[chunk])) for chunk in chunks]
            axes.plot(chunks, excesses, "o-", color=colour, label=COLUMNS[name], markersize=4)
        if ours := figures.default(figure, "grainflow"):
            axes.axhline(_excess(ours.value), color=OURS, linewidth=2.5, label="grainflow, at its defaults")
        axes.update_datalim([(1, 10)])  # a logarithmic axis needs a point, even before any peer has run
        axes.set(xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(NullLocator())
        axes.set_xlabel("grains in a chunk")
        axes.set_title(PANELS[figure], loc="left", size=10)
        axes.grid(axis="y", alpha=0.25)
    picture.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=7, frameon=False)
    picture.savefig(path, dpi=100)
