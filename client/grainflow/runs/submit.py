"""`grainflow submit`: finds the run to resume or else a host, sends the snapshot, and starts the script."""

from __future__ import annotations

import hashlib
import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec

from grainflow.runs import snapshot
from grainflow.runs.hosts import Hosts, Listing, say
from grainflow.shipping.environment import chosen_env
from grainflow.shipping.variables import Variables
from grainflow_protocol.environments.reading import has_inline_metadata
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import limits, runs
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.messages import Host


class Submission(NamedTuple):
    """The command's arguments and flags."""

    script: str
    arguments: tuple[str, ...]
    env: str | None
    folder: str | None
    host: str | None
    variables: tuple[str, ...]
    resume: str | None
    fresh: bool
    keep: float


def submit(hosts: Hosts, address: str, wanted: Submission) -> runs.RunRecord:
    script = Path(os.path.abspath(wanted.script))
    folder = Path(os.path.abspath(wanted.folder or script.parent))
    if not script.is_file():
        raise GrainflowError(f"there is no script {wanted.script!r}: give the path of a Python file")
    if not script.is_relative_to(folder):
        raise GrainflowError(f"{wanted.script} is not inside --folder {wanted.folder}")
    name, variables = script.relative_to(folder).as_posix(), _variables(wanted.variables)
    environment = _environment(wanted, address)
    command = [os.fsencode(each) for each in (name, *wanted.arguments)]
    with tempfile.TemporaryFile() as packed:
        snapshot.pack(folder, name, packed)
        packed.seek(0)
        # It is the same submission if it comes from the same place, or from a copy of the folder elsewhere.
        sources = os.fsencode(folder), hashlib.file_digest(packed, "sha256").digest()
        marks = [hashlib.sha256(msgspec.msgpack.encode([source, command])).hexdigest() for source in sources]
        listing = hosts.list_runs(hosts.settled(), marks)
        for problem in listing.problems:
            say(f"grainflow: {problem}")
        earlier, host = _to_resume(hosts, listing, wanted) or (None, _choose_host(listing, wanted.host))
        id, upload = earlier.id if earlier else os.urandom(4).hex(), new_id()
        packed.seek(0)
        while piece := packed.read(limits.RUN_PIECE_BYTES):
            hosts.ask(host, runs.Put(upload, packed.tell() - len(piece)), [piece])
    answer, _ = hosts.ask(host, runs.Start(id, upload, host.name, command, marks, wanted.keep, variables, environment))
    how = f"Resuming {name} ({earlier.state}; --fresh starts anew)" if earlier else f"Running {name}"
    say(f"{how} on {host.name}. To watch it: grainflow logs -f {id}")
    return answer.runs[0]


def _environment(wanted: Submission, address: str) -> bytes:
    default = "mine" if address.startswith("ssh://") else "workers"
    try:
        spec = chosen_env(wanted.env, wanted.script if has_inline_metadata(wanted.script) else default)
    except ValueError as error:
        raise GrainflowError(str(error)) from None
    return b"" if spec is None else spec.encode()


def _variables(names: tuple[str, ...]) -> dict[str, bytes | None]:
    if any("=" in name for name in names):
        raise GrainflowError("--variable takes only a name, since others can read a command line: export the value")
    try:
        values = Variables(names).current()
    except ValueError as error:
        raise GrainflowError(str(error)) from None
    if unset := [name for name, value in values.items() if value is None]:
        raise GrainflowError(f"--variable {unset[0]} is not set here")
    return values


def _to_resume(hosts: Hosts, listing: Listing, wanted: Submission) -> tuple[runs.RunRecord, Host] | None:
    if wanted.resume:
        run, host = hosts.find(wanted.resume)
        if run.state == runs.RUNNING:
            raise GrainflowError(f"run {run.id} is still running")
        if wanted.host not in (None, host.name, host.hostname):
            raise GrainflowError(f"run {run.id} has its files on {host.name}, so it cannot resume on {wanted.host}")
        return run, host
    matches = {id for answer in listing.answers.values() for id in answer.matches}
    for run, host in listing.every():
        if wanted.fresh or run.id not in matches or wanted.host not in (None, host.name, host.hostname):
            continue
        if run.state != runs.RUNNING:
            return None if run.state == runs.DONE else (run, host)
        say(f"grainflow: the same command is still running as {run.id}")
    return None


def _choose_host(listing: Listing, wanted: str | None) -> Host:
    if not listing.answers:
        raise GrainflowError("no host can take a run: start `grainflow worker` on one, with this version of grainflow")
    if not (fitting := [host for host in listing.answers if wanted in (None, host.name, host.hostname)]):
        names = ", ".join(sorted(host.name for host in listing.answers))
        raise GrainflowError(f"no host has the name {wanted!r}. Connected: {names}")

    def drawbacks(host: Host) -> tuple[bool, bool, int, float]:
        answer = listing.answers[host]
        running = sum(run.state == runs.RUNNING and run.host == host.name for run in answer.runs)
        # This machine may be the laptop that is about to be closed.
        return answer.has_lifetime, host.hostname == socket.gethostname(), running, -host.connected_s

    return min(fitting, key=drawbacks)
