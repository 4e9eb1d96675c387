"""The grains, which are the same for every system. Workers import this, so it imports little."""

import contextlib
import functools
import os
import time
from collections import Counter

PACES_S = [0.002, 0.003, 0.004, 0.005, 0.006, 0.007]


def no_op(item):
    return item


def spin(seconds):
    end_s = time.perf_counter() + seconds
    while time.perf_counter() < end_s:
        pass
    return seconds


def nap(item):
    time.sleep(PACES_S[0])
    return item


def long_nap(item):
    time.sleep(0.025)
    return item


def process_id(_):
    time.sleep(0.02)  # so that the next grain goes elsewhere
    return os.getpid()


@functools.cache
def _keep_freed_memory():
    """Otherwise a grain has no page faults or 3,000, by the luck of its process's heap, which hides any overhead."""
    import ctypes

    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def ep_tally(first_pair):
    import nas_ep

    _keep_freed_memory()
    return nas_ep.tally(first_pair)


@functools.cache
def _rank():
    """Each worker process takes the first free rank, and with it a pace. No system is told of either."""
    if "HQ_CPUS" in os.environ:  # HyperQueue starts a process for each task, so there the pace belongs to the core
        return int(os.environ["HQ_CPUS"])
    for rank in range(len(PACES_S)):
        path = os.path.join(os.environ["TMPDIR"], f"rank-{rank}")
        with contextlib.suppress(FileExistsError):
            os.symlink(str(os.getpid()), path)
        if os.readlink(path) == str(os.getpid()):
            return rank
    raise RuntimeError(f"more than {len(PACES_S)} processes have run grains")


def _sleep(cost):
    rank, began_s = _rank(), time.perf_counter()
    time.sleep(cost * PACES_S[rank])
    return rank, time.perf_counter() - began_s


# Two functions, because grainflow remembers paces by function, and each must have a first round.
def coarse(cost):
    return _sleep(cost)


def fine(cost):
    return _sleep(cost / 10)


def speeds(timings):
    """Work per second by worker, from each grain's worker, cost and seconds. Sleeps stretch, so they are measured."""
    work, seconds = Counter(), Counter()
    for worker, cost, took_s in timings:
        work[worker] += cost
        seconds[worker] += took_s
    return {worker: work[worker] / seconds[worker] for worker in work}


class Chunk:
    """Dask searches every element of a plain list, and leaves this alone."""

    def __init__(self, items):
        self.items = items


def each(function, chunk):
    return Chunk(list(map(function, chunk.items)))


class Actor:
    def no_op(self, item):
        return item
