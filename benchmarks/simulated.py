"""The real scheduler in virtual time, for cases too long or too large for real processes."""

import gc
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
    """The broker is charged the CPU time that its scheduler takes here. Sockets and encryption are not in that."""
    draw = random.Random(0)
    world = cases.cluster([draw.uniform(0.0002, 0.0007) for _ in range(1000)], charges_broker=True)
    gc.set_threshold(10_000, 10, 1000)  # full collections of so large a world would take most of the time
    outcomes = cases.play(world, Work(10_000_000, stride=64), 2)
    for number, outcome in enumerate(outcomes, 1):
        report(f"1,000 workers, 10,000,000 grains: round {number}", f"{outcome.ratio:.3f}", 1.03, outcome.ratio <= 1.03)
    batches = world.broker.scheduler.dispatcher.batch_count
    cost_ms = world.broker.cpu_s / batches * 1000
    report("the scheduler's CPU time per batch", f"{cost_ms:.3f} ms, for {batches:,}", "0.1 ms", cost_ms <= 0.1)


if __name__ == "__main__":
    main(__doc__, long_grains, large_cluster)
