"""`grainflow demo`: Monte Carlo pi, and then the shares settling over rounds."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from rich.console import Console

import grainflow as gf
from grainflow.display.tables import table

POINTS = 250_000  # per grain
GRAINS = 1000
ROUNDS = 5
PAUSE_S = 0.004
PAUSES_PER_WORKER = 50
SLOWDOWN = 3
_MOST_COLUMNS = 8


def hits(_: int) -> Any:
    x, y = gf.rng().random((2, POINTS), dtype="float32")
    return (x * x + y * y <= 1).sum()


def pause(_: int, slowed: str) -> None:
    """A grain of known length, so that the shares can be foretold on any devices, even ones that workers share."""
    time.sleep(PAUSE_S * (SLOWDOWN if gf.device().name == slowed else 1))


def run(address: str | None, insecure: bool, hosts: list[str] | None = None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    with gf.Client(address, hosts=hosts, insecure=insecure) as client:
        workers = client.wait_for_workers(1)
        console.print(f"Throwing {GRAINS * POINTS:,} darts, as {GRAINS} grains.")
        # The bar goes to standard error, where it would overtake the lines that are still in a pipe.
        with client.job(hits, range(GRAINS), gf.add, name="pi", seed=1, progress=console.is_terminal) as job:
            first = job.run()
        estimate = 4 * int(first.value) / (GRAINS * POINTS)
        console.print(f"pi is about {estimate:.6f}, off by {abs(estimate - math.pi):.1e}.", end=" ")
        console.print(f"It took {first.seconds:.2f} s.\n")
        devices = {worker.name: worker.device for worker in workers}
        rows = (
            [name, devices.get(name, ""), str(count), f"{count / GRAINS:.1%}"] for name, count in first.counts.items()
        )
        console.print(table(["worker", "device", "grains", "share"], rows, 2))
        if len(workers) == 1 and client.cluster is not None:
            with contextlib.suppress(gf.DeviceError):  # a card in exclusive mode takes only one process
                client.cluster.scale(2)
        _show_settling(client, console)


def _show_settling(client: gf.Client, console: Console) -> None:
    names = [worker.name for worker in client.workers()]
    if len(names) < 2:
        console.print("\nAdd a second worker to see the shares settle.")
        return
    expected = 1 / (1 + SLOWDOWN * (len(names) - 1))
    console.print(f"\nNow in rounds, of grains that pause for {1000 * PAUSE_S:.0f} ms. From round 1 on,")
    console.print(f"{names[0]} takes {SLOWDOWN} times as long, so its share should settle at {expected:.1%}.\n")
    shown, grains, rows = names[:_MOST_COLUMNS], PAUSES_PER_WORKER * len(names), []
    with client.job(pause, range(grains), name="pauses in rounds", progress=False) as job:
        for number in range(ROUNDS):
            done = job.run(names[0] if number else "")
            shares = [f"{done.counts.get(name, 0) / grains:.1%}" for name in shown]
            rows.append([str(number), *shares, str(done.moved), f"{done.seconds:.3f}"])
    console.print(table(["round", *shown, "grains moved", "seconds"], rows, 0))
