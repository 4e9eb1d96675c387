"""The real scheduler in virtual time, for cases too long or too large for real processes."""

import random
from statistics import mean

from common import main, report

from simulator import Work, cases


def long_grains():
    ratios = [ours_s / queue_s for ours_s, queue_s in map(cases.long_grains, range(100))]
    ahead, behind = sum(ratio < 0.999 for ratio in ratios), sum(ratio > 1.001 for ratio in ratios)
    figure = f"{mean(ratios):.3f} of a one-at-a-time queue's time (ahead in {ahead} draws, behind in {behind})"
    report("40 long grains of unequal cost on 4 workers, 100 draws", figure, "under 1", mean(ratios) < 1)


def large_cluster():
    draw = random.Random(0)
    paces = [draw.uniform(0.0002, 0.0007) for _ in range(1000)]
    costs_s = []
    for count, dearer in ((1_000_000, 10), (10_000_000, 1)):  # rounds of the same length
        world = cases.cluster([pace * dearer for pace in paces])
        (outcome,) = cases.play(world, Work(count, stride=64 // dearer), 1)
        costs_s.append(world.broker.cpu_s / world.broker.scheduler.dispatcher.batch_count)
    report("1,000 workers, 10,000,000 grains: round 1", f"{outcome.ratio:.3f}", 1.03, outcome.ratio <= 1.03)
    figure = (
        f"{costs_s[1] * 1e6:.0f} µs, and {costs_s[0] * 1e6:.0f} µs with a tenth of the grains, each ten times as long"
    )
    report("the scheduler's CPU time per batch", figure, "no growth", costs_s[1] < 1.2 * costs_s[0])


if __name__ == "__main__":
    main(__doc__, long_grains, large_cluster)
