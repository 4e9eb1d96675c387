"""48 arrays of 4 MiB out to two workers and back, with the results kept. A byte counts once for its round trip.

`between_hosts` compares with Dask, MPI and one bare ZeroMQ socket. The client, the broker or scheduler, and each worker
have a network namespace, made inside the seal. `one_host` compares grainflow's own routes with the copies that the
client cannot avoid. `compare.py arrays` has the peers on one host.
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


def rates(mapper):
    """MB/s of each trial, after one that warms up and is checked."""
    items = [np.random.default_rng(seed).random(ARRAY_BYTES // 8) for seed in range(ARRAYS)]
    assert all(np.array_equal(np.frombuffer(got), item) for got, item in zip(mapper(items), items, strict=True))
    found, until_s = [], time.perf_counter() + TRIAL_S
    while (began_s := time.perf_counter()) < until_s:
        results = mapper(items)
        found.append(ARRAYS * ARRAY_BYTES / 1e6 / (time.perf_counter() - began_s))
        del results
    return found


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
    if not (found := re.search(r"rate: (\S+)", done.stdout)):
        sys.exit(done.stdout + done.stderr)
    return float(found[1])


def between_hosts():
    sealed.require()
    subprocess.run(["mount", "-t", "tmpfs", "namespaces", "/run"], check=True)  # the seal's own, for `ip netns`
    os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
    passes = [{name: visit(system) for name, system in SYSTEMS.items()} for _ in range(PASSES)]

    def compare(ours, other, target=None):
        ratio = median(each[ours] / each[other] for each in passes)
        both = " and ".join(f"{median(each[name] for each in passes):.0f}" for name in (ours, other))
        case, figure = f"Between hosts: {ours}, over {other}", f"{ratio:.2f} ({both} MB/s)"
        if target is None:
            print(f"| {case} | {figure} | none | |")
        else:
            report(case, figure, target, ratio >= target)

    compare("grainflow", "Dask", 1.0)
    compare("grainflow", "MPI", 1.0)
    compare("grainflow", "a bare socket")
    compare("grainflow, encrypted", "a bare CURVE socket", 0.9)
    compare("grainflow, encrypted", "the relay, encrypted")


def copies(items):
    """What the client does, with no other process: each array into reused memory, and out into memory of its own."""
    reused, results = heap.allocate(ARRAY_BYTES), [heap.allocate(ARRAY_BYTES) for _ in items]
    for item, result in zip(items, results, strict=True):
        reused[:] = memoryview(item).cast("B")
        result[:] = reused
    return results


def one_host():
    floor = median(rates(copies))
    for name, mode in (("shared memory", "auto"), ("direct links", "tcp"), ("the relay", "off")):
        with mock.patch.dict(os.environ, GRAINFLOW_DIRECT=mode), tcp_cluster(len(WORKERS)) as (client, _):
            rate = median(rates(functools.partial(client.map, no_op)))
        figure = f"{rate / floor:.2f} ({rate:.0f} and {floor:.0f} MB/s)"
        print(f"| One host, encrypted: {name}, over the client's two copies alone | {figure} | none | |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == [ROLE]:
        print("rate:", median(rates(globals()[sys.argv[2]](*sys.argv[3:]))), flush=True)
    else:
        sealed.enter()
        main(__doc__, between_hosts, one_host)
