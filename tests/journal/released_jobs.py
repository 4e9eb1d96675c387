"""The jobs whose journals are in released/. Each takes a client and a call's options, and returns its answer.

The journals hold fingerprints of this module's name and bytecode. Add to it, but never rename it or change its code.
"""

# A formatter or a linter's fix can change bytecode, so both are off.
# fmt: off
# ruff: noqa

import collections
import enum
import functools
import os

import numpy as np

import grainflow as gf
from grainflow import Broadcast, Buffer, Comm, CommError, Device, DeviceFull, Grain, Needs, add, device, rng, seed


def note(item, stage="call"):
    """Logs that a grain ran. While a file named `broken` is beside the log, the grains from 4 on fail instead."""
    log = os.environ["RELEASED_JOBS_LOG"]
    if item >= 4 and os.path.exists(os.path.join(os.path.dirname(log), "broken")):
        raise InterruptedError(item)
    with open(log, "a") as file:
        file.write(f"{stage} {item}\n")


def draw(item):
    note(item)
    return item + gf.rng().random()


# Maps


def vary(array):
    note(int(array[0, 0]))
    return {
        "plain": array * 2,
        "fortran": np.asfortranarray(array, "float32"),
        "scalar": array.sum(),
        "dates": array[0].astype("datetime64[D]"),
        "objects": np.array([None, "text"], object),
        "large": np.full(5000, array[0, 0], "float64"),
    }


def arrays(client, **options):
    return client.map(vary, [np.arange(6).reshape(2, 3) + item for item in range(3)], **options)


def vary_tensor(tensor):
    import torch

    note(int(tensor[0, 0]))
    weights = torch.nn.Parameter(tensor.clone())
    weights.grad = tensor + 1
    return tensor * 2, tensor.t().to(torch.bfloat16), weights


def tensors(client, **options):
    import torch

    return client.map(vary_tensor, [torch.arange(6.0).reshape(2, 3) + item for item in range(3)], **options)


class Parity(enum.Enum):
    EVEN = 0
    ODD = 1


@functools.lru_cache
def square(number):
    return number * number


class Point:
    def __init__(self, x):
        self.x = x
        self.parity = Parity(x % 2)

    @property
    def area(self):
        return square(self.x)


def make_point(item):
    note(item)
    return Point(item)


def own_class(client, **options):
    points = client.map(make_point, range(3), **options)
    return [(type(point) is Point, point.parity is Parity(point.x % 2), point.area) for point in points]


def ask_for_more(needs):
    note(needs.memory)
    return gf.Needs(gpu=True, memory=needs.memory + 1, compute_capability=8.6, profile="*A100*", labels=needs.labels)


def needs(client, **options):
    items = [gf.Needs(memory=item, labels={"rack": "a"}) for item in range(3)]
    return client.map(ask_for_more, items, needs=gf.Needs(memory=1000), **options)


def load(device):
    return 10


def use_imported_names(item):
    """A fingerprint holds the module of each function and class that was imported by name."""
    note(item)
    kinds = Broadcast, Buffer, Comm, CommError, Device, DeviceFull, Grain, Needs
    return add(item, device().state), seed(), rng().random(), kinds[item].__name__, gf.WorkerLost("returned")


def imported_names(client, **options):
    return client.map(use_imported_names, range(3), setup=load, **options)


def draw_each(items):
    return [draw(item) for item in items]


def vectorized(client, **options):
    return client.map(draw_each, range(6), vectorize=2, **options)


def iterator(client, **options):
    return client.map(draw, (item for item in range(6)), **options)


def stream(client, **options):
    return list(client.imap(draw, iter(range(6)), **options))


def numbers(client, **options):
    return client.map(draw, range(6), **options)


# Reductions


def measure(item):
    return draw(item), {"array": np.full(2, item), "count": 1}


def added(client, **options):
    return client.map_reduce(measure, range(6), gf.add, **options)


def count_parity(item):
    note(item)
    return collections.Counter([item % 2])


def join(left, right):
    return left + right


def unordered(client, **options):
    return sorted(client.map_reduce(count_parity, range(6), join, reproducible=False, **options).items())


# Flows


def noted(item):
    note(item)
    return item


def is_odd(value):
    return value % 2


def halve_if_even(value):
    return None if value % 2 else value // 2


def forget(*values):
    return None


def append(total, value):
    return total + [value]


def flow_map(client, **options):
    return client.flow(range(6), **options).map(draw).to_list()


def flow_filter(client, **options):
    return client.flow(range(6), **options).map(noted).filter(is_odd).to_list()


def flow_choose(client, **options):
    return client.flow(range(6), **options).map(noted).choose(halve_if_even).to_list()


def flow_flat_map(client, **options):
    return client.flow(range(6), **options).map(noted).flat_map(range).to_list()


def flow_count(client, **options):
    return client.flow(range(6), **options).map(noted).filter(is_odd).count()


def flow_sum(client, **options):
    return client.flow(range(6), **options).map(draw).sum()


def flow_mean(client, **options):
    return client.flow(range(6), **options).map(measure).mean()


def flow_reduce(client, **options):
    return client.flow(range(6), **options).map(noted).flat_map(range).reduce(join, 100)


def flow_reduce_to_none(client, **options):
    return client.flow(range(6), **options).map(noted).map(forget).reduce(forget)


def flow_fold_by(client, **options):
    return client.flow(range(6), **options).map(noted).fold_by(is_odd, gf.add)


def flow_fold_by_from_initial(client, **options):
    return client.flow(range(6), **options).map(noted).fold_by(is_odd, append, [], join)


# Rounds. Each job is a generator of its rounds' answers, so that the writer can stop it early.


def scale(item, number, shared, factor):
    note(item, f"round {number}")
    return shared.value * factor + item + gf.rng().random()


def rounds(client, reduce=None, **options):
    shared = client.broadcast(np.arange(2.0))
    with client.job(scale, range(3), reduce, **options) as job:
        for number in range(3):
            round = job.run(number, shared, factor=np.full(2, number + 1))
            yield round.results, round.value


def reducing_rounds(client, **options):
    return rounds(client, gf.add, **options)


class Cached(gf.Grain):
    rebuildable = True

    def init(self):
        self.offset = gf.rng().random()

    def result(self):
        note(self.item, f"round {self.round}")
        return self.offset + self.round


def rebuildable(client, **options):
    with client.job(Cached, range(3), **options) as job:
        for _ in range(3):
            yield job.run().results


class Walker(gf.Grain):
    def init(self):
        note(self.item, "init")
        self.generator = gf.rng()
        self.home = self.device
        self.buffer = self.device.buffer(np.full(2, float(self.item)), priority=3)
        self.shared = None

    def input(self, shared):
        note(self.item, f"round {self.round}")
        if self.shared is None:
            self.shared, self.table = shared, shared.value
        # A GPU's generator shuffles this on the host. Any other draw would add 2 MiB of state to the journal.
        self.step = self.generator.permutation(100)[:2]
        with self.buffer.resident() as position:
            position += self.step

    def result(self):
        kept = self.buffer.get() + self.table + self.shared.value
        return kept, self.buffer.priority, self.table.flags.writeable, self.home.kind, self.home is self.device


def snapshot(client, **options):
    shared = client.broadcast(np.array([100.0, 200.0]))
    with client.job(Walker, range(2), **options) as job:
        yield job.run(shared).results
        # The copies show the state in the client, where there is no device.
        yield job.run(shared).results, [
            (type(each) is Walker, each.buffer.get(), each.step, each.generator.random(), each.shared is shared)
            for each in job.grains()
        ]
        yield job.run(shared).results
