"""The options of a call, and arguments that are wrong."""

import datetime
import os
import threading
import time

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually


def same(x):
    return x


def test_name_shows_in_the_list_of_jobs_and_in_errors(client):
    with client.job(lambda x: 1 / x, [0], name="my\x1b[2J job") as job:
        with pytest.raises(ZeroDivisionError, match=r"grain 0 of my\\x1b\[2J job"):
            job.run()
        assert [(record.name, record.state) for record in client.jobs()] == [(job.name, "idle")]
    assert client.map(same, [1], name="\udc80" * 1000) == [1]


def test_setup_runs_once_per_job_and_worker(client, tmp_path):
    def setup(device):
        with (tmp_path / "calls").open("a") as file:
            print(device.name, file=file)
        return device.name, os.urandom(8)

    def read(_):
        time.sleep(0.001)
        return gf.device().name, gf.device().state

    with client.job(read, range(50), setup=setup) as job:
        seen = {result for _ in range(3) for result in job.run().results}
        assert client.map(lambda _: gf.device().state, range(20)) == [None] * 20
        seen.update(job.run().results)
    assert all(name == state[0] for name, state in seen) and len(seen) == len(dict(seen))
    calls = (tmp_path / "calls").read_text().split()
    assert len(calls) == len(set(calls)) and set(calls) >= set(dict(seen))


@pytest.mark.parametrize("errors", ["raise", "return"])
def test_an_error_in_setup_fails_the_call(client, errors):
    with pytest.raises(ZeroDivisionError, match="raised by setup"):
        client.map(same, range(100), setup=lambda _: 1 / 0, errors=errors)


def test_lanes_run_grains_at_once_and_after_setup():
    def setup(_):
        table = np.zeros(4)
        for index in range(4):
            time.sleep(0.01)
            table[index] = 1
        return table, threading.Barrier(3), threading.Event()

    def meet(_):
        table, barrier, have_met = gf.device().state
        total = table.sum()
        if not have_met.is_set():
            barrier.wait(30)
            have_met.set()
        return total, threading.get_ident()

    def draw(_):
        time.sleep(0.001)
        return gf.rng().random()

    def draw_on_a_thread(_):
        drawn = []
        thread = threading.Thread(target=lambda: drawn.append(gf.rng().random()))
        thread.start()
        thread.join()
        return drawn[0]

    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        totals, threads = zip(*client.map(meet, range(30), setup=setup, lanes=3), strict=True)
        assert set(totals) == {4} and len(set(threads)) == 3
        assert len(set(client.map(lambda x: (draw(x), threading.get_ident())[1], range(30), setup=same))) == 1
        assert client.map(draw, range(60), seed=1, lanes=3) == client.map(draw_on_a_thread, range(60), seed=1, lanes=1)


@pytest.fixture(scope="module")
def empty_cluster():
    with gf.LocalCluster(0, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client


@pytest.mark.parametrize("wait", [0, 0.1, datetime.timedelta(milliseconds=100)])
def test_wait_bounds_the_time_without_a_worker(empty_cluster, wait):
    with pytest.raises(gf.NoWorkers, match="same waited"):
        empty_cluster.map(same, [1], wait=wait)
    with pytest.raises(gf.NoWorkers), empty_cluster.job(same, [1], wait=wait) as job:
        job.run()


def test_wait_does_not_bound_the_work(client):
    assert client.map(time.sleep, [0.1] * 4, wait=0) == [None] * 4


def test_no_items_need_no_worker(empty_cluster):
    assert empty_cluster.map(same, []) == empty_cluster.map(same, iter([])) == []
    with empty_cluster.job(same, []) as job:
        assert job.start().result(10).results == []


def test_wait_for_workers_gives_up_on_time(empty_cluster):
    assert empty_cluster.workers() == []
    with pytest.raises(gf.NoWorkers, match="0 of 1 workers"):
        empty_cluster.wait_for_workers(1, timeout=0.05)


@pytest.mark.slow
def test_without_wait_a_call_says_what_it_waits_for(empty_cluster, caplog):
    with empty_cluster.job(same, [1]) as job:
        handle = job.start()
        eventually(lambda: "same is waiting for a worker" in caplog.text)
        assert [record.state for record in empty_cluster.jobs()] == ["waiting"]
        empty_cluster.cluster.scale(1)
        assert handle.result().results == [1]
        empty_cluster.cluster.scale(0)


def test_none_and_numpy_numbers_are_accepted(client):
    assert client.map(same, [1], name=None, seed=None, setup=None, lanes=None, progress=None, wait=None) == [1]
    assert client.map(same, [1], seed=np.uint8(3), lanes=np.int64(1), wait=np.float32(9), progress=np.False_) == [1]
    assert client.map(same, [1], wait=float("inf")) == [1]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"name": 5}, TypeError, "name must be text"),
        ({"seed": 1.5}, TypeError, "seed must be a whole number"),
        ({"seed": "1"}, TypeError, "seed must be a whole number"),
        ({"seed": np.arange(2)}, TypeError, "seed must be a whole number"),
        ({"setup": {}}, TypeError, "setup must be callable"),
        ({"setup": lambda: 1}, TypeError, r"setup\(device\)"),
        ({"lanes": 0}, ValueError, "lanes must be at least 1"),
        ({"lanes": True}, TypeError, "lanes must be a whole number"),
        ({"lanes": 10**30}, gf.LimitExceeded, "the limit is 64"),
        ({"progress": "yes"}, TypeError, "progress must be True or False"),
        ({"reproducible": 0}, TypeError, "reproducible must be True or False"),
        ({"errors": "ignore"}, ValueError, "errors must be 'raise' or 'return'"),
        ({"wait": -1}, ValueError, "wait must be 0 seconds or more"),
        ({"wait": float("nan")}, ValueError, "wait must be 0 seconds or more"),
        ({"wait": "5"}, TypeError, "wait must be a number of seconds"),
        ({"wait": True}, TypeError, "wait must be a number of seconds"),
        ({"sead": 1}, TypeError, "did you mean 'seed'"),
        ({"chunksize": 10}, TypeError, "batches size themselves"),
    ],
)
def test_a_bad_option_is_named_at_the_call(client, options, kind, text):
    for call in (client.map, client.imap, client.as_completed, client.job):
        with pytest.raises(kind, match=text):
            call(same, [1], **options)


async def awaited(x):
    return x


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda client: client.map([1], same), TypeError, "fn must be callable"),
        (lambda client: client.map(same, 5), TypeError, r"pass range\(5\)"),
        (lambda client: client.map(same, np.int64(5)), TypeError, r"pass range\(5\)"),
        (lambda client: client.map(same, None), TypeError, "items must be iterable"),
        (lambda client: client.map(same, range(10**30)), gf.LimitExceeded, "at most"),
        (lambda client: client.map(awaited, [1]), TypeError, "awaited is async"),
        (lambda client: client.map(same, [1], setup=awaited), TypeError, "awaited is async"),
        (lambda client: client.map_reduce(same, [1], awaited), TypeError, "awaited is async"),
        (lambda client: client.map(gf.Grain, [1]), TypeError, "client.job"),
        (lambda client: client.job(gf.Grain(), [1]), TypeError, "not an instance"),
        (lambda client: client.map_reduce(same, [1], None), TypeError, "reduce must be callable"),
        (lambda client: client.map_reduce(same, [1], sum), TypeError, r"gf\.add"),
        (lambda client: client.map_reduce(same, [1], lambda values: 0), TypeError, r"reduce\(left, right\)"),
        (
            lambda client: client.map_reduce(same, [1], gf.add, errors="return"),
            ValueError,
            "cannot be used with reduce",
        ),
        (lambda client: client.wait_for_workers(-1), ValueError, "n must be at least 0"),
        (lambda client: client.wait_for_workers(1, "soon"), TypeError, "timeout must be a number"),
        (lambda client: gf.Client(client.cluster, connect_timeout=-1), ValueError, "connect_timeout"),
        (lambda _: gf.Client(4), TypeError, r"the address must be text.*LocalCluster\(4\)"),
        (lambda _: gf.Client(["localhost"]), TypeError, r"hosts=\['localhost'\]"),
        (lambda client: client.map(same, [1], vectorize=True), TypeError, "a whole number or 'auto'"),
        (lambda _: gf.LocalCluster(-1), ValueError, "workers must be at least 0"),
        (lambda _: gf.LocalCluster("cpu"), TypeError, "workers must be a whole number"),
        (lambda _: gf.LocalCluster(device=0), TypeError, "device must be text"),
    ],
)
def test_a_bad_argument_is_named(client, call, kind, text):
    with pytest.raises(kind, match=text):
        call(client)
