"""`vectorize="auto"`: the tuner alone against modelled cards, and then real workers."""

import os
import random
import signal
import time

import numpy as np
import pytest

import grainflow as gf
from cuda_clusters import standin_cluster
from grainflow_gpuworker.models.tuning import Tuner
from standin_device import Card

MIB = 1 << 20


def run(tuner, seconds_for, fits, calls, rng=None):
    """The items a second over these calls, and how many ran out of memory."""
    items = total_s = shortages = 0
    for _ in range(calls):
        if (size := tuner.size) > fits:
            tuner.ran_out(size)
            shortages += 1
            continue
        seconds = seconds_for(size) * (rng.lognormvariate(0, 0.05) if rng else 1)
        tuner.observe(size, seconds)
        items, total_s = items + size, total_s + seconds
    return items / total_s, shortages


@pytest.mark.parametrize("seed", range(60))
def test_it_comes_near_the_best_fixed_size(seed):
    rng = random.Random(seed)
    fixed_s, each_s = 10 ** rng.uniform(-3, -1.3), 10 ** rng.uniform(-5, -3)
    fits, spills = int(2 ** rng.uniform(0, 13)), int(2 ** rng.uniform(4, 16))

    def seconds_for(size):
        return (fixed_s + each_s * size) * (10 if size > spills else 1)

    tuner = Tuner()
    run(tuner, seconds_for, fits, 400, rng)
    rate, shortages = run(tuner, seconds_for, fits, 3000, rng)
    best = max(size / seconds_for(size) for size in range(1, fits + 1))
    # Sizes go by factors of two, so just below a cliff the largest one that avoids it may be half of the best.
    assert rate >= (0.9 if spills >= fits else 0.45) * best and shortages < 40


@pytest.mark.parametrize("each_s", [0.001, 0.005, 0.02, 0.1])
def test_calls_last_seconds_only_where_that_pays(each_s):
    gaining, flat = Tuner(), Tuner()
    rate, _ = run(gaining, lambda size: 0.3 + each_s * size, 10_000, 300)
    run(flat, lambda size: 0.001 + each_s * size, 10_000, 300)
    assert rate > 0.85 / each_s and gaining.best * each_s < 5
    assert flat.best * each_s < 0.25


def test_it_backs_off_hours_in_and_grows_again():
    tuner, seconds_for = Tuner(), lambda size: 0.05 + 1e-5 * size
    run(tuner, seconds_for, 1000, 20_000)
    assert 920 <= tuner.best <= 1000
    assert run(tuner, seconds_for, 100, 300)[1] < 15 and 90 <= tuner.best <= 100
    run(tuner, seconds_for, 1000, 10_000)
    assert 920 <= tuner.best <= 1000


def sizes(items):
    time.sleep(0.005)
    return [(item, len(items)) for item in items]


CALLS = {
    "range": lambda client, n: client.map(sizes, range(n), vectorize="auto"),
    "list": lambda client, n: client.map(sizes, list(range(n)), vectorize="auto", lanes=2),
    "imap": lambda client, n: list(client.imap(sizes, iter(range(n)), vectorize="auto")),
    "rounds": lambda client, n: client.job(sizes, np.arange(n), vectorize="auto").run().results,
    "key": lambda client, n: client.map(sizes, range(n), vectorize="auto", key=str),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_item_gets_its_result_and_calls_grow(client, call):
    results = call(client, 6000)
    assert [item for item, _ in results] == list(range(6000)) and max(size for _, size in results) >= 64
    assert call(client, 0) == [] and call(client, 1) == [(0, 1)]


def test_a_reduction_and_a_checkpoint(client, tmp_path):
    assert client.map_reduce(lambda items: items, range(5000), gf.add, vectorize="auto") == sum(range(5000))
    for restored in 0, 500:
        with client.job(lambda items: items, range(500), vectorize="auto", checkpoint=tmp_path / "run.db") as job:
            assert ((round := job.run()).results, round.restored) == (list(range(500)), restored)


def test_a_call_spans_items_that_each_travel_alone(client):
    def first_bytes(images):
        time.sleep(0.02)
        return [(int(image[0]), len(images)) for image in images]

    results = client.map(first_bytes, [np.full(100_000, n, "uint16") for n in range(600)], vectorize="auto")
    assert [n for n, _ in results] == list(range(600)) and max(size for _, size in results) >= 32


def test_calls_grow_although_their_results_overflow_a_stream_s_window(client):
    def masks(items):
        time.sleep(0.02)
        return [(len(items), np.zeros(MIB // 2, "uint8")) for _ in items]

    assert max(size for size, _ in client.imap(masks, range(400), vectorize="auto")) >= 16


@pytest.mark.slow
def test_an_item_that_hangs_among_many_times_out_alone():
    def hang(items):
        time.sleep(600 if 2500 in items else 0.002)
        return items

    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        results = client.map(hang, range(3000), vectorize="auto", timeout=0.5, errors="return")
    assert type(results.pop(2500)) is gf.GrainTimeout and results == [*range(2500), *range(2501, 3000)]


def test_a_bad_item_fails_alone(client):
    results = client.map(lambda items: [1 / (n % 997) for n in items], range(4000), vectorize="auto", errors="return")
    assert [n for n, result in enumerate(results) if isinstance(result, ZeroDivisionError)] == [*range(0, 4000, 997)]
    assert results[2] == 0.5


def test_each_card_gets_its_own_size_which_is_shown_and_remembered(tmp_path):
    def embed(items):
        activations = gf.device().xp.empty(len(items) * MIB, "uint8")
        time.sleep(0.01)
        return [activations.size // MIB] * len(items)

    cards = [Card(memory=24 * MIB), Card(memory=200 * MIB)]
    with standin_cluster(tmp_path, cards=cards) as cluster, gf.Client(cluster) as client:
        small, large = (worker.name for worker in sorted(client.wait_for_workers(2), key=lambda it: it.memory))
        round = client.job(embed, range(15_000), vectorize="auto").run()
        assert 4 <= round.batch_sizes[small] <= 24 < round.batch_sizes[large] <= 200
        assert f"{large} {round.batch_sizes[large]}" in str(round)
        assert np.median(client.map(embed, range(400), vectorize="auto")) > 24


def test_it_backs_off_from_a_size_that_the_host_refuses_or_kills_for():
    def refused(items):
        time.sleep(0.005)
        return items if len(items) <= 20 else np.empty(1 << 60, "uint8")

    def killed(items):
        time.sleep(0.005)
        return items if len(items) <= 20 else os.kill(os.getpid(), signal.SIGKILL)

    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        for function in refused, killed:
            round = client.job(function, range(1200), vectorize="auto").run()
            assert round.results == list(range(1200)) and round.batch_sizes["local-0"] <= 20


def test_other_text_is_refused(client):
    with pytest.raises(TypeError, match="a whole number or 'auto', not 'Auto'"):
        client.map(sizes, [0], vectorize="Auto")
