"""Gangs on real workers: what a rank finds around it, who waits for whom, and how a gang ends."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import grainflow as gf
from clusters import TcpCluster, eventually, in_background, pids, settle
from cuda_clusters import standin_cluster
from grainflow.calls import gangs
from grainflow_protocol.wire import limits
from logbook import Logbook
from standin_device import Card


class Diverged(Exception):
    pass


def ring(comm):
    return comm.sendrecv(comm.rank, dest=(comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size)


def hold(comm, book):
    """Rank 0 waits for the test, and the others for rank 0."""
    book.note(comm.rank)
    try:
        comm.barrier()
        if comm.rank == 0:
            book.hold(0)
        comm.barrier()
    except gf.Cancelled:
        book.note(comm.rank, "released ranks")
        raise
    return gf.device().name


def held(client, book, size, **options):
    """A future for a gang in which every rank has begun, and the process of each."""
    answer = in_background(client.gang, hold, size, book, **options)
    eventually(lambda: book.holders() or (answer.done() and answer.result()))
    return answer, {rank: pid for rank, _, pid in book.entries()}


def listening_ports(pid):
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            sockets.add(os.readlink(link))
        except FileNotFoundError:
            continue
    rows = [line.split() for table in ("tcp", "tcp6") for line in Path(f"/proc/net/{table}").read_text().splitlines()]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


@pytest.fixture(scope="module")
def three():
    with gf.LocalCluster(3, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture
def trio(three):
    settle(three, workers=3)
    return three


@pytest.mark.parametrize("size", [1, 2, 3])
def test_results_come_by_rank_from_workers_of_their_own(trio, size):
    results = trio.gang(lambda comm, a, b: (comm.rank, comm.size, ring(comm), a + b, os.getpid()), size, 1, 2)
    assert [result[:4] for result in results] == [(rank, size, (rank - 1) % size, 3) for rank in range(size)]
    assert len({result[4] for result in results}) == size


def test_the_async_client_runs_a_gang_and_cancelling_its_task_ends_one(trio, book):
    async def main():
        async with gf.AsyncClient(trio.cluster) as client:
            task = asyncio.create_task(client.gang(hold, 2, book))
            await asyncio.to_thread(eventually, book.holders)
            task.cancel()
            book.release()
            return await client.gang(ring, 3), task.cancelled()

    assert asyncio.run(main()) == ([2, 0, 1], True)


def test_a_rank_has_what_a_grain_has(trio, tmp_path, monkeypatch, capsys):
    (tmp_path / "stencils_of_mine.py").write_text("WIDTH = 5\n")
    (tmp_path / "mesh.txt").write_text("coarse")
    monkeypatch.syspath_prepend(tmp_path)

    def look(comm, table, array):
        import stencils_of_mine

        print("hello from", comm.rank)
        found = gf.device().state, table.value, stencils_of_mine.WIDTH, Path("mesh.txt").read_text()
        return found, array.flags.writeable, gf.rng().random()

    with gf.Client(trio.cluster) as client:
        client.upload(tmp_path / "mesh.txt", name="mesh.txt")
        arguments = client.broadcast({"k": 1}), np.zeros(100_000)
        results = client.gang(look, 2, *arguments, seed=7, setup=lambda device: "built")
        draws = client.map(lambda _: gf.rng().random(), range(2), seed=7)
    sys.modules.pop("stencils_of_mine", None)
    assert results == [(("built", {"k": 1}, 5, "coarse"), False, draw) for draw in draws]
    printed = capsys.readouterr().out
    assert "hello from 0" in printed and "hello from 1" in printed


@pytest.mark.parametrize(
    ("size", "options", "kind", "text"),
    [
        (0, {}, ValueError, "size must be at least 1"),
        (range(2), {}, TypeError, "size must be a whole number"),
        (limits.GANG_RANKS + 1, {}, gf.LimitExceeded, "the limit is 1024"),
        (2, {"route": "mpi"}, ValueError, "route must be 'staged', 'relay' or 'nccl'"),
        (2, {"route": "nccl", "oversubscribe": True}, ValueError, "a GPU for each rank"),
        (2, {"rout": "relay"}, TypeError, "unknown option 'rout'.* route"),
        (2, {"steps": 3}, TypeError, "arguments go by position"),
        (2, {"timeout": 0}, ValueError, "timeout must be more than 0"),
        *[
            (2, {name: 1}, TypeError, f"a gang takes no {name}: ")
            for name in sorted(gf.Options.__annotations__.keys() - gf.GangOptions.__annotations__.keys())
        ],
    ],
)
def test_what_a_gang_cannot_do_is_refused_by_name(three, size, options, kind, text):
    with pytest.raises(kind, match=text):
        three.gang(ring, size, **options)


def test_a_gang_that_is_too_large_is_told_so(trio, monkeypatch):
    with pytest.raises(gf.NoWorkers, match="the cluster has 3 of the 4 devices that its gang needs"):
        trio.gang(ring, 4, wait=0)
    with pytest.raises(gf.NoWorkers, match="local-0, local-1, local-2: no GPU"):
        trio.gang(ring, 2, route="nccl", wait=0)
    monkeypatch.setattr(gangs, "_EMBEDDED_WAIT_S", 0.0)
    with pytest.raises(gf.NoWorkers, match=r"3 of the 4 devices.*gf.LocalCluster\(4\)"):
        trio.gang(ring, 4)


def test_a_gang_has_its_workers_alone_and_status_shows_it(trio, book):
    first, processes = held(trio, book, 2, name="first")
    [job] = trio.jobs()
    assert (job.is_gang, job.state, job.total) == (True, "running", 2)
    assert {w.pid: (w.gang, w.rank) for w in trio.workers() if w.gang} == {processes[r]: ("first", r) for r in (0, 1)}
    assert not any(map(listening_ports, processes.values()))
    assert not set(trio.map(lambda _: os.getpid(), range(100))) & set(processes.values())

    second = in_background(trio.gang, ring, 2)
    assert "the gang first has the device" in eventually(lambda: trio.jobs()[-1].note)
    everywhere = in_background(trio.on_each_worker, os.getpid)
    book.release()
    assert tuple(first.result(60)) == job.ranks
    assert second.result(60) == [1, 0] and len(everywhere.result(60)) == 3


def test_a_gang_waits_for_a_running_grain_and_no_rank_starts_early(trio, book, tmp_path):
    grain = in_background(trio.map, book.hold, [0])
    eventually(book.holders)
    ranks = Logbook(tmp_path)
    answer = in_background(trio.gang, lambda comm: ranks.note(comm.rank), 3)
    assert "other jobs are at work" in eventually(lambda: trio.jobs()[-1].note)
    assert not ranks.entries()
    book.release()
    assert answer.result(60) == [None] * 3 and grain.result(60) == [None]


def test_gangs_from_many_threads_and_an_ordinary_job_all_finish(trio):
    answers = [in_background(trio.gang, ring, size) for size in (2, 3, 2, 1, 3, 2)]
    assert trio.map(abs, range(1000)) == list(range(1000))
    assert [len(answer.result(60)) for answer in answers] == [2, 3, 2, 1, 3, 2]


def test_weights_follow_the_speeds_that_the_last_job_measured(trio):
    trio.map(lambda _: time.sleep(0.04 if gf.device().name == "local-1" else 0.002), range(400))
    weights, *others = trio.gang(lambda comm: comm.weights, 3)
    assert others == [weights] * 2 and sum(weights) == pytest.approx(1)
    assert weights[1] < min(weights[0], weights[2])


@pytest.mark.parametrize("error", [Diverged("at step 3"), gf.DeviceFull("no room")], ids=["own", "memory"])
def test_the_client_gets_the_first_cause_and_no_rank_runs_again(trio, book, error):
    def step(comm):
        book.note(comm.rank)
        comm.barrier()
        if comm.rank == 1:
            raise error
        try:
            comm.recv(source=1)
        except gf.Cancelled:
            raise KeyError("a later cause") from None

    with pytest.raises(type(error), match=str(error)) as caught:
        trio.gang(step, 3)
    assert "grainflow: in rank 1 of step, on worker local-1" in caught.value.__notes__
    assert trio.gang(ring, 3) == [2, 0, 1]
    assert book.counts() == {0: 1, 1: 1, 2: 1}
    assert [job.state for job in trio.jobs(ended=True)[:2]] == ["done", "failed"]


def test_no_rank_begins_if_one_fails_in_setup(trio, book):
    def setup(device):
        if device.name == "local-2":
            raise Diverged

    with pytest.raises(Diverged) as caught:
        trio.gang(lambda comm: book.note(comm.rank), 3, setup=setup)
    assert "grainflow: in rank 2 of <lambda>, on worker local-2" in caught.value.__notes__
    settle(trio, workers=3)
    assert not book.entries()


def test_a_receive_from_a_rank_that_has_returned_is_an_error(trio):
    with pytest.raises(gf.CommError, match="returned"):
        trio.gang(lambda comm: comm.recv(source=1) if comm.rank == 0 else None, 2)


def test_a_result_that_cannot_travel_is_an_error(trio):
    with pytest.raises(gf.PickleError) as caught:
        trio.gang(lambda comm: (x for x in ()) if comm.rank else 0, 2)
    assert "rank 1" in caught.value.__notes__[-1]


def test_a_rank_that_dies_ends_the_gang_and_one_in_native_code_is_stopped(trio, book):
    def step(comm):
        book.note(comm.rank)
        comm.barrier()
        return book.seize(0) if comm.rank == 0 else comm.recv(source=0)

    answer = in_background(trio.gang, step, 3)
    eventually(book.holders)
    stuck, killed, _ = (pid for _, _, pid in sorted(book.entries()))
    os.kill(killed, signal.SIGKILL)
    with pytest.raises(gf.WorkerLost, match=r"rank 1 of step was lost.* worker local-1 was killed by SIGKILL"):
        answer.result(60)
    assert stuck not in trio.gang(lambda comm: os.getpid(), 3, wait=60)
    assert book.counts() == {0: 1, 1: 1, 2: 1}


def test_losing_a_rank_whose_result_has_arrived_ends_the_gang(trio, book):
    class Late:
        def __reduce__(self):
            book.hold(0)
            return int, ()

    def step(comm):
        book.note(comm.rank)
        return Late() if comm.rank == 0 else 1

    answer = in_background(trio.gang, step, 2)
    eventually(lambda: book.holders() and [job.done for job in trio.jobs()] == [1])
    os.kill(next(pid for rank, _, pid in book.entries() if rank == 1), signal.SIGKILL)
    with pytest.raises(gf.WorkerLost, match="rank 1 of step was lost"):
        answer.result(60)
    book.release()
    assert trio.gang(ring, 3, wait=60) == [2, 0, 1]


def test_timeout_stops_a_gang_and_leaves_out_another_rank_s_setup(trio, book, tmp_path):
    def slow_but_for_the_first(device):
        try:
            (tmp_path / "first").mkdir()
        except FileExistsError:
            time.sleep(0.6)

    def step(comm):
        book.note(comm.rank)
        time.sleep(3600)

    with pytest.raises(gf.GrainTimeout, match=r"the gang step ran for more than 0\.4 s"):
        trio.gang(step, 2, timeout=0.4, setup=slow_but_for_the_first)
    assert book.entries()


def test_cancelling_by_name_releases_every_rank(trio, book):
    answer, _ = held(trio, book, 3, name="doomed")
    trio.cancel("doomed")
    with pytest.raises(gf.Cancelled):
        answer.result(60)
    book.release()
    assert trio.gang(ring, 3, wait=60) == [2, 0, 1]


@pytest.mark.slow
def test_ranks_have_a_card_each_unless_they_may_share(tmp_path):
    def card(comm):
        assert comm.allreduce(gf.device().xp.ones(3)).get().tolist() == [comm.size] * 3
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with standin_cluster(tmp_path, 3, cards=[Card(), Card()]) as cluster, gf.Client(cluster) as client:
        assert len(set(client.gang(card, 2))) == 2
        with pytest.raises(gf.NoWorkers, match=r"2 of the 3 devices.*oversubscribe=True"):
            client.gang(card, 3, wait=0)
        assert len(set(client.gang(card, 3, oversubscribe=True))) == 2


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    """`a` listens on a fixed port, and `b` and `c` on none."""
    with TcpCluster(tmp_path_factory.mktemp("gangs")) as tcp:
        tcp.start_broker("--silence", 3)
        tcp.port = tcp.reserve_port()
        tcp.start_worker("a", "--gang-listen", f"127.0.0.1:{tcp.port}")
        tcp.start_worker("b", "--gang-listen", "off", "--label", "closed=yes")
        tcp.start_worker("c", "--label", "closed=yes", GRAINFLOW_GANG_LISTEN="off")
        tcp.own = tcp.client()
        yield tcp


class TestOverTcp:
    @pytest.fixture
    def client(self, cluster):
        settle(cluster.own, workers=3)
        return cluster.own

    def test_a_worker_listens_only_where_it_may_and_only_in_a_gang(self, cluster, client):
        def look(comm):
            return gf.device().name, comm.route, listening_ports(os.getpid())

        assert not any(map(listening_ports, pids(client).values()))
        for _ in range(2):
            expected = [("a", "staged", {cluster.port}), ("b", "relay", set()), ("c", "relay", set())]
            assert sorted(client.gang(look, 3)) == expected
        eventually(lambda: not any(map(listening_ports, pids(client).values())))

    def test_more_than_the_window_is_relayed_each_way(self, client):
        def swap(comm):
            other, count = 1 - comm.rank, 3 * limits.RELAY_WINDOW_BYTES // 8
            got = comm.sendrecv(np.arange(count) + comm.rank, dest=other, source=other)
            return comm.route, np.array_equal(got, np.arange(count) + other)

        assert client.gang(swap, 2, needs=gf.Needs(labels={"closed": "yes"})) == [("relay", True)] * 2

    def test_a_client_that_dies_releases_its_ranks(self, cluster, client):
        script = cluster.run_script("import grainflow, time; grainflow.Client().gang(lambda comm: time.sleep(1e4), 2)")
        eventually(lambda: sum(bool(worker.gang) for worker in client.workers()) == 2)
        script.kill()
        assert client.gang(ring, 3) == [2, 0, 1]

    def test_a_frozen_rank_ends_the_gang(self, client, book):
        answer, processes = held(client, book, 3)
        os.kill(processes[0], signal.SIGSTOP)
        with pytest.raises(gf.WorkerLost, match=r"rank 0 of hold was lost.*fell silent"):
            answer.result(60)
        eventually(lambda: book.counts("released ranks") == {1: 1, 2: 1})
        book.release()
        os.kill(processes[0], signal.SIGCONT)

    def test_a_broker_restart_ends_a_running_gang_and_spares_one_that_waits(self, cluster, client, book):
        running, _ = held(client, book, 2)
        waiting = in_background(client.gang, ring, 3)
        eventually(lambda: client.jobs()[-1].note)
        cluster.signal_host(cluster.broker, signal.SIGKILL)
        with pytest.raises(gf.ConnectError, match="ended the gang hold"):
            running.result(60)
        book.release()
        cluster.start_broker("--silence", 3)
        assert waiting.result(60) == [2, 0, 1]
        assert book.counts() == {0: 1, 1: 1}

    def test_a_worker_that_is_told_to_leave_ends_the_gang_and_leaves(self, cluster, client, book):
        host = cluster.start_worker("d")
        answer, _ = held(client, book, 4)
        host.terminate()
        with pytest.raises(gf.WorkerLost, match="worker d was told to leave"):
            answer.result(60)
        book.release()
        assert host.wait(60) == 0

    @pytest.mark.parametrize(
        ("flags", "procs", "text"),
        [
            (["--gang-listen", "a b"], 1, "--gang-listen must be auto, off"),
            (["--gang-listen", "127.0.0.1:7600"], 2, "has 1 of the 2 ports"),
        ],
    )
    def test_settings_that_no_gang_could_use_stop_the_worker(self, cluster, flags, procs, text):
        host = cluster.start_worker("bad", *flags, procs=procs)
        assert host.wait(60) and text in host.log.read_text()
