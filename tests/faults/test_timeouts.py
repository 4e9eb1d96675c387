"""Grains that fail, straggle or will not stop: `timeout`, `retries`, `errors`, `speculate` and cancelling."""

import operator
import signal
import time

import pytest

import grainflow as gf
from clusters import TcpCluster, eventually, in_background, pids, settle
from logbook import Logbook, Tally


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_broker()
        cluster.host = cluster.start_worker("w", procs=2)
        yield cluster


@pytest.fixture
def idle(cluster):
    """A client of two workers that have nothing left of the last test."""
    with cluster.client() as client:
        settle(client, workers=2)
        yield client


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


@pytest.mark.parametrize("lanes", [1, 3])
def test_timeout_stops_a_grain_in_native_code_and_no_other(idle, book, lanes):
    def grain(item):
        if item == 7:
            book.seize(item) if lanes == 1 else book.hold(item)
        return item

    results = idle.map(grain, range(30), timeout=0.5, errors="return", lanes=lanes)
    assert [item for item in range(30) if results[item] != item] == [7]
    with pytest.raises(gf.GrainTimeout, match=r"grain 7 of grain ran for more than 0\.5 s on worker w-"):
        raise results[7]


def test_a_lane_that_waits_for_the_gil_is_not_blamed_for_the_one_that_holds_it(idle, book):
    def grain(item):
        if item == 0:
            book.hold(item)
        elif item == 1:
            while not book.holders():
                time.sleep(0.001)
            book.release()
            book.seize(item)
        return item if item < 100 else gf.device().name

    eventually(lambda: len(set(idle.map(grain, range(100, 108)))) == 2)  # a worker's first grain would run alone
    results = idle.map(grain, range(8), timeout=0.5, errors="return", lanes=2)
    assert [item for item in range(8) if results[item] != item] == [1]


def test_a_grain_that_timed_out_is_retried(idle, book):
    def grain(item):
        return book.seize(item) if item == 3 and not book.holders() else item

    assert idle.map(grain, range(8), timeout=0.5, retries=1) == list(range(8))


def test_timeout_is_per_grain_and_leaves_setup_out(idle):
    with idle.job(lambda item: time.sleep(0.05) or item, range(24), setup=lambda _: time.sleep(1), timeout=0.5) as job:
        first = job.run()
    assert first.results == list(range(24))
    assert first.setup_seconds >= 1


def test_a_slow_setup_is_shown_as_such(idle, book):
    with idle.job(abs, [-1], setup=lambda _: book.hold(0), timeout=0.1) as job:
        handle = job.start()
        eventually(lambda: "setup" in [worker.state for worker in idle.workers()])
        book.release()
        assert handle.result(60).results == [1]
        eventually(lambda: {worker.state for worker in idle.workers()} == {"idle"})


def test_time_that_a_host_spends_frozen_is_not_held_against_its_grains(cluster, idle, book):
    answer = in_background(idle.map, book.square, [9], timeout=1.5)
    eventually(book.holders)
    cluster.signal_host(cluster.host, signal.SIGSTOP)
    book.release()
    time.sleep(2)  # the fault itself
    cluster.signal_host(cluster.host, signal.SIGCONT)
    assert answer.result(60) == [81]


def test_retries_are_counted_per_grain(idle, book):
    def grain(item):
        book.note(item)
        if book.counts()[item] <= item:
            raise KeyError(item)
        return item

    results = idle.map(grain, range(5), retries=2, errors="return")
    assert results[:3] == [0, 1, 2]
    assert [(type(error), error.args) for error in results[3:]] == [(KeyError, (3,)), (KeyError, (4,))]
    assert book.counts() == {0: 1, 1: 2, 2: 3, 3: 3, 4: 3}


def test_a_retry_goes_to_another_worker(idle, book):
    def grain(item):
        book.note(item)
        return 1 // item

    assert isinstance(idle.map(grain, [0], retries=1, errors="return")[0], ZeroDivisionError)
    assert len({worker for _, worker, _ in book.entries()}) == 2


def test_max_errors_is_the_most_that_are_returned(idle):
    def grain(item):
        return 1 // (item % 10)

    results = idle.map(grain, range(30), errors="return", max_errors=3)
    assert [item for item in range(30) if isinstance(results[item], ZeroDivisionError)] == [0, 10, 20]
    with pytest.raises(ZeroDivisionError) as raised:
        idle.map(grain, range(30), errors="return", max_errors=2)
    assert "max_errors=2" in "".join(raised.value.__notes__)


SPECULATING = {
    "map": lambda client, fn, items: client.map(fn, items, speculate=True),
    "imap": lambda client, fn, items: list(client.imap(fn, items, speculate=True)),
    "map_reduce": lambda client, fn, items: client.map_reduce(lambda x: [fn(x)], items, operator.add, speculate=True),
}


@pytest.mark.parametrize("items", [range(15, 16), range(20)], ids=["alone", "among others"])
@pytest.mark.parametrize("call", SPECULATING.values(), ids=SPECULATING)
def test_speculate_runs_a_straggler_s_last_grains_on_another_worker(idle, book, call, items):
    def grain(item):
        book.note(item)
        if item == 15 and book.counts()[15] == 1:
            book.hold(item)
        return item * item

    assert in_background(call, idle, grain, items).result(60) == [item * item for item in items]
    book.release()
    ran_on = sorted(worker for item, worker, _ in book.entries() if item == 15)
    # Results that overlap those of the other copy are dropped together, so only a lone grain never runs a third time.
    assert (ran_on if len(items) == 1 else sorted(set(ran_on))) == ["w-0", "w-1"]


def test_cancelling_frees_workers_that_are_stuck_in_native_code(idle, book):
    before = pids(idle)
    with idle.job(lambda item, stuck: book.seize(item) if stuck else item, range(10)) as job:
        handle = job.start(True)
        eventually(lambda: len(book.holders()) == 2)
        assert handle.cancel()
        with pytest.raises(gf.Cancelled):
            handle.result()
        assert job.start(False).result(60).results == list(range(10))
    assert not set(pids(idle).values()) & set(before.values())


def test_cancelling_short_grains_restarts_nobody(idle, book):
    before = pids(idle)
    stream = idle.imap(lambda item: book.note(item) or time.sleep(0.01), range(100_000))
    next(stream)
    stream.close()
    eventually(lambda: not idle.jobs() and all(worker.state == "idle" for worker in idle.workers()))
    ran = len(book.entries())
    assert idle.map(abs, range(50)) == list(range(50))
    assert len(book.entries()) == ran
    assert pids(idle) == before


def test_a_cancelled_round_of_staged_grains_keeps_their_state(idle, book):
    before = pids(idle)
    with idle.job(Tally, range(10)) as job:
        job.run("first")
        handle = job.start("second", book)
        eventually(book.holders)
        handle.cancel()
        following = job.start("third")
        book.release()
        results = following.result(60).results
    assert [[step for step in seen if step != "second"] for seen in results] == [
        [item, "first", "third"] for item in range(10)
    ]
    assert pids(idle) == before
