"""CUDA graphs, PyTorch, Numba, Triton and JAX in grains. The stand-in has none of them, so these need a real GPU."""

import importlib.util
import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import grainflow as gf
from cuda_clusters import gpu_cluster
from standin_device import kernels
from standin_device.cards import FOLDER_VARIABLE

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(FOLDER_VARIABLE in os.environ, reason="it needs a real GPU")]


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"it needs {missing}")


@pytest.fixture(scope="module")
def gpu():
    with gpu_cluster(1) as cluster, gf.Client(cluster) as client:
        yield client


def filled(value, seconds=0.0):
    return kernels.fill(gf.device().xp.empty(256, "float32"), value, seconds)


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_grain_may_capture_a_graph_on_its_lane(gpu, lanes):
    def grain(item):
        values, stream = filled(item, 0.002), gf.device().stream
        if item % 5 == 4:
            stream.begin_capture()
            kernels.scale(values, 2)
            time.sleep(0.06)  # the worker's other threads are at work meanwhile
            stream.end_capture().launch(stream)
        return values

    results = gpu.map(grain, range(30), lanes=lanes)
    assert [each[0] for each in results] == [2 * item if item % 5 == 4 else item for item in range(30)]


def test_a_grain_that_fails_in_a_capture_costs_no_restart(gpu):
    def grain(item):
        if item == 1:
            gf.device().stream.begin_capture()
            raise KeyError(item)
        return float(filled(item)[0])

    (before,) = gpu.workers()
    first, error, last = gpu.map(grain, range(3), errors="return")
    assert (first, type(error), last, gpu.workers()[0].pid) == (0, KeyError, 2, before.pid)


@needs("torch")
def test_pytorch_gives_the_plain_loops_answer(gpu):
    def grain(seed):
        import torch

        torch.manual_seed(seed)
        layer = torch.nn.Linear(512, 512).cuda()
        filled(0, 0.003)
        return layer(torch.randn(64, 512, device="cuda"))[:2, :3]

    def loop(_):
        return [grain(seed).detach().cpu().numpy() for seed in range(24)]

    results = gpu.map(grain, range(24))
    assert all(each.requires_grad for each in results)
    assert_array_equal([each.detach().numpy() for each in results], gpu.map(loop, [0])[0])
    moved = gpu.map(lambda seed: grain(seed).detach().to("cpu", non_blocking=True), range(24))
    assert_array_equal([each.numpy() for each in moved], [each.detach().numpy() for each in results])


@needs("torch")
def test_a_grain_may_capture_and_replay_a_pytorch_graph(gpu):
    def grain(item):
        import torch

        if item % 5 == 0 or gf.device().state is None:
            source, graph = torch.zeros(256, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                target = source * 2
                time.sleep(0.06)
            gf.device().state = source, graph, target
        source, graph, target = gf.device().state
        time.sleep(0.02)
        filled(0, 0.01)
        source.fill_(item)
        graph.replay()
        return target

    assert [float(each[0]) for each in gpu.map(grain, range(15))] == list(range(0, 30, 2))


@needs("torch")
def test_pytorch_running_out_of_memory_fails_that_grain_alone(gpu):
    def grain(size):
        import torch

        return torch.empty(size, dtype=torch.uint8, device="cuda").numel()

    first, error, last = gpu.map(grain, [1, 1 << 42, 2], errors="return")
    assert (first, last) == (1, 2) and "out of memory" in str(error)


def with_numba(item):
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs this name, which NumPy 2.5 has dropped
    from numba import cuda

    @cuda.jit
    def double(values):
        values[cuda.threadIdx.x] *= 2

    values = filled(item, 0.02)
    double[1, 256](cuda.as_cuda_array(values, sync=False))  # on stream 0
    return values


def with_numba_on_the_host(item):
    import numba

    return np.full(256, numba.njit(lambda x: 2 * x)(item))


def with_torch_compile(item):
    import torch

    return torch.compile(lambda x: 2 * x)(torch.full((256,), float(item), device="cuda")).cpu().numpy()


def with_jax(item):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    return np.asarray(jax.jit(lambda x: 2 * x)(np.full(256, item, "float32")))


@pytest.mark.parametrize(
    "grain",
    [
        pytest.param(with_numba, marks=needs("numba", "numba_cuda")),
        pytest.param(with_numba_on_the_host, marks=needs("numba")),
        pytest.param(with_torch_compile, marks=needs("torch", "triton")),
        pytest.param(with_jax, marks=needs("jax")),
    ],
)
def test_a_jit_compiler_gives_the_right_values_and_its_time_is_setup(gpu, grain):
    gpu.map(filled, [0])
    with gpu.job(grain, [3, 4]) as job:
        done = job.run()
    assert_array_equal(done.results, np.full((256, 2), [6, 8]).T)
    assert done.setup_seconds > 0.01


@needs("jax", "numba", "numba_cuda", "torch", "triton")
def test_each_compilers_entry_point_is_watched(gpu):
    def unwatched(_):
        import operator

        from grainflow_gpuworker.run.compiling import _ENTRY_POINTS

        found = {name: operator.attrgetter(at)(importlib.import_module(name)) for name, at in _ENTRY_POINTS.items()}
        return [name for name, function in found.items() if function.__code__.co_name != "watched"]

    assert gpu.map(unwatched, [0]) == [[]]
