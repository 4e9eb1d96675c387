"""Grains that end their process, and devices that fail what others pass."""

import ctypes
import os
import resource
import signal
import time

import pytest

import grainflow as gf
from clusters import TcpCluster, eventually, in_background
from logbook import Logbook, Tally, squares


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_broker()
        cluster.start_worker("w", procs=2)
        yield cluster.client()


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exit_quietly():
    os._exit(0)


def meet_the_oom_killer():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("crash", "how"),
    [(segfault, "SIGSEGV"), (exit_quietly, "exited with status 0"), (meet_the_oom_killer, "SIGKILL.*lack of memory")],
)
@pytest.mark.slow
def test_a_crasher_fails_alone_after_three_deaths(shared, book, crash, how):
    def grain(item):
        if item == 137:
            book.note(item)
            crash()
        return item * item

    results = shared.map(grain, range(300), errors="return")
    error = results.pop(137)
    assert results == [square for square in squares(300) if square != 137 * 137]
    with pytest.raises(gf.WorkerLost, match=f"grain 137 of grain .* worker w-.*{how}"):
        raise error
    assert 3 <= book.counts()[137] <= 4  # the first death may not have shown which grain of a batch it was


def test_a_crasher_is_found_among_grains_too_quick_to_be_watched(shared):
    with pytest.raises(gf.WorkerLost, match="grain 765432 "):
        shared.map_reduce(lambda item: os._exit(3) if item == 765432 else item, range(1_000_000), gf.add)


def test_grains_on_other_lanes_are_not_blamed(shared):
    def grain(item):
        time.sleep(0.002)
        return os._exit(3) if item == 21 else item

    results = shared.map(grain, range(64), lanes=4, errors="return")
    assert [item for item in range(64) if results[item] != item] == [21]


def test_other_jobs_and_their_state_survive_a_crasher(shared, book):
    with shared.job(Tally, range(20)) as staged:
        staged.run("before")
        neighbour = in_background(shared.map, lambda item: time.sleep(0.005) or item, range(100))
        with pytest.raises(gf.WorkerLost, match="grain 0 "):
            shared.map(os._exit, [3])
        assert neighbour.result(60) == list(range(100))
        assert staged.run("after").results == [[item, "before", "after"] for item in range(20)]


def test_one_death_is_forgiven(shared, book):
    def grain(item):
        book.note(item)
        if item == 5 and book.counts()[5] == 1:
            meet_the_oom_killer()
        return item * item

    assert shared.map(grain, range(20)) == squares(20)


def test_a_setup_that_crashes_fails_the_call(shared):
    with pytest.raises(gf.WorkerLost, match=r"setup.*SIGSEGV"):
        shared.map(abs, range(20), setup=lambda device: segfault())


@pytest.mark.slow
def test_a_result_that_crashes_its_pickler_fails_alone(shared):
    class Bomb:
        def __reduce__(self):
            os._exit(3)

    results = shared.map(lambda item: Bomb() if item == 50 else item, range(200), errors="return")
    assert [item for item in range(200) if results[item] != item] == [50]
    assert isinstance(results[50], gf.WorkerLost)


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.slow
def test_a_device_that_fails_what_others_pass_is_set_aside(tcp, book, crashes):
    tcp.start_broker()
    tcp.start_worker("bad")
    tcp.start_worker("good")
    client = tcp.client()
    client.wait_for_workers(2)

    def grain(item):
        book.note(item)
        if gf.device().name == "bad":
            os._exit(3) if crashes else 1 / 0
        time.sleep(0.002)
        return item * item

    def run_and_look():
        assert job.run().results == squares(40)
        return [worker for worker in client.workers() if worker.state == "set aside"]

    with client.job(grain, range(40), retries=0 if crashes else 1) as job:
        (aside,) = eventually(run_and_look, 60)
        assert aside.name == "bad"
        assert "other workers then passed" in aside.note
        assert ("exited with status 3" in aside.note) == crashes
        job.run()  # batches that it already had have ended by now
        assert job.run().counts.get("bad", 0) == 0
    status = tcp.run("status", tcp.address)
    assert status.wait(60) == 0
    assert "bad is set aside: it failed" in status.log.read_text()


def test_a_death_uses_up_no_retry(shared, book):
    def grain(item):
        book.note(item)
        if (tries := book.counts()[item]) == 1:
            meet_the_oom_killer()
        if tries == 2:
            raise KeyError(item)
        return tries

    assert shared.map(grain, [0], retries=1) == [3]
