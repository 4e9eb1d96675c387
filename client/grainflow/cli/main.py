"""The commands and their flags. Only this file reaches across to the broker and the worker."""

from __future__ import annotations

import functools
import io
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import click

from grainflow_protocol import VERSION, logs, needs, settings
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys, limits
from grainflow_protocol.wire.sockets import SILENCE_S

log = logging.getLogger("grainflow")


def option(flag: str, *names: str, **details: Any) -> Callable[[Any], Any]:
    """Every flag can also be set by a variable."""
    variable = "GRAINFLOW_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **details)


def _setting(context: click.Context, parameter: click.Parameter) -> str:
    """The variable, flag or argument that gave the value, for an error to name."""
    if context.get_parameter_source(parameter.name or "") is click.core.ParameterSource.ENVIRONMENT:
        return str(parameter.envvar)
    return parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name


def _endpoint(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    setting = _setting(context, parameter)
    try:
        return None if text is None else settings.parse_address(text, setting, binding=parameter.name == "bind")
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _http_address(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    from grainflow_broker.monitor.access import parse_address

    try:
        return parse_address(text, _setting(context, parameter))
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _duration(least_s: float, most_s: float = math.inf) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        setting = _setting(context, parameter)
        try:
            seconds = None if text is None else settings.parse_duration(text, setting)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if seconds is not None and not least_s <= seconds <= most_s:
            bound = f"at least {least_s:g}" if seconds < least_s else f"at most {most_s:g}"
            raise click.UsageError(f"{setting} {text!r} must be {bound} s")
        return seconds

    return parse


def _size(least: int) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
        setting = _setting(context, parameter)
        try:
            size = None if text is None else settings.parse_size(text, setting)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if size is not None and size < least:
            raise click.UsageError(f"{setting} {text!r} must be at least {least >> 20}MiB: give a unit, as in 4GiB")
        return size

    return parse


def _labels(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    try:
        return needs.parse_labels(texts)
    except ValueError as error:
        raise click.UsageError(f"{_setting(context, parameter)}: {error}") from None


def address_argument(default: str | None = settings.DEFAULT_ADDRESS) -> Callable[[Any], Any]:
    return click.argument("address", envvar="GRAINFLOW_ADDRESS", default=default, required=False, callback=_endpoint)


ADDRESS_HELP = "ADDRESS is host, host:port or [IPv6]:port, and can also be set by GRAINFLOW_ADDRESS."

insecure_option = option("--insecure", is_flag=True, help="No token and no encryption.")


def logged(command: Callable[..., None]) -> Any:
    """Gives a service its logging, and the flags for that."""

    @option("--log-level", type=click.Choice(logs.LEVELS, case_sensitive=False), default="info", help="What to log.")
    @option("--log-format", type=click.Choice(logs.FORMATS, case_sensitive=False), default="text", help="Of each line.")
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


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the encoding of a pipe
        return super().main(*args, **kwargs)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except GrainflowError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="grainflow")
def main() -> None:
    """Spread a Python job over GPUs of unequal speed, so that all finish together."""


def _start_service(address: str, insecure: bool, *, create_token: bool) -> keys.Keys | None:
    if sys.platform == "win32":
        raise GrainflowError("brokers and workers need Linux; on Windows, use WSL")
    if insecure:
        log.warning(keys.INSECURE_WARNING)
    return keys.keys_for(address, insecure=insecure, create=create_token)


@main.command()
@option(
    "--bind",
    default=settings.DEFAULT_ADDRESS,
    callback=_endpoint,
    help="Where to listen. 0.0.0.0 lets other hosts in.",
)
@option(
    "--silence",
    metavar="DURATION",
    callback=_duration(0.5, 3600),
    default=f"{SILENCE_S:g}s",
    help="How soon a silent peer is dropped.",
)
@option(
    "--grace",
    metavar="DURATION",
    callback=_duration(0),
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
    """Run the broker, which deals grains to workers."""
    cluster_keys = _start_service(bind, insecure, create_token=True)
    from grainflow_broker.main import run
    from grainflow_broker.server import Server

    server = Server(bind, cluster_keys, silence, grace)
    serving = None
    if http is not None:
        from grainflow_broker.monitor.site import Site

        serving = Site(*http, lambda: keys.find_token(create=True)).serving(server)
    run(server, on_ready=lambda: log.info("listening on %s", server.address), beside=serving)


@main.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--device", default="auto", help="auto, cpu, cuda, or a list such as cuda:0,cuda:1.")
@option("--procs", type=click.IntRange(1, 4096), help="Processes per GPU, or in all on the CPU.")
@option("--lanes", type=click.IntRange(1, limits.LANES), help="Threads per process, each with a CUDA stream.")
@option("--name", help="Several processes are NAME-0, NAME-1, ...  [default: the host's name]")
@option(
    "--cache",
    metavar="SIZE",
    callback=_size(0),
    default=f"{limits.HOST_CACHE_BYTES >> 30}GiB",
    help="Disk space in TMPDIR for broadcast values, modules and uploads.",
)
@option(
    "--memory",
    metavar="SIZE",
    callback=_size(limits.MIB),
    help="Each process's budget, as in 4GiB.  [default: an equal part of its device]",
)
@option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_labels,
    help="For jobs to ask for, with Needs(labels=...). Repeat it, or put commas between.",
)
@option(
    "--lifetime",
    metavar="DURATION",
    callback=_duration(1),
    help="Hand over and exit within this time, as in 90m or 1:30:00.",
)
@option(
    "--gang-listen",
    metavar="auto|off|HOST[:PORTS]",
    default="auto",
    help="Where a rank listens for the others, while its gang runs. PORTS is one, or a range such as 7600-7607.",
)
@option("--gang-advertise", metavar="HOST[:PORT]", help="What other ranks dial, if that differs, as behind NAT.")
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
    insecure: bool,
) -> None:
    """Run a process per device for the broker at ADDRESS, which need not be up yet."""
    cluster_keys = _start_service(address, insecure, create_token=settings.is_loopback(address))
    from grainflow_gpuworker.main import run

    gang = settings.unquoted(gang_listen), settings.unquoted(gang_advertise or "") or None
    run(address, cluster_keys, device, procs, lanes, name, lifetime, memory, cache, labels, *gang)


@main.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--json", "as_json", is_flag=True, help="Print JSON, with the lists workers and jobs.")
@insecure_option
def status(address: str, as_json: bool, insecure: bool) -> None:
    """Show the workers and jobs of the broker at ADDRESS."""
    from grainflow.cli.status import show

    show(address, insecure, as_json=as_json)


@main.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--interval", metavar="DURATION", callback=_duration(0.1, 3600), default="1s", help="Between updates.")
@insecure_option
def top(address: str, interval: float, insecure: bool) -> None:
    """Watch the workers and jobs of the broker at ADDRESS, until q or Ctrl-C."""
    from grainflow.cli.top import run

    run(address, insecure, interval)


@main.command(epilog=ADDRESS_HELP)
@click.argument("job")
@address_argument()
@insecure_option
def cancel(job: str, address: str, insecure: bool) -> None:
    """Cancel JOB, which is a name or an id as `status` shows it. Its owner's call raises Cancelled."""
    from grainflow.cli import status

    status.cancel(job, address, insecure)


@main.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--worker", "names", multiple=True, metavar="NAME", help="Only this worker or host. It may be repeated.")
@option("--force", is_flag=True, help="Stop the running grains, which then run again.")
@option("--timeout", default="60s", callback=_duration(0), help="How long to wait for the new processes.")
@insecure_option
def restart(address: str, names: tuple[str, ...], force: bool, timeout: float, insecure: bool) -> None:
    """Give the workers new processes, once their running grains have finished. Jobs go on."""
    from grainflow.cli import status

    status.restart(names, address, insecure, force=force, timeout_s=timeout)


@main.command()
@option("--read-only", is_flag=True, help="Print the password for --http instead, which cannot run code.")
def token(read_only: bool) -> None:
    """Print the cluster's token, creating it if there is none.

    Give it to other hosts in GRAINFLOW_TOKEN, or in a file that GRAINFLOW_TOKEN_FILE names.
    """
    if read_only:
        from grainflow_broker.monitor.access import read_only_token

        click.echo(read_only_token(keys.find_token()))
    else:
        click.echo(keys.find_token(create=True))


@main.command(epilog=ADDRESS_HELP)
@address_argument(default=None)
@insecure_option
def demo(address: str | None, insecure: bool) -> None:
    """Estimate pi on this machine, or on the cluster at ADDRESS, and watch the shares settle."""
    from grainflow.cli.demo import run

    run(address, insecure)


@main.command(epilog=ADDRESS_HELP)
@address_argument(default=None)
@option("--device", default="auto", help="What a worker here would be given.")
@insecure_option
def doctor(address: str | None, device: str, insecure: bool) -> None:
    """Check the driver, CuPy, a test kernel, the token and the broker at ADDRESS, and say what to fix."""
    from grainflow.cli.doctor import run

    if not run(address, device, insecure):
        sys.exit(1)
