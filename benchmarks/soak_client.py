"""One of the soak's clients. It checks each answer against a plain loop, and prints a line for it, until SIGTERM."""

import contextlib
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import numpy

import grainflow as gf

PRIME = (1 << 61) - 1
WORKERS = "host0", "host1", "host2-0", "host2-1"


class NoDriver(Exception):
    pass


def fail():
    raise NoDriver


def crash():
    os._exit(139)


def hang():
    time.sleep(3600)


def mix(*numbers):
    return zlib.crc32(repr(numbers).encode())


def slowly(function, seconds):
    def slowed(*args):
        time.sleep(seconds)
        return function(*args)

    return slowed if seconds else function


def draw_work(draw):
    """A count of grains, and how long each takes."""
    return draw.choice([(20_000, 0), (400, 0.001), (100, 0.01), (12, 0.1)])


def check_map(client, draw):
    count, seconds = draw_work(draw)
    items = [draw.getrandbits(32) for _ in range(count)]
    return client.map(slowly(mix, seconds), items, speculate=draw.random() < 0.3) == list(map(mix, items))


def check_arrays(client, draw):
    items = [numpy.frombuffer(draw.randbytes(draw.choice([100, 100_000, 3_000_000])), "u1") for _ in range(12)]
    results = client.map(slowly(numpy.invert, 0.02), items)
    return all(numpy.array_equal(result, ~item) for result, item in zip(results, items, strict=True))


def check_stream_of_arrays(client, draw):
    items = [numpy.frombuffer(draw.randbytes(draw.choice([300_000, 12_000_000])), "u1") for _ in range(4)] * 10
    results = client.imap(numpy.invert, iter(items))
    return all(numpy.array_equal(result, ~item) for result, item in zip(results, items, strict=True))


class Counter(gf.Grain):
    def init(self):
        self.counts = self.item.copy()

    def input(self):
        self.counts += 1

    def result(self):
        return self.counts


def check_rounds_of_arrays(client, draw):
    items = [numpy.frombuffer(draw.randbytes(500_000), "u1") for _ in range(8)]
    with client.job(Counter, items) as job:
        return all(numpy.array_equal(job.run().results, numpy.add(items, step, dtype="u1")) for step in range(1, 16))


def check_files(client, draw):
    def reverse(file):
        Path(gf.output(f"{file.name}.out")).write_bytes(Path(file).read_bytes()[::-1])

    with tempfile.TemporaryDirectory() as folder:
        contents = {Path(folder, str(at)): draw.randbytes(draw.choice([100, 6_000_000])) for at in range(4)}
        for path, data in contents.items():
            path.write_bytes(data)
        client.map(reverse, list(map(gf.File, contents)), outputs=folder)
        return all(path.with_suffix(".out").read_bytes() == data[::-1] for path, data in contents.items())


def check_errors(client, draw):
    count, seconds = draw_work(draw)
    results = client.map(slowly(lambda item: 97 // (item % 97), seconds), range(count), errors="return", retries=1)
    seen = [None if isinstance(result, ZeroDivisionError) else result for result in results]
    return seen == [97 // (item % 97) if item % 97 else None for item in range(count)]


def check_stream(client, draw):
    count, seconds = draw_work(draw)
    return list(client.imap(slowly(mix, seconds), iter(range(count)))) == list(map(mix, range(count)))


def check_as_completed(client, draw):
    count, seconds = draw_work(draw)
    return sorted(client.as_completed(slowly(mix, seconds), range(count))) == list(enumerate(map(mix, range(count))))


def check_broken_worker(client, draw):
    """One worker fails every grain. With faults elsewhere it may be the only one for a while, hence the retries."""
    broken, trouble = draw.choice(WORKERS), draw.choice([fail, fail, crash])

    def grain(item):
        return trouble() if gf.device().name == broken else slowly(mix, 0.002)(item, broken, trouble.__name__)

    return client.map(grain, range(200), retries=50) == [mix(item, broken, trouble.__name__) for item in range(200)]


def check_bad_setup(client, draw):
    """Two workers cannot prepare. It is right to fail while no other is connected, so that is tried again."""
    troubles = {name: draw.choice([fail, crash, hang, lambda: time.sleep(2)]) for name in draw.sample(WORKERS, 2)}
    while True:
        with contextlib.suppress(NoDriver, gf.WorkerLost):
            results = client.map(slowly(mix, 0.005), range(100), setup=lambda device: troubles.get(device.name, int)())
            return results == list(map(mix, range(100)))


def check_flaky_groups(client, draw):
    def numbers(items):
        return gf.rng().integers(1 << 30, size=len(items)).tolist()

    def flaky(items):
        subprocess.run(["sleep", "0.01"], check=True)
        return fail() if os.urandom(1)[0] < 77 else numbers(items)

    options = {"vectorize": 8, "seed": draw.getrandbits(32), "retries": 30}
    return client.map(flaky, range(200), **options) == client.map(numbers, range(200), **options)


def compose(first, second):
    """Of two maps x -> a x + b. It is associative and not commutative, so it shows any grain out of place."""
    return first[0] * second[0] % PRIME, (first[1] * second[0] + second[1]) % PRIME


def affine(item, salt=0):
    return mix(item, salt) + 2, item


def check_reduction(client, draw):
    count, seconds = draw_work(draw)
    value = client.map_reduce(slowly(affine, seconds), range(count), compose)
    return value == functools.reduce(compose, map(affine, range(count)))


def check_reducing_rounds(client, draw):
    with client.job(slowly(affine, 0.001), list(range(60)), compose) as job:
        return all(
            job.run(salt).value == functools.reduce(compose, (affine(item, salt) for item in range(60)))
            for salt in range(10)
        )


class Chain(gf.Grain):
    def init(self):
        self.state = self.item

    def input(self, salt):
        time.sleep(0.001)
        self.state = mix(self.state, salt)

    def result(self):
        return self.state


def check_staged_rounds(client, draw):
    states = [draw.getrandbits(32) for _ in range(48)]
    with client.job(Chain, states) as job:
        for salt in range(15):
            states = [mix(state, salt) for state in states]
            if job.run(salt).results != states:
                return False
        return [grain.state for grain in job.grains()] == states


CHECKS = [function for name, function in globals().items() if name.startswith("check_")]


def main(seed):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    draw = random.Random(seed)
    with gf.Client(connect_timeout=120) as client:
        while not stop.is_set():
            check, began_s = draw.choice(CHECKS), time.monotonic()
            verdict = "right" if check(client, draw) else "WRONG"
            print("answer", check.__name__.removeprefix("check_"), verdict, time.monotonic() - began_s, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
