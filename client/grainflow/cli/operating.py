"""The commands that look at a cluster or act on it: `status`, `top`, `cancel`, `restart`, `demo` and `doctor`."""

from __future__ import annotations

import sys

import click

from grainflow.cli.flags import (
    ADDRESS_HELP,
    address_argument,
    duration,
    insecure_option,
    option,
    or_hosts,
)


@click.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--json", "as_json", is_flag=True, help="Print JSON, with the lists workers, jobs and runs.")
@insecure_option
def status(address: str, as_json: bool, insecure: bool) -> None:
    """Show a cluster's workers, jobs and detached runs.

    A narrow terminal loses the lesser columns, and a pipe gets them all. Of the jobs that have ended, the table has the
    latest 10, and --json all that are kept.

    In JSON, workers and jobs have the fields of gf.WorkerRecord and gf.JobRecord. Each run has id, name, command, host,
    state, exit_status, note, attempts, seconds, ended_seconds_ago and expires_in_seconds.
    """
    from grainflow.cli.status import show

    show(address, insecure, as_json=as_json)


@click.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--interval", metavar="DURATION", callback=duration(0.1, 3600), default="1s", help="Between updates.")
@insecure_option
def top(address: str, interval: float, insecure: bool) -> None:
    """Watch a cluster's workers and jobs, until q or Ctrl-C.

    It waits for a broker that goes away. A pipe gets one table after another.
    """
    from grainflow.cli.top import run

    run(address, insecure, interval)


@click.command(epilog=ADDRESS_HELP)
@click.argument("job")
@address_argument()
@insecure_option
def cancel(job: str, address: str, insecure: bool) -> None:
    """Cancel any client's JOB, or stop a detached run.

    JOB is a name, an id, or four or more of an id's first digits. If several match, none is cancelled and their ids are
    listed. The owner's call raises Cancelled, as do the job's later rounds, and its other jobs go on. A detached run
    gets SIGTERM and, 3 s later, SIGKILL.
    """
    from grainflow.cli import status

    status.cancel(job, address, insecure)


@click.command(epilog=ADDRESS_HELP)
@address_argument()
@option("--worker", "names", multiple=True, metavar="NAME", help="Only this worker or host. It may be repeated.")
@option("--force", is_flag=True, help="Stop the running grains, which then run again.")
@option(
    "--timeout", metavar="DURATION", default="60s", callback=duration(0), help="How long to wait for the new processes."
)
@insecure_option
def restart(address: str, names: tuple[str, ...], force: bool, timeout: float, insecure: bool) -> None:
    """Give the workers new processes, and wait until they are back.

    That clears whatever grains have left in them, such as a patched library, a leak, or a package that has since been
    upgraded. Each worker first finishes its running grains and its gang. Open jobs go on.
    """
    from grainflow.cli import status

    status.restart(names, address, insecure, force=force, timeout_s=timeout)


@click.command(epilog=ADDRESS_HELP)
@address_argument(default=None)
@insecure_option
@or_hosts
def demo(address: str | None, hosts: list[str] | None, insecure: bool) -> None:
    """Estimate pi, and watch each worker's share settle.

    It then slows one worker down, and shows the shares following. With no ADDRESS or hosts it uses this machine.
    """
    from grainflow.cli.demo import run

    run(address, insecure, hosts)


@click.command(epilog=ADDRESS_HELP)
@address_argument(default=None)
@option("--device", default="auto", help="What a worker here would be given.")
@insecure_option
def doctor(address: str | None, device: str, insecure: bool) -> None:
    """Check this host and the broker, and say what to fix.

    \b
      driver   Does the NVIDIA driver answer, and which CUDA does it support?
      NVML     Can it identify each card?
      CuPy     Does it load? Is there only one, and are NVRTC, the headers
               and PyTorch built for its CUDA? A clash alone is a warning.
      devices  What would a worker use? Does CUDA_VISIBLE_DEVICES hide GPUs?
      kernel   Does one compile and give the right answer on each device?
               cuBLAS and cuFFT are not tried.
      token    Is there one, and where from? It is never printed.
      broker   Is its name known, and its port open?
      login    Is that a broker of this version, with this token?
      workers  Have any joined, with this Python and this major version of
               NumPy? Is any set aside?

    The exit status is 1 if a check fails. With no ADDRESS the broker is left out, and a host with no GPU passes unless
    --device asks for one. A driver that crashes, or hangs for 90 s, is reported as such.
    """
    from grainflow.cli.doctor import run

    if not run(address, device, insecure):
        sys.exit(1)
