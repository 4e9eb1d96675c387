"""Swappable buffers, on real workers of both back ends and outside a cluster."""

import copy
import functools
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import grainflow as gf
import standin_device
from clusters import TcpCluster, eventually
from cuda_clusters import standin_environment
from grainflow_gpuworker.backends.cpu import CpuBackend
from grainflow_gpuworker.host import visibility
from grainflow_gpuworker.memory import host
from standin_device import Card, control, kernels

SIZE = 64 << 10
COUNT = SIZE // 4
FITS = 16
MEMORY = FITS * SIZE + SIZE // 2


def filled(value, count=COUNT):
    return np.full(count, value, np.float32)


def double(array):
    if isinstance(array, np.ndarray):
        array *= 2
    else:
        kernels.scale(array, 2)


class Doubling(gf.Grain):
    def init(self):
        self.data = self.device.buffer(filled(self.index + 1))

    def input(self, write=True):
        with self.data.resident(write=write) as array:
            if write:
                double(array)

    def output(self):
        with self.data.resident(write=False) as array:
            self.ends = self.device.download(array[-1:])

    def result(self):
        return float(self.ends[0])


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    started = []

    @functools.cache
    def start(place):
        folder = tmp_path_factory.mktemp(place)
        if place == "gpu" and not visibility.any_gpu_is_visible():
            pytest.skip("no GPU is visible")
        environment = standin_environment(folder, cards=[Card(memory=64 << 20)]) if place == "standin" else {}
        started.append(cluster := TcpCluster(folder, **environment))
        cluster.start_broker()
        cluster.start_worker("small", "--memory", MEMORY, device="cpu" if place == "cpu" else "cuda:0")
        client = cluster.client()
        client.wait_for_workers(1, timeout=60)
        return client, folder

    yield start
    for cluster in started:
        cluster.__exit__()


@pytest.fixture(params=["cpu", "standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def small(request, clusters):
    """A client of one worker, on which 16 buffers fit."""
    return clusters(request.param)[0]


@pytest.fixture(params=["standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request, clusters):
    return clusters(request.param)[0]


def once(client, function):
    return client.map(lambda _: function(gf.device()), [0])[0]


def test_a_job_three_times_the_memory_is_right_and_clean_buffers_are_not_copied_out(small):
    grains = 3 * FITS
    with small.job(Doubling, range(grains)) as job:
        for number in 1, 2, 3:
            written = job.run()
            assert written.results == [(index + 1) * 2**number for index in range(grains)]
        assert 2 * (grains - FITS) * SIZE <= written.swapped_bytes <= 2 * grains * SIZE
        job.run(False)
        read = job.run(False)
        assert read.results == written.results
        assert (grains - FITS) * SIZE <= read.swapped_bytes <= grains * SIZE
        for grain in job.grains():
            with grain.data.resident() as array:
                assert type(array) is np.ndarray
                assert_array_equal(array, filled(8 * (grain.index + 1)))
        assert job.run(False).swapped_bytes <= grains * SIZE


def test_a_job_that_fits_swaps_nothing(small):
    with small.job(Doubling, range(FITS // 2)) as job:
        assert [job.run().swapped_bytes for _ in range(2)] == [0, 0]


def test_work_that_nobody_waited_for_is_in_what_is_swapped(small):
    def churn(index):
        buffers = [gf.device().buffer(filled(index + n)) for n in range(FITS + 4)]
        for buffer in buffers * 2:
            with buffer.resident() as array:
                double(array)
        return [np.unique(buffer.get()).tolist() for buffer in buffers]

    assert small.map(churn, range(6)) == [[[4 * (index + n)] for n in range(FITS + 4)] for index in range(6)]


def test_arrays_of_any_layout_come_back_as_they_were(small):
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = [table, table.T, table[:, ::2], table.astype(">i4"), np.float32(3), np.empty((0, 2)), [True, False]]

    def swap_out_and_in(device):
        buffers = [device.buffer(array, priority=-1) for array in [*arrays, device.upload(table)]]
        for other in [device.buffer(filled(0)) for _ in range(FITS + 1)]:
            with other.resident():
                pass
        assert not any(buffer.is_resident for buffer in buffers if buffer.nbytes)
        copies = []
        for buffer in buffers:
            with buffer.resident(write=False) as array:
                copies.append(device.download(array))
        return copies

    for got, wanted in zip(once(small, swap_out_and_in), [*arrays, table], strict=True):
        assert np.shape(got) == np.shape(wanted)
        assert_array_equal(got, wanted)


def test_the_job_that_holds_most_gives_way_and_gets_its_memory_back(small):
    class Holder(gf.Grain):
        def init(self):
            self.buffers = [self.device.buffer(filled(0), priority=self.item) for _ in range(self.item)]

        def input(self, use):
            for buffer in self.buffers * use:
                with buffer.resident():
                    pass

        def result(self):
            return sum(buffer.is_resident for buffer in self.buffers)

    with small.job(Holder, [14]) as large:
        assert large.run(True).results == [14]
        with small.job(Holder, [6]) as little:
            assert little.run(True).results == [6]
            assert large.run(False).results == [FITS - 6]
        eventually(lambda: large.run(False).results == [14])


def test_lanes_wait_for_room_that_another_lane_holds(small):
    def use_most(index):
        buffer = gf.device().buffer(filled(index, 10 * COUNT))
        with buffer.resident() as array:
            double(array)
            time.sleep(0.01)
            del array
        return float(buffer.get()[-1])

    assert small.map(use_most, range(6), lanes=3) == [0, 2, 4, 6, 8, 10]


def test_what_cannot_fit_says_why(small):
    def hold_too_much(device):
        first, second = (device.buffer(filled(0, 10 * COUNT)) for _ in range(2))
        with first.resident(), second.resident():
            pass

    with pytest.raises(MemoryError, match="buffers that are in use hold 655,360"):
        once(small, hold_too_much)
    with pytest.raises(MemoryError, match="swapped whole, so split it"):
        once(small, lambda device: device.buffer(filled(0, 17 * COUNT)))


def test_a_buffer_among_the_arguments_is_read_only(small):
    def read(_, buffer, write):
        with buffer.resident(write) as array:
            return gf.device().download(array[:1])

    returned = once(small, lambda device: device.buffer(filled(5), priority=2))
    assert returned.priority == 2
    with small.job(read, range(2)) as job:
        assert job.run(returned, False).results == [5, 5]
        with pytest.raises(ValueError, match=r"read-only: use resident\(write=False\)"):
            job.run(returned, True)


def test_a_plain_allocation_evicts_buffers_before_it_fails(cuda):
    def crowd(device):
        buffers = [device.buffer(filled(n)) for n in range(FITS)]
        for buffer in buffers:
            with buffer.resident() as array:
                double(array)
        del array
        with buffers[0].resident():
            plain = kernels.fill(device.xp.empty(12 * COUNT, np.float32), -1)
            with pytest.raises(device.xp.cuda.memory.OutOfMemoryError):
                device.xp.empty(4 * COUNT, np.float32)
            assert buffers[0].is_resident
        return float(plain[-1]), [float(buffer.get()[-1]) for buffer in buffers]

    assert once(cuda, crowd) == (-1, [2 * n for n in range(FITS)])


def test_a_shortage_outside_the_pool_evicts_buffers_and_tries_again(cuda):
    def library(_):
        resident = sum(buffer.is_resident for buffer in gf.device().state)
        if resident:
            raise gf.device().xp.cuda.runtime.CUDARuntimeError(2)
        return [float(buffer.get()[0]) for buffer in gf.device().state]

    def setup(device):
        return [device.buffer(filled(n)) for n in range(3)]

    assert cuda.map(library, [0], setup=setup) == [[0, 1, 2]]


def test_room_is_kept_for_plain_arrays_that_have_needed_it(cuda):
    def sweep_with_scratch(device):
        buffers, evicted = [device.buffer(filled(0)) for _ in range(2 * FITS)], []
        for buffer in buffers:
            with buffer.resident():
                before = sum(each.is_resident for each in buffers)
                device.xp.empty(3 * COUNT, np.float32)
                evicted.append(before - sum(each.is_resident for each in buffers))
        return evicted

    assert not any(once(cuda, sweep_with_scratch)[1:])


def test_swapping_is_pinned_off_the_lanes_and_all_freed_with_the_job(clusters):
    client, folder = clusters("standin")
    with client.job(Doubling, range(2 * FITS)) as job:
        job.run()
        once(client, lambda _: control.clear_timeline())
        job.run()
        timeline = once(client, lambda _: control.timeline())
    copies = [record for record in timeline if record.bytes == SIZE]
    assert len(copies) >= 2 * FITS
    assert all(record.pinned for record in copies)
    assert not {record.stream for record in copies} & {record.stream for record in timeline if record.kind == "kernel"}
    pid = client.workers()[0].pid
    eventually(lambda: max(standin_device.memory_of(folder, pid)) < SIZE)


def test_buffers_move_with_their_grains_from_a_cpu_to_a_gpu(tmp_path):
    class Counted(Doubling):
        def init(self):
            super().init()
            (tmp_path / f"init-{self.index}-{self.device.name}").touch()

        def result(self):
            return float(self.__dict__.pop("ends")[0])

    grains = 2 * FITS
    with TcpCluster(tmp_path, **standin_environment(tmp_path)) as cluster:
        cluster.start_broker()
        first = cluster.start_worker("first", "--memory", MEMORY)
        client = cluster.client()
        with client.job(Counted, range(grains)) as job:
            job.run()
            cluster.start_worker("second", "--memory", MEMORY, device="cuda:0")
            client.wait_for_workers(2, timeout=60)
            first.terminate()
            first.wait()
            assert job.run().results == [4 * (index + 1) for index in range(grains)]
    assert not list(tmp_path.glob("init-*-second"))


@pytest.fixture
def device():
    return CpuBackend("local", 4 * SIZE)


def test_a_snapshot_lands_on_the_host(small):
    def through_a_snapshot(device):
        from grainflow_gpuworker.run.stages import pack_snapshot, unpack_snapshot

        buffers = [device.buffer(filled(n)) for n in range(2 * FITS)]
        before = [buffer.is_resident for buffer in buffers]
        _, restored = unpack_snapshot(pack_snapshot(buffers, device), device)
        assert [buffer.is_resident for buffer in buffers] == before
        assert not any(buffer.is_resident for buffer in restored)
        for buffer in restored:
            with buffer.resident() as array:
                assert isinstance(array, device.xp.ndarray)
                double(array)
        return [float(buffer.get()[-1]) for buffer in restored]

    assert once(small, through_a_snapshot) == [2 * n for n in range(2 * FITS)]


def test_the_lowest_priority_goes_first_however_much_it_is_used(device):
    buffers = [device.buffer(filled(0), priority) for priority in (1, -1, None, 2, 3, 4)]
    for index in 1, 1, 1, 4:
        with buffers[index].resident():
            pass
    assert [buffer.is_resident for buffer in buffers] == [True, False, True, True, True, False]
    with buffers[5].resident():
        assert not buffers[2].is_resident


def test_a_buffer_that_another_thread_uses_never_moves(device):
    held = device.buffer(filled(1), priority=-1)

    def crowd():
        for buffer in [device.buffer(filled(0)) for _ in range(8)]:
            with buffer.resident():
                pass

    with held.resident() as array:
        (thread := threading.Thread(target=crowd)).start()
        thread.join()
        array += 1
        assert held.is_resident
    assert_array_equal(held.get(), filled(2))


def test_copies_are_independent_and_a_dropped_buffer_is_freed(device):
    buffer = device.buffer(source := filled(1))
    twins = [copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    source += 5
    with buffer.resident() as array:
        array += 1
        memory = weakref.ref(array.base)
    assert [each.get()[0] for each in (buffer, *twins)] == [2, 1, 1]
    with buffer.resident(write=False) as array, pytest.raises(ValueError, match="read-only"):
        array += 1
    del buffer, array
    assert memory() is None


@pytest.mark.parametrize(
    ("array", "priority", "kind", "words"),
    [
        (["a"], None, TypeError, "numbers or booleans"),
        ([1], "high", TypeError, "priority must be a number"),
        ([1], float("nan"), ValueError, "priority must be finite"),
    ],
)
def test_bad_input_is_named(device, array, priority, kind, words):
    with pytest.raises(kind, match=words):
        device.buffer(array, priority)


def test_a_full_host_is_a_clear_error_and_loses_nothing(device, monkeypatch):
    monkeypatch.setenv("GRAINFLOW_SWAP", str(2 * SIZE))
    buffers = [device.buffer(filled(n)) for n in range(6)]
    with pytest.raises(gf.LimitExceeded, match=r"host memory is full.*GRAINFLOW_SWAP"):
        device.buffer(filled(0))
    with pytest.raises(gf.LimitExceeded, match="host memory is full"), buffers[5].resident():
        pass
    assert [buffer.get()[0] for buffer in buffers] == list(range(6))


def test_a_host_that_others_have_filled_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemTotal: 9000000 kB\nMemAvailable: 1000 kB\n")
    monkeypatch.setattr(host, "MEMINFO", tmp_path / "meminfo")
    with pytest.raises(gf.LimitExceeded, match="the host has only 1,024,000 left"):
        host.HostBudget().take(64 << 20)


OUTSIDE = """
import numpy as np, grainflow as gf
from standin_device import kernels
assert gf.device().kind == "cuda"
buffers = [gf.device().buffer(np.full(1 << 18, n, np.float32)) for n in range(20)]
for buffer in buffers * 2:
    with buffer.resident() as array:
        kernels.scale(array, 2)
assert [np.unique(buffer.get()).tolist() for buffer in buffers] == [[4 * n] for n in range(20)]
"""


def test_outside_a_cluster_a_full_card_swaps(tmp_path):
    environment = os.environ | standin_environment(tmp_path, cards=[Card(memory=8 << 20)])
    done = subprocess.run([sys.executable, "-c", OUTSIDE], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
