"""Device arrays between the ranks of real gangs, on both routes: on the stand-in device, and on real GPUs."""

import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import grainflow as gf
from clusters import TcpCluster
from cuda_clusters import gpu_cluster, standin_environment
from standin_device import Card, control, kernels
from thread_gangs import run

MIB = 1 << 20
SMALL, LARGE = 100, 700_000  # of float32: one goes whole, and the other in chunks or by NCCL
HEAT = str(Path(__file__).parents[2] / "examples" / "heat.py")
ON_GPUS = gf.Needs(gpu=True)
every_route = pytest.mark.parametrize("route", ["staged", "nccl"])


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    """Three cards, and a CPU worker."""
    folder = tmp_path_factory.mktemp("standin")
    with TcpCluster(folder, **standin_environment(folder, cards=[Card()] * 3, nccl=True)) as cluster:
        cluster.start_broker()
        cluster.start_worker("gpu", device="cuda")
        cluster.start_worker("cpu")
        client = cluster.client()
        client.wait_for_workers(4, timeout=100)
        yield client


@pytest.fixture(scope="module")
def gpus():
    with gpu_cluster() as cluster, gf.Client(cluster) as client:
        if len(client.workers()) < 2:
            cluster.scale(2)
        yield client


@pytest.fixture(params=["standin", pytest.param("gpus", marks=pytest.mark.gpu)])
def gang(request):
    """Runs a function on up to `size` GPUs. A lone real one has two ranks, and so no NCCL."""
    client = request.getfixturevalue(request.param)
    cards = [worker.uuid for worker in client.workers() if worker.kind == "cuda"]

    def run_gang(function, size, route):
        is_shared = len(set(cards)) < len(cards)
        if route == "nccl" and request.param == "gpus" and (is_shared or not has_nccl()):
            pytest.skip("it needs two GPUs and NCCL")
        return client.gang(function, min(size, len(cards)), route=route, needs=ON_GPUS, oversubscribe=is_shared)

    return run_gang


def has_nccl():
    from cupy.cuda import nccl

    return nccl.available


def filled(count, value, seconds=0.0):
    return kernels.fill(gf.device().xp.empty(count, "float32"), value, seconds)


def values_of(array):
    assert isinstance(array, gf.device().xp.ndarray)
    return np.unique(array.get()).tolist()


@every_route
def test_a_send_follows_a_slow_kernel_and_a_receive_the_zeroing_of_its_target(gang, route):
    def rank(comm):
        seen = []
        for count in (SMALL, LARGE):
            for is_blocking in (True, False):
                comm.barrier()
                if comm.rank == 0:
                    array = filled(count, 7, seconds=0.02)
                    comm.send(array, 1) if is_blocking else comm.isend(array, 1)
                    kernels.fill(array, -1)
                else:
                    out = filled(count, 0, seconds=0.05)
                    comm.recv(0, out=out) if is_blocking else comm.irecv(0, out=out).wait()
                    seen += values_of(kernels.scale(out, 2))
        return seen

    assert gang(rank, 2, route)[1] == [14] * 4


@every_route
def test_arrays_keep_their_side_unless_out_says_otherwise(gang, route):
    def rank(comm):
        xp, other = gf.device().xp, 1 - comm.rank
        for count in (0, SMALL, LARGE):
            host = np.arange(count, dtype="float32").reshape(count // 4, 4)
            array = xp.asarray(host)
            for pick in (lambda a: a, lambda a: a.T, lambda a: a[:, ::2]):
                assert_array_equal(comm.sendrecv(pick(array), other).get(), pick(host))
            assert_array_equal(comm.sendrecv(array, other, out=np.empty_like(host)), host)
            assert_array_equal(comm.sendrecv(host, other, out=xp.empty_like(array)).get(), host)
            assert_array_equal(comm.sendrecv(array, other, out=xp.empty_like(array, order="F")).get(), host)
            assert_array_equal(comm.sendrecv(array, comm.rank, source=comm.rank).get(), host)
            nested = comm.sendrecv({"device": array, "host": host}, other)
            assert_array_equal(nested["device"].get(), nested["host"])
            own = filled(count + 1, comm.rank)
            assert values_of(comm.sendrecv(own, other, out=own)) == [other]
            with pytest.raises(ValueError, match="but `out` has shape"):
                comm.sendrecv(array, other, out=own)
            comm.send(own, other)  # head to head
            assert values_of(comm.recv()) == [comm.rank]

    gang(rank, 2, route)


@every_route
def test_collectives_of_device_arrays(gang, route):
    def rank(comm):
        total = sum(range(comm.size))
        for count in (SMALL, LARGE):
            own = filled(count, comm.rank, seconds=0.01)
            assert values_of(comm.allreduce(own)) == [total]
            assert values_of(comm.allreduce(own[::2], "max")) == [comm.size - 1]
            assert values_of(comm.allreduce(own.astype("complex64"))) == [total]
            assert values_of(comm.allreduce({"x": own})["x"]) == [total]
            assert values_of(comm.allreduce((own,), "max")[0]) == [comm.size - 1]
            assert values_of(comm.bcast(own, 1)) == [1]
            assert list(map(values_of, comm.allgather(own))) == [[rank] for rank in range(comm.size)]
            mixed = comm.allreduce(own if comm.rank else own.get())
            assert (values_of(mixed) if comm.rank else np.unique(mixed).tolist()) == [total]
        assert float(comm.allreduce(own[0])) == total
        return comm.route

    assert set(gang(rank, 3, route)) == {route}


def test_nccl_takes_crossed_transfers_and_reductions_in_any_order(gang):
    def rank(comm):
        order = random.Random(comm.rank)
        others = [rank for rank in range(comm.size) if rank != comm.rank]
        for step in range(6):
            calls = [(is_send, peer, tag) for is_send in (True, False) for peer in others for tag in (0, 1)]
            order.shuffle(calls)
            requests = [
                comm.isend(filled(20_000, 10 * comm.rank + tag), peer, tag) if is_send else comm.irecv(peer, tag)
                for is_send, peer, tag in calls
            ]
            if step % 2:
                assert values_of(comm.allreduce(filled(150_000, 1))) == [comm.size]
            for (is_send, peer, tag), request in zip(calls, requests, strict=True):
                assert is_send or values_of(request.wait()) == [10 * peer + tag]

    gang(rank, 3, "nccl")


@every_route
def test_what_crosses_the_host(standin, route):
    def rank(comm):
        array = filled(2 * MIB, 1)
        gf.device().synchronize()
        control.clear_timeline()
        if comm.rank:
            comm.recv(0, out=array)
        else:
            comm.isend(array, 1)
        comm.barrier()
        comm.allreduce(array)
        return [(each.kind, each.pinned, each.bytes) for each in control.timeline() if each.kind in ("d2h", "h2d")]

    sender, receiver = standin.gang(rank, 2, route=route, needs=ON_GPUS)
    if route == "nccl":
        assert sender == receiver == []
    else:
        assert sender[:8] == [("d2h", True, MIB)] * 8 and receiver[:8] == [("h2d", True, MIB)] * 8


def test_an_error_of_nccl_releases_the_lanes_and_the_workers_go_on(standin):
    def rank(comm):
        from standin_device import nccl

        comm._links._silence_s = 0  # or it would wait for the broker to name a better cause
        nccl.is_cut = comm.rank == 1
        try:
            return values_of(comm.allreduce(filled(LARGE, 1)))
        finally:
            nccl.is_cut = False

    with pytest.raises(gf.CommError, match="NCCL failed on rank 1"):
        standin.gang(rank, 2, route="nccl", needs=ON_GPUS)
    assert standin.gang(lambda comm: values_of(comm.allreduce(filled(LARGE, 1))), 3, route="nccl") == [[3]] * 3


def test_nccl_without_a_gpu_says_so():
    with pytest.raises(gf.DeviceError, match='rank 0 cannot take route="nccl": its worker has no GPU'):
        run(2, print, "nccl")


def test_a_cpu_rank_among_gpus_gets_the_same_bits(standin):
    def rank(comm):
        own = gf.device().upload(np.random.default_rng(comm.rank).normal(size=LARGE).astype("float32"))
        totals = comm.allreduce(own), comm.allreduce(own[:SMALL]), comm.allreduce((own[:SMALL],))[0]
        assert all(isinstance(total, gf.device().xp.ndarray) for total in totals)
        return totals

    a, b, c, d = (np.random.default_rng(rank).normal(size=LARGE).astype("float32") for rank in range(4))
    for totals in standin.gang(rank, 4):
        for total in totals:
            assert_array_equal(total, ((a + b) + (c + d))[: len(total)])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_heat_example_equals_one_process(standin, ranks):
    heat = runpy.run_path(HEAT)
    alone = heat["solve_alone"](23, 12)
    assert_array_equal(heat["solve"](standin, ranks, 23, 12), alone)
    assert len(np.unique(alone)) > 100


def test_the_heat_example_as_a_script(client, monkeypatch, capsys):
    monkeypatch.setenv("GRAINFLOW_ADDRESS", client.address)
    monkeypatch.setattr(sys, "argv", ["heat.py", "--size", "40", "--steps", "30"])
    borders = runpy.run_path(HEAT, run_name="__main__")["borders"]
    assert capsys.readouterr().out.endswith("equal to the one-process result\n")
    assert borders(103, (0.1, 0.6, 0.3)) == [0, 11, 72, 103] and borders(3, (0.98, 0.01, 0.01)) == [0, 1, 2, 3]
