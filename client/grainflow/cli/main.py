"""The `grainflow` command. Each subcommand imports what it needs only when it runs, so that starting is quick."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

from grainflow.cli import detached, hosts, operating, run_flags, services
from grainflow_protocol import VERSION
from grainflow_protocol.errors import GrainflowError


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


_COMMANDS = [
    *(services.broker, services.worker, services.token, hosts.up, hosts.down, run_flags.run_commands),
    *(operating.status, operating.top, operating.cancel, operating.restart, operating.demo, operating.doctor),
    *(detached.submit, detached.run_logs, detached.fetch),
]


@click.group(cls=_Commands, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="grainflow")
def main() -> None:
    """Spread a Python job over GPUs of unequal speed, so that all finish together.

    `grainflow COMMAND --help` lists a command's flags, each with the variable that can set it instead. The flag wins.
    The exit status is 1 after an error, and 2 after a bad flag. Values are written like this, with units in any case:

    \b
      ADDRESS   head, or 10.0.0.2, or fd00::2: a host, on port 7555
                head:7000, tcp://head:7000, [fd00::2]:7000
                7000: a port on this machine
                ssh://me@head:2222: through ssh, which also fetches the token
                ipc:///run/user/1000/grainflow: a private socket, with no token
      SIZE      4GiB, 4Gi and 4g count in 1024s, and 4GB in 1000s
                likewise k, m and t; a plain number is bytes
      DURATION  500ms, 45s, 90m, 1.5h, 2d, 1h30m, 90 minutes, 1:30:00, 2-12:00:00
                a plain number is seconds; 1:30 is refused as ambiguous
      a switch  1, true, yes or on; 0, false, no or off

    Spaces, line ends, a byte order mark and quotes around a value are ignored. A host's name is tried over IPv4 first,
    and then over IPv6.
    """
