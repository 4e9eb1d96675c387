"""HTML for Jupyter. Every cell goes through `as_html`, since names come from users."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from grainflow.calls.status import StatusCall
from grainflow.display.figures import counted, duration, out_of, percent, rate
from grainflow.display.markup import Html, as_html
from grainflow.engine.connection import Connection
from grainflow.round import Round, WorkerTimes
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire.messages import Status

_PATIENCE_S = 2.0  # showing a client must not hang the notebook
_MOST_ROWS = 100
_COLOURS = "#2a78c2", "#e08a1e", "#8a5fc2", "#b8b8b8"  # in the order of `WorkerTimes`


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        sides = ["left"] * text_columns + ["right"] * len(headings)
        joined = "".join(
            f'<{tag} style="text-align:{side};padding:0.3em 0.5em">{as_html(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=False)
        )
        return f"<tr>{joined}</tr>"

    body = "".join(row("td", cells) for cells in rows[:_MOST_ROWS])
    rest = f"<p>and {len(rows) - _MOST_ROWS:,} more</p>" if len(rows) > _MOST_ROWS else ""
    return f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>{rest}"


def _view(title: str, summary: str, *parts: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b> {as_html(summary)}</p>{"".join(parts)}</div>'


def client_view(kind: str, connection: Connection | None) -> str:
    title = f"grainflow.{kind}"
    if connection is None:
        return _view(title, "(not connected)")
    if connection.is_closed:
        return _view(title, f"{connection.address} (closed)")
    try:
        call = StatusCall(connection)
        if not call.drive(_PATIENCE_S):
            call.cancel()
            return _view(title, f"{connection.address} (the broker does not answer)")
    except GrainflowError as error:
        return _view(title, f"{connection.address} ({error})")
    workers = call.status.workers
    summary = f"{connection.address}, with {counted(len(workers), 'worker')}"
    if not workers:
        summary += f". Start one with: grainflow worker {connection.address}"
    return _view(title, summary, _workers(call.status), _jobs(call.status))


def _workers(status: Status) -> str:
    rows = [
        [
            *(worker.name, worker.host, worker.device, f"{worker.state}: {worker.note}".removesuffix(": ")),
            *(f"{worker.memory / 2**30:.1f} GiB", str(worker.lanes), f"{worker.grains:,}"),
            rate(worker.grains_per_second),
        ]
        for worker in status.workers
    ]
    headings = ["worker", "host", "device", "state", "memory", "lanes", "grains", "grains/s"]
    return _table(headings, rows, 4) if rows else ""


def _jobs(status: Status) -> str:
    rows = [
        [
            *(job.name, job.id[:8], job.state, str(job.round)),
            *(out_of(job.done, job.total), duration(job.seconds)),
        ]
        for job in status.jobs
    ]
    return _table(["job", "id", "state", "round", "grains", "open for"], rows, 3) if rows else ""


def round_view(round: Round) -> str:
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
        for kind, colour in zip(WorkerTimes._fields, _COLOURS, strict=True)
    ]
    table = _table(["worker", "time", "grains", *kinds, "next share"], rows, 2) if rows else ""
    return _view(f"Round {round.number}:", summary, table)


def _bar(spent: WorkerTimes) -> Html:
    pieces = "".join(
        f'<span style="display:inline-block;height:0.8em;width:{12 * seconds / (sum(spent) or 1):.3f}em;'
        f'background:{colour}"></span>'
        for seconds, colour in zip(spent, _COLOURS, strict=True)
    )
    return Html(f'<span style="white-space:nowrap">{pieces}</span>')
