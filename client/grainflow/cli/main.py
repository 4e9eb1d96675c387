"""The commands and their flags. Only this file reaches across to the broker and the worker."""

from __future__ import annotations

import functools
import io
import itertools
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource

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
    if context.get_parameter_source(parameter.name or "") is ParameterSource.ENVIRONMENT:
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


ADDRESS_HELP = "ADDRESS is host, host:port, [IPv6]:port or ssh://host, and can also be set by GRAINFLOW_ADDRESS."

insecure_option = option("--insecure", is_flag=True, help="No token and no encryption.")


def _hosts(texts: Iterable[str], path: str | None, setting: str) -> list[str]:
    from grainflow.ssh import names

    try:
        return names.parse([*(names.parse(texts, setting) if texts else []), *(names.read(path) if path else [])])
    except ValueError as error:
        raise click.UsageError(str(error)) from None


hosts_file_option = click.option("--hosts-file", metavar="FILE", help="A file of ssh names, one a line.")


def or_hosts(command: Callable[..., None]) -> Any:
    """Lets a command with an address start hosts instead. A flag beats a variable, and then an address beats hosts."""

    @option("--hosts", metavar="NAMES", help="Start a cluster on these ssh names, as in box1,me@box2.")
    @option("--hosts-file", metavar="FILE", help="Or on those in this file, one a line.")
    @functools.wraps(command)
    def run(address: str | None, hosts: str | None, hosts_file: str | None, **arguments: Any) -> None:
        source = click.get_current_context().get_parameter_source
        typed = {name for name in ("address", "hosts", "hosts_file") if source(name) is ParameterSource.COMMANDLINE}
        if "address" in typed and len(typed) > 1:
            raise click.UsageError("give an address or hosts, and not both")
        if typed:
            address = address if "address" in typed else None
            hosts, hosts_file = hosts if "hosts" in typed else None, hosts_file if "hosts_file" in typed else None
        elif address and (hosts or hosts_file):
            log.warning("grainflow: GRAINFLOW_ADDRESS is set, so GRAINFLOW_HOSTS is not used")
            hosts = hosts_file = None
        setting = "--hosts" if typed else "GRAINFLOW_HOSTS"
        names = _hosts([hosts] if hosts else [], hosts_file, setting) if hosts or hosts_file else None
        command(address=address, hosts=names, **arguments)

    return run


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
    """Run a process per device for the broker at ADDRESS, which need not be up yet."""
    if address.startswith("ssh://") and sys.platform != "win32":
        from grainflow.ssh.cluster import visit

        route = visit(address, is_detached=True)  # a supervisor kills any child that is not a worker
        os.environ["GRAINFLOW_TOKEN"], address, insecure = route.token, route.endpoint(), False
    cluster_keys = _start_service(address, insecure, create_token=settings.is_loopback(address))
    from grainflow_gpuworker.main import run

    gang = settings.unquoted(gang_listen), settings.unquoted(gang_advertise or "") or None
    run(address, cluster_keys, device, procs, lanes, name, lifetime, memory, cache, labels, *gang, envs_only=envs_only)


@main.command()
@click.argument("hosts", nargs=-1)
@hosts_file_option
@option("--device", default="auto", help="For each host: auto, cpu, cuda, or a list such as cuda:0,cuda:1.")
@option("--procs", type=click.IntRange(1, 4096), help="Processes per GPU, or in all on each host's CPU.")
def up(hosts: tuple[str, ...], hosts_file: str | None, device: str, procs: int | None) -> None:
    """Start a cluster that stays on the ssh names HOSTS, with its broker on the first, and print its address."""
    from grainflow.ssh import cluster, updown

    if not hosts and not hosts_file:
        hosts, hosts_file = (
            tuple(settings.variable("GRAINFLOW_HOSTS").split()),
            settings.variable("GRAINFLOW_HOSTS_FILE"),
        )
    if not hosts and not hosts_file:
        raise click.UsageError("name the hosts, as in `grainflow up box1 me@box2`")
    address = updown.up(_hosts(hosts, hosts_file, "the host"), cluster.worker_flags(device, procs))
    click.echo(f"GRAINFLOW_ADDRESS={address}")


@main.command()
@click.argument("hosts", nargs=-1)
@hosts_file_option
def down(hosts: tuple[str, ...], hosts_file: str | None) -> None:
    """Stop what `up` started on HOSTS. A broker's host, by default that of GRAINFLOW_ADDRESS, stands for them all."""
    from grainflow.ssh import updown

    if not hosts and not hosts_file:
        hosts = (settings.unquoted(settings.variable("GRAINFLOW_ADDRESS")),)
        if not hosts[0].lower().startswith("ssh://"):
            raise click.UsageError("name the broker's host, as in `grainflow down box1`, or set GRAINFLOW_ADDRESS")
    updown.down(_hosts(hosts, hosts_file, "the host"))


class _Run(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Its variables have a prefix of their own, since a host may have set GRAINFLOW_LABEL for its workers.
        for each in self.params:
            if isinstance(each, click.Option) and each.envvar is None:
                each.envvar = "GRAINFLOW_RUN_" + each.opts[0].removeprefix("--").replace("-", "_").upper()
                each.show_envvar = True

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(context, args)
            words, own = context.params["words"], {flag for each in self.params for flag in each.opts if flag[1] == "-"}
            items = itertools.dropwhile(lambda word: not word.startswith(":::"), words)
            if misplaced := own.intersection(items):
                raise click.UsageError(f"{min(misplaced)} goes before the command. As an item, put it in a :::: file")
        except click.UsageError as error:
            error.exit_code = 255  # type: ignore[misc]  # the usual 2 would mean two failed commands
            raise
        return rest


@main.command("run", cls=_Run, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, metavar="COMMAND [::: ITEM...] [:::: FILE...]")
@click.option("--in", "inputs", multiple=True, metavar="PATH", help="A file or folder that it reads, such as {}.")
@click.option("--out", "returned", multiple=True, metavar="PATH", help="One that it writes, such as {.}.wav.")
@click.option("--outputs", metavar="FOLDER", help="Where those arrive.  [default: the current folder]")
@click.option("--csv", metavar="FILE", help="An item for each row. {NAME} is the cell in that column.")
@click.option("--null", "-0", is_flag=True, help="Null characters separate the items of a file, and not lines.")
@click.option("--variable", "variables", multiple=True, metavar="NAME[=VALUE]", help="An environment variable to send.")
@click.option("--env", metavar="mine|workers|PATH", help="The Python packages that commands find.")
@click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
@click.option("--keep-order", "-k", is_flag=True, help="Print the output in the order of the items.")
@click.option("--tag", is_flag=True, help="Put the item before each line of output.")
@click.option("--progress/--no-progress", default=None, help="Whether to show a bar.  [default: in a terminal]")
@click.option("--checkpoint", metavar="FILE", help="Run only what is new, has changed or has failed since last time.")
@click.option("--retries", type=click.IntRange(0), help="Further tries for a command that fails.")
@click.option("--timeout", metavar="DURATION", callback=_duration(0.001), help="For one command, as in 90s or 2h.")
@click.option("--max-errors", type=click.IntRange(0), help="Stop at the next failure after this many.")
@click.option("--speculate", is_flag=True, help="Run a slow worker's last commands on a second one too.")
@click.option("--seed", type=int, help="Fixes the GRAINFLOW_SEED that each command gets.")
@click.option("--name", help="Of the job, as status shows it.")
@click.option("--gpu", is_flag=True, help="Only on GPUs.")
@click.option("--memory", metavar="SIZE", callback=_size(limits.MIB), help="Only on devices with this much to spare.")
@click.option("--compute-capability", metavar="VERSION", help="Only on GPUs with at least this, as in 8.6.")
@click.option("--profile", metavar="GLOB", help="Only on devices whose name matches, as in '*A100*'.")
@click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, callback=_labels, help="Only on such workers.")
@click.option("--wait", metavar="DURATION", callback=_duration(0), help="For a worker that fits.  [default: for ever]")
@click.option("--weight", type=float, help="Its part of each device's time, against other jobs.  [default: 1]")
@click.option("--limit", type=float, help="The most of each device's time that it takes, up to 1.")
@click.option("--exclusive", is_flag=True, help="Have the devices alone.")
@click.option("--oversubscribe", is_flag=True, help="Run one on each of a GPU's workers, and not one on each GPU.")
@click.option("--jobs", "-j", type=click.IntRange(1, 4096), help="With no cluster: how many run at once.")
@option("--device", default="auto", help="With no cluster: auto, cpu, cuda, or a list such as cuda:0,cuda:1.")
@option("--address", callback=_endpoint, help="The cluster's broker.  [default: use this machine]")
@insecure_option
@or_hosts
def run_commands(**flags: Any) -> None:
    """Run COMMAND for each item, in a fresh folder, one at a time on each device. Flags go before it.

    Items follow :::, or are the lines of standard input or of the files after ::::. Several lists give every
    combination. The exit status is the number of failures, up to 101, or 255 if grainflow itself cannot go on.

    \b
      {}    the item           {1} {2}  its value from each list
      {.}   less its suffix    {NAME}   its cell in a --csv column
      {/}   its last part      {#}      its number
      {/.}  both               {%}      the worker's number on its host
      {//}  its folder

    \b
      grainflow run --in {} --out {.}.wav ffmpeg -i {} {.}.wav ::: *.mp4
    """
    from grainflow.cli.run import run

    sys.exit(run(**flags))


@main.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--json", "as_json", is_flag=True, help="Print JSON, with the lists workers, jobs and runs.")
@insecure_option
def status(address: str, as_json: bool, insecure: bool) -> None:
    """Show the workers, jobs and detached runs of the broker at ADDRESS."""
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
    """Cancel JOB, which is a name or an id as `status` shows it. Its owner's call raises Cancelled.

    JOB may also be a detached run.
    """
    from grainflow.cli import status

    status.cancel(job, address, insecure)


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@option("--address", default=settings.DEFAULT_ADDRESS, callback=_endpoint, help="The broker's.")
@option("--env", metavar="mine|workers|PATH", help="Its packages.  [default: its inline metadata, or as for a client]")
@option("--folder", type=click.Path(exists=True, file_okay=False), help="What to send.  [default: the script's]")
@option("--host", metavar="NAME", help="Where to run it.  [default: the host with the fewest runs]")
@option("--variable", "variables", metavar="NAME", multiple=True, help="Send this one too. It may be repeated.")
@option("--resume", metavar="RUN", help="Go on from this run's files, whatever its command was.")
@option("--fresh", is_flag=True, help="Resume no earlier run.")
@option(
    "--keep",
    metavar="DURATION",
    callback=_duration(1),
    default=f"{limits.RUN_KEPT_S / 86400:g}d",
    help="How long its log and files stay after its end.",
)
@insecure_option
def submit(address: str, insecure: bool, **flags: Any) -> None:
    """Run SCRIPT on a host of the cluster, with a snapshot of its folder, and print the run's id.

    Flags go before SCRIPT, and all that follows it is the script's.
    """
    from grainflow.runs import commands, submit

    if flags["resume"] and flags["fresh"]:
        raise click.UsageError("give --resume or --fresh, not both")
    with commands.connected(address, insecure) as hosts:
        click.echo(submit.submit(hosts, address, submit.Submission(**flags)).id)


@main.command("logs", epilog=ADDRESS_HELP)
@click.argument("run")
@address_argument()
@option("--follow", "-f", is_flag=True, help="Go on until the run ends. Ctrl-C stops only the watching.")
@insecure_option
def run_logs(run: str, address: str, follow: bool, insecure: bool) -> None:
    """Print the output of a detached RUN. If it has ended, exit as it did."""
    from grainflow.runs import commands

    with commands.connected(address, insecure) as hosts:
        sys.exit(commands.logs(hosts, run, follow=follow))


@main.command(epilog=ADDRESS_HELP)
@click.argument("run")
@address_argument()
@option("--to", type=click.Path(file_okay=False), help="The folder to write into.  [default: run-ID]")
@insecure_option
def fetch(run: str, address: str, to: str | None, insecure: bool) -> None:
    """Copy the files that a detached RUN has written."""
    from grainflow.runs import commands

    with commands.connected(address, insecure) as hosts:
        commands.fetch(hosts, run, to)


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
@or_hosts
def demo(address: str | None, hosts: list[str] | None, insecure: bool) -> None:
    """Estimate pi on this machine, or on the cluster at ADDRESS, and watch the shares settle."""
    from grainflow.cli.demo import run

    run(address, insecure, hosts)


@main.command(epilog=ADDRESS_HELP)
@address_argument(default=None)
@option("--device", default="auto", help="What a worker here would be given.")
@insecure_option
def doctor(address: str | None, device: str, insecure: bool) -> None:
    """Check the driver, CuPy, a test kernel, the token and the broker at ADDRESS, and say what to fix."""
    from grainflow.cli.doctor import run

    if not run(address, device, insecure):
        sys.exit(1)
