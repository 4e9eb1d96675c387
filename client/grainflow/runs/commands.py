"""What the commands about runs print, and their exit statuses."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from grainflow.display.figures import counted, duration
from grainflow.runs.hosts import Hosts, Listing, say
from grainflow.session import Session
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import runs

if TYPE_CHECKING:
    from rich.console import RenderableType

_CONNECT_S = 10
_FOLLOW_S = 0.2
_CANCEL_S = 30.0
_ENDED_SHOWN = 10


@contextlib.contextmanager
def connected(address: str, insecure: bool) -> Iterator[Hosts]:
    with contextlib.closing(Session(address, None, _CONNECT_S, insecure, 600)) as session:
        try:
            yield Hosts(session.connection)
        except BrokenPipeError:
            raise  # as from `| head`; click ends quietly
        except OSError as error:
            raise GrainflowError(str(error)) from None


def summary(run: runs.RunRecord) -> str:
    status = "" if run.exit_status is None else f", exit status {run.exit_status}"
    return f"Run {run.id} on {run.host}: {run.state}{status}" + (f" ({run.note})" if run.note else "")


def logs(hosts: Hosts, wanted: str, *, follow: bool) -> int:
    """Print a run's output, and return the exit status that the command should have."""
    run, host = hosts.find(wanted)
    offset = 0
    while True:
        answer, (data,) = hosts.ask(host, runs.ReadLog(run.id, offset), run=run.id)
        run = answer.runs[0]
        if answer.offset > offset:
            say(f"grainflow: {answer.offset - offset:,} bytes of older output were dropped")
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        offset = answer.offset + len(data)
        if run.state != runs.RUNNING:
            if not data:
                break
        elif len(data) < 65536:  # it has caught up with the script
            if not follow:
                break
            time.sleep(_FOLLOW_S)
    say(summary(run))
    return 0 if run.state in (runs.RUNNING, runs.DONE) else run.exit_status or 1


def fetch(hosts: Hosts, wanted: str, to: str | None) -> None:
    from grainflow.runs.fetch import fetch

    run, host = hosts.find(wanted)
    target = Path(to or f"run-{run.id}").expanduser()
    run, files, missed = fetch(hosts, host, run.id, target)
    if files and not to and not (ignore := target / ".gitignore").exists():
        ignore.write_text("*\n")  # keeps the folder out of git, and of later snapshots
    size = sum(file.size for file in files)
    print(f"Fetched {counted(len(files), 'file')} ({counted(size, 'byte')}) into {target}" if files else "No files")
    print(summary(run))
    if missed:
        names = ", ".join(map(repr, missed[:10]))
        raise GrainflowError(f"{counted(len(missed), 'file')} kept changing, or could not be read: {names}")


def cancel(hosts: Hosts, wanted: str) -> bool:
    """Returns whether it names a run. A job of that name comes first."""
    status = hosts.status()
    if any(wanted in (job.name, job.id, job.id[:8]) for job in status.jobs):
        return False
    if not (listing := hosts.list_runs(status.hosts or [])).matching(wanted):
        for problem in listing.problems:
            say(f"grainflow: {problem}")
        return False
    run, host = hosts.find(wanted)
    if run.state != runs.RUNNING:
        raise GrainflowError(f"the run {wanted!r} has already ended ({run.state})")
    until_s = time.monotonic() + _CANCEL_S
    while (run := hosts.ask(host, runs.Cancel(run.id), run=run.id)[0].runs[0]).state == runs.RUNNING:
        if time.monotonic() > until_s:
            raise GrainflowError(f"run {run.id} was told to stop, and is still running after {_CANCEL_S:g} s")
        time.sleep(0.05)
    print(f"Cancelled {run.name} ({run.id})" if run.state == runs.CANCELLED else summary(run))
    return True


def overview(listing: Listing) -> list[RenderableType]:
    """The part of `status` that shows runs. It is empty if there are none."""
    from grainflow.display.tables import table

    every = [run for run, _ in listing.every()]
    shown = every[: sum(run.state == runs.RUNNING for run in every) + _ENDED_SHOWN]
    rows = [
        [
            *(run.id, run.command, run.host, run.state),
            "" if run.exit_status is None else str(run.exit_status),
            duration(run.seconds),
            "" if run.ended_seconds_ago is None else f"{duration(run.ended_seconds_ago)} ago",
        ]
        for run in shown
    ]
    parts: list[RenderableType] = []
    if rows:
        parts += ["", table(["run", "command", "host", "state", "exit", "total", "ended"], rows, 4)]
    return parts + [f"and {len(every) - len(shown):,} more runs, which --json lists"] * (every != shown)
