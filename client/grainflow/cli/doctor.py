"""`grainflow doctor`: checks this host and its way to the broker, and says what to fix."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator

import click
import msgspec

from grainflow.client import Client
from grainflow_protocol import VERSION, settings
from grainflow_protocol.errors import AuthError, ConnectError, GrainflowError
from grainflow_protocol.findings import Finding, Report, Starting, Trial
from grainflow_protocol.records import WorkerRecord
from grainflow_protocol.wire import keys
from grainflow_protocol.wire.dialer import PYTHON, numpy_version
from grainflow_protocol.wire.messages import plain_text

CHECKUP_TIMEOUT_S = 90.0  # a cold driver with many cards takes tens of seconds
BROKER_TIMEOUT_S = 5.0
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red", "skip": None}


def run(address: str | None, device: str, insecure: bool) -> bool:
    """Prints a line per finding. Returns whether nothing failed."""
    click.echo(f"grainflow {VERSION}, Python {PYTHON}, NumPy {numpy_version()}\n")
    verdicts = []
    for findings in (_check_devices(device), _check_cluster(address, insecure)):
        for finding in findings:
            verdicts.append(finding.verdict)
            verdict = click.style(f"{finding.verdict:<4}", fg=_COLOURS[finding.verdict])
            click.echo(f"{verdict}  {finding.check:<7}  {plain_text(finding.text, 2000)}")
    if failures := verdicts.count("FAIL"):
        click.echo(f"\n{failures} to fix.")
    else:
        click.echo("\nNothing failed, but see the warnings." if "warn" in verdicts else "\nNothing to fix.")
    return not failures


def _check_devices(device: str) -> Iterator[Finding]:
    for report in _checkup("devices", [device], {}):
        if isinstance(report, Finding):
            yield report
            continue
        for finding in _checkup("kernel", report.arguments, report.environment):
            assert isinstance(finding, Finding)
            yield msgspec.structs.replace(finding, text=f"{report.device}: {finding.text}")


def _checkup(check: str, arguments: list[str], environment: dict[str, str]) -> Iterator[Finding | Trial]:
    command = [sys.executable, "-P", "-m", "grainflow_gpuworker.host.checkup", *arguments]
    # Files and not pipes, which would have to be read to their end: a process stuck in a driver outlives SIGKILL.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=os.environ | environment
        )
        try:
            status: int | None = child.wait(CHECKUP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()
        output.seek(0)
        errors.seek(0)
        lines, last_words = output.readlines(), errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError):  # printed before the check-up began
            report: Report = msgspec.json.decode(line, type=Report)
            if isinstance(report, Starting):
                check = report.check
            else:
                yield report
    if status != 0:
        yield Finding("FAIL", check, _how_it_ended(status, last_words))


def _how_it_ended(status: int | None, last_words: str) -> str:
    if status is not None and status > 0:
        return f"the check stopped with {last_words or f'status {status}'}. Try a fresh install of grainflow"
    how = f"hung for {CHECKUP_TIMEOUT_S:g} s" if status is None else f"crashed ({signal.strsignal(-status)})"
    return f"the check {how}. See whether nvidia-smi works, and look for Xid errors in dmesg; a reboot often helps"


def _check_cluster(address: str | None, insecure: bool) -> Iterator[Finding]:
    if address is None:
        yield _check_token(is_needed=False)
        yield Finding("skip", "broker", "no address: give one, or set GRAINFLOW_ADDRESS")
        return
    if address.startswith("ssh://"):
        try:
            with Client(address, connect_timeout=BROKER_TIMEOUT_S, env="workers") as client:
                workers = client.workers()
        except GrainflowError as error:
            yield Finding("FAIL", "login", str(error))
        else:
            yield Finding("ok", "login", f"the broker answers at {address}")
            if workers:  # hosts that ssh started have none while no client is there
                yield from _check_workers(address, workers)
        return
    if address.startswith("ipc://"):
        token = Finding("skip", "token", "an ipc:// address needs none")
    elif insecure:
        token = Finding("warn", "token", keys.INSECURE_WARNING)
    else:
        token = _check_token(is_needed=True)
    yield token
    yield (reach := _check_reach(address))
    if "FAIL" in (token.verdict, reach.verdict):
        yield Finding("skip", "login", "needs the token and the broker")
        return
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # `insecure` was reported above
            client = Client(address, insecure=insecure, connect_timeout=BROKER_TIMEOUT_S, env="workers")
        with client:
            workers = client.workers()
    except ConnectError as error:
        yield Finding("FAIL", "login", f"something listens there, but is it a broker's --bind port? ({error})")
    except GrainflowError as error:
        yield Finding("FAIL", "login", str(error))
    else:
        yield Finding("ok", "login", "the broker accepts the token" if token.verdict == "ok" else "the broker answers")
        yield from _check_workers(address, workers)


def _check_token(*, is_needed: bool) -> Finding:
    try:
        return Finding("ok", "token", f"found in {keys.token_and_source()[1]}")
    except AuthError as error:
        is_set = any(map(settings.variable, ("GRAINFLOW_TOKEN", "GRAINFLOW_TOKEN_FILE")))
        if is_needed or is_set or os.path.exists(keys.default_token_file()):
            return Finding("FAIL", "token", str(error))
        return Finding("skip", "token", "none is set, and a cluster on this machine alone needs none")


def _check_reach(address: str) -> Finding:
    try:
        if address.startswith("ipc://"):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(BROKER_TIMEOUT_S)
                connection.connect(address.removeprefix("ipc://"))
        else:
            socket.create_connection(settings.host_and_port(address), BROKER_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        return Finding("FAIL", "broker", f"{address}: {_why_unreachable(address, error)}")
    return Finding("ok", "broker", f"{address} can be reached")


def _why_unreachable(address: str, error: OSError | UnicodeError) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the name is unknown here. Check its spelling, or use the host's IP address"
    if error.errno in (errno.ECONNREFUSED, errno.ENOENT):
        is_local = settings.is_loopback(address) or address.startswith("ipc://")
        return f"nothing listens there. Start `grainflow broker{'' if is_local else ' --bind 0.0.0.0'}` on that host"
    return f"{error.strerror or 'no answer'}. Check that the host is up, and that no firewall closes the port"


def _check_workers(address: str, workers: list[WorkerRecord]) -> Iterator[Finding]:
    if not workers:
        yield Finding("warn", "workers", f"none has joined. Start one with `grainflow worker {address}`")
        return
    fitting = [worker for worker in workers if worker.python == PYTHON and worker.state != "set aside"]
    if fitting:
        yield Finding("ok", "workers", f"{len(fitting)} of {len(workers)} can run jobs from this Python")
    if others := sorted({worker.python for worker in workers} - {PYTHON}):
        text = f"those with Python {', '.join(others)} take no jobs from this Python {PYTHON}. Use one version for all"
        yield Finding("warn", "workers", text)
    if others := sorted({worker.numpy for worker in fitting if _major(worker.numpy) != _major(numpy_version())}):
        text = f"some have NumPy {', '.join(others)}, whose pickles may not suit {numpy_version()}. Use one for all"
        yield Finding("warn", "workers", text)
    for worker in workers:
        if worker.state == "set aside":
            yield Finding("warn", "workers", f"{worker.name} is set aside: {worker.note}")


def _major(version: str) -> str:
    return version.partition(".")[0]
