"""The whole product with the `cuda` back end. Tests that take `cuda` also run on a real GPU."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import defaultdict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import grainflow as gf
import standin_device
from clusters import TcpCluster, eventually
from cuda_clusters import gpu_cluster, standin_cluster, standin_environment
from standin_device import Card, control, kernels

MIB = 1 << 20
LANES = 4
SMALL = Card(name="Small", memory=16 * MIB, uuid="GPU-11111111-1111-1111-1111-111111111111")
LARGE = Card(name="Large", memory=64 * MIB, uuid="GPU-22222222-2222-2222-2222-222222222222")
UNEQUAL_CARDS = {"cards": [SMALL, LARGE], "cuda_order": [1, 0]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("standin")


@pytest.fixture(scope="module")
def standin(folder):
    """A client of one worker, on the large card."""
    with standin_cluster(folder, cards=[LARGE]) as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def gpu():
    with gpu_cluster(1) as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture(params=["standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Over TCP: `host-0` on the large card, and `host-1` on the small one."""
    folder = tmp_path_factory.mktemp("host")
    with TcpCluster(folder, **standin_environment(folder, **UNEQUAL_CARDS)) as cluster:
        cluster.start_broker()
        cluster.start_worker("host", device="cuda:0,cuda:1")
        yield cluster


@pytest.fixture(scope="module")
def unequal(host):
    client = host.client()
    client.wait_for_workers(2, timeout=60)
    return client


def filled(value, seconds=0.0, count=256):
    return kernels.fill(gf.device().xp.empty(count, "float32"), value, seconds)


def meet(folder, count):
    """Hold this grain until `count` workers have started one."""
    (folder / gf.device().name).touch()
    deadline = time.monotonic() + 30
    while len(os.listdir(folder)) < count:  # not `eventually`, which a worker over TCP cannot import
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_worker(client, function):
    return client.map(lambda _: function(), [0])[0]


def pool():
    return gf.device().xp.get_default_memory_pool()


def held_by_worker(client, folder):
    return functools.partial(standin_device.memory_of, folder, client.workers()[0].pid)


# Devices


def test_name_and_memory_follow_the_uuid(unequal, tmp_path):
    def what_cuda_sees(_):
        meet(tmp_path, 2)
        runtime = gf.device().xp.cuda.runtime
        return gf.device().name, (runtime.getDeviceCount(), runtime.memGetInfo()[1], gf.device().memory)

    listed = {each.name: (each.kind, each.device, each.uuid, each.memory, each.lanes) for each in unequal.workers()}
    assert listed == {
        "host-0": ("cuda", "Large", LARGE.uuid, LARGE.memory, LANES),
        "host-1": ("cuda", "Small", SMALL.uuid, SMALL.memory, LANES),
    }
    assert dict(unequal.map(what_cuda_sees, range(2), lanes=1)) == {
        "host-0": (1, LARGE.memory, LARGE.memory),
        "host-1": (1, SMALL.memory, SMALL.memory),
    }


CLIENT_THAT_USES_CUDA = """
import cupy, grainflow as gf

def shift(item):
    return item + offset, type(item) is cupy.ndarray

with cupy.cuda.Stream(non_blocking=True):
    offset = cupy.asarray([10, 20]) + 1
    with gf.Client() as client:
        client.cluster.scale(2)
        (total, landed), = client.map(shift, [offset + 1])
        print(type(total).__module__, total.tolist(), landed, [each.kind for each in client.workers()])
print(offset.tolist())
"""


def test_a_client_that_uses_cuda_starts_and_grows_a_cluster(tmp_path):
    command, environment = [sys.executable, "-c", CLIENT_THAT_USES_CUDA], os.environ | standin_environment(tmp_path)
    script = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (script.stdout, script.stderr) == ("numpy [23, 43] True ['cuda', 'cuda']\n[11, 21]\n", "")


def test_an_embedded_cluster_with_a_broken_cupy_says_so(tmp_path):
    with pytest.raises(gf.DeviceError, match=r"CuPy cannot be imported.*libcudart.*grainflow\[cuda13\]"):
        standin_cluster(tmp_path, broken_cupy=True)


def test_a_worker_with_a_broken_cupy_says_so_and_does_not_join(host, unequal, tmp_path):
    worker = host.start_worker("broken", device="auto", **standin_environment(tmp_path, broken_cupy=True))
    assert worker.wait(60) == 1
    message = worker.log.read_text()
    assert "grainflow[cuda13]" in message and "--device cpu" in message and "Traceback" not in message
    assert sorted(each.name for each in unequal.workers()) == ["host-0", "host-1"]


# Lanes


def test_grains_run_at_once_each_on_a_stream_of_its_own(cuda):
    def stream_of(_):
        gf.device().state.wait(30)
        stream = gf.device().xp.cuda.get_current_stream()
        return stream.ptr, stream.ptr != 0 and stream == gf.device().stream

    streams = dict(cuda.map(stream_of, range(LANES), setup=lambda _: threading.Barrier(LANES), lanes=LANES))
    assert list(streams.values()) == [True] * LANES


def test_every_lane_sees_what_setup_filled_slowly(cuda):
    def read(_):
        table, barrier = gf.device().state
        barrier.wait(30)
        copy = table.get()
        barrier.wait(30)
        return copy

    copies = cuda.map(read, range(LANES), setup=lambda _: (filled(7, 0.1), threading.Barrier(LANES)), lanes=LANES)
    assert_array_equal(copies, np.full((LANES, 256), 7))


class Doubler(gf.Grain):
    def input(self):
        self.values = self.device.upload(np.full(256, self.item + self.round, "float32"))

    def compute(self):
        filled(0, seconds=0.01)
        kernels.scale(self.values, 2)

    def output(self):
        self.doubled = self.device.download(self.values)

    def result(self):
        return float(self.doubled.mean())


def test_staged_grains_overlap_copies_with_compute(standin):
    on_worker(standin, lambda: (control.clear_timeline(), control.set_copy_bandwidth(1024 / 0.01)))
    try:
        with standin.job(Doubler, range(24)) as job:
            done = job.run()
    finally:
        timeline = on_worker(standin, lambda: (control.set_copy_bandwidth(None), control.timeline())[1])
    assert done.results == [2 * item for item in range(24)]
    assert done.device_seconds > done.transfer_seconds > 0

    kinds = defaultdict(list)
    for record in timeline:
        kinds[record.kind].append(record)
    for copies in (kinds["h2d"], kinds["d2h"]):
        assert len(copies) == 24 and all(copy.pinned for copy in copies)
        assert any(copy.overlaps(kernel) for copy, kernel in itertools.product(copies, kinds["kernel"]))


def test_normal_work_never_waits_for_the_whole_device_or_uses_the_null_stream(standin):
    on_worker(standin, control.clear_timeline)
    standin.map(filled, range(20), setup=lambda _: filled(1), lanes=LANES)
    standin.map_reduce(filled, range(20), gf.add)
    list(standin.imap(lambda _: gf.rng().normal(size=4), range(8)))
    with standin.job(Doubler, range(8)) as job:
        job.run(), job.run(), job.grains()
    timeline, counters = on_worker(standin, lambda: (control.timeline(), control.counters()))
    assert counters.device_synchronize == 0
    assert timeline and all(record.stream for record in timeline)


class Counter(gf.Grain):
    """Replaces its array in every round, slowly, so a lane that read or reused it early would miscount."""

    def init(self):
        self.count = filled(self.item, 0.002)
        self.streams = set()

    def compute(self):
        self.count = kernels.add(self.count, filled(1, 0.002), filled(-1))
        self.streams.add(self.device.stream.ptr)

    def result(self):
        return self.count


def test_a_grain_may_change_lane_between_rounds(cuda):
    with cuda.job(Counter, range(9)) as job:
        for number in range(1, 200):
            assert_array_equal(job.run().results, np.full((256, 9), number + np.arange(9)).T)
            if number > 5 and any(len(grain.streams) > 1 for grain in job.grains()):
                break
        else:
            pytest.fail("no grain changed lane")


# Results


def test_device_arrays_arrive_as_writable_numpy_arrays(cuda):
    def arrays(item):
        grid = gf.device().upload(np.arange(6).reshape(2, 3) + item)
        return {"slow": [filled(item, 0.002, 20_000)], "views": (grid.T, grid[:, ::2], grid[:0]), "one": grid[1, 2]}

    for item, result in enumerate(cuda.map(arrays, range(12))):
        grid = np.arange(6).reshape(2, 3) + item
        expected = np.full(20_000, item, "float32"), grid.T, grid[:, ::2], grid[:0]
        for array, wanted in zip((*result["slow"], *result["views"]), expected, strict=True):
            assert type(array) is np.ndarray and array.flags.writeable
            assert_array_equal(array, wanted, strict=True)
        assert type(result["one"]) is np.int64 and result["one"] == 5 + item


def downloaded(item):
    return gf.device().download(filled(item, 0.001))


def test_a_download_may_be_returned_before_it_is_valid(cuda):
    assert_array_equal(cuda.map(downloaded, range(40)), np.full((256, 40), range(40)).T)
    assert_array_equal(cuda.map_reduce(downloaded, range(40), gf.add), np.full(256, sum(range(40))))


class ArrivesOnTheDevice:
    """Stands for a CuPy array in the client."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return filled, (self.value,)


def test_items_on_the_device_last_until_their_lane_has_read_them(cuda, tmp_path):
    def copy_slowly(item):
        copy = kernels.add(item, filled(0, 0.01), filled(-1))
        has_been_read = gf.device().stream.record()
        weakref.finalize(item, lambda: has_been_read.done or (tmp_path / "freed early").touch())
        return copy

    items = [ArrivesOnTheDevice(value) for value in range(16)]
    assert_array_equal(cuda.map(copy_slowly, items), np.full((256, 16), range(16)).T)
    assert os.listdir(tmp_path) == []


def test_a_grains_exception_brings_its_device_arrays(cuda):
    def fail(item):
        raise ValueError(filled(item, 0.01))

    with pytest.raises(ValueError) as error:
        cuda.map(fail, [3])
    assert_array_equal(error.value.args[0], np.full(256, 3))


def test_numpys_other_draws_work_on_the_device(cuda):
    def draw(_):
        rng = gf.rng()
        drawn = rng.normal(5, 2, 1000), rng.choice([2, 3], 7), rng.permutation(50), rng.choice(9, 9, replace=False)
        return drawn, {type(each) for each in drawn} == {gf.device().xp.ndarray}

    first, again = (cuda.map(draw, range(6), seed=1, lanes=lanes) for lanes in (LANES, 1))
    for (normal, picks, order, distinct), is_on_device in first:
        assert is_on_device and (normal.shape, normal.dtype, picks.shape) == ((1000,), np.float64, (7,))
        assert sorted(order) == list(range(50)) and sorted(distinct) == list(range(9))
    orders = [[tuple(drawn[2]) for drawn, _ in results] for results in (first, again)]
    assert orders[0] == orders[1] and len(set(orders[0])) == 6


# Reductions


def term(item):
    return np.random.default_rng(item).normal(size=256).astype("float32") * 10.0 ** (item % 5)


def test_device_values_are_merged_on_devices_along_the_fixed_tree(unequal, client, tmp_path):
    def leaf(item):
        meet(tmp_path, 2)
        return gf.device().upload(term(item))

    def add_by_kernel(left, right):
        assert gf.device().kind == "cuda" and type(left) is type(right) is gf.device().xp.ndarray
        return kernels.add(left, right, left)

    total = unequal.map_reduce(leaf, range(101), add_by_kernel, term(999))
    assert_array_equal(total, client.map_reduce(term, range(101), gf.add, term(999)), strict=True)


@pytest.mark.parametrize("reproducible", [True, False])
def test_reducing_leaves_a_grains_arrays_alone(cuda, reproducible):
    with cuda.job(Counter, range(33), gf.add, reproducible=reproducible) as job:
        for number in (1, 2, 3):
            assert_array_equal(job.run().value, np.full(256, sum(range(33)) + 33 * number))


def test_a_sum_may_mix_host_and_device_values(cuda):
    initial = {"device": np.ones(256, "float32"), "host": np.ones(2), "count": 1}
    total = cuda.map_reduce(lambda i: {"device": filled(i), "host": np.ones(2), "count": 1}, range(9), gf.add, initial)
    assert (total["device"].tolist(), total["host"].tolist(), total["count"]) == ([37] * 256, [10, 10], 10)


def test_device_values_that_a_checkpoint_keeps_by_key_are_joined_on_a_device(cuda, tmp_path):
    def add_on_device(left, right):
        return gf.device().xp.add(left, right)  # CuPy refuses the host's arrays

    for items in range(5), range(8, -1, -1):
        total = cuda.map_reduce(filled, items, add_on_device, key=str, checkpoint=tmp_path / "run.db")
        assert_array_equal(total, np.full(256, sum(items)))


# State


class Resident(gf.Grain):
    BYTES = MIB // 8

    def init(self):
        self.count = filled(0, count=self.BYTES // 4)
        self.born_on = self.device.name

    def input(self, slow_worker=None):
        kernels.fill(self.count[:0], 0, 0.02 if self.device.name == slow_worker else 0.001)
        self.count += 1

    def result(self):
        assert type(self.count) is self.device.xp.ndarray
        return self.device.name, self.born_on, float(self.count[-1]), pool().used_bytes() // self.BYTES


class Cached(Resident):
    rebuildable = True


@pytest.mark.parametrize("grain", [Resident, Cached])
def test_state_goes_with_its_grain_and_is_freed_where_it_was(unequal, grain):
    rounds = []
    with unequal.job(grain, range(24), lanes=1) as job:

        def settles_away_from(slow_worker):
            rounds.append(done := job.run(slow_worker))
            return done.counts.get(slow_worker, 0) < 8 and not done.moved

        for slow_worker in ("host-0", "host-1"):
            eventually(functools.partial(settles_away_from, slow_worker))
        last = rounds[-1]
        places, birthplaces, counts, arrays_held = zip(*last.results, strict=True)
        assert dict(zip(places, arrays_held, strict=True)) == {name: n for name, n in last.counts.items() if n}
        if grain is Resident:
            assert set(counts) == {len(rounds)} and places != birthplaces
            assert_array_equal([each.count for each in job.grains()], len(rounds))
        else:
            assert places == birthplaces


def test_state_stays_usable_between_a_cpu_and_a_gpu(host, unequal, tmp_path):
    class Walker(gf.Grain):
        def init(self):
            self.count = self.device.xp.zeros(1, "float32")

        def input(self, slow_kind):
            time.sleep(0.03 if self.device.kind == slow_kind else 0)
            self.count += self.device.upload(np.ones(1, "float32"))

        def result(self):
            return self.count

    def leaf(item):
        meet(tmp_path, 3)
        return gf.device().upload(term(item))

    cpu = host.start_worker("cpu")
    try:
        unequal.wait_for_workers(3, timeout=60)
        with unequal.job(Walker, range(12), lanes=1) as job:

            def count_on_cpu(slow_kind):
                done = job.run(slow_kind)
                assert_array_equal(done.results, done.number + 1)
                return done.counts["cpu"]

            eventually(lambda: count_on_cpu("cuda") > 8)
            # They stay, since nothing says which of their arrays would belong on a device.
            assert min(count_on_cpu("cpu") for _ in range(3)) > 8
        assert_array_equal(
            unequal.map_reduce(leaf, range(4), gf.add, lanes=1), (term(0) + term(1)) + (term(2) + term(3))
        )
    finally:
        host.signal_host(cpu, signal.SIGKILL)
        eventually(lambda: len(unequal.workers()) == 2)


def test_closing_a_job_frees_its_memory(standin, folder):
    held = held_by_worker(standin, folder)
    with standin.job(Resident, range(16), setup=lambda _: filled(0, count=MIB), lanes=LANES) as job:
        job.run()
        assert held()[0] >= 6 * MIB
    eventually(lambda: held() == (0, 0))


CLIENT_THAT_DIES = """
import sys, grainflow as gf

class Holder(gf.Grain):
    def init(self):
        self.values = self.device.xp.zeros(1 << 20, "uint8")

job = gf.Client(sys.argv[1]).job(Holder, range(40))
print(len(job.run().results), flush=True)
sys.stdin.read()
"""


def test_a_dead_clients_memory_is_freed(standin, folder):
    held = held_by_worker(standin, folder)
    command = [sys.executable, "-c", CLIENT_THAT_DIES, standin.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() == b"40\n" and held()[0] >= 40 * MIB
        script.kill()
    eventually(lambda: held() == (0, 0))


def test_an_idle_worker_hands_back_what_a_job_leaked(standin, folder):
    held, hoard = held_by_worker(standin, folder), []

    def leak(item):
        cycle = [filled(0, count=MIB // 4), downloaded(0), gf.rng()]
        cycle.append(cycle)
        hoard.append(filled(0, count=MIB // 4))
        if item % 2:
            raise ValueError(item)
        return held()[0]

    assert max(standin.map(leak, range(12), errors="return")[::2]) >= 8 * MIB
    eventually(lambda: held() == (0, 0))


# Running out of memory


def test_a_shortage_frees_the_pool_for_a_library_that_allocates_by_itself(standin):
    def allocate(item):
        cupy = gf.device().xp
        return cupy.cuda.Memory(40 * MIB).size if item else cupy.empty(40 * MIB, "uint8").size

    assert standin.map(allocate, range(2), lanes=1) == [40 * MIB] * 2


def take_most_of_the_card(item):
    scratch = gf.device().xp.empty(40 * MIB, "uint8")
    return float(filled(item, 0.02)[0]) + 0 * scratch.size


def test_a_shortage_is_tried_with_fewer_lanes(standin):
    assert standin.map(take_most_of_the_card, range(8)) == list(range(8))


def test_a_shortage_in_copying_a_value_to_reduce_is_tried_with_fewer_lanes(standin):
    def shared_table(_):
        filled(0, 0.02)
        return gf.device().state

    options = {"setup": lambda _: filled(1, count=14 * MIB // 4), "lanes": LANES, "reproducible": False}
    assert (standin.map_reduce(shared_table, range(8), gf.add, **options) == 8).all()


@pytest.mark.parametrize("hungry_round", [0, 2])
def test_a_staged_grain_is_tried_with_fewer_lanes_and_no_step_is_applied_twice(standin, hungry_round):
    class Hungry(gf.Grain):
        steps = 0

        def compute(self):
            self.steps += 1
            if self.round >= hungry_round:
                take_most_of_the_card(0)

        def result(self):
            return self.steps

    with standin.job(Hungry, range(6)) as job:
        for number in range(hungry_round + 1):
            assert job.run().results == [number + 1] * 6


def test_a_shortage_is_tried_on_a_larger_device(unequal, tmp_path):
    def allocate(_):
        meet(tmp_path, 2)
        gf.device().xp.empty(24 * MIB, "uint8")
        return gf.device().name

    assert unequal.map(allocate, range(12)) == ["host-0"] * 12


def test_a_setup_too_large_for_one_device_runs_on_the_other(unequal, tmp_path):
    def allocate(size, device):
        meet(tmp_path, 2)
        return device.xp.empty(size, "uint8")

    names = unequal.map(lambda _: gf.device().name, range(12), setup=functools.partial(allocate, 24 * MIB))
    assert names == ["host-0"] * 12
    with pytest.raises(MemoryError, match="raised by setup"):
        unequal.map(abs, range(12), setup=functools.partial(allocate, 100 * MIB))


def test_a_grain_too_large_for_every_device_fails_alone(unequal):
    sizes = [MIB, 100 * MIB, MIB]
    first, error, last = unequal.map(lambda size: gf.device().xp.empty(size, "uint8").size, sizes, errors="return")
    assert first == last == MIB
    assert isinstance(error, MemoryError) and "104,857,600 bytes" in str(error)


# Sticky errors


def crash_the_device():
    source = 'extern "C" __global__ void crash() { *(volatile int*)8 = 1; }'
    gf.device().xp.RawKernel(source, "crash")((1,), (1,), ())


def test_a_sticky_error_restarts_the_worker_and_the_answer_is_right(cuda, tmp_path):
    def crash_once(item):
        if item == 17 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            crash_the_device()
        return filled(item, 0.001)

    (before,) = cuda.workers()
    assert_array_equal(cuda.map_reduce(crash_once, range(40), gf.add), np.full(256, sum(range(40))))
    (after,) = cuda.workers()
    assert after.name == before.name and after.pid != before.pid


def test_a_grain_that_always_crashes_the_device_is_singled_out(cuda):
    def crash(item):
        if item == 5:
            crash_the_device()
        return filled(item, 0.001, count=1)

    results = cuda.map(crash, range(12), errors="return")
    error = results.pop(5)
    assert isinstance(error, gf.WorkerLost) and "grain 5" in str(error)
    assert "cudaErrorIllegalAddress" in str(error) or "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error)
    assert np.concatenate(results).tolist() == [item for item in range(12) if item != 5]
    cuda.wait_for_workers(1)
