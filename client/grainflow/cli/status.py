"""`grainflow status`, `grainflow cancel` and `grainflow restart`."""

from __future__ import annotations

import msgspec

from grainflow.calls.status import StatusCall
from grainflow.client import Client
from grainflow.runs import commands as runs
from grainflow.runs.hosts import Hosts, say
from grainflow.session import Session
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire.messages import Status, plain_text

TIMEOUT_S = 5


def fetch(session: Session) -> Status:
    call = StatusCall(session.connection)
    call.drive()
    return call.status


def show(address: str, insecure: bool, *, as_json: bool) -> None:
    session = Session(address, None, TIMEOUT_S, insecure)
    try:
        status = fetch(session)
        listing = Hosts(session.connection).list_runs(status.hosts or [])
    finally:
        session.close()
    for problem in listing.problems:
        say(f"grainflow: {problem}")
    if as_json:
        import json

        lists = {"workers": status.workers, "jobs": status.jobs + status.ended}
        print(json.dumps(msgspec.to_builtins(lists | {"runs": [run for run, _ in listing.every()]}), indent=2))
        return

    from rich.console import Console

    from grainflow.display.status import overview

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 2000  # so that grep sees whole names
    console.print(overview(status, address, console.width))
    for part in runs.overview(listing):
        console.print(part)


def cancel(job: str, address: str, insecure: bool) -> None:
    with Client(address, insecure=insecure, connect_timeout=TIMEOUT_S, env="workers") as client:
        if runs.cancel(Hosts(client._connection), job):
            return
        record = client.cancel(job)
    named = f"{plain_text(record.name)} ({record.id})"
    print(f"{named} had just ended: {record.state}" if record.state in ("done", "failed") else f"Cancelled {named}")


def restart(names: tuple[str, ...], address: str, insecure: bool, *, force: bool, timeout_s: float) -> None:
    with Client(address, insecure=insecure, connect_timeout=TIMEOUT_S, env="workers") as client:
        try:
            workers = client.restart_workers(*names, force=force, timeout=timeout_s)
        except TimeoutError as error:
            raise GrainflowError(str(error)) from None
    print(f"Restarted {', '.join(worker.name for worker in workers)}" if workers else "No worker is connected")
