"""The command line of `grainflow run`. `run.py` does the work, and is imported only when it is needed."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import click

from grainflow.cli.flags import (
    duration,
    endpoint,
    insecure_option,
    option,
    or_hosts,
    parse_labels,
    size,
)
from grainflow_protocol.wire import limits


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


@click.command("run", cls=_Run, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, metavar="COMMAND [::: ITEM...] [:::: FILE...]")
@click.option(
    "--in",
    "inputs",
    multiple=True,
    metavar="PATH",
    help="A file or folder that each command reads, such as {}. It may be repeated.",
)
@click.option(
    "--out", "returned", multiple=True, metavar="PATH", help="One that it writes, such as {.}.wav. It may be repeated."
)
@click.option("--outputs", metavar="FOLDER", help="Where those arrive.  [default: the current folder]")
@click.option(
    "--csv", metavar="FILE", help="An item for each row. {NAME} is the cell in that column. - is standard input."
)
@click.option("--null", "-0", is_flag=True, help="Null characters separate the items of a file, as from find -print0.")
@click.option("--variable", "variables", multiple=True, metavar="NAME[=VALUE]", help="An environment variable to send.")
@click.option("--env", metavar="mine|workers|PATH", help="The Python packages that commands find.")
@click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
@click.option("--keep-order", "-k", is_flag=True, help="Print the output in the order of the items.")
@click.option("--tag", is_flag=True, help="Put the item and a tab before each line of output.")
@click.option("--progress/--no-progress", default=None, help="Whether to show a bar.  [default: in a terminal]")
@click.option("--checkpoint", metavar="FILE", help="Run only what is new, has changed or has failed since last time.")
@click.option("--retries", type=click.IntRange(0), help="Further tries for a command that fails.")
@click.option("--timeout", metavar="DURATION", callback=duration(0.001), help="For one command, as in 90s or 2h.")
@click.option("--max-errors", type=click.IntRange(0), help="Stop at the next failure after this many.")
@click.option("--speculate", is_flag=True, help="Run a slow worker's last commands on a second one too.")
@click.option("--seed", type=int, help="Fixes the GRAINFLOW_SEED that each command gets.")
@click.option("--name", help="Of the job, as status shows it.")
@click.option("--gpu", is_flag=True, help="Only on GPUs.")
@click.option("--memory", metavar="SIZE", callback=size(limits.MIB), help="Only on devices with this much to spare.")
@click.option("--compute-capability", metavar="VERSION", help="Only on GPUs with at least this, as in 8.6.")
@click.option("--profile", metavar="GLOB", help="Only on devices whose name matches, as in '*A100*'.")
@click.option(
    "--label", "labels", metavar="KEY=VALUE", multiple=True, callback=parse_labels, help="Only on such workers."
)
@click.option("--wait", metavar="DURATION", callback=duration(0), help="For a worker that fits.  [default: for ever]")
@click.option("--weight", type=float, help="Its part of each device's time, against other jobs.  [default: 1]")
@click.option("--limit", type=float, help="The most of each device's time that it takes, up to 1.")
@click.option("--exclusive", is_flag=True, help="Have the devices alone.")
@click.option("--oversubscribe", is_flag=True, help="Run one on each of a GPU's workers, and not one on each GPU.")
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 4096),
    help="With no cluster: how many run at once, spread over the GPUs.  [default: one per GPU or core]",
)
@option(
    "--device", default="auto", help="With no cluster, or with hosts: auto, cpu, cuda, or a list such as cuda:0,cuda:1."
)
@option("--address", metavar="ADDRESS", callback=endpoint, help="The cluster's broker.  [default: use this machine]")
@insecure_option
@or_hosts
def run_commands(**flags: Any) -> None:
    """Run COMMAND for each item, one at a time on each device.

    Flags go before it. It runs in a fresh folder, so name its inputs with --in and its outputs with --out.

    Items follow :::, or are the lines of standard input or of the files after ::::. Several lists give every
    combination, and :::+ or ::::+ pairs a list off with the one before it. Lines are stripped, and blank ones skipped.
    Files are UTF-8 or UTF-16, with any line ends, and are read whole before the first command runs. With no COMMAND,
    each item is run as one.

    In a --csv table, commas, semicolons, tabs or | may separate cells. A title above the header and empty rows are
    skipped, and the case of headings does not matter. No cell is converted: 0,1 stays 0,1, with a warning.

    \b
      {}    the item           {1} {2}  its value from each list
      {.}   less its suffix    {NAME}   its cell in a --csv column
      {/}   its last part      {#}      its number
      {/.}  both               {%}      the worker's number on its host
      {//}  its folder         {-1}     its last value

    Endings combine, as in {1/.}, and numbers count from 1. A command with no placeholder gets {} at its end.

    The exit status is the number of failures, or 101 for more than 100. It is 130 after Ctrl-C and 141 if the output
    was closed, both of which stop the running commands, and 255 for an error of grainflow's own, such as a bad flag.

    \b
      grainflow run --in {} --out {.}.wav ffmpeg -i {} {.}.wav ::: *.mp4
    """
    from grainflow.cli.run import run

    sys.exit(run(**flags))
