"""The tables of `status` and `top`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from rich import box
from rich.cells import cell_len
from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from grainflow.display.figures import duration, out_of, percent, rate
from grainflow_protocol.records import JobRecord, KeptRecord, WorkerRecord
from grainflow_protocol.wire.messages import Status, plain_text

R = TypeVar("R", WorkerRecord, JobRecord)

_GAP = 2
_NARROWEST_NAME = 16
_ENDED_SHOWN = 10
_STYLES = {"busy": "green", "running": "green", "failed": "red", "set aside": "red", "idle": "", "done": ""}


class _Column(NamedTuple, Generic[R]):
    heading: str
    cell: Callable[[R], str]
    is_number: bool = True
    spare: int = 0  # in a narrow terminal the highest goes first, and 0 never does


def _memory(worker: WorkerRecord) -> str:
    if worker.memory_used is None or worker.memory_total is None:
        return ""
    return f"{worker.memory_used / 2**30:.1f}/{worker.memory_total / 2**30:.1f} GiB"


def _power(worker: WorkerRecord) -> str:
    if worker.power is None:
        return ""
    return f"{worker.power:.0f}{f'/{worker.power_limit:.0f}' if worker.power_limit else ''} W"


_WORKER: list[_Column[WorkerRecord]] = [
    _Column("worker", lambda w: w.name, False),
    _Column("host", lambda w: w.host, False, 2),
    _Column("device", lambda w: w.device if w.form in ("", "card") else f"{w.device} ({w.form})", False, 1),
    _Column("state", lambda w: w.state, False),
    _Column("share", lambda w: percent(w.share)),
    _Column("grains/s", lambda w: rate(w.grains_per_second)),
    _Column("busy", lambda w: percent(w.busy_fraction)),
    _Column("busy time", lambda w: duration(w.busy_seconds), spare=3),
    _Column("grains", lambda w: f"{w.grains:,}", spare=4),
]
_LABELS: _Column[WorkerRecord] = _Column(
    "labels", lambda w: ",".join(f"{key}={value}" for key, value in w.labels.items()), False, 3
)
_GANG: _Column[WorkerRecord] = _Column("gang", lambda w: "" if w.rank is None else f"rank {w.rank} of {w.gang}", False)
_GPU: list[_Column[WorkerRecord]] = [
    _Column("util", lambda w: "" if w.utilization is None else f"{w.utilization}%"),
    _Column("memory", _memory),
    _Column("temp", lambda w: "" if w.temperature is None else f"{w.temperature} C"),
    _Column("power", _power),
    _Column("throttling", lambda w: "" if w.throttling is None else ", ".join(w.throttling) or "no", False),
]
_JOB: list[_Column[JobRecord]] = [
    _Column("job", lambda job: job.name, False),
    _Column("id", lambda job: job.id[:8], False),
    _Column("state", lambda job: job.state, False),
    _Column("round", lambda job: str(job.round), spare=1),
    _Column("grains", lambda job: out_of(job.done, job.total) + " ranks" * job.is_gang),
    _Column("done", lambda job: f"{100 * job.done // job.total}%" if job.total else "", spare=5),
    _Column("errors", lambda job: f"{job.failed:,}" if job.failed else "", spare=4),
    _Column("left", lambda job: duration(job.seconds_left)),
    _Column("total", lambda job: duration(job.seconds), spare=2),
    _Column("ended", lambda job: "" if (ago := job.ended_seconds_ago) is None else f"{duration(ago)} ago", spare=3),
]


def overview(status: Status, address: str, width: int, height: int | None = None) -> RenderableType:
    """With a `height`, rows are left out so that both workers and jobs are in sight."""
    workers, jobs = status.workers, status.jobs + status.ended[:_ENDED_SHOWN]
    notes = [f"{w.name} is set aside: {w.note}" for w in workers if w.note]
    notes += [f"{job.name} is waiting: {job.note}" for job in status.jobs if job.note]
    details = [f"{w.name} reports: {w.report}" for w in workers if w.report]
    details += [f"{w.name} keeps: {', '.join(map(_kept, w.kept))}" for w in workers if w.kept]
    has_gpus = any(worker.kind != "cpu" for worker in workers)
    columns = _WORKER + [_GANG] * any(w.gang for w in workers) + [_LABELS] * any(w.labels for w in workers)
    is_split = has_gpus and sum(_widths(columns + _GPU, workers)) - _GAP > width
    job_rows = worker_rows = None
    if height is not None:
        notes = notes[:2]
        rows, tables = height - 7 - len(notes) - 3 * is_split, 1 + is_split
        job_rows = max(min(len(jobs), max(rows - tables * len(workers), rows // 3)), 1)
        worker_rows = max((rows - job_rows) // tables, 1)
        details = details[: max(rows - job_rows - tables * min(worker_rows, len(workers)), 0)]

    parts: list[RenderableType] = []
    if not workers and status.hosts:
        names = ", ".join(sorted(plain_text(host.name) for host in status.hosts))
        parts.append(Text(f"No workers now. These hosts start them for each client: {names}"))
    elif not workers:
        parts.append(Text(f"No workers. Start one with: grainflow worker {address}"))
    else:
        parts.append(_table(columns + _GPU * (has_gpus and not is_split), workers[:worker_rows], width))
    if is_split and (gpus := [worker for worker in workers[:worker_rows] if worker.kind != "cpu"]):
        parts += ["", _table(_WORKER[:1] + _GPU, gpus, width)]
    parts += _more(workers[worker_rows:] if worker_rows else [], "workers")
    parts += ["", _table(_JOB, jobs[:job_rows], width) if jobs else "No jobs."]
    parts += _more(status.jobs[job_rows:] if job_rows else [], "jobs")
    parts += [Text(plain_text(note, 2000), "yellow", no_wrap=height is not None) for note in notes]
    parts += [Text(plain_text(line, 2000), no_wrap=height is not None, overflow="ellipsis") for line in details]
    return Group(*parts)


def _kept(value: KeptRecord) -> str:
    return value.name if value.seconds_left is None else f"{value.name} for {duration(value.seconds_left)} more"


def _more(hidden: Sequence[object], what: str) -> list[Text]:
    return [Text(f"and {len(hidden):,} more {what}", "dim")] if hidden else []


def _widths(columns: list[_Column[R]], records: list[R]) -> list[int]:
    texts = ([column.heading] + [plain_text(column.cell(record)) for record in records] for column in columns)
    return [_GAP + max(map(cell_len, cells)) for cells in texts]


def _table(columns: list[_Column[R]], records: list[R], width: int) -> Table:
    """Numbers are never cut or folded. What does not fit costs long names their ends, and then whole columns."""
    full = dict(zip(columns, _widths(columns, records), strict=True))
    least = {column: size if column.is_number else min(size, _NARROWEST_NAME + _GAP) for column, size in full.items()}
    while sum(least.values()) - _GAP > width and (last := max(least, key=lambda column: column.spare)).spare:
        del least[last]
    room = width + _GAP - sum(least.values())
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for column, size in least.items():
        extra = max(min(full[column] - size, room), 0)
        room -= extra
        justify: JustifyMethod = "right" if column.is_number else "left"
        table.add_column(column.heading, justify=justify, max_width=size + extra - _GAP, no_wrap=True)
    for record in records:
        cells = [Text(text := plain_text(column.cell(record)), _style(column.heading, text)) for column in least]
        has_ended = isinstance(record, JobRecord) and record.ended_seconds_ago is not None
        table.add_row(*cells, style="dim" if has_ended else "")
    return table


def _style(heading: str, text: str) -> str:
    if heading == "state":
        return _STYLES.get(text, "yellow")
    return "red" if heading == "throttling" and text != "no" else ""
