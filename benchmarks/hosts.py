"""From ssh names to a result, and what faults leave behind. Needs root, iproute2 and openssh-server.

Each host is a network namespace with a real sshd and an empty home. The package index is another, which serves
compressed wheels over HTTP. All share this machine's cores, and no time goes on a real network.
"""

import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from common import main, report

from clusters import eventually
from ssh_hosts import ONLY_SSH, HeldJob, Lab, kill, why_not

GRACE_S = 5
WHEN = "the first time", "after that"
FIRST_RESULT = """
    import json, os, time
    import grainflow as gf

    def blur(seed):
        import numpy, PIL.Image, scipy.ndimage
        noise = numpy.random.default_rng(seed).integers(0, 255, (64, 64), "uint8")
        return PIL.Image.fromarray(scipy.ndimage.gaussian_filter(noise, 2)).size

    with gf.Client() as client:
        assert client.map(blur, [1]) == [(64, 64)]
        first_s = time.time()
        client.wait_for_workers(count := len(os.environ["GRAINFLOW_HOSTS"].split(",")))
        assert len(client.on_each_worker(lambda: blur(1))) == count
        print(json.dumps([first_s, time.time()]))
"""
LINK = """
    import json, statistics, time
    import numpy
    import grainflow as gf

    def timed(action):
        began_s = time.perf_counter()
        action()
        return time.perf_counter() - began_s

    with gf.Client() as client, client.job(abs, [1]) as job:
        arrays = [numpy.zeros(4 << 20, "uint8")] * 16
        trip_s = statistics.median(timed(job.run) for _ in range(500))
        copy_s = min(timed(lambda: client.map(lambda array: array, arrays)) for _ in range(3))
        print(json.dumps([trip_s * 1e3, 2 * sum(each.nbytes for each in arrays) / copy_s / 1e6]))
"""


@contextlib.contextmanager
def bare_hosts(count, packages=()):
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), packages, zipfile.ZIP_DEFLATED) as lab:
        hosts = [f"box{number}" for number in range(1, count + 1)]
        for host in hosts:
            lab.add_host(host)
        yield lab, hosts


def printed(lab, source, hosts):
    done = lab.run_script(source, GRAINFLOW_HOSTS=",".join(hosts))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def start_times(lab, hosts):
    """From starting Python to the first result and to one from every host: cold, and the median of three more."""
    times = []
    for _ in range(4):
        began_s = time.time()
        times.append([at_s - began_s for at_s in printed(lab, FIRST_RESULT, hosts)])
    return times[0], [statistics.median(column) for column in zip(*times[1:], strict=True)]


def start():
    with bare_hosts(10, ["scipy", "pillow"]) as (lab, hosts):
        two = start_times(lab, hosts[:2])
        for when, (first_s, all_s), target_s in zip(WHEN, two, (30, 3), strict=True):
            figure = f"{first_s:.1f} s, and {all_s:.1f} s for both"
            report(f"Two bare hosts to a first result, {when}", figure, f"under {target_s} s", first_s < target_s)
        for when, few, many in zip(WHEN, two, start_times(lab, hosts[2:]), strict=True):
            figure = f"{many[0]:.1f} s, {many[0] / few[0]:.1f} times two, on {os.cpu_count()} cores in all"
            report(f"Eight hosts, {when}", figure, "under twice, where cores allow", many[0] < 2 * few[0])


def seconds_until_empty(lab, hosts):
    began_s = time.monotonic()
    eventually(lambda: not any(map(lab.processes, hosts)), 60)
    return time.monotonic() - began_s


def leftovers():
    with bare_hosts(2) as (lab, hosts):
        with HeldJob(lab, *hosts).script as script:
            script.kill()
            seconds = seconds_until_empty(lab, hosts)
        report("`kill -9` of the script, until no process is left", f"{seconds:.2f} s", "under 5 s", seconds < 5)
        job = HeldJob(lab, *hosts, cluster=f"gf.SSHCluster({hosts}, grace={GRACE_S})")
        kill(frozen := lab.processes("laptop"), signal.SIGSTOP)
        seconds = seconds_until_empty(lab, hosts)
        report(f"A frozen laptop, with `grace={GRACE_S}`", f"{seconds:.2f} s", "by the grace", seconds < GRACE_S + 1)
        kill(frozen, signal.SIGCONT)
        report_answer("The laptop wakes", job)


def report_answer(case, job):
    began_s = time.monotonic()
    is_right = job.finish()
    figure = f"{'right' if is_right else 'wrong'}, {time.monotonic() - began_s:.1f} s later"
    report(case, figure, "the right answer", is_right)


def faults():
    with bare_hosts(3) as (lab, hosts):

        def with_broker(is_wanted):
            return next(host for host in hosts if bool(lab.named(host, "broker", "--bind")) == is_wanted)

        for case, choose, harm, heal in (
            ("Every ssh process is killed", lambda: lab.named("laptop", "ssh"), kill, lambda _: None),
            ("A host is killed", lambda: with_broker(False), lab.cut_power, lab.boot),
            ("The broker's host is killed", lambda: with_broker(True), lab.cut_power, lab.boot),
            ("The broker's host is unplugged", lambda: with_broker(True), lab.network.unplug, lab.network.plug),
        ):
            job = HeldJob(lab, *hosts)
            harm(victim := choose())
            report_answer(case, job)
            heal(victim)


def links():
    with bare_hosts(2) as (lab, hosts):
        lab.confine(hosts[1], *ONLY_SSH)
        for host, way in zip(hosts, ("A direct link", "A tunnel"), strict=True):
            trip_ms, rate = printed(lab, LINK, [host])
            report(f"{way}: a round; 4 MiB arrays out and back", f"{trip_ms:.2f} ms; {rate:.0f} MB/s", "none", True)


if __name__ == "__main__":
    if reason := why_not():
        sys.exit(f"This {reason}.")
    main(__doc__, start, leftovers, faults, links)
