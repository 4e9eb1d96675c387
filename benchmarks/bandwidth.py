"""48 arrays of 4 MiB out to two workers and back, with the results kept. A byte counts once for its round trip.

`between_hosts` compares with Dask, MPI and one bare ZeroMQ socket. The client, the broker or scheduler, and each worker
have a network namespace, made inside the seal. `one_host` compares grainflow's own routes with the bare copies that
shared memory takes. `compare.py arrays` has the peers on one host.
"""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import time
from statistics import median
from unittest import mock

import numpy as np
import psutil
import sealed
from common import Network, main, report, tcp_cluster
from comparison.grains import no_op
from comparison.systems import MpiForArrays

from grainflow_protocol.wire import heap

ARRAYS, ARRAY_BYTES = 48, 4 << 20
PASSES, TRIAL_S = 3, 2.0
WORKERS = "worker0", "worker1"
PORT = 7555
ROLE = "--role"  # how this script is started on a host


def cpu_seconds():
    """Of every process in the seal."""
    return sum(sum(process.info["cpu_times"][:2]) for process in psutil.process_iter(["cpu_times"]))


def measure(mapper):
    """The median MB/s of the trials, and their CPU seconds per GB. One before them warms up, and is checked."""
    items = [np.random.default_rng(seed).random(ARRAY_BYTES // 8) for seed in range(ARRAYS)]
    assert all(np.array_equal(np.frombuffer(got), item) for got, item in zip(mapper(items), items, strict=True))
    rates, before_s, until_s = [], cpu_seconds(), time.perf_counter() + TRIAL_S
    while (began_s := time.perf_counter()) < until_s:
        results = mapper(items)
        rates.append(ARRAYS * ARRAY_BYTES / 1e6 / (time.perf_counter() - began_s))
        del results
    return median(rates), (cpu_seconds() - before_s) / (len(rates) * ARRAYS * ARRAY_BYTES / 1e9)


def compare(case, pairs, target=None):
    """Each pair has our figures and the other's, from one pass."""
    ratio = median(ours[0] / other[0] for ours, other in pairs)
    (our_rate, our_cpu), (rate, cpu) = np.median(pairs, axis=0)
    figure = f"{ratio:.2f} ({our_rate:.0f} and {rate:.0f} MB/s; {our_cpu:.2f} and {cpu:.2f} CPU s per GB)"
    if target is None:
        print(f"| {case} | {figure} | none | |", flush=True)
    else:
        report(case, figure, target, ratio >= target)


# What runs on the hosts


def grainflow_client(address, *flags):
    import grainflow as gf

    client = gf.Client(address, insecure=bool(flags), connect_timeout=60)
    client.wait_for_workers(len(WORKERS))
    return functools.partial(client.map, no_op)


def dask_client(address):
    from distributed import Client

    client = Client(address, timeout=60)
    client.wait_for_workers(len(WORKERS))

    def mapper(items):
        scattered = client.scatter(items, hash=False, direct=True)
        return client.gather(client.map(no_op, scattered, pure=False), direct=True)

    return mapper


def mpi_client():
    from mpi4py.futures import MPIPoolExecutor

    executor = MPIPoolExecutor()
    return lambda items: list(executor.map(no_op, items))


def bare_socket(end, address, public="", secret=""):
    """Each array is one frame, which Python never copies, and eight are in flight."""
    import zmq

    socket = zmq.Context.instance().socket(zmq.DEALER)
    if secret:
        socket.curve_publickey, socket.curve_secretkey = public.encode(), secret.encode()
        if end == "mirror":
            socket.curve_server = True
        else:
            socket.curve_serverkey = public.encode()
    if end == "mirror":
        socket.bind(address)
        while True:
            socket.send(socket.recv(copy=False), copy=False)
    socket.connect(address)

    def mapper(items):
        results = []
        for sent, item in enumerate(items):
            results += [socket.recv(copy=False)] if sent >= 8 else []
            socket.send(item, copy=False)
        return results + [socket.recv(copy=False) for _ in items[len(results) :]]

    return mapper


# The commands of each system. The client's comes last.


def role(function, *arguments):
    return [sys.executable, os.path.abspath(__file__), ROLE, function.__name__, *arguments]


def grainflow(on, addresses, *flags, direct="tcp"):
    """The namespaces share a kernel, so shared memory is turned off, as it would be between real hosts."""
    address = f"tcp://{addresses['broker']}:{PORT}"
    command = ["env", f"GRAINFLOW_DIRECT={direct}", f"GRAINFLOW_TOKEN={os.urandom(24).hex()}"]
    run = [*command, sys.executable, "-m", "grainflow"]
    yield on("broker", [*run, "broker", "--bind", address, *flags])
    for name in WORKERS:
        yield on(name, [*run, "worker", address, "--device", "cpu", "--procs", "1", *flags])
    yield on("client", [*command, *role(grainflow_client, address, *flags)])


def dask(on, addresses):
    address, quiet = f"tcp://{addresses['broker']}:{PORT}", "--no-dashboard"
    yield on("broker", ["dask", "scheduler", "--host", addresses["broker"], "--port", str(PORT), quiet])
    for name in WORKERS:
        yield on(name, ["dask", "worker", address, "--host", addresses[name], "--nthreads", "1", quiet])
    yield on("client", role(dask_client, address))


def mpi(on, addresses):
    settings = [f"{name}={value}" for name, value in (MpiForArrays.environment | {"FI_TCP_IFACE": "eth0"}).items()]
    rank = [sys.executable, "-m", "mpi4py.futures", *role(mpi_client)[1:]]
    ranks = [word for name in ("client", *WORKERS) for word in (":", "-n", "1", *on(name, rank))]
    yield ["env", *settings, "mpiexec", *ranks[1:]]


def bare(on, addresses, is_encrypted=False):
    import zmq

    address = f"tcp://{addresses[WORKERS[0]]}:{PORT}"
    keys = [key.decode() for key in zmq.curve_keypair()] if is_encrypted else []
    yield on(WORKERS[0], role(bare_socket, "mirror", address, *keys))
    yield on("client", role(bare_socket, "client", address, *keys))


SYSTEMS = {
    "grainflow": lambda *hosts: grainflow(*hosts, "--insecure"),
    "Dask": dask,
    "MPI": mpi,
    "a bare socket": bare,
    "grainflow, encrypted": grainflow,
    "a bare CURVE socket": functools.partial(bare, is_encrypted=True),
    "the relay, encrypted": functools.partial(grainflow, direct="off"),
}


def visit(system):
    """Only the system that is being timed exists."""
    with Network() as network, contextlib.ExitStack() as stack:
        addresses = {name: network.add_host(name) for name in ("client", "broker", *WORKERS)}
        *servers, client = system(network.command_on, addresses)
        for command in servers:
            server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0)
            stack.callback(server.wait)
            stack.callback(os.killpg, server.pid, signal.SIGKILL)
        done = subprocess.run(client, capture_output=True, text=True, timeout=120)
    if not (found := re.search(r"figures: (\S+) (\S+)", done.stdout)):
        sys.exit(done.stdout + done.stderr)
    return float(found[1]), float(found[2])


def between_hosts():
    sealed.require()
    subprocess.run(["mount", "-t", "tmpfs", "namespaces", "/run"], check=True)  # the seal's own, for `ip netns`
    os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
    passes = [{name: visit(system) for name, system in SYSTEMS.items()} for _ in range(PASSES)]
    for ours, other, target in (
        ("grainflow", "Dask", 1.0),
        ("grainflow", "MPI", 1.0),
        ("grainflow", "a bare socket", None),
        ("grainflow, encrypted", "a bare CURVE socket", 0.9),
        ("grainflow, encrypted", "the relay, encrypted", None),
    ):
        compare(f"Between hosts: {ours}, over {other}", [(each[ours], each[other]) for each in passes], target)


def copies(items):
    """What shared memory takes, with no messages: each array into a ring and out of it, each way. Results are kept."""
    there, item_copy, back = (heap.allocate(ARRAY_BYTES) for _ in range(3))
    results = [heap.allocate(ARRAY_BYTES) for _ in items]
    for item, result in zip(items, results, strict=True):
        there[:] = memoryview(item).cast("B")
        item_copy[:] = there
        back[:] = item_copy
        result[:] = back
    return results


def one_host():
    for name, mode in (("shared memory", "auto"), ("direct links", "tcp"), ("the relay", "off")):
        floor = measure(copies)
        with mock.patch.dict(os.environ, GRAINFLOW_DIRECT=mode), tcp_cluster(len(WORKERS)) as (client, _):
            ours = measure(functools.partial(client.map, no_op))
        compare(f"One host, encrypted: {name}, over four copies on one core", [(ours, floor)])


if __name__ == "__main__":
    if sys.argv[1:2] == [ROLE]:
        print("figures:", *measure(globals()[sys.argv[2]](*sys.argv[3:])), flush=True)
    else:
        sealed.enter()
        main(__doc__, between_hosts, one_host)
