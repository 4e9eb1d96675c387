"""`vectorize=n` gives a function lists of items, and the user still gets a result for each."""

import os
import time

import numpy as np
import pytest

import grainflow as gf


def with_its_call(items):
    time.sleep(0.002 if gf.device().name == "local-0" else 0.007)
    return [(int(item), int(items[0]), len(items)) for item in items]


def padded(items):
    return [np.full(1000, item) for item in items]


@pytest.mark.parametrize("source", [lambda items: items, list, iter, padded], ids=["range", "list", "iter", "large"])
@pytest.mark.parametrize("kind", ["map", "imap", "rounds"])
def test_calls_get_whole_groups_wherever_that_many_are_left(client, source, kind):
    def call(items):
        return with_its_call([np.ravel(item)[0] for item in items])

    expected = [(item, item - item % 64, 64 if item < 960 else 40) for item in range(1000)]
    if kind == "rounds":
        with client.job(call, source(range(1000)), vectorize=64) as job:
            assert [job.run().results for _ in range(3)] == [expected] * 3
    else:
        assert list(getattr(client, kind)(call, source(range(1000)), vectorize=64)) == expected


def inverses(items):
    return [1 / (item - 700) for item in items]


def test_a_bad_item_fails_alone(client):
    results = client.map(inverses, range(1000), vectorize=64, errors="return")
    assert isinstance(results.pop(700), ZeroDivisionError)
    assert results == inverses([item for item in range(1000) if item != 700])
    with pytest.raises(ZeroDivisionError, match="grain 700 of"):
        client.map(inverses, range(1000), vectorize=64)


@pytest.mark.slow
def test_an_item_that_crashes_its_worker_fails_alone():
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        results = client.map(
            lambda items: os._exit(1) if 5 in items else items, range(20), vectorize=8, errors="return"
        )
    assert isinstance(results.pop(5), gf.WorkerLost)
    assert results == [item for item in range(20) if item != 5]


def test_it_reduces_and_draws_the_same_on_any_worker(client):
    def draws(items, scale=1):
        return gf.rng().random(len(items), "float32") * scale

    sums = {client.map_reduce(draws, range(5000), gf.add, vectorize=50, seed=1) for _ in range(3)}
    with client.job(draws, range(5000), gf.add, vectorize=50, seed=1) as job:
        assert sums == {job.run(1).value}


@pytest.mark.parametrize(("function", "returned"), [(len, "a int"), (lambda items: items[1:], "3")])
def test_the_wrong_number_of_results_is_named(client, function, returned):
    with pytest.raises(ValueError, match=f"a result for each item: it got 4 and returned {returned}"):
        client.map(function, range(8), vectorize=4, errors="return")


def test_it_goes_on_from_a_checkpoint(client, tmp_path):
    for function in (inverses, list):
        options = {"errors": "return", "checkpoint": tmp_path / "journal", "mended": True}
        results = client.map(function, iter(range(1000)), vectorize=64, **options)
    assert results[699:702] == [-1, 700, 1]
