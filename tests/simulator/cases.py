"""The balancer's cases without faults. Each gives round times over the ideal."""

import heapq
import random
from typing import NamedTuple

from simulator.work import Work
from simulator.world import World


class Outcome(NamedTuple):
    ratio: float
    seconds: float
    moved: int
    counts: dict


def ideal_s(world, work):
    total = work.count if work.stride > 1 else sum(map(work.cost, range(work.count)))
    return total / sum(host.lanes / host.grain_s for host in world.hosts if not host.is_gone)


def cluster(paces, seed=0, *, jitter=0.02, charges_broker=False, **details):
    world = World(seed, jitter=jitter, is_checked=len(paces) < 20, charges_broker=charges_broker)
    for grain_s in paces:
        world.add_host(grain_s, **details)
    return world


def play(world, work, rounds, before_round=lambda number: None, **options):
    outcomes = []

    def script(client):
        job = client.prepare(work, rounds=True, **options)
        for number in range(rounds):
            before_round(number)
            began_s = world.now_s
            yield (call := client.start(job, 0))
            call.check()
            seconds = world.now_s - began_s
            outcomes.append(Outcome(seconds / ideal_s(world, work), seconds, call.round.end.moved, call.round.counts))
        client.abandon(job.ledger)

    world.add_client(script)
    world.run(1e6)
    return outcomes


def long_grains(seed):
    """40 grains of unequal cost on 4 workers: the seconds of grainflow, and of a queue that deals one at a time."""
    draw = random.Random(seed)
    paces = [draw.uniform(1, 5) for _ in range(4)]
    costs = [draw.lognormvariate(0, 0.5) for _ in range(40)]
    free = [(0.0, at) for at in range(len(paces))]
    for cost in costs:
        free_s, at = free[0]
        heapq.heapreplace(free, (free_s + cost * paces[at], at))
    (outcome,) = play(cluster(paces, seed, jitter=0), Work(len(costs), costs.__getitem__), 1)
    return outcome.seconds, max(free)[0]
