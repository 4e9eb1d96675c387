"""`up` and `down`: a cluster that stays on hosts that ssh reaches."""

from __future__ import annotations

import click

from grainflow.cli.flags import (
    option,
    parse_hosts,
)
from grainflow_protocol import settings

hosts_file_option = click.option("--hosts-file", metavar="FILE", help="A file of ssh names, one a line.")


@click.command()
@click.argument("hosts", nargs=-1)
@hosts_file_option
@option("--device", default="auto", help="For each host: auto, cpu, cuda, or a list such as cuda:0,cuda:1.")
@option("--procs", type=click.IntRange(1, 4096), help="Processes per GPU, or in all on each host's CPU.")
def up(hosts: tuple[str, ...], hosts_file: str | None, device: str, procs: int | None) -> None:
    """Start a cluster that stays, on the ssh names HOSTS.

    It prints the cluster's address. The broker runs on the first host that works, and the command fails only if none
    does. With no hosts it takes those of GRAINFLOW_HOSTS and GRAINFLOW_HOSTS_FILE. Run it again to add hosts, or to
    start what has stopped.
    """
    from grainflow.ssh import cluster, updown

    if not hosts and not hosts_file:
        hosts, hosts_file = (
            tuple(settings.variable("GRAINFLOW_HOSTS").split()),
            settings.variable("GRAINFLOW_HOSTS_FILE"),
        )
    if not hosts and not hosts_file:
        raise click.UsageError("name the hosts, as in `grainflow up box1 me@box2`")
    address = updown.up(parse_hosts(hosts, hosts_file, "the host"), cluster.worker_flags(device, procs))
    click.echo(f"GRAINFLOW_ADDRESS={address}")


@click.command()
@click.argument("hosts", nargs=-1)
@hosts_file_option
def down(hosts: tuple[str, ...], hosts_file: str | None) -> None:
    """Stop what `up` started on HOSTS.

    A broker's host stands for its whole cluster, and the default is the host of GRAINFLOW_ADDRESS. The exit status is 1
    if a host cannot be reached.
    """
    from grainflow.ssh import updown

    if not hosts and not hosts_file:
        hosts = (settings.unquoted(settings.variable("GRAINFLOW_ADDRESS")),)
        if not hosts[0].lower().startswith("ssh://"):
            raise click.UsageError("name the broker's host, as in `grainflow down box1`, or set GRAINFLOW_ADDRESS")
    updown.down(parse_hosts(hosts, hosts_file, "the host"))
