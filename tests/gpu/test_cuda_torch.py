"""PyTorch's streams and memory on a `cuda` worker: the stand-in device, with `standin_torch` for PyTorch."""

import contextlib
import os
import threading
from pathlib import Path

import pytest

import grainflow as gf
import standin_device
from clusters import TcpCluster, eventually
from cuda_clusters import standin_environment
from standin_device import Card, control, kernels

MIB = 1 << 20
LANES = 4


@contextlib.contextmanager
def fresh_worker(folder, **variables):
    environment = standin_environment(folder, cards=[Card(memory=128 * MIB)]) | variables
    environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1] / "support" / "standin_torch")
    with TcpCluster(folder, **environment) as cluster:
        cluster.start_broker()
        cluster.start_worker("gpu", "--memory", "64m", device="cuda")
        yield cluster.client()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("torch")


@pytest.fixture(scope="module")
def cuda(folder):
    with fresh_worker(folder) as client:
        yield client


def empty():
    return gf.device().xp.empty(256, "float32")


def test_work_is_on_the_lanes_stream_from_the_import_on_and_no_lane_loses_any(tmp_path):
    def import_midway(item):
        barrier = gf.device().state
        stream, values = gf.device().stream.ptr, empty()
        barrier.wait(30)
        if item:
            barrier.wait(30)
        import torch

        is_on_lane = torch.cuda.current_stream().cuda_stream == stream
        if not item:
            barrier.wait(30)
        return is_on_lane, torch.fill(values, item, 0.01)

    with fresh_worker(tmp_path) as client:
        options = {"setup": lambda _: threading.Barrier(LANES), "lanes": LANES}
        first, second = (client.map(import_midway, range(LANES), **options) for _ in range(2))
    assert first[0][0] and all(is_on_lane for is_on_lane, _ in second)
    assert [set(values) for _, values in first + second] == [{item} for item in range(LANES)] * 2


def test_kernels_of_both_libraries_run_in_order_on_one_stream(cuda):
    def setup(_):
        import torch

        control.clear_timeline()
        return torch

    doubled = cuda.map(
        lambda item: kernels.scale(gf.device().state.fill(empty(), item, 0.002), 2), range(12), setup=setup, lanes=LANES
    )
    assert [set(values) for values in doubled] == [{2 * item} for item in range(12)]
    [timeline] = cuda.map(lambda _: control.timeline(), [0])
    assert timeline and all(record.stream for record in timeline)


def test_a_stream_that_a_grain_leaves_current_is_waited_for_and_then_replaced(cuda):
    def wander(item):
        import torch

        was_on_lane = torch.cuda.current_stream().cuda_stream == gf.device().stream.ptr
        torch.cuda.set_stream(torch.cuda.ExternalStream(0))
        values = torch.fill(empty(), item, 0.01)
        gf.device().synchronize()
        return was_on_lane, values

    for item in range(3):
        [(was_on_lane, values)] = cuda.map(wander, [item], lanes=1)
        assert was_on_lane and set(values) == {item}


def allocate(size):
    import torch

    memory = torch.allocate(size)
    torch.fill(empty(), 0, 0.02)
    gf.device().synchronize()
    return memory.mem.size


def test_a_shortage_is_tried_with_fewer_lanes_and_the_budget_holds(cuda):
    assert cuda.map(allocate, [40 * MIB] * 8) == [40 * MIB] * 8
    [error] = cuda.map(allocate, [80 * MIB], errors="return")
    assert "CUDA out of memory" in str(error)


@pytest.mark.parametrize(
    ("text", "tries"),
    [
        ("CUDA error: out of memory", 2),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", 2),
        ("mat1 and mat2 shapes cannot be multiplied", 1),
    ],
)
def test_a_shortage_outside_the_allocator_is_told_from_other_errors(cuda, text, tries):
    def fail(_):
        import torch  # noqa: F401

        gf.device().state.append(None)
        raise RuntimeError(text, len(gf.device().state))

    [error] = cuda.map(fail, [0], setup=lambda _: [], errors="return")
    assert error.args == (text, tries)


def test_the_cache_is_handed_back_when_the_job_ends(cuda, folder):
    pid = cuda.workers()[0].pid
    with cuda.job(allocate, [30 * MIB]) as job:
        job.run()
        assert standin_device.memory_of(folder, pid)[0] >= 30 * MIB
    eventually(lambda: standin_device.memory_of(folder, pid)[0] == 0)


@pytest.mark.slow
def test_a_cpu_build_is_left_alone(tmp_path):
    def use(_):
        import torch

        return torch.cuda.is_available(), kernels.fill(empty(), 3)

    with fresh_worker(tmp_path, STANDIN_TORCH_CPU_BUILD="1") as client:
        assert [(has_gpu, set(values)) for has_gpu, values in client.map(use, range(8))] == [(False, {3})] * 8
