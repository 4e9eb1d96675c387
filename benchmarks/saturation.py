"""How many workers one real broker can serve.

The workers are real encrypted connections on loopback, a hundred to a process. They run no grains: each reports a batch
once the time that it would have taken has passed. They and the client share this machine's cores with the broker.
"""

import contextlib
import heapq
import itertools
import multiprocessing
import pickle
import random
import resource
import select
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import zmq
from common import TOKEN, TcpCluster, cpu_seconds, main, report, timed

from grainflow_protocol.wire import features, sockets
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON, new_id
from grainflow_protocol.wire.keys import derive_keys
from grainflow_protocol.wire.link import Link

WORKERS, PER_PROCESS = (100, 200, 400, 800), 100
ROUND_S = 4.0
EVEN_S = 0.02  # what a grain of `even` takes on any worker
_LIFE_S = 300.0


def grain_s(number):
    return random.Random(number).uniform(0.002, 0.007)


class LightWorker:
    def __init__(self, context, address, keys, number, timers):
        self.socket = socket = sockets.open_socket(context, zmq.DEALER, address, sockets.SILENCE_S)
        socket.curve_serverkey, socket.curve_publickey = keys.broker_public, keys.peer_public
        socket.curve_secretkey = keys.peer_secret
        socket.connect(address)
        self._number, self._timers, self._link = number, timers, Link()
        self._usual_s, self._free_s = grain_s(number), 0.0
        self._paces = {}  # by job
        hello = m.Hello("worker", new_id(), PYTHON, name=f"w-{number}", features=features.ALL)
        hello.hardware = m.Hardware("cpu", "", "", 1, 1)
        self._link.send(hello)

    def serve(self):
        while True:
            for frame in self._link.take_frames():
                self.socket.send(frame)
            if not sockets.is_readable(self.socket):
                return
            for message, _ in self._link.receive(self.socket.recv()):
                self._receive(message, time.monotonic())

    def _receive(self, message, now_s):
        if type(message) is m.Open:
            self._paces[message.job] = EVEN_S if message.spec.name == "even" else self._usual_s
        elif type(message) is m.Prepare:
            self._link.send(m.Loading(message.job, has_ended=True))
        elif type(message) is m.Batch:
            self._free_s = max(self._free_s, now_s) + (message.stop - message.start) * self._paces[message.job]
            heapq.heappush(self._timers, (self._free_s, message.batch, self, message, now_s))

    def finish(self, batch, arrived_s):
        start, stop = batch.start, batch.stop
        ran = [(start, stop, (stop - start) * self._paces[batch.job])]
        done = m.Report(batch.job, batch.batch, ran, [], [(start, stop)], m.Times(), time.monotonic() - arrived_s)
        self._link.send(done, [pickle.dumps(list(range(start, stop)))])
        self.serve()


def serve_workers(address, numbers):
    context, keys, timers, poller, workers = zmq.Context(), derive_keys(TOKEN), [], select.epoll(), {}
    for number in numbers:
        worker = LightWorker(context, address, keys, number, timers)
        workers[worker.socket.fileno()] = worker
        poller.register(worker.socket.fileno(), select.EPOLLIN)
        worker.serve()
    until_s = time.monotonic() + _LIFE_S
    while (now_s := time.monotonic()) < until_s:
        if timers and timers[0][0] <= now_s + 1e-5:
            _, _, worker, *batch = heapq.heappop(timers)
            worker.finish(*batch)
        else:
            for descriptor, _ in poller.poll(timers[0][0] - now_s if timers else 1.0):
                workers[descriptor].serve()


def clusters():
    """One cluster as it grows: its size, a client and the broker's process."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, TcpCluster(Path(folder)) as cluster, contextlib.ExitStack() as stack:
        broker = psutil.Process(cluster.start_broker().pid)
        client = cluster.client()
        for before, count in itertools.pairwise((0, *WORKERS)):
            for first in range(before, count, PER_PROCESS):
                arguments = cluster.address, range(first, first + PER_PROCESS)
                process = multiprocessing.get_context("spawn").Process(target=serve_workers, args=arguments)
                process.start()
                stack.callback(process.kill)
            client.wait_for_workers(count, timeout=60)
            yield count, client, broker


def even(item):
    return item


def uneven(item):
    return item


def balance():
    for count, client, broker in clusters():
        speed = sum(1 / grain_s(number) for number in range(count))
        with client.job(uneven, range(grains := int(ROUND_S * speed))) as job:
            first_s, before_s = timed(job.run), cpu_seconds({"": broker})
            later_s = [timed(job.run) for _ in range(2)]
            busy = (cpu_seconds({"": broker}) - before_s) / sum(later_s)
        first, later = first_s * speed / grains, median(later_s) * speed / grains
        load = f"the broker uses {busy:.0%} of a core and {broker.memory_info().rss / 1e6:.0f} MB"
        case = f"{count} workers, {ROUND_S:g} s of 2 to 7 ms grains: time over the ideal"
        report(case, f"{first:.3f} in round 1, then {later:.3f}; {load}", 1.05, later <= 1.05)


def ceiling(rounds=10):
    """With one short grain for each worker, a round is mostly the broker's time to serve them all."""
    for count, client, broker in clusters():
        assert client.map(even, range(20 * count)) == list(range(20 * count))  # now every worker has loaded it
        with client.job(even, range(count)) as job:
            job.run()
            before_s = cpu_seconds({"": broker})
            done = [job.run() for _ in range(rounds)]
            spent_s = cpu_seconds({"": broker}) - before_s
        batches = sum(sum(map(bool, each.counts.values())) for each in done)  # the balancer may use fewer workers
        cost = f"{spent_s / batches * 1e6:.0f} µs of the broker's CPU for each of {batches // rounds} batches"
        figure = f"{median(each.seconds for each in done) * 1000:.0f} ms; {cost}"
        print(f"| {count} workers, a round of one {EVEN_S * 1000:g} ms grain each | {figure} | none | |", flush=True)


if __name__ == "__main__":
    main(__doc__, balance, ceiling)
