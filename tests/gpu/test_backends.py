"""The back ends. Each check is written once, and runs on the CPU, on the stand-in and on a real GPU.

CUDA must start in a process of its own, so this file is also the program that runs the checks there.
"""

import contextlib
import inspect
import json
import os
import pickle
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import standin_device
from grainflow_gpuworker.backends.base import Fault
from grainflow_gpuworker.backends.selection import open_backend, open_local
from grainflow_gpuworker.host.discovery import find_slots
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol import current
from grainflow_protocol.errors import DeviceError
from standin_device import Card, control, kernels

MIB = 1 << 20
KEY = bytes(range(200, 232))
OTHER_KEY = bytes(range(32))
EVERYWHERE = ("cpu", "standin", "gpu")
CUDA = ("standin", "gpu")
COMPILING_MUCH = ("cpu", "gpu")  # the stand-in gets these only when it runs the tests marked `gpu`
CHECKS = {}


def on(*places, own_process=False):
    """Turn `check(backend)` into a test for each place."""

    def decorate(check):
        CHECKS[check.__name__] = check
        marked = [pytest.param(place, marks=[pytest.mark.gpu] * (place == "gpu")) for place in places]

        @pytest.mark.parametrize("place", marked)
        def test(place, runners):
            if place == "cpu":
                check(open_backend(Slot("cpu", 1 << 30), "worker"))
            else:
                runners(place, check.__name__ if own_process else "shared")(check.__name__)

        return test

    return decorate


def serve(slot):
    backend = open_backend(slot, "worker")
    for line in sys.stdin:
        try:
            in_new_thread(CHECKS[line.strip()], backend)  # for a lane with no history
        except BaseException:
            print(json.dumps(traceback.format_exc()), flush=True)
        else:
            print(json.dumps(None), flush=True)


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    processes = {}

    def start(place):
        if place == "standin":
            slot = Slot("cuda", 0, environment=standin_environment(tmp_path_factory.mktemp("standin")))
        else:
            try:
                slot = find_slots("cuda")[0]
            except DeviceError as error:
                pytest.skip(str(error).partition(".")[0])
        # The checks run in a process of their own, which needs the test support on its path.
        launch = f"import runpy, sys; sys.path += {sys.path}; runpy.run_path({__file__!r}, run_name='__main__')"
        command = [sys.executable, "-c", launch, msgspec.json.encode(slot)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | slot.environment, **pipes))
        stack.callback(process.kill)
        return process

    def runner(place, owner):
        process = processes[place, owner] = processes.get((place, owner)) or start(place)

        def run(name):
            print(name, file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline() or '"the process died"'):
                pytest.fail(failure, pytrace=False)

        return run

    with contextlib.ExitStack() as stack:
        yield runner


def standin_environment(folder, **machine):
    if reason := standin_device.unavailable_reason():
        pytest.skip(reason)
    return standin_device.environment(folder, **machine) | {"CUDA_VISIBLE_DEVICES": "0"}


def run_python(code, environment):
    inherited = {name: value for name, value in os.environ.items() if name != "GRAINFLOW_DEVICE"}
    child = subprocess.run([sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child


def in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def fetch(backend, array):
    host = backend.download(array)
    backend.synchronize()
    return host


def slowly_filled(backend, value, seconds=0.05):
    return kernels.fill(backend.xp.empty(1024, "float32"), value, seconds)


# Copies


@on(*EVERYWHERE)
def test_every_numeric_dtype_makes_the_round_trip(backend):
    for code in "?bBhHiIlLefdFD":
        source = np.arange(7).astype(code)
        uploaded = backend.upload(source)
        assert isinstance(uploaded, backend.xp.ndarray)
        assert_array_equal(fetch(backend, uploaded), source, strict=True)


@on(*EVERYWHERE)
def test_every_layout_makes_the_round_trip(backend):
    grid = np.arange(24.0).reshape(4, 6)
    read_only = np.frombuffer(grid.tobytes())
    sources = [grid, grid.T, grid[::-1, ::2], np.broadcast_to(grid[0], (3, 6)), grid.astype(">f8"), read_only]
    for source in [
        *sources,
        np.array(2.5),
        np.float32(1),
        3,
        np.empty((0, 3)),
        [],
        [[1, 2], [3, 4]],
        range(3),
    ]:
        back = fetch(backend, backend.upload(source))
        assert type(back) is np.ndarray and back.flags.writeable
        assert back.shape == np.shape(source)
        assert_array_equal(back, source)
    assert fetch(backend, backend.upload(grid.T)).flags.f_contiguous


@on(*EVERYWHERE)
def test_views_on_the_device_download(backend):
    grid = np.arange(24.0).reshape(4, 6)
    uploaded = backend.upload(grid)
    for view in (np.s_[1:], np.s_[::-1, ::2], np.s_[:, 1], np.s_[2, 3], np.s_[:0]):
        assert_array_equal(fetch(backend, uploaded[view]), np.asarray(grid[view]), strict=True)
    assert_array_equal(fetch(backend, uploaded.T), grid.T)


@on(*EVERYWHERE)
def test_a_list_of_device_arrays_downloads(backend):
    rows = [backend.upload([1, 2]), backend.upload([3, 4])]
    assert fetch(backend, rows).tolist() == [[1, 2], [3, 4]]


@on(*EVERYWHERE)
def test_an_array_already_on_the_other_side_is_copied(backend):
    first = backend.upload(np.ones(4))
    second = backend.upload(first)
    first.fill(7)
    assert fetch(backend, second).tolist() == [1] * 4

    host = np.ones(4)
    assert not np.shares_memory(backend.download(host), host)


@on(*EVERYWHERE)
def test_a_source_may_change_at_once_even_if_pinned(backend):
    pinned_on_cuda = fetch(backend, backend.upload(np.ones(1024)))
    if backend.kind == "cuda":
        slowly_filled(backend, 0)
    for source in (np.ones(1024), pinned_on_cuda):
        uploaded = backend.upload(source)
        source[:] = 9
        assert (fetch(backend, uploaded) == 1).all()


@on(*EVERYWHERE)
def test_dropped_arrays_do_not_spoil_copies_under_way(backend):
    kept = []
    for value in range(20):
        backend.download(backend.upload(np.full(512, -1)))
        kept.append(backend.download(backend.upload(np.full(512, value))))
    backend.synchronize()
    assert_array_equal(kept, np.repeat(np.arange(20), 512).reshape(20, 512))


@on(*EVERYWHERE)
def test_a_download_can_be_pickled_before_it_is_valid(backend):
    buffers = []
    header = pickle.dumps(backend.download(backend.upload(np.arange(9))), 5, buffer_callback=buffers.append)
    backend.synchronize()
    assert pickle.loads(header, buffers=[bytes(part.raw()) for part in buffers]).tolist() == list(range(9))


@on(*CUDA)
def test_a_source_from_another_lane_is_held_until_the_wait(backend):
    def upload_and_wait(value):
        uploaded = backend.upload(np.full(512, value))
        backend.synchronize()
        return uploaded

    with ThreadPoolExecutor(1) as other_lane:
        sources = [other_lane.submit(upload_and_wait, 1).result()]
        slowly_filled(backend, 0)
        downloaded = backend.download(sources.pop())
        other_lane.submit(upload_and_wait, 2).result()  # would take the same block, were it free
    backend.synchronize()
    assert (downloaded == 1).all()


@on(*CUDA)
def test_a_thread_that_ends_finishes_its_copies(backend):
    uploaded = in_new_thread(backend.upload, np.full(512, 1))
    backend.upload(np.full(512, 2))
    assert (fetch(backend, uploaded) == 1).all()


@on("standin")
def test_copies_are_pinned_and_wait_for_nothing(backend):
    stream = backend.stream
    control.clear_timeline()
    downloaded = backend.download(backend.upload(np.full(512, 12345)))
    assert not (downloaded == 12345).any()  # the stand-in runs nothing until it has to
    copies = [(record.kind, record.pinned, record.stream) for record in control.timeline()]
    assert copies == [("h2d", True, stream.ptr), ("d2h", True, stream.ptr)]
    backend.synchronize()
    assert (downloaded == 12345).all()


@on("standin")
def test_uploads_without_a_wait_pin_a_bounded_amount(backend):
    backend.release_memory()
    before = control.counters().pinned_bytes
    with mock.patch.object(backend, "_max_held_bytes", 4 * MIB):
        for _ in range(40):
            backend.upload(np.zeros(MIB, "uint8"))
    assert control.counters().pinned_bytes - before == 4 * MIB


@on(*CUDA)
def test_a_large_upload_goes_in_pieces(backend):
    source = np.arange(10_000.0).reshape(100, 100)
    with mock.patch("grainflow_gpuworker.backends.cuda.backend.UPLOAD_PIECE_BYTES", 3000):
        for layout in (source, source.T, source[::2, ::3]):
            assert_array_equal(fetch(backend, backend.upload(layout)), layout)


@on("standin")
def test_downloads_past_the_pinned_limit_are_still_right(backend):
    uploaded = backend.upload(np.full(MIB, 3, "uint8"))
    backend.synchronize()
    backend.release_memory()
    before = control.counters().pinned_bytes
    with mock.patch("grainflow_gpuworker.backends.cuda.pinned.MAX_PINNED_BYTES", 4 * MIB):
        for _ in range(2):  # the second time, only if releasing gave the budget back
            kept = [backend.download(uploaded) for _ in range(10)]
            backend.synchronize()
            assert np.all(np.equal(kept, 3))
            assert 3 * MIB <= control.counters().pinned_bytes - before <= 4 * MIB
            del kept
            backend.release_memory()
            assert control.counters().pinned_bytes == before


# Lanes


@on(*EVERYWHERE)
def test_a_finished_lane_is_idle_and_timed(backend):
    lane = backend.lane()
    lane.start_timing()
    downloaded = backend.download(backend.upload([1, 2]))
    device_s, copy_s = lane.finish()
    assert downloaded.tolist() == [1, 2]
    assert 0 <= copy_s <= device_s
    assert in_new_thread(lane.is_idle)


@on(*CUDA)
def test_each_thread_has_its_own_blocking_stream(backend):
    assert backend.lane() is backend.lane()
    assert backend.stream.ptr and not backend.stream.is_non_blocking
    assert backend.xp.cuda.get_current_stream() == backend.stream
    assert in_new_thread(lambda: backend.stream) != backend.stream


@on(*CUDA)
def test_a_grain_may_use_a_stream_of_its_own(backend):
    cuda, lane = backend.xp.cuda, backend.lane()
    own = cuda.Stream(non_blocking=True)
    with own:
        downloaded = backend.download(slowly_filled(backend, 4))
    assert cuda.get_current_stream() == backend.stream
    backend.synchronize()
    assert (downloaded == 4).all()

    own.use()
    lane.start_timing()
    assert cuda.get_current_stream() == backend.stream


@on(*CUDA)
def test_a_new_lane_follows_what_its_thread_had_enqueued(backend):
    on_the_null_stream = slowly_filled(backend, 5)
    assert (fetch(backend, on_the_null_stream) == 5).all()


@on("standin")
def test_a_wait_leaves_other_lanes_alone(backend):
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(backend.lane).result()
        pending = thread.submit(lambda: backend.download(backend.upload(np.full(64, 54321)))).result()
        backend.lane().start_timing()
        backend.generator(KEY).random(4)
        assert fetch(backend, backend.upload([1])) == [1]
        backend.lane().finish()
        assert backend.diagnose(ValueError()) is Fault.NONE
        assert not (pending == 54321).any() and not other.is_idle()
    assert control.counters().device_synchronize == 0


@on("standin")
def test_timing_tells_copies_from_kernels(backend):
    lane = backend.lane()
    control.set_copy_bandwidth(4096 / 0.01)
    try:
        backend.upload(np.zeros(4096, "uint8"))  # before the stretch, so not one of its copies
        lane.start_timing()
        backend.download(slowly_filled(backend, 1, seconds=0.03))
        device_s, copy_s = lane.finish()
    finally:
        control.set_copy_bandwidth(None)
    assert copy_s >= 0.0099 and device_s - copy_s >= 0.0299


@on(*CUDA)
def test_waits_block_and_events_are_reused(backend):
    cuda = backend.xp.cuda
    made, waited_for = {}, []

    class Event(cuda.Event):
        def __init__(self, **options):
            super().__init__(**options)
            made[self.ptr] = options

        def synchronize(self):
            waited_for.append(self.ptr)
            super().synchronize()

    def run_grain():
        backend.lane().start_timing()
        backend.download(backend.upload([1.0]))
        backend.lane().finish()
        return len(made)

    with mock.patch.object(cuda, "Event", Event):
        assert run_grain() == run_grain() == run_grain()
    assert [made[event] for event in waited_for] == [{"block": True}] * 3


# Faults and memory


@on(*CUDA)
def test_a_shortage_is_told_from_other_errors(backend):
    with pytest.raises(MemoryError) as shortage:
        backend.xp.empty(1 << 42, "uint8")
    runtime_error = backend.xp.cuda.runtime.CUDARuntimeError
    assert backend.diagnose(shortage.value) is Fault.OUT_OF_MEMORY
    assert backend.diagnose(runtime_error(2)) is Fault.OUT_OF_MEMORY
    # Made here, as the real one cannot be imported without cuBLAS itself.
    cublas_error = type("CUBLASError", (RuntimeError,), {"__module__": "cupy_backends.cuda.libs.cublas"})
    assert backend.diagnose(cublas_error("CUBLAS_STATUS_ALLOC_FAILED")) is Fault.OUT_OF_MEMORY
    for harmless in (
        ValueError(),
        MemoryError(),
        cublas_error("CUBLAS_STATUS_INVALID_VALUE"),
        runtime_error(700),
    ):
        assert backend.diagnose(harmless) is Fault.NONE


@on(*CUDA, own_process=True)
def test_a_sticky_fault_is_fatal_whatever_was_raised(backend):
    lane = backend.lane()
    source = 'extern "C" __global__ void crash() { *(volatile int*)8 = 1; }'
    backend.xp.RawKernel(source, "crash")((1,), (1,), ())
    assert backend.diagnose(ValueError()) is Fault.FATAL
    assert in_new_thread(backend.diagnose, KeyError()) is Fault.FATAL
    assert lane.is_idle()
    with pytest.raises(backend.xp.cuda.runtime.CUDARuntimeError):
        lane.finish()


@on(*CUDA)
def test_release_hands_every_lanes_cache_back(backend):
    pool = backend.xp.get_default_memory_pool()
    in_new_thread(lambda: fetch(backend, backend.upload(np.zeros(8 * MIB, "uint8"))))
    cached = pool.total_bytes()
    backend.release_memory()
    assert pool.total_bytes() <= cached - 8 * MIB


@on(*CUDA)
def test_a_share_of_the_card_limits_the_pool(backend):
    pool = backend.xp.get_default_memory_pool()
    assert backend.memory == backend.xp.cuda.runtime.memGetInfo()[1] and pool.get_limit() == 0
    try:
        assert open_backend(Slot("cuda", 256 * MIB), "half").memory == pool.get_limit() == 256 * MIB
    finally:
        pool.set_limit(size=0)


# Random numbers

VECTOR = np.array([1.0, 2.0, 3.0])
DRAWS = [
    lambda rng, up: rng.random(),
    lambda rng, up: rng.random((2, 3), dtype="float32"),
    lambda rng, up: rng.random(out=up(VECTOR)),
    lambda rng, up: rng.standard_normal(np.int64(3), np.float32),
    lambda rng, up: rng.standard_normal([0, 2]),
    lambda rng, up: rng.standard_exponential(3),
    lambda rng, up: rng.standard_gamma(np.float32(2), out=up(VECTOR)),
    lambda rng, up: rng.integers(5),
    lambda rng, up: rng.integers(0, size=0),
    lambda rng, up: rng.integers(-128, 127, 4, np.int8, endpoint=True),
    lambda rng, up: rng.integers([1, 2], up([[5], [6]])),
    lambda rng, up: rng.integers(2, size=3, dtype=bool),
    lambda rng, up: rng.uniform(-1, up(VECTOR)),
    lambda rng, up: rng.normal(),
    lambda rng, up: rng.normal([1, 2, 3], 2, size=(2, 3)),
    lambda rng, up: rng.lognormal(size=3),
    lambda rng, up: rng.exponential(2, 3),
    lambda rng, up: rng.gamma(2, VECTOR),
    lambda rng, up: rng.chisquare(3, 3),
    lambda rng, up: rng.beta(1, up([1, 2]), (2, 2)),
    lambda rng, up: rng.poisson(up(VECTOR)),
    lambda rng, up: rng.binomial(10, 1, 3),
    lambda rng, up: rng.binomial(2**40, 0.5),
    lambda rng, up: rng.choice(5),
    lambda rng, up: rng.choice([1.5, 2.5], (2, 2), p=[0.25, 0.75]),
    lambda rng, up: rng.choice(3, p=up(VECTOR / 6)),
    lambda rng, up: rng.choice(up(np.eye(3)), 2, replace=False, axis=1),
    lambda rng, up: rng.permutation(4),
    lambda rng, up: rng.permutation(np.ones((2, 3)), axis=1),
    lambda rng, up: rng.permuted(up(np.eye(3)), axis=1, out=up(np.eye(3))),
    lambda rng, up: rng.dirichlet(up(VECTOR), size=2),
    lambda rng, up: rng.multinomial(5, pvals=[0.5, 0.5]),
    lambda rng, up: rng.standard_t(3),
    lambda rng, up: rng.spawn(2)[1].random(3),
]


@on(*EVERYWHERE)
def test_the_generator_has_numpys_methods_and_signatures(backend):
    def parameters(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    rng, reference = backend.generator(KEY), np.random.default_rng(0)
    for name in dir(reference):
        if not name.startswith("_") and name != "bit_generator":
            assert parameters(getattr(rng, name)) == parameters(getattr(reference, name)), name


@on(*COMPILING_MUCH)
def test_draws_have_numpys_shapes_and_dtypes(backend):
    rng = backend.generator(KEY)
    for draw in DRAWS:
        drawn = draw(rng, backend.upload)
        expected = np.asarray(draw(np.random.default_rng(0), np.array))
        assert backend.kind == "cpu" or isinstance(drawn, backend.xp.ndarray), inspect.getsource(draw)
        drawn = fetch(backend, drawn)
        assert (drawn.shape, drawn.dtype) == (expected.shape, expected.dtype), inspect.getsource(draw)


@on(*EVERYWHERE)
def test_bad_parameters_are_refused_as_numpy_does(backend):
    rng = backend.generator(KEY)
    for method, *args in [
        ("normal", 0, -1),
        ("normal", [0, 1], 1, 3),
        ("normal", [[0], [1]], 1, 1),
        ("gamma", [1, -1]),
        ("poisson", -1),
        ("binomial", 3, 1.5),
        ("integers", 3, 3),
        ("choice", 0),
        ("choice", 3, 4, False),
        ("choice", 2, 1, True, [0.5, 0.6]),
        ("multivariate_normal", [0, 0], np.eye(3)),
    ]:
        with pytest.raises(ValueError):
            getattr(rng, method)(*args)
    with pytest.raises(TypeError):
        rng.random(3, np.int32)


@on(*EVERYWHERE)
def test_what_no_device_can_hold_is_drawn_on_the_host(backend):
    rng, words = backend.generator(KEY), list("abcdefghij")
    assert rng.choice(words) in words
    assert sorted(rng.permutation(words)) == words
    assert len(rng.bytes(5)) == 5
    shuffled = words.copy()
    rng.shuffle(shuffled)
    assert shuffled != words and sorted(shuffled) == words


@on(*EVERYWHERE)
def test_rare_distributions_and_spawns_follow_the_key(backend):
    def draws(key):
        rng = backend.generator(key)
        return [tuple(fetch(backend, each.laplace(size=4))) for each in (rng, *rng.spawn(2), *rng.spawn(1))]

    assert draws(KEY) == draws(KEY)
    assert len({*draws(KEY), *draws(OTHER_KEY)}) == 8


@on(*CUDA)
def test_philox_gets_64_bits_and_a_fixed_size(backend):
    with mock.patch("cupy.random._generator_api.init_curand") as seed_states:
        philox = backend.generator(KEY).bit_generator
    _, _, seed, size = seed_states.call_args.args
    assert isinstance(philox, backend.xp.random.Philox4x3210)
    assert int(seed) == int.from_bytes(KEY[:8], "little") > 2**63
    assert size == 128 * 256


@on(*EVERYWHERE)
def test_a_generator_kept_in_a_grains_state_goes_on_after_a_move(backend):
    rng = backend.generator(KEY)
    rng.random(5), rng.laplace()
    pickled = pickle.dumps(rng)
    with mock.patch.object(current, "_device", backend):
        moved = pickle.loads(pickled)
    with mock.patch.object(current, "_device", None):
        on_a_client = pickle.loads(pickled)
    assert fetch(backend, rng.laplace()) == fetch(backend, moved.laplace()) == on_a_client.laplace()
    assert_array_equal(fetch(backend, rng.random(5)), fetch(backend, moved.random(5)))


@on(*COMPILING_MUCH)
def test_draws_depend_on_the_whole_seed_and_not_on_the_lane(backend):
    def draws(key):
        rng = backend.generator(key)
        return fetch(backend, [rng.random(100_000), rng.normal(size=100_000)])

    assert_array_equal(in_new_thread(draws, KEY), draws(KEY))
    assert (draws(KEY[:7] + b"\0" + KEY[8:]) != draws(KEY)).mean() > 0.99


@on(*COMPILING_MUCH)
def test_distributions_have_the_right_moments(backend):
    rng, reference = backend.generator(KEY), np.random.default_rng(0)
    for method, *args in [
        ("uniform", -1, 3),
        ("normal", [2, -2], 3),
        ("lognormal", 0.5, 0.25),
        ("exponential", 2),
        ("gamma", 2, 3),
        ("chisquare", 5),
        ("beta", 2, 5),
        ("poisson", [4, 40]),
        ("binomial", 20, 0.3),
        ("integers", 2**32),
        ("integers", -(2**63), 2**63),
    ]:
        drawn = fetch(backend, getattr(rng, method)(*args, size=(100_000, 2)))
        expected = getattr(reference, method)(*args, size=(100_000, 2))
        for moment in (np.mean, np.std):
            assert_allclose(moment(drawn, 0), moment(expected, 0), atol=0.03 * expected.std(), err_msg=method)

    covariance = [[2, 1, 0], [1, 3, -1], [0, -1, 1]]
    drawn = fetch(backend, rng.multivariate_normal(VECTOR, covariance, 100_000))
    assert_allclose(drawn.mean(0), VECTOR, atol=0.05)
    assert_allclose(np.cov(drawn.T), covariance, atol=0.08)


@on(*COMPILING_MUCH)
def test_picks_and_shuffles_are_right(backend):
    rng = backend.generator(KEY)
    assert set(fetch(backend, rng.integers(-1, 1, 1000, endpoint=True))) == {-1, 0, 1}
    assert set(fetch(backend, rng.integers(-1, 1, 1000))) == {-1, 0}
    assert sorted(fetch(backend, rng.choice(50, 50, replace=False))) == list(range(50))
    weighted = fetch(backend, rng.choice([3, 1, 2, 0], 100_000, p=[0, 0.25, 0.75, 0]))
    assert set(weighted) == {1, 2} and weighted.mean() == pytest.approx(1.75, abs=0.01)
    for count in (100, 100_000):
        values = backend.upload(np.arange(count))
        rng.shuffle(values)
        for order in (fetch(backend, values), fetch(backend, rng.permutation(count))):
            assert_array_equal(np.sort(order), np.arange(count))
            assert (order != np.arange(count)).mean() > 0.9


# Opening

OPEN_CUDA = """
from grainflow_gpuworker.backends.selection import open_backend
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol.errors import DeviceError
try:
    open_backend(Slot("cuda", 0), "worker")
except DeviceError as error:
    print(error)
"""
OPEN_LOCAL = """
import sys
from grainflow_protocol.current import device
print(device().kind, "cupy" in sys.modules)
"""


def test_cupy_that_cannot_be_imported_is_explained(tmp_path):
    message = run_python(OPEN_CUDA, standin_environment(tmp_path, broken_cupy=True)).stdout
    assert "libcudart" in message and "grainflow[cuda13]" in message and "--device cpu" in message


def test_a_card_too_old_for_the_compiler_fails_at_the_start(tmp_path):
    volta = Card(compute_capability=(7, 0))
    message = run_python(OPEN_CUDA, standin_environment(tmp_path, cards=[volta])).stdout
    assert "cannot run a kernel" in message and "grainflow[cuda12]" in message


def test_an_unwritable_kernel_cache_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    environment = standin_environment(tmp_path) | {"CUPY_CACHE_DIR": str(tmp_path / "file" / "cache")}
    assert "CUPY_CACHE_DIR" in run_python(OPEN_CUDA, environment).stdout


def test_a_full_card_fails_at_the_start(tmp_path):
    message = run_python(OPEN_CUDA, standin_environment(tmp_path, cards=[Card(memory=1)])).stdout
    assert "full or taken" in message and "pip install" not in message


@on(*CUDA)
def test_the_local_device_keeps_the_users_stream_and_downloads_at_once(backend):
    cuda = backend.xp.cuda
    with mock.patch.dict(os.environ, GRAINFLOW_DEVICE="auto"):
        local = open_local()
    assert local.kind == "cuda"
    for stream in (cuda.Stream.null, cuda.Stream(non_blocking=True)):
        with stream:
            assert (local.download(slowly_filled(local, 6)) == 6).all()
            source = np.arange(6.0).reshape(2, 3).T
            assert_array_equal(local.download(local.upload(source)), source)
            assert local.generator(KEY).normal(VECTOR).shape == (3,)
            local.synchronize()
            assert local.stream == cuda.get_current_stream() == stream
    local.upload([1]), local.synchronize()
    assert cuda.get_current_stream() == cuda.Stream.null


def test_the_local_device_warns_when_it_cannot_use_the_gpu(tmp_path):
    child = run_python(OPEN_LOCAL, standin_environment(tmp_path, broken_cupy=True))
    assert child.stdout.split()[0] == "cpu"
    assert "using the CPU" in child.stderr and "grainflow[cuda13]" in child.stderr


@pytest.mark.parametrize("setting", [{"GRAINFLOW_DEVICE": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_the_local_device_can_be_kept_off_the_gpu(tmp_path, setting):
    child = run_python(OPEN_LOCAL, standin_environment(tmp_path) | setting)
    assert (child.stdout.split(), child.stderr) == (["cpu", "False"], "")


def test_the_local_device_needs_nothing_that_only_linux_has():
    hide = "import os, sys; sys.modules['fcntl'] = None; vars(os).pop('sched_getaffinity', None)\n"
    assert run_python(hide + OPEN_LOCAL, {"CUDA_VISIBLE_DEVICES": ""}).stdout.split() == ["cpu", "False"]


if __name__ == "__main__":
    serve(msgspec.json.decode(sys.argv[1], type=Slot))
