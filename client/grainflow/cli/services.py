"""`broker`, `worker` and `token`. Only this file reaches across to the broker and the worker."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from grainflow.cli.flags import (
    ADDRESS_HELP,
    address_argument,
    duration,
    endpoint,
    insecure_option,
    option,
    parse_labels,
    setting_of,
    size,
)
from grainflow_protocol import logs, settings
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys, limits
from grainflow_protocol.wire.sockets import SILENCE_S

log = logging.getLogger("grainflow")


def _http_address(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    from grainflow_broker.monitor.access import parse_address

    try:
        return parse_address(text, setting_of(context, parameter))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def logged(command: Callable[..., None]) -> Any:
    """Gives a service its logging, and the flags for that."""

    @option(
        "--log-level",
        type=click.Choice(logs.LEVELS, case_sensitive=False),
        default="info",
        help="info logs starts, joins, departures and cancels, and debug also each job that ends.",
    )
    @option(
        "--log-format",
        type=click.Choice(logs.FORMATS, case_sensitive=False),
        default="text",
        help="json writes each line as an object.",
    )
    @functools.wraps(command)
    def run(log_level: str, log_format: str, **arguments: Any) -> None:
        logs.configure(log_level, log_format)
        try:
            command(**arguments)
        except GrainflowError as error:
            if log_format != "json":
                raise
            log.error("%s", error)
            sys.exit(1)

    return run


def _start_service(address: str, insecure: bool, *, create_token: bool) -> keys.Keys | None:
    if sys.platform == "win32":
        raise GrainflowError("brokers and workers need Linux; on Windows, use WSL")
    if insecure:
        log.warning(keys.INSECURE_WARNING)
    return keys.keys_for(address, insecure=insecure, create=create_token)


@click.command()
@option(
    "--bind",
    metavar="ADDRESS",
    default=settings.DEFAULT_ADDRESS,
    callback=endpoint,
    help="Where to listen. 0.0.0.0 lets other hosts in, and [::] those on IPv6. Port 0 picks a free one.",
)
@option(
    "--silence",
    metavar="DURATION",
    callback=duration(0.5, 3600),
    default=f"{SILENCE_S:g}s",
    help="How soon a silent peer is dropped, from 0.5s to 1h. Clients and workers adopt it.",
)
@option(
    "--grace",
    metavar="DURATION",
    callback=duration(0),
    default=f"{limits.GRACE_S / 60:g}m",
    help="How long workers keep the state of a client that has gone silent.",
)
@option(
    "--http",
    metavar="[HOST:]PORT",
    callback=_http_address,
    help="Serve the dashboard, /metrics and /healthz, as on 127.0.0.1:7556.",
)
@insecure_option
@logged
def broker(bind: str, silence: float, grace: float, http: tuple[str, int] | None, insecure: bool) -> None:
    """Run the broker, which deals grains to workers.

    It runs until SIGTERM or Ctrl-C. It keeps nothing on disk, and may be restarted while jobs run.
    """
    cluster_keys = _start_service(bind, insecure, create_token=True)
    from grainflow_broker.main import run
    from grainflow_broker.server import Server

    server = Server(bind, cluster_keys, silence, grace)
    serving = None
    if http is not None:
        from grainflow_broker.monitor.site import Site

        serving = Site(*http, lambda: keys.find_token(create=True)).serving(server)
    run(server, on_ready=lambda: log.info("listening on %s", server.address), beside=serving)


@click.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--device", default="auto", help="auto, cpu, cuda, or a list such as cuda:0,cuda:1.")
@option(
    "--procs",
    type=click.IntRange(1, 4096),
    help="Processes per GPU, or in all on the CPU.  [default: one per GPU, or per usable core]",
)
@option(
    "--lanes",
    type=click.IntRange(1, limits.LANES),
    help="Grains that each process runs at once.  [default: 1; for a Grain class on a GPU, 4]",
)
@option("--name", help="Several processes are NAME-0, NAME-1, ...  [default: the host's name]")
@option(
    "--cache",
    metavar="SIZE",
    callback=size(0),
    default=f"{limits.HOST_CACHE_BYTES >> 30}GiB",
    help="Disk space in TMPDIR for broadcast values, modules, files and uploads.",
)
@option(
    "--memory",
    metavar="SIZE",
    callback=size(limits.MIB),
    help="Each process's budget, as in 4GiB.  [default: an equal part of its device]",
)
@option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=parse_labels,
    help="For jobs to ask for, with Needs(labels=...). Repeat it, or put commas between, up to 64.",
)
@option(
    "--lifetime",
    metavar="DURATION",
    callback=duration(1),
    help="Hand over and exit within this time, as in 90m or 1:30:00.",
)
@option(
    "--gang-listen",
    metavar="auto|off|HOST[:PORTS]",
    default="auto",
    help="Where a rank listens for the others, while its gang runs. PORTS is one, or a range such as 7600-7607.",
)
@option(
    "--gang-advertise",
    metavar="HOST[:PORT]",
    help="What other ranks dial, if that differs, as behind NAT. A PORT needs one fixed port in --gang-listen.",
)
@option("--envs-only", is_flag=True, help="Run workers only in clients' environments. The host then needs no CuPy.")
@insecure_option
@logged
def worker(
    address: str,
    device: str,
    procs: int | None,
    lanes: int | None,
    name: str | None,
    cache: int,
    memory: int | None,
    labels: dict[str, str],
    lifetime: float | None,
    gang_listen: str,
    gang_advertise: str | None,
    envs_only: bool,
    insecure: bool,
) -> None:
    """Run a worker process per device, for the broker at ADDRESS.

    The broker need not be up yet. The processes inherit this command's environment and folder, and are restarted if
    they die. The first SIGTERM or Ctrl-C lets running grains finish and hands their state over, but ends a gang. The
    second stops at once.

    Speeds are remembered by name, and a name that is taken becomes NAME~2. GRAINFLOW_SWAP, a size, bounds the host
    memory that each process uses for swapped buffers.
    """
    if address.startswith("ssh://") and sys.platform != "win32":
        from grainflow.ssh.cluster import visit

        route = visit(address, is_detached=True)  # a supervisor kills any child that is not a worker
        os.environ["GRAINFLOW_TOKEN"], address, insecure = route.token, route.endpoint(), False
    cluster_keys = _start_service(address, insecure, create_token=settings.is_loopback(address))
    from grainflow_gpuworker.main import run

    gang = settings.unquoted(gang_listen), settings.unquoted(gang_advertise or "") or None
    run(address, cluster_keys, device, procs, lanes, name, lifetime, memory, cache, labels, *gang, envs_only=envs_only)


@click.command()
@option("--read-only", is_flag=True, help="Print the password for --http instead, which cannot run code.")
def token(read_only: bool) -> None:
    """Print the cluster's token, creating it if there is none.

    Give it to other hosts in GRAINFLOW_TOKEN, or in a file that GRAINFLOW_TOKEN_FILE names. Any one line of 32 or more
    characters serves, in UTF-8, UTF-16 or UTF-32. No flag takes it.
    """
    if read_only:
        from grainflow_broker.monitor.access import read_only_token

        click.echo(read_only_token(keys.find_token()))
    else:
        click.echo(keys.find_token(create=True))
