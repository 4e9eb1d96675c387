"""What checkpoints and snapshots cost, and what a kill loses. Grains sleep, as a host does while its GPU works."""

import contextlib
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy
from common import TcpCluster, main, report, tcp_cluster, timed

import grainflow as gf

KILLED = """
import sys, time, grainflow as gf

def grain(index):
    time.sleep(0.01)
    with open(log, "a") as file:
        file.write(f"{index} {time.monotonic()}\\n")
    return index

kind, log, journal = sys.argv[1:]
with gf.Client() as client:
    if kind == "map":
        assert client.map(grain, range(600), checkpoint=journal) == list(range(600))
    else:
        assert client.map_reduce(grain, range(600), gf.add, checkpoint=journal) == sum(range(600))
"""
# Grains of 10 ms travel ten to a batch. This gives no-ops a journal in as many pieces, without the hours.
SMALL_BATCHES = "from grainflow_broker.core.balance import batches; batches._MOST_GRAINS = 10"


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def ten_ms(_):
    time.sleep(0.01)
    return numpy.zeros(1000, "float32")


def journal():
    with tcp_cluster(2) as (client, _), scratch() as folder:

        def run(checkpoint):
            client.map(ten_ms, range(600), checkpoint=checkpoint, progress=False)

        run(None)
        cost = median(timed(run, folder / f"{number}.db") / timed(run, None) for number in range(7)) - 1
    report("a journal, on a 3 s `map` of 10 ms grains with 4 kB results", f"{cost:+.1%}", "2%", cost < 0.02)


def _lost_by_a_kill(cluster, kind, after_s):
    """How long before the kill the oldest grain that then ran again had finished."""
    with scratch() as folder:
        arguments = kind, (log := folder / "log"), folder / "run.db"
        script = cluster.run_script(KILLED, *arguments)
        while not log.exists():
            assert script.poll() is None, script.log.read_text()
            time.sleep(0.005)
        time.sleep(after_s)
        killed_s = time.monotonic()
        script.kill()
        script.wait()
        again = cluster.run_script(KILLED, *arguments)
        assert again.wait() == 0, again.log.read_text()
        runs = [(index, float(ended_s)) for index, ended_s in map(str.split, log.read_text().splitlines())]
    repeated = {index for index, ended_s in runs if ended_s > killed_s}
    return max(killed_s - ended_s for index, ended_s in runs if index in repeated)


def kill():
    draw = random.Random(1)
    with scratch() as folder, TcpCluster(folder) as cluster:
        cluster.start_broker()
        cluster.start_worker("w", procs=2)
        cluster.client().wait_for_workers(2)
        for kind in ("map", "map_reduce"):
            lost_s = max(_lost_by_a_kill(cluster, kind, draw.uniform(2.1, 2.9)) for _ in range(5))
            case = f"finished work lost by `kill -9` in a `{kind}`: the most of 5 kills"
            report(case, f"{lost_s:.2f} s", "2 s", lost_s <= 2)


def resume():
    items = list(range(1_000_000))
    with scratch() as folder, TcpCluster(folder) as cluster:
        cluster.start_broker(**cluster.patched(SMALL_BATCHES))
        cluster.start_worker("w", procs=2)
        client = cluster.client()

        def run():
            assert client.map(abs, items, checkpoint=folder / "run.db", progress=False) == items

        run()
        before = sum(worker.grains for worker in client.workers())
        seconds = median(timed(run) for _ in range(3))
        assert sum(worker.grains for worker in client.workers()) == before
    report("resuming a `map` with 1,000,000 grains done, ten to a batch", f"{seconds:.2f} s", "3 s", seconds < 3)


def snapshots():
    class Particles(gf.Grain):
        def init(self):
            self.positions = numpy.zeros(1 << 15)

        def compute(self):
            time.sleep(0.005)
            self.positions[0] += 1

    class Unsaved(Particles):
        rebuildable = True

    def rounds(kind):
        with client.job(kind, range(32), progress=False) as job:
            job.run()
            return timed(lambda: [job.run() for _ in range(100)])

    with tcp_cluster(2) as (client, _):
        cost = median(rounds(Particles) / rounds(Unsaved) for _ in range(3)) - 1
    report("snapshots of 8 MiB of state, over 100 rounds of 80 ms", f"{cost:+.1%}", "3%", cost < 0.03)


if __name__ == "__main__":
    main(__doc__, journal, kill, resume, snapshots)
