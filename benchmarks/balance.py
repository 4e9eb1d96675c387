"""Harder cases of balance than those of compare.py. Grains sleep, and a figure is a round's time over the ideal.

Sleeps stretch, so each grain times its own. The ideal is the round's work over the sum of the workers' measured speeds.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from common import TcpCluster, main, report, tcp_cluster
from comparison.grains import PACES_S, speeds

import grainflow as gf

FRESH_CLUSTERS = 7
STEADY_ROUNDS = 15


def sleep(cost, paces, change=None):
    """`change` is a moment, and the paces from then on."""
    began_s = time.monotonic()
    is_late = change is not None and began_s >= change[0]
    worker = int(gf.device().name[2:])
    time.sleep(cost * (change[1] if is_late else paces)[worker])
    return worker, is_late, time.monotonic() - began_s


def speeds_of(costs, results, is_late=False):
    timings = zip(costs, results, strict=True)
    return speeds((worker, cost, took_s) for cost, (worker, was_late, took_s) in timings if was_late == is_late)


def run_round(job, costs, paces):
    began_s = time.monotonic()
    results = job.run(paces).results
    seconds = time.monotonic() - began_s
    return seconds * sum(speeds_of(costs, results).values()) / sum(costs)


def first_and_steady(costs, paces, settled_from):
    """The median first round of fresh clusters, and the median of the last one's later rounds."""
    firsts = []
    for number in range(FRESH_CLUSTERS):
        with tcp_cluster(len(paces)) as (client, _), client.job(sleep, costs) as job:
            firsts.append(run_round(job, costs, paces))
            if number == FRESH_CLUSTERS - 1:
                later = [run_round(job, costs, paces) for _ in range(settled_from - 2 + STEADY_ROUNDS)]
    return median(firsts), median(later[-STEADY_ROUNDS:])


def _report_ratio(case, ratio, target):
    report(case, f"{ratio:.3f}", target, ratio <= target)


def moves():
    with tcp_cluster(len(PACES_S)) as (client, _), client.job(sleep, [1] * 1000) as job:
        moved = max([job.run(PACES_S).moved for _ in range(1 + STEADY_ROUNDS)][1:]) / 1000
    report("1000 grains, workers at 2 to 7 ms: most grains moved in a later round", f"{moved:.1%}", "2%", moved <= 0.02)


def change():
    costs, slowed, after_s = [1] * 1000, [5 * PACES_S[0], *PACES_S[1:]], 0.3
    ratios = {"turns 5 times slower": ([], []), "recovers": ([], [])}
    with tcp_cluster(6) as (client, _), client.job(sleep, costs) as job:
        for _ in range(3):
            job.run(PACES_S)
        for _ in range(STEADY_ROUNDS):
            for (during, following), (old, new) in zip(
                ratios.values(), [(PACES_S, slowed), (slowed, PACES_S)], strict=True
            ):
                began_s = time.monotonic()
                results = job.run(old, (began_s + after_s, new)).results
                seconds = time.monotonic() - began_s
                early, late = (sum(speeds_of(costs, results, is_late).values()) for is_late in (False, True))
                during.append(seconds / (after_s + (len(costs) - after_s * early) / late))
                following.append(run_round(job, costs, new))
    for event, (during, following) in ratios.items():
        _report_ratio(f"the fastest worker {event} mid-round: that round", median(during), 1.1)
        _report_ratio("the same, the next round", median(following), 1.03)


def uneven():
    costs = [100 if 400 <= index < 600 else 1 for index in range(1000)]
    first, steady = first_and_steady(costs, [pace / 20 for pace in PACES_S], 3)
    _report_ratio("200 grains side by side cost 100 times the other 800: round 1", first, 1.15)
    _report_ratio("the same, from round 3", steady, 1.04)


def straggler():
    costs, paces = [1] * 1000, [*PACES_S, 100 * PACES_S[-1]]
    with tcp_cluster(7) as (seven, _), tcp_cluster(6) as (six, _):
        jobs = [client.job(sleep, costs) for client in (seven, six)]
        pairs = [[job.run(paces).seconds for job in jobs] for _ in range(1 + STEADY_ROUNDS)][1:]
    ratio = median(with_s / without_s for with_s, without_s in pairs)
    _report_ratio(
        "a seventh worker, 100 times slower than the slowest: from round 2, over the time without it", ratio, 1.01
    )


class Counted:
    """A large value that counts how many values were pickled to make it."""

    def __init__(self, array, crossings=0):
        self.array, self.crossings = array, crossings

    def __add__(self, other):
        return Counted(self.array + other.array, self.crossings + other.crossings)

    def __deepcopy__(self, memo):
        return Counted(self.array.copy(), self.crossings)

    def __reduce__(self):
        return Counted, (self.array, self.crossings + 1)


def large_values():
    def ones(_):
        time.sleep(PACES_S[int(gf.device().name[2:])])
        return Counted(gf.device().xp.ones(8 << 20, "float32"))

    with tcp_cluster(6) as (client, _):
        for reproducible, target in ((True, 8), (False, 1)):
            total = client.map_reduce(ones, range(1000), gf.add, reproducible=reproducible, progress=False)
            assert (total.array == 1000).all()
            each = total.crossings / 6
            case = f"summing 1000 values of 32 MiB on 6 workers, `reproducible={reproducible}`"
            report(case, f"{each:.1f} values a worker cross the wire", target, each <= target)


def slow_link():
    """Each worker is behind a relay that limits its rate. The ideal is the results' bytes over the sum of the rates."""
    count, size, rates, ratios = 240, 1 << 20, [20e6, 2e6, 20e6, 20e6], []
    with tempfile.TemporaryDirectory() as folder, TcpCluster(Path(folder), GRAINFLOW_DIRECT="off") as cluster:
        cluster.start_broker()
        relays = [cluster.relay(rate) for rate in rates]
        for at, relay in enumerate(relays):
            cluster.start_worker(f"w{at}", address=relay.address)
        client = cluster.client()
        client.wait_for_workers(len(rates))
        with client.job(lambda _: bytes(size), range(count)) as job:
            for _ in range(4):
                ratios.append(job.run().seconds * sum(rates) / (count * size))
                assert sum(len(relay.recorded) for relay in relays) > count * size, "results have passed the relays by"
                for relay in relays:
                    relay.recorded.clear()
    _report_ratio("four equal workers, one behind a link 10 times slower, 1 MiB results: round 1", ratios[0], 1.1)
    _report_ratio("the same, later rounds", median(ratios[1:]), 1.1)


if __name__ == "__main__":
    main(__doc__, moves, change, uneven, straggler, large_values, slow_link)
