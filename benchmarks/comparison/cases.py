"""What is measured. A case warms a system up, and returns a trial: a function from a chunk size to named figures.

Results are checked outside the timed part.
"""

import functools
import math
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from . import grains
from .systems import Grainflow

TRIAL_S = 0.5  # anything shorter is repeated for this long
EVERYONE = "grainflow", "ray", "dask", "parsl", "mpi", "pool", "hyperqueue"


def checked_seconds(action, is_right):
    began_s = time.perf_counter()
    results = action()
    seconds = time.perf_counter() - began_s
    if not is_right(results):
        raise AssertionError(f"wrong results: {results!r:.200}")
    return seconds


def typical_seconds(action, is_right, least_runs=1):
    times_s, until_s = [], time.perf_counter() + TRIAL_S
    while len(times_s) < least_runs or time.perf_counter() < until_s:
        times_s.append(checked_seconds(action, is_right))
    return median(times_s)


def await_workers(system, count):
    """Until each has run a grain. Ray starts some only when there is work."""
    seen = set()
    while len(seen) < count:
        seen.update(system.map(grains.process_id, list(range(2 * count)), 1))


def _unequal(function, count, scale):
    name, items = function.__name__, [1] * count

    def figures(run):
        began_s = time.perf_counter()
        results = run()
        seconds = time.perf_counter() - began_s
        if len(results) != count or any(took_s < scale * grains.PACES_S[rank] for rank, took_s in results):
            raise AssertionError("a grain is missing, or has not slept")
        speeds = {rank: 1 / (scale * pace_s) for rank, pace_s in enumerate(grains.PACES_S)}  # of any left idle
        speeds |= grains.speeds((rank, 1, took_s) for rank, took_s in results)
        return seconds * sum(speeds.values()) / count, seconds

    def case(system):
        def of_a_peer(chunk):
            """A peer learns nothing from a round, so its warm figure serves for a first round too."""
            ratio, seconds = figures(system.job(function, items, chunk))
            return {name: ratio, f"{name} first": ratio, f"{name} seconds": seconds}

        def of_grainflow(_):
            first, _ = figures(lambda: system.map(function, items, None))  # with the cost of opening a job
            run = system.job(function, items, None)
            run()
            ratio, seconds = map(median, zip(*(figures(run) for _ in range(3)), strict=True))
            return {name: ratio, f"{name} first": first, f"{name} seconds": seconds}

        if isinstance(system, Grainflow):
            return of_grainflow
        for chunk in (4,) if system.starts_a_process_per_task else (1, 2):
            system.map(function, items[:24], chunk)
        return of_a_peer

    return case


def no_ops(system):
    million = list(range(1_000_000))
    system.map(grains.no_op, million[:100_000], 10_000)
    few = million[: 50 if system.starts_a_process_per_task else 1000]

    def trial(chunk):
        items = million if chunk or system.chunks_by_itself else few
        return {"no-ops": len(items) / typical_seconds(lambda: system.map(grains.no_op, items, chunk), items.__eq__)}

    return trial


def crossing(efficiency_at, size, bounds, wanted=0.9):
    """The size at which the efficiency is as wanted: doubled or halved until it is passed, then interpolated."""
    efficiency = efficiency_at(size)
    factor = 0.5 if efficiency >= wanted else 2
    while bounds[0] <= size * factor <= bounds[1]:
        next_efficiency = efficiency_at(size * factor)
        if (next_efficiency >= wanted) != (efficiency >= wanted):
            return size * factor ** ((wanted - efficiency) / (next_efficiency - efficiency))
        size, efficiency = size * factor, next_efficiency
    return size if efficiency >= wanted else math.inf


def small_grains(system):
    """Here a chunk is given as a part of the items, whose number keeps a run's length the same."""
    system.map(grains.spin, [1e-6] * 10_000, 1000)

    def efficiency(spin_s, part):
        items = [spin_s] * (2 * math.ceil(TRIAL_S / spin_s))
        some = items[: math.ceil(0.002 / spin_s)]
        plain_s = min(checked_seconds(lambda: list(map(grains.spin, some)), some.__eq__) for _ in range(3)) / len(some)
        chunk = part and math.ceil(part * len(items))
        return plain_s * len(items) / 2 / checked_seconds(lambda: system.map(grains.spin, items, chunk), items.__eq__)

    def trial(part):
        is_chunked = part or system.chunks_by_itself
        first_s, bounds_s = (5e-6, (5e-7, 1e-3)) if is_chunked else (8e-3, (1e-4, 0.1))
        return {"small grains": 1e6 * crossing(lambda spin_s: efficiency(spin_s, part), first_s, bounds_s)}

    return trial


def _milliseconds(run, items):
    for _ in range(10):
        run()
    return 1000 * typical_seconds(run, items.__eq__)


def round_trip(system):
    items = [0, 1]
    milliseconds = functools.partial(_milliseconds, items=items)

    def trial(_):
        if isinstance(system, Grainflow):
            from common import SpreadJob

            fresh_ms = milliseconds(lambda: system.map(grains.no_op, items, 1))
            return {"round": milliseconds(SpreadJob(system.client, grains.no_op, items).run), "round by map": fresh_ms}
        figures = dict.fromkeys(("round", "round by map"), milliseconds(system.job(grains.no_op, items, 1)))
        if hasattr(system, "actors"):
            with system.actors(len(items)) as run:
                figures["round by actors"] = milliseconds(run)
        return figures

    return trial


def round_on_six(system):
    items = list(range(6))
    if isinstance(system, Grainflow):
        from common import SpreadJob

        run = SpreadJob(system.client, grains.no_op, items).run
    else:
        run = system.job(grains.no_op, items, 1)
    return lambda _: {"round on 6": _milliseconds(run, items)}


def commands(system):
    words = [str(number) for number in range(1000)]
    system.echo(words[:20])
    printed = [f"{word}\n" for word in words]
    return lambda _: {"commands": len(words) / checked_seconds(lambda: system.echo(words), printed.__eq__)}


def arrays(system):
    import numpy as np

    items = [np.random.default_rng(seed).random((4 << 20) // 8) for seed in range(48)]
    system.map_large(grains.no_op, items, 24 if system.starts_a_process_per_task else 1)

    def is_right(results):
        return len(results) == len(items) and all(map(np.array_equal, results, items))

    def trial(chunk):
        # Memory that a virtual machine has not touched lately can make any one run several times slower.
        seconds = typical_seconds(lambda: system.map_large(grains.no_op, items, chunk), is_right, least_runs=5)
        return {"arrays": sum(item.nbytes for item in items) / 1e6 / seconds}

    return trial


def nas_ep(system):
    import nas_ep as example

    pairs, *published = example.CLASSES["W"]
    items = list(range(0, pairs, example.PAIRS_PER_GRAIN))
    system.map(grains.ep_tally, items[:8], 1)

    def seconds(run, chunk):
        def is_right(sums):
            return all(math.isclose(sums[axis], value, rel_tol=1e-8) for axis, value in enumerate(published))

        return checked_seconds(lambda: sum(run(grains.ep_tally, items, chunk)), is_right)

    def beside_a_split_by_hand(_):
        """In pairs, since 3% is less than the machine drifts between visits. An idle `Pool` takes no CPU time."""
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.map(grains.ep_tally, items[:32], 1)
            times_s = [(seconds(system.map, None), seconds(pool.map, len(items) // 2)) for _ in range(20)]
        return {
            "ep": median(ours for ours, _ in times_s),
            "ep by hand": median(ours / theirs for ours, theirs in times_s),
        }

    return beside_a_split_by_hand if isinstance(system, Grainflow) else lambda chunk: {"ep": seconds(system.map, chunk)}


def start(system):
    """The visit has timed the start. Memory is PSS, which counts a shared page once, of all but the seal's process."""
    time.sleep(1)
    reports = [path.read_text() for path in Path("/proc").glob("[0-9]*/smaps_rollup") if _counts(path.parent)]
    kibibytes = sum(int(line.split()[1]) for text in reports for line in text.splitlines() if line.startswith("Pss:"))
    return lambda _: {"start": system.first_result_s, "memory": kibibytes * 1024 / 1e6}


def _counts(process):
    return process.name != "1" and "\nVmRSS" in (process / "status").read_text()


def scale(system):
    from . import scaling

    return lambda _: scaling.growth(system)


class Case(NamedTuple):
    prepare: Callable
    figure: str  # the one by which chunk sizes are judged
    workers: int = 2
    chunks: tuple = ()  # from large to small
    more_is_better: bool = False
    systems: tuple = EVERYONE
    is_alone: bool = False  # it has a cluster to itself
    most_passes: float = math.inf
    process_chunks: tuple = ()  # in place of `chunks` and the default, where each task starts a Python


CASES = {
    "coarse": Case(
        _unequal(grains.coarse, 1000, 1),
        "coarse",
        6,
        (32, 24, 16, 12, 8, 4, 2, 1),
        process_chunks=(167, 84, 56, 32, 16),
    ),
    "fine": Case(
        _unequal(grains.fine, 10_000, 0.1),
        "fine",
        6,
        (320, 240, 160, 120, 80, 40, 20, 10, 5),
        process_chunks=(1667, 834, 556, 320, 160),
    ),
    "round-on-6": Case(round_on_six, "round on 6", 6),
    "no-ops": Case(
        no_ops, "no-ops", 2, (500_000, 125_000, 31_250, 8000, 2000), True, process_chunks=(500_000, 125_000, None)
    ),
    # In a run of 0.5 s, starting Python alone would take HyperQueue's efficiency to about the threshold.
    "small-grains": Case(small_grains, "small grains", 2, (1 / 2, 1 / 8, 1 / 32), systems=EVERYONE[:-1]),
    "commands": Case(commands, "commands", more_is_better=True, systems=("grainflow", "hyperqueue")),
    "arrays": Case(
        arrays,
        "arrays",
        chunks=(4, 2, 1),
        more_is_better=True,
        systems=("grainflow", "grainflow/unencrypted", "ray", "dask", "parsl", "mpi/arrays", "pool", "hyperqueue"),
        process_chunks=(24, 12, 4),
    ),
    "ep": Case(nas_ep, "ep", 2, (64, 8, 1), process_chunks=(64, 32)),  # after the arrays, as it changes malloc
    "round": Case(round_trip, "round"),  # last on its cluster, since Ray's actors use workers up
    "start": Case(start, "start", systems=("grainflow/embedded", *EVERYONE[1:]), is_alone=True),
    "scale": Case(scale, "64 workers", 6, systems=("grainflow",), is_alone=True, most_passes=2),
}
