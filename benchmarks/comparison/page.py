"""The figures as Markdown, and their place in the page."""

import textwrap
from fractions import Fraction

from .rows import COLUMNS, ROWS, verdict

BEGIN, END = "<!-- compare.py writes from here -->", "<!-- to here -->"
HEADLINES = {
    "coarse first": "Six workers, 3.5 times apart in speed: time over the ideal, in the first round",
    "no-ops": "Empty calls per second",
    "round": "A round of one empty call on each of 2 workers, ms",
    "arrays": "4 MiB arrays out and back on one host, MB/s",
    "start": "From starting Python to a first result, s",
}
HEADLINE_COLUMNS = {"grainflow": "grainflow", "ray": "Ray", "dask": "Dask", "mpi": "MPI", "pool": "`multiprocessing`"}


def cell(row, system, figures):
    """The default and, under it, the best chunk size where there was one to choose."""
    default, best = figures.default(row.figure, system), figures.best(row.figure, system, row.more_is_better)
    lines = [row.show(default.value)] if default else []
    if best and best.chunk:
        lines.append(f"{row.show(best.value)} ({Fraction(best.chunk) if best.chunk < 1 else f'{best.chunk:,}'})")
    elif len(figures.samples(row.figure, system)) > 1:
        lines.append("(best)")
    return "<br>".join(lines) or "?"


def table(figures, rows=ROWS):
    lines = [["Case", *COLUMNS.values(), "Target", "Verdict"], ["---"] * (len(COLUMNS) + 3)]
    for row, above in zip(rows, [None, *rows], strict=False):
        cells = [cell(row, row.columns[name], figures) if name in row.columns else "" for name in COLUMNS]
        is_repeated = above and above.target is row.target
        target = "" if not row.target else "the same" if is_repeated else row.target.text
        lines.append([row.title, *cells, target, verdict(row, figures)])
    return _markdown(lines)


def headlines(figures):
    """The README's few rows, with each system's best figure. The best of a row is bold."""
    lines = [["", *HEADLINE_COLUMNS.values()], ["---"] * (len(HEADLINE_COLUMNS) + 1)]
    for figure, title in HEADLINES.items():
        row = next(row for row in ROWS if row.figure == figure)
        values = {name: choice.value for name, choice in row.best(figures).items() if name in HEADLINE_COLUMNS}
        best = (max if row.more_is_better else min)(values.values(), default=None)
        shown = {name: f"**{row.show(value)}**" if value == best else row.show(value) for name, value in values.items()}
        lines.append([title, *(shown.get(name, "?") for name in HEADLINE_COLUMNS)])
    return _markdown(lines)


def _markdown(lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def provenance(figures):
    dates = sorted(set(figures.dates.values()))
    when = f"on {dates[0]}" if len(dates) == 1 else f"from {dates[0]} to {dates[-1]}"
    counts = [
        max(map(len, samples.values()))
        for row in ROWS
        for system in row.columns.values()
        if (samples := figures.samples(row.figure, system))
    ]
    passes = str(max(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
    packages = ", ".join(filter(None, figures.versions.values()))
    return f"Measured {when} on {figures.machine}, with {packages or 'no peer'}. Passes per figure: {passes}."


def in_full(figures):
    return f"{table(figures)}\n\n{textwrap.fill(provenance(figures), 120)}"


def rewritten(text, figures, content=in_full):
    before, found_begin, rest = text.partition(BEGIN)
    _, found_end, after = rest.partition(END)
    if not (found_begin and found_end):
        raise ValueError(f"the page needs the lines {BEGIN} and {END}")
    return f"{before}{BEGIN}\n\n{content(figures)}\n\n{END}{after}"
