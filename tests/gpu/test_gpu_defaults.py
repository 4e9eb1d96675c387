"""At a GPU worker's defaults, ordinary code gives the plain loop's answer. Tests that take `cuda` also run on a GPU."""

import signal
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import grainflow as gf
from clusters import eventually, in_background
from cuda_clusters import gpu_cluster, standin_cluster
from standin_device import control, kernels


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    with standin_cluster(tmp_path_factory.mktemp("standin")) as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def gpu():
    with gpu_cluster(1) as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture(params=["standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    return request.getfixturevalue(request.param)


def filled(value, seconds=0.0, count=256):
    return kernels.fill(gf.device().xp.empty(count, "float32"), value, seconds)


def on_worker(client, function):
    return client.map(lambda _: function(), [0])[0]


CALLS = {
    "map": lambda client, fn, items: client.map(fn, items),
    "imap": lambda client, fn, items: list(client.imap(fn, items)),
    "rounds": lambda client, fn, items: client.job(fn, items).run().results,
    "executor": lambda client, fn, items: list(client.executor().map(fn, items)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


# One lane, on the main thread


@every_call
def test_a_function_may_seed_a_global_generator_and_set_a_signal_handler(cuda, call):
    def trial(seed):
        np.random.seed(seed)
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # only the main thread may
        filled(0, 0.002).get()
        return np.random.randint(1000)

    assert call(cuda, trial, range(12)) == [np.random.RandomState(seed).randint(1000) for seed in range(12)]


def test_a_worker_says_how_many_lanes_each_kind_of_job_gets(cuda):
    (worker,) = cuda.workers()
    assert (worker.lanes, worker.function_lanes, cuda.executor().lanes) == (4, 1, 1)


def test_the_workers_flag_gives_functions_more_lanes(tcp):
    tcp.start_broker()
    tcp.start_worker("w", "--lanes", "3")
    with tcp.client() as client:
        assert client.wait_for_workers(1)[0].function_lanes == client.executor().lanes == 3
        assert len(set(client.map(lambda _: time.sleep(0.02) or threading.get_ident(), range(30)))) == 3


class Slow(gf.Grain):
    def compute(self):
        self.values = filled(1, 0.4)

    def result(self):
        return threading.current_thread() is threading.main_thread()


def test_other_grains_kernels_do_not_use_up_a_timeout(cuda):
    assert cuda.job(Slow, range(4), timeout=30).run().results == [True] * 4


def test_the_first_grain_of_a_function_runs_alone(cuda):
    def grain(item):
        began_s = time.monotonic()
        time.sleep(0.05)
        return began_s, time.monotonic()

    first, second, *rest = sorted(cuda.map(grain, range(12), lanes=4))
    assert first[1] <= second[0] and any(began_s < second[1] for began_s, _ in rest)


# Order


@every_call
def test_work_on_stream_0_is_ordered_with_the_grains(cuda, call):
    def grain(item):
        values = filled(item, 0.002)
        with gf.device().xp.cuda.Stream.null:
            filled(0, 0.002)
            kernels.scale(values, 2)
        return values

    assert_array_equal(call(cuda, grain, range(8)), np.full((256, 8), range(0, 16, 2)).T)


def copy_without_waiting(item, count=256):
    import cupyx

    return filled(item, 0.002, count).get(out=cupyx.zeros_pinned(count, "float32"), blocking=False)


@every_call
@pytest.mark.parametrize("count", [256, 1 << 16])
def test_a_copy_that_the_grain_does_not_wait_for_is_waited_for(cuda, call, count):
    results = call(cuda, lambda item: {"copy": copy_without_waiting(item, count)}, range(1, 7))
    assert [result["copy"][-1] for result in results] == [1, 2, 3, 4, 5, 6]


def test_so_is_one_that_is_reduced(cuda):
    assert_array_equal(cuda.map_reduce(copy_without_waiting, range(9), gf.add), np.full(256, 36))


# Overlap


def test_one_lane_runs_the_next_grain_while_a_result_is_copied_out(standin):
    on_worker(standin, lambda: (control.clear_timeline(), control.set_copy_bandwidth(1024 / 0.02)))
    try:
        results = standin.map(lambda item: filled(item, 0.03), range(12))
    finally:
        timeline = on_worker(standin, lambda: (control.set_copy_bandwidth(None), control.timeline())[1])
    assert_array_equal(results, np.full((256, 12), range(12)).T)
    launches, copies = ([each for each in timeline if each.kind == kind] for kind in ("kernel", "d2h"))
    assert len({launch.stream for launch in launches}) == 1
    assert sum(any(map(copy.overlaps, launches)) for copy in copies) >= 4


def test_the_next_grain_does_not_overwrite_a_result_that_is_being_copied_out(cuda):
    def refill(item):
        time.sleep(0.02)  # so that each grain has a slice to itself
        return {"item": item, "values": [kernels.fill(gf.device().state, item, 0.01)]}

    results = cuda.map(refill, range(10), setup=lambda _: filled(-1))
    assert [(each["item"], each["values"][0][0]) for each in results] == [(item, item) for item in range(10)]


def test_a_result_arrives_while_the_next_grain_is_stuck(cuda, tmp_path):
    def grain(item):
        while item == 9 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return filled(item, 0.02)

    stream = cuda.imap(grain, range(10))
    assert in_background(lambda: [next(stream)[0] for _ in range(9)]).result(60) == list(range(9))
    (tmp_path / "go").touch()
    assert [each[0] for each in stream] == [9]


def test_errors_and_cancelling_leave_an_overlapping_lane_in_order(cuda):
    def grain(item):
        return filled(item, 0.005) if item % 7 else 1 // 0

    results = cuda.map(grain, range(30), errors="return")
    assert [-1 if isinstance(each, ZeroDivisionError) else each[0] for each in results] == [
        item if item % 7 else -1 for item in range(30)
    ]
    (before,) = cuda.workers()
    stream = cuda.imap(lambda item: filled(item, 0.005), range(10_000))
    assert [next(stream)[0] for _ in range(20)] == list(range(20))
    stream.close()
    eventually(lambda: [(each.pid, each.state) for each in cuda.workers()] == [(before.pid, "idle")])


def test_a_round_says_when_more_lanes_would_pay(cuda):
    def reads_a_file(item):
        value = float(filled(item)[0])
        time.sleep(0.15)
        return value

    def advises(fn, **options):
        with cuda.job(fn, range(6), **options) as job:
            return "lanes=4" in str(job.run())

    assert advises(reads_a_file)
    assert not advises(reads_a_file, lanes=2)
    assert not advises(lambda item: float(filled(item, 0.15)[0]))


# Cold starts


def compile_slowly(seconds):
    """Builds a kernel that is new to the process, with a compiler that takes this much longer."""
    from cupy.cuda import compiler

    real = compiler._compile_with_cache_cuda
    compiler._compile_with_cache_cuda = lambda *args, **kwargs: time.sleep(seconds) or real(*args, **kwargs)
    try:
        gf.device().xp.RawKernel(f'extern "C" __global__ void k() {{}} // {seconds}', "k").compile()
    finally:
        compiler._compile_with_cache_cuda = real


def test_compiling_is_setup_and_does_not_count_against_timeout(cuda):
    with cuda.job(compile_slowly, [1.5], timeout=1) as job:
        done = job.run()
    (times,) = done.times.values()
    assert done.results == [None] and times.setup >= 1.5 > times.compute


def test_a_grain_that_hangs_after_compiling_still_times_out(cuda):
    with pytest.raises(gf.GrainTimeout):
        cuda.map(lambda _: compile_slowly(0) or time.sleep(100), [0], timeout=0.5)
    cuda.wait_for_workers(1)


def test_every_lane_may_be_the_first_to_use_cupyx(tmp_path):
    def grain(_):
        gf.device().state.wait(30)
        import cupyx

        return cupyx.scatter_add.__name__

    with standin_cluster(tmp_path) as cluster, gf.Client(cluster) as client:
        assert client.map(grain, range(4), setup=lambda _: threading.Barrier(4), lanes=4) == ["scatter_add"] * 4


# Faults


def test_a_capture_error_is_not_taken_for_a_broken_device(standin):
    def diagnoses():
        from unittest import mock

        device, runtime = gf.device(), gf.device().xp.cuda.runtime
        for status in (901, 700):
            with (
                mock.patch.object(device, "synchronize", side_effect=runtime.CUDARuntimeError(status)),
                mock.patch.object(runtime, "streamEndCapture") as end_capture,
            ):
                yield device.diagnose(ValueError()).name, end_capture.called

    assert on_worker(standin, lambda: list(diagnoses())) == [("NONE", True), ("FATAL", False)]


def test_random_kernels_that_do_not_launch_raise(standin):
    def draw():
        from unittest import mock

        from grainflow_gpuworker.backends.cuda import random as cuda_random

        cuda_random._check_random_kernels.cache_clear()
        with mock.patch.object(gf.device().xp.random, "Generator", lambda _: mock.Mock(random=np.zeros)):
            gf.rng().random(4)

    with pytest.raises(gf.DeviceError, match="random kernels do not run"):
        on_worker(standin, draw)


def test_nccl_is_not_aborted_during_a_call(tmp_path):
    def order_of_events():
        from unittest import mock

        nccl, events = gf.device().nccl(), []
        has_failed, was_aborted = threading.Event(), threading.Event()

        def send(*_):
            has_failed.set()
            events.append("aborted in the call" if was_aborted.wait(0.3) else "returned")

        with mock.patch.object(nccl._nccl, "NcclCommunicator", lambda *_: mock.Mock(send=send, abort=was_aborted.set)):
            nccl.start(2, 0, b"", mock.Mock(await_end=has_failed.wait))
        nccl.send(filled(1), 1)
        return events, was_aborted.wait(30)

    with standin_cluster(tmp_path, nccl=True) as cluster, gf.Client(cluster) as client:
        assert on_worker(client, order_of_events) == (["returned"], True)


# Memory


def test_a_kept_generator_is_priced_at_its_size(cuda):
    def sizes():
        from grainflow_protocol import payloads, values

        state = {"rng": gf.rng()}
        state["rng"].random(4)
        return values.estimate_bytes(state), sum(map(len, payloads.Dump(state, device=gf.device()).parts))

    estimated, pickled = on_worker(cuda, sizes)
    assert estimated == pytest.approx(pickled, rel=0.01)


def test_idle_pinned_blocks_give_way_to_another_size(cuda):
    def is_small_copy_pinned():
        from unittest import mock

        from grainflow_gpuworker.backends.cuda import pinned as cuda_pinned

        cuda_pinned.pinned.release()
        with mock.patch.object(cuda_pinned, "MAX_PINNED_BYTES", cuda_pinned.pinned._pinned_bytes + (4 << 20)):
            cuda_pinned.pinned.empty((3 << 20,), np.dtype("u1"))
            return cuda_pinned.pinned.empty((4096,), np.dtype("u1")).base is not None

    assert on_worker(cuda, is_small_copy_pinned)
