"""What the benchmarks share: clusters over encrypted TCP on loopback, and the printing of figures."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/support")]  # simulator, clusters

from clusters import TOKEN, TcpCluster
from namespaces import Network as Network


@contextlib.contextmanager
def tcp_cluster(workers, is_encrypted=True):
    """A client whose workers are `w-0`, `w-1`, ..., and the processes by role."""
    flags = () if is_encrypted else ("--insecure",)
    warnings.filterwarnings("ignore", "insecure")  # it is on loopback
    with tempfile.TemporaryDirectory() as folder, TcpCluster(Path(folder)) as cluster:
        broker = cluster.start_broker(*flags)
        supervisor = cluster.start_worker("w", *flags, procs=workers)
        client = cluster.client(token=TOKEN if is_encrypted else None, insecure=not is_encrypted)
        pids = {"client": os.getpid(), "broker": broker.pid, "supervisor": supervisor.pid}
        pids |= {worker.name: worker.pid for worker in client.wait_for_workers(workers)}
        yield client, {role: psutil.Process(pid) for role, pid in pids.items()}


class SpreadJob:
    """Rounds of one grain on each worker. If the balancer gathers them on fewer, which is less work, it starts anew."""

    def __init__(self, client, function, items):
        self._open, self._job = lambda: client.job(function, items), None

    def run(self):
        self._job = self._job or self._open()
        done = self._job.run()
        if sum(map(bool, done.counts.values())) < len(done.results):
            self._job.close()
            self._job = None
        return done.results


def cpu_seconds(processes):
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes.values())  # Linux's CPU clocks


def timed(action, *arguments):
    began_s = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began_s


def megabytes(processes):
    return {role: process.memory_info().rss / 1e6 for role, process in processes.items()}


missed = []


def report(case, figure, target, is_met):
    if not is_met:
        missed.append(case)
    print(f"| {case} | {figure} | {target} | {'met' if is_met else 'MISSED'} |", flush=True)


def main(description, *cases):
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(by_name)} (default: all)")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    options = parser.parse_args()
    names = options.cases
    if unknown := set(names) - set(by_name):
        parser.error(f"there is no case {unknown.pop()}")
    print("| Case | Measured | Target | |\n|---|---|---|---|")
    for name in names or by_name:
        by_name[name]()
    if options.check and missed:
        sys.exit(f"Missed: {'; '.join(missed)}")
