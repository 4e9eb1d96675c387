"""Jobs that stay loaded: `job`, `run`, `start` and `Round`."""

import collections
import copy
import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually
from logbook import Logbook

Settings = collections.namedtuple("Settings", "weights")


def scaled(x, factor=1, *, offset=0):
    return x * factor + offset


def gated(index, gate):
    """Grain 0 ends only once `gate` exists."""
    if index == 0:
        eventually(gate.exists)
    return index


@pytest.mark.parametrize(
    "container", [lambda items: items, list, iter, np.array], ids=["range", "list", "iter", "array"]
)
def test_each_round_takes_its_own_arguments(client, container):
    with client.job(scaled, container(range(500))) as job:
        assert job.run().results == list(range(500))
        assert job.run(2, offset=1).results == list(range(1, 1000, 2))
        assert job.run().results == list(range(500))


def test_an_argument_may_have_any_name(client):
    with client.job(lambda _, **named: named, [0]) as job:
        assert job.run(self=1, seed=2, timeout=3).results == [{"self": 1, "seed": 2, "timeout": 3}]


def test_a_round_reports_on_itself(client):
    def who(_):
        time.sleep(0.002)
        return gf.device().name

    with client.job(who, range(100)) as job:
        began_s = time.monotonic()
        first = job.run()
        elapsed_s = time.monotonic() - began_s
        second = job.run()
    assert (first.number, second.number, first.value) == (0, 1, None)
    assert 0.1 <= first.seconds <= elapsed_s and first.device_seconds >= 0.2
    for done in (first, second):
        assert collections.Counter(done.counts) == collections.Counter(done.results)
        assert sorted(done.shares) == ["local-0", "local-1"] and sum(done.shares.values()) == pytest.approx(1)
    assert second.moved == sum(a != b for a, b in zip(first.results, second.results, strict=True))


def test_a_reducing_job_has_a_value_and_no_results(client):
    with client.job(scaled, range(1000), gf.add) as job:
        for factor in range(3):
            done = job.run(factor)
            assert (done.results, done.value, sum(done.counts.values())) == (None, 499_500 * factor, 1000)
        with pytest.raises(TypeError, match="has one value"):
            job.start().as_completed()


def test_a_job_with_no_items(client):
    with client.job(scaled, []) as job:
        assert [(done.number, done.results) for done in (job.run(), job.run(2))] == [(0, []), (1, [])]
    with client.job(scaled, [], gf.add) as job, pytest.raises(ValueError, match="no items"):
        job.run()


def test_shares_follow_speed(client):
    def work(_, slow):
        time.sleep(0.008 if gf.device().name == slow else 0.001)

    def favours(fast, slow):
        done = job.run(slow)
        return 2 * done.counts[slow] < done.counts[fast] and 2 * done.shares[slow] < done.shares[fast]

    # How few rounds this takes is checked in the simulator, where no other process can slow a worker.
    with client.job(work, range(90)) as job:
        eventually(lambda: favours("local-0", "local-1"))
        eventually(lambda: favours("local-1", "local-0"))


def test_started_rounds_run_in_order_with_the_arguments_of_that_moment(client):
    def stamp(_, number):
        return int(number[0]), time.monotonic()

    number = np.zeros(100_000)
    with client.job(stamp, range(50)) as job:
        handles = [job.start(number) for number[0] in range(5)]
        rounds = [handle.result() for handle in reversed(handles)][::-1]
    assert [{seen for seen, _ in done.results} for done in rounds] == [{0}, {1}, {2}, {3}, {4}]
    assert all(max(a.results)[1] <= min(b.results)[1] for a, b in itertools.pairwise(rounds))


def test_a_handle_follows_its_round(client, tmp_path):
    with client.job(gated, range(20)) as job:
        handle = job.start(tmp_path / "go")
        eventually(lambda: handle.done_count == 19)  # with no call that waits
        results = handle.as_completed()
        assert sorted(itertools.islice(results, 19)) == [(index, index) for index in range(1, 20)]
        with pytest.raises(TimeoutError, match="still running"):
            handle.result(0.01)
        with pytest.raises(TypeError, match="timeout must be a number"):
            handle.result("soon")
        assert not handle.done()
        (tmp_path / "go").touch()
        assert list(results) == [(0, 0)]
        assert handle.result() is handle.result() and handle.result().results == list(range(20))
        assert handle.done() and handle.done_count == 20 and not handle.cancel()
        assert len(list(handle.as_completed())) == 20


def test_cancelling_a_round_keeps_the_job_and_the_rounds_behind_it(client):
    with client.job(lambda x, pause: time.sleep(pause) if pause else x, range(20_000)) as job:
        running, queued, last = job.start(0.01), job.start(0.01), job.start(0)
        eventually(lambda: running.done_count)
        assert queued.cancel() and running.cancel()
        for handle in (running, queued):
            with pytest.raises(gf.Cancelled):
                handle.result()
        assert last.result().results == list(range(20_000))


@pytest.mark.parametrize("reduce", [None, gf.add])
def test_a_job_outlives_a_round_that_fails(client, reduce):
    with client.job(lambda x, bad: 1 // (x != bad), range(1000), reduce) as job:
        with pytest.raises(ZeroDivisionError, match="grain 600 "):
            job.run(600)
        with pytest.raises(gf.PickleError, match=r"argument 'bad' \(a generator\)"):
            job.run(bad=(x for x in ()))
        done = job.run(-1)
    assert (done.value or sum(done.results)) == 1000


def test_threads_share_a_job_and_a_handle(client):
    with client.job(scaled, range(300), gf.add) as job, ThreadPoolExecutor(6) as pool:
        assert [done.value for done in pool.map(job.run, range(30))] == [44_850 * factor for factor in range(30)]
        assert {done.value for done in pool.map(gf.RoundHandle.result, [job.start(2)] * 6)} == {89_700}


def test_closing_a_job_cancels_its_rounds(client):
    with client.job(time.sleep, [0.01] * 20_000) as job:
        handle = job.start()
    with pytest.raises(gf.Cancelled, match="the job sleep was closed"):
        handle.result()
    with pytest.raises(gf.GrainflowError, match="the job sleep is closed"):
        job.run()
    eventually(lambda: not client.jobs())


def test_a_dropped_job_is_closed_but_not_while_a_handle_needs_it(client):
    handle = client.job(scaled, range(3)).start(2)
    gc.collect()
    assert handle.result().results == [0, 2, 4]
    del handle
    eventually(lambda: not client.jobs())


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("container", [list, np.array])
def test_a_job_keeps_its_items_as_they_were_given(client, container, size):
    items = container([np.ones(size) for _ in range(5)])
    with client.job(np.sum, items) as job:
        items[3][:] = 0
        assert job.run().results == [size] * 5


def test_a_memmap_serves_as_items(client, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(200_000.0).reshape(100, -1))
    with client.job(lambda row: row[0], np.load(tmp_path / "rows.npy", mmap_mode="r")) as job:
        assert job.run().results == job.run().results == list(range(0, 200_000, 2000))


@pytest.mark.parametrize(
    ("shared", "write"),
    [
        (np.zeros(3), lambda array: array.fill(1)),
        (np.zeros(100_000), lambda array: array.fill(1)),
        ([1], lambda values: values.append(2)),
        ({"a": [{1}]}, lambda table: table["a"][0].add(2)),
        ({"a": 1}, lambda table: table.update(a=2)),
        (Settings([1]), lambda settings: settings.weights.clear()),
    ],
    ids=["small array", "large array", "list", "nested set", "dict", "named tuple"],
)
def test_a_write_to_a_round_argument_raises_and_one_to_a_copy_does_not(client, shared, write):
    with client.job(lambda _, value, prepare: write(prepare(value)), range(4)) as job:
        with pytest.raises((ValueError, TypeError), match=r"(?s)read-only.*change a copy"):
            job.run(shared, lambda value: value)
        assert job.run(shared, copy.deepcopy).results == [None] * 4


def test_a_round_argument_comes_back_as_an_ordinary_value(client):
    with client.job(lambda _, value: value, [0]) as job:
        [back] = job.run({"list": [1], "array": np.ones(2), "settings": Settings([2])}).results
    assert (type(back), type(back["list"]), back["array"].flags.writeable) == (dict, list, True)
    assert type(back["settings"]) is Settings and type(back["settings"].weights) is list


def test_a_write_to_an_item_raises_or_is_not_seen_again(client):
    def append(item):
        item.append(0)
        return len(item)

    with client.job(lambda row: row.fill(1), np.zeros((4, 3))) as job, pytest.raises(ValueError, match="read-only"):
        job.run()
    with client.job(append, [[] for _ in range(3000)]) as job:
        assert [set(job.run().results) for _ in range(5)] == [{1}] * 5


def test_a_worker_that_joins_gets_work_in_that_round(tmp_path):
    def work(_):
        if gf.device().name == "local-1":
            (tmp_path / "joined").touch()
        if not (tmp_path / "joined").exists():
            time.sleep(0.01)

    with (
        gf.LocalCluster(1, device="cpu") as cluster,
        gf.Client(cluster) as client,
        client.job(work, range(5000)) as job,
    ):
        handle = job.start()
        eventually(lambda: handle.done_count)
        cluster.scale(2)
        counts = handle.result().counts
    assert counts["local-1"] > 0 and sum(counts.values()) == 5000


def test_a_round_reports_how_long_it_queued_behind_another_job(client, tmp_path):
    book = Logbook(tmp_path)
    with client.job(abs, range(2)) as job, client.job(book.hold, range(2)) as other:
        blocking = other.start()
        eventually(lambda: len(book.holders()) == 2)
        handle = job.start()
        eventually(lambda: [each.state for each in client.jobs()].count("running") == 2)
        with pytest.raises(TimeoutError):
            handle.result(0.5)
        book.release()
        done = handle.result(60)
        blocking.result(60)
    assert 0.05 < done.queue_seconds <= done.seconds
