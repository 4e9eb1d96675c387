"""`submit`, `logs` and `fetch`: the commands of a detached run."""

from __future__ import annotations

import sys
from typing import Any

import click

from grainflow.cli.flags import (
    ADDRESS_HELP,
    address_argument,
    duration,
    endpoint,
    insecure_option,
    option,
)
from grainflow_protocol import settings
from grainflow_protocol.wire import limits


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@option("--address", metavar="ADDRESS", default=settings.DEFAULT_ADDRESS, callback=endpoint, help="The broker's.")
@option("--env", metavar="mine|workers|PATH", help="Its packages.  [default: its inline metadata, or as for a client]")
@option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    help="What to send, and to run in. It must hold the script.  [default: the script's]",
)
@option(
    "--host",
    metavar="NAME",
    help="Where to run it: a host's name, or its worker's --name.  [default: the host with the fewest runs]",
)
@option(
    "--variable", "variables", metavar="NAME", multiple=True, help="Send this environment variable. It may be repeated."
)
@option(
    "--resume",
    metavar="RUN",
    help="Go on from this run's files, even if it is done or had other arguments. Fails if its host is away.",
)
@option("--fresh", is_flag=True, help="Resume no earlier run.")
@option(
    "--keep",
    metavar="DURATION",
    callback=duration(1),
    default=f"{limits.RUN_KEPT_S / 86400:g}d",
    help="How long its log and files stay after its end.",
)
@insecure_option
def submit(address: str, insecure: bool, **flags: Any) -> None:
    """Run SCRIPT on a host of the cluster, and print the run's id.

    Flags go before SCRIPT, and all that follows it is the script's. Its folder is sent as it is now, with links
    followed. What git ignores is left out, even outside a repository, and so are .git, __pycache__ and virtual
    environments. The script itself is always sent. Past 1 GiB or 50,000 files nothing is sent, and the error names what
    is largest.

    Any host with a `grainflow worker` takes runs. Those with a --lifetime are chosen last, and this machine next to
    last.

    Other commands know a run by its id, by four or more of its first characters, or by its script's name. A name means
    the run of that script that is running, or else the one that ended last.
    """
    from grainflow.runs import commands, submit

    if flags["resume"] and flags["fresh"]:
        raise click.UsageError("give --resume or --fresh, not both")
    with commands.connected(address, insecure) as hosts:
        click.echo(submit.submit(hosts, address, submit.Submission(**flags)).id)


@click.command("logs", epilog=ADDRESS_HELP)
@click.argument("run")
@address_argument()
@option("--follow", "-f", is_flag=True, help="Go on until the run ends. Ctrl-C stops only the watching.")
@insecure_option
def run_logs(run: str, address: str, follow: bool, insecure: bool) -> None:
    """Print the output of a detached RUN.

    If the run has ended, the exit status is the script's, or 1 if it was cut short and has none. The log keeps the last
    48 to 64 MiB of output and errors.
    """
    from grainflow.runs import commands

    with commands.connected(address, insecure) as hosts:
        sys.exit(commands.logs(hosts, run, follow=follow))


@click.command(epilog=ADDRESS_HELP)
@click.argument("run")
@address_argument()
@option("--to", type=click.Path(file_okay=False), help="The folder to write into.  [default: run-ID]")
@insecure_option
def fetch(run: str, address: str, to: str | None, insecure: bool) -> None:
    """Copy the files that a detached RUN has made or changed.

    The run may still be going. Each file arrives whole and replaces the one of its name. Those that are already here
    are skipped, so a broken fetch can be repeated. A file that changes during each of three tries is left out, and
    named in an error. A checkpoint's undo log from an earlier fetch is removed. The folder run-ID gets a .gitignore,
    which keeps it out of what `submit` sends later.
    """
    from grainflow.runs import commands

    with commands.connected(address, insecure) as hosts:
        commands.fetch(hosts, run, to)
