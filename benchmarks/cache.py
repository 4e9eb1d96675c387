"""Whether a new broadcast value costs a worker more as its host's cache fills."""

import os
import time

from common import main, report

import grainflow as gf

STEPS, PAIRS = 50, 7


def _step_s(client, steps):
    """The worker's CPU time for a job that uses a new value."""
    began_s = client.map(lambda _: time.process_time(), [0])[0]
    for _ in range(steps):
        shared = client.broadcast(os.urandom(1000))
        client.map(lambda index, shared=shared: shared.value[index], [0])
    return (client.map(lambda _: time.process_time(), [0])[0] - began_s) / steps


def new_broadcast():
    with gf.LocalCluster(1) as cluster, gf.Client(cluster) as full:
        _step_s(full, 800)
        ratios = []
        for _ in range(PAIRS):
            with gf.LocalCluster(1) as fresh, gf.Client(fresh) as empty:
                _step_s(empty, 5)  # it imports what broadcasts need
                ratios.append(_step_s(full, STEPS) / _step_s(empty, STEPS))
    ratio = sorted(ratios)[PAIRS // 2]
    case = "a new broadcast with 800 or more in the cache: the worker's CPU time, over that for the first ones"
    report(case, f"{ratio:.2f}", "the same: 1.2, for noise", ratio <= 1.2)


if __name__ == "__main__":
    main(__doc__, new_broadcast)
