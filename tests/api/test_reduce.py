"""`map_reduce` and `gf.add`."""

import collections
import operator
import time

import numpy as np
import pytest

import grainflow as gf

Pair = collections.namedtuple("Pair", "count total")


def same(x):
    return x


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1000, 300_001])
@pytest.mark.parametrize("container", [same, list, iter], ids=["range", "list", "iterator"])
def test_initial_is_applied_once(client, container, count):
    assert client.map_reduce(same, container(range(count)), gf.add, 1000) == 1000 + sum(range(count))


@pytest.mark.parametrize("items", [[], range(0), iter(())], ids=["list", "range", "iterator"])
def test_nothing_to_reduce_needs_an_initial(client, items):
    assert client.map_reduce(same, items, gf.add, initial=None) is None
    with pytest.raises(ValueError, match="no items to reduce"):
        client.map_reduce(same, items, gf.add)


@pytest.mark.parametrize("container", [same, iter], ids=["range", "iterator"])
def test_operands_keep_their_order(client, container):
    def word(number):
        time.sleep(0.001 * (number % 50 == 0))
        return f"{number},"

    expected = "start:" + "".join(map(word, range(3001)))
    assert client.map_reduce(word, container(range(3001)), operator.add, "start:") == expected


def test_reduce_may_change_its_left_operand(client):
    def extend(left, right):
        left += right
        return left

    initial = [-1]
    assert client.map_reduce(lambda x: [x], range(500), extend, initial) == list(range(-1, 500))
    assert initial == [-1]


def noise(index):
    return gf.rng().standard_normal(8, dtype="float32") * np.float32(10.0 ** (index % 7))


def test_a_float32_sum_is_the_same_on_any_number_of_workers():
    def slow_noise(index):
        time.sleep(0.0002 * int(gf.device().name[-1]))
        return noise(index)

    sums = set()
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        for workers in (1, 2, 5):
            cluster.scale(workers)
            sums.add(client.map_reduce(slow_noise, range(1003), gf.add, seed=1).tobytes())
            sums.add(client.map_reduce(noise, iter(range(1003)), operator.add, seed=1).tobytes())
            with client.job(slow_noise, range(1003), gf.add, seed=1) as job:
                done = job.run()
            assert sum(map(bool, done.counts.values())) >= min(workers, 3)
            sums.add(done.value.tobytes())
        in_a_row = sum(client.map(noise, range(1003), seed=1))
    assert len(sums) == 1
    assert in_a_row.dtype == "float32" and in_a_row.tobytes() not in sums  # so order does matter to this sum
    np.testing.assert_allclose(done.value, in_a_row, rtol=1e-3)


@pytest.mark.parametrize("size", [1, 200_000])
def test_one_accumulator_per_worker_gives_the_same_whole_numbers(client, size):
    total = client.map_reduce(lambda x: np.full(size, x), range(301), gf.add, 5, reproducible=False)
    assert total.shape == (size,) and (total == 5 + sum(range(301))).all() and total.flags.writeable


@pytest.mark.parametrize("reproducible", [True, False])
@pytest.mark.parametrize("reduce", [gf.add, operator.iadd])
def test_a_leaf_may_be_scratch_space_or_shared(client, reduce, reproducible):
    def fill(number):
        gf.device().state[:] = number
        return gf.device().state

    ones, options = np.ones(3), {"reproducible": reproducible}
    assert client.map_reduce(fill, range(200), reduce, setup=lambda _: np.zeros(3), **options).tolist() == [19_900] * 3
    assert client.map_reduce(lambda _: ones, range(200), reduce, **options).tolist() == [200] * 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: {0: a, 1: a},
        lambda a: (a, a),
        lambda a: Pair(a, a),
        lambda a: collections.OrderedDict({0: a, 1: a[:]}),
    ],
    ids=["dict", "tuple", "named tuple", "ordered dict"],
)
def test_a_leaf_may_hold_one_array_twice(client, wrap):
    total = client.map_reduce(lambda _: wrap(np.ones(2)), range(100), gf.add)
    assert total[0].tolist() == total[1].tolist() == [100, 100]
    assert type(total) is type(wrap(np.ones(2)))


def test_counting_words(client):
    lines = ["a b a", "b c", "", "a"] * 100
    total = client.map_reduce(lambda line: collections.Counter(line.split()), lines, gf.add)
    assert total == collections.Counter(a=300, b=200, c=100) and type(total) is collections.Counter


def test_leaves_of_mixed_types_are_promoted(client):
    total = client.map_reduce(lambda x: np.full(2, 0.5) if x == 77 else np.ones(2, int), range(100), gf.add)
    assert total.tolist() == [99.5, 99.5]


@pytest.mark.parametrize("fails_on", ["a worker", "the client"])
def test_an_error_in_reduce_says_so(client, fails_on):
    def reduce(left, right):
        if fails_on == "a worker" or left == "initial":
            raise KeyError("no such sum")
        return left + right

    with pytest.raises(KeyError, match=r"(?s)no such sum.*raised by the job's reduce"):
        client.map_reduce(same, range(100), reduce, "initial")


def test_add_leaves_its_operands_alone():
    left, right = {"n": 1, "sums": Pair(1, np.ones(2))}, {"sums": Pair(2, np.ones(2)), "new": np.ones(1)}
    total = gf.add(left, right)
    assert total["n"] == 1 and total["sums"].count == 3 and total["sums"].total.tolist() == [2, 2]
    total["new"] += 1
    assert list(left) == ["n", "sums"] and left["sums"].total.tolist() == [1, 1] and right["new"] == 1
    with pytest.raises(ValueError, match="tuples of 2 and 3"):
        gf.add((1, 2), (1, 2, 3))
