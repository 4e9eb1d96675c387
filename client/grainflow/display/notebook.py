"""A client as Jupyter shows it."""

from __future__ import annotations

from grainflow.calls.status import StatusCall
from grainflow.display.figures import counted, duration, out_of, rate
from grainflow.display.markup import html_table, html_view
from grainflow.engine.connection import Connection
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire.messages import Status

_PATIENCE_S = 2.0  # showing a client must not hang the notebook


def client_view(kind: str, connection: Connection | None) -> str:
    title = f"grainflow.{kind}"
    if connection is None:
        return html_view(title, "(not connected)")
    if connection.is_closed:
        return html_view(title, f"{connection.address} (closed)")
    try:
        call = StatusCall(connection)
        if not call.drive(_PATIENCE_S):
            call.cancel()
            return html_view(title, f"{connection.address} (the broker does not answer)")
    except GrainflowError as error:
        return html_view(title, f"{connection.address} ({error})")
    workers = call.status.workers
    summary = f"{connection.address}, with {counted(len(workers), 'worker')}"
    if not workers:
        summary += f". Start one with: grainflow worker {connection.address}"
    return html_view(title, summary, _workers(call.status), _jobs(call.status))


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
    return html_table(headings, rows, 4) if rows else ""


def _jobs(status: Status) -> str:
    rows = [
        [
            *(job.name, job.id[:8], job.state, str(job.round)),
            *(out_of(job.done, job.total), duration(job.seconds)),
        ]
        for job in status.jobs
    ]
    return html_table(["job", "id", "state", "round", "grains", "open for"], rows, 3) if rows else ""
