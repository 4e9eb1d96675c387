"""Workers get new processes on request, and after a gang that did not finish."""

import asyncio
import builtins

import pytest

import grainflow as gf
from clusters import TcpCluster, eventually, in_background, pids
from logbook import Logbook, Tally, squares


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_broker()
        cluster.host = cluster.start_worker("w", procs=2)
        yield cluster


@pytest.fixture
def two(shared):
    with shared.client() as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def leave_a_mark():
    builtins.mark = True


def has_mark():
    return hasattr(builtins, "mark")


def test_the_named_workers_or_all_are_new_on_return(shared, two):
    two.on_each_worker(leave_a_mark)
    (record,) = two.restart_workers("w-1")
    assert (record.name, record.pid) == ("w-1", pids(two)["w-1"])
    assert two.on_each_worker(has_mark) == {"w-0": True, "w-1": False}
    assert len(two.restart_workers()) == 2
    assert two.on_each_worker(has_mark) == {"w-0": False, "w-1": False}
    assert "WARNING" not in shared.host.log.read_text() + shared.broker.log.read_text()


def test_a_wrong_name_restarts_nothing(two):
    before = pids(two)
    with pytest.raises(gf.GrainflowError, match=r"no worker has the name or host 'w-9'\. Connected: w-0, w-1"):
        two.restart_workers("w-0", "w-9")
    with pytest.raises(TypeError, match="a name or a record, not as a list"):
        two.restart_workers(["w-0"])
    assert pids(two) == before


@pytest.mark.slow
def test_running_grains_finish_first_and_none_runs_twice(two, book):
    answer = in_background(two.map, book.square, range(40), wait=0.1)
    eventually(lambda: len(book.holders()) == 2)
    with pytest.raises(TimeoutError, match="w-0, w-1 had not restarted"):
        two.restart_workers(timeout=0.5)
    assert [worker.state for worker in two.workers()] == ["restarting"] * 2
    book.release()
    assert answer.result(60) == squares(40)
    assert set(book.counts().values()) == {1}
    assert not {worker.pid for worker in two.wait_for_workers(2)} & set(book.holders().values())


@pytest.mark.slow
def test_force_stops_running_grains_which_run_again_unblamed(two, book):
    answer = in_background(two.map, book.hold, [0])
    for count in range(1, 5):
        eventually(lambda: len(book.entries("held")) == count)  # noqa: B023
        two.restart_workers(force=True)
    book.release()
    assert answer.result(60) == [None]


@pytest.mark.slow
def test_state_survives(two):
    with two.job(Tally, range(6)) as job:
        job.run("a")
        two.restart_workers("w-0")
        job.run("b")
        two.restart_workers()
        assert job.run("c").results == [[item, "a", "b", "c"] for item in range(6)]


@pytest.mark.slow
def test_a_running_gang_finishes_first(two, book):
    answer = in_background(two.gang, lambda comm: book.hold(comm.rank) or comm.allreduce(1), 2)
    eventually(lambda: len(book.holders()) == 2)
    restarted = in_background(two.restart_workers)
    eventually(lambda: {worker.state for worker in two.workers()} == {"restarting"})
    book.release()
    assert (answer.result(60), len(restarted.result(60))) == ([2, 2], 2)


@pytest.mark.slow
def test_the_async_client_and_the_command_do_the_same(shared, two):
    async def restart():
        async with gf.AsyncClient(shared.address, token=shared.environment["GRAINFLOW_TOKEN"]) as client:
            return await client.restart_workers("w-0")

    before = pids(two)
    assert [worker.name for worker in asyncio.run(restart())] == ["w-0"]
    command = shared.run("restart", shared.address, "--worker", "w-1")
    assert (command.wait(60), command.log.read_text()) == (0, "Restarted w-1\n")
    assert not set(pids(two).values()) & set(before.values())


def train(comm, fails):
    """Like a process group, the mark can be made only once, and an exception leaves it behind."""
    assert not has_mark()
    leave_a_mark()
    comm.barrier()
    if fails and comm.rank == 0:
        raise ValueError("a bug in the training loop")
    comm.barrier()
    del builtins.mark


def test_the_ranks_of_a_failed_gang_are_restarted_and_those_of_a_finished_one_are_not(two):
    with pytest.raises(ValueError, match="a bug"):
        two.gang(train, 2, True)
    assert two.gang(train, len(two.workers()), False) == [None, None]
    before = pids(two)
    assert two.on_each_worker(has_mark) == {"w-0": False, "w-1": False}
    assert pids(two) == before
