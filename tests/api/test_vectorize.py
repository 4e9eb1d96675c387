"""`vectorize=n` gives a function lists of items, and the user still gets a result for each."""

import os
import threading
import time

import numpy as np
import pytest

import grainflow as gf
from logbook import Logbook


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


def draw(items):
    return gf.rng().random(len(items)).tolist()


def fail():
    raise ConnectionError("503")


@pytest.mark.parametrize(
    ("trouble", "times", "options"),
    [
        (fail, 1, {}),
        (fail, 3, {"retries": 3}),
        pytest.param(lambda: os._exit(1), 2, {}, marks=pytest.mark.slow),
        pytest.param(lambda: time.sleep(3600), 1, {"timeout": 0.1}, marks=pytest.mark.slow),
    ],
    ids=["raises", "raises thrice", "dies", "hangs"],
)
@pytest.mark.parametrize("source", [lambda items: items, list, iter], ids=["range", "list", "iter"])
def test_a_passing_fault_changes_no_seeded_answer(client, tmp_path, caplog, source, trouble, times, options):
    book = Logbook(tmp_path)

    def troubled(items):
        if 21 in items:
            book.note(21)
            if book.counts()[21] <= times:
                trouble()
        return draw(items)

    expected = client.map(draw, range(61), vectorize=8, seed=1)
    assert client.map(troubled, source(range(61)), vectorize=8, seed=1, **options) == expected
    assert book.counts()[21] > times and "random" not in caplog.text


def test_a_broken_worker_changes_no_seeded_answer():
    def troubled(items):
        return fail() if gf.device().name == "local-0" else draw(items)

    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client:  # a shared one would stay marked
        expected = client.map(draw, range(400), vectorize=8, seed=1)
        assert client.map(troubled, list(range(400)), vectorize=8, seed=1, retries=1) == expected


def test_a_mended_item_gets_the_numbers_of_its_whole_group(client, tmp_path):
    def unsendable(items):
        return [threading.Lock() if item == 21 else value for item, value in zip(items, draw(items), strict=True)]

    options = {"vectorize": 8, "seed": 1, "errors": "return", "checkpoint": tmp_path / "journal", "mended": True}
    assert isinstance(client.map(unsendable, range(61), **options)[21], gf.PickleError)
    assert client.map(draw, range(61), **options) == client.map(draw, range(61), vectorize=8, seed=1)


def test_a_group_that_only_passes_in_halves_is_said_to_draw_other_numbers(client, caplog):
    def needs_room(items, draws):
        if len(items) > 4:
            raise MemoryError
        return draw(items) if draws else items

    with client.job(needs_room, range(8), vectorize=8) as job:
        assert job.run(False).results == list(range(8)) and not caplog.records
        assert len(job.run(True).results) == 8
    assert "parts of items 0 to 7, since the whole call raised MemoryError" in caplog.text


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


@pytest.mark.parametrize("length", [1, 10_000])
def test_a_call_does_not_see_what_a_failed_one_did_to_its_items(client, length):
    def double(items):
        arrays = [item.pop("pixels") for item in items]
        for array in arrays:
            array *= 2
        return [12 // int(array[0]) for array in arrays]

    items = [{"pixels": np.full(length, number)} for number in (1, 0, 2, 3)]
    first, error, *rest = client.map(double, items, vectorize=4, errors="return")
    assert ([first, *rest], type(error)) == ([6, 3, 2], ZeroDivisionError)
