"""Flows give what the same stages give in a plain loop."""

import asyncio
import operator
import os
import threading
import time
from collections import Counter

import numpy as np
import pytest

import grainflow as gf
from cuda_clusters import standin_cluster

LINES = ["the quick fox", "", "the lazy dog", "fox and dog and fox"] * 50


def test_stages_keep_order_and_choose_drops_only_none(client):
    flow = client.flow(range(200)).map(lambda x: x + 1).filter(lambda x: x % 3).flat_map(lambda x: range(x % 4))
    expected = [y for x in range(1, 201) if x % 3 for y in range(x % 4)]
    assert flow.to_list() == expected and flow.count() == len(expected) and flow.sum() == sum(expected)
    assert flow.mean() == sum(expected) / len(expected)
    assert client.flow([0, None, "", False, []]).choose(lambda x: x).to_list() == [0, "", False, []]
    assert client.flow([[1], None, (2,)]).to_list() == [[1], None, (2,)]


def test_stages_are_lazy_and_fused_into_one_job(client, tmp_path):
    def unsendable(x):
        (tmp_path / "ran").touch()
        return threading.Lock(), os.getpid()

    flow = client.flow(range(20)).map(unsendable).map(operator.itemgetter(1))
    assert repr(flow) == "<grainflow.Flow items.map(unsendable).map(itemgetter)>" and not (tmp_path / "ran").exists()
    assert set(flow.to_list()) <= {worker.pid for worker in client.workers()}
    assert [job.total for job in client.jobs(ended=True) if job.name == "flow | unsendable | itemgetter"] == [20]


def test_flows_branch_but_an_iterator_serves_once(client):
    numbers = client.flow([1, 2, 3])
    assert numbers.map(lambda x: -x).sum() == -6 and numbers.sum() == 6
    once = client.flow(iter([1, 2, 3]))
    assert once.map(abs).count() == 3
    with pytest.raises(ValueError, match="used up"):
        once.sum()


@pytest.mark.parametrize("items", [[], [1, 2]])
def test_a_flow_with_no_values(client, items):
    flow = client.flow(items).filter(lambda x: False)
    assert (flow.to_list(), flow.count(), flow.sum(), flow.fold_by(abs, max)) == ([], 0, 0, {})
    assert flow.reduce(max, None) is None
    for ending in (flow.mean, lambda: flow.reduce(max)):
        with pytest.raises(ValueError, match="no values"):
            ending()


def test_reduce_keeps_order_and_applies_initial_once(client):
    initial = ["start"]
    flow = client.flow(range(100)).filter(lambda x: x % 7).flat_map(lambda x: [[x], [-x]])
    assert flow.reduce(operator.iadd, initial) == ["start"] + [y for x in range(100) if x % 7 for y in (x, -x)]
    assert initial == ["start"]
    assert client.flow([None, 1, None]).reduce(lambda left, right: right) is None
    assert client.flow([None, 1, None]).filter(lambda x: True).reduce(lambda left, right: left, None) is None
    with pytest.raises(TypeError, match="NoneType"):
        client.flow([1, None]).sum()


def test_sums_and_means_of_arrays_records_and_truths(client):
    images = np.full((300, 2), 200, "uint8")
    assert client.flow(images).mean().tolist() == [200, 200]
    assert client.flow(range(5)).map(lambda x: {"x": x, "pair": (1, 2 * x)}).mean() == {"x": 2, "pair": (1, 4)}
    truths = client.flow(np.arange(10)).map(lambda x: x > 2)
    assert (truths.sum(), truths.mean()) == (7, 0.7)


def test_a_reused_buffer_is_neither_changed_nor_kept(client):
    def refilled(x):
        for value in range(x):
            gf.device().state[:] = value
            yield gf.device().state

    flow = client.flow(range(20), setup=lambda device: np.zeros(2)).flat_map(refilled)
    values = [value for x in range(20) for value in range(x)]
    assert flow.sum().tolist() == [sum(values)] * 2
    assert flow.reduce(lambda left, right: left if left[0] < right[0] else right).tolist() == [0, 0]
    assert flow.fold_by(lambda array: array[0] % 2, gf.add)[1][0] == sum(value for value in values if value % 2)


def test_a_seeded_sum_is_that_of_map_reduce_bit_for_bit(client):
    def draw(_):
        return gf.rng().random()

    assert client.flow(range(999), seed=5).map(draw).sum() == client.map_reduce(draw, range(999), gf.add, seed=5)


def test_fold_by(client):
    words, expected = client.flow(LINES).flat_map(str.split), Counter(" ".join(LINES).split())
    counts = words.fold_by(str, lambda count, _: count + 1, 0, gf.add)
    assert list(counts.items()) == list(expected.items())
    assert words.fold_by(len, max) == {3: "the", 5: "quick", 4: "lazy"}
    groups = client.flow(range(100)).fold_by(lambda x: x % 3, lambda xs, x: xs.append(x) or xs, [], operator.iadd)
    assert groups == {key: list(range(key, 100, 3)) for key in range(3)}


def test_fold_by_combines_on_the_workers(client):
    here = os.getpid()

    def combine(left, right):
        return left[0] + right[0], left[1] + right[1] + (os.getpid() == here)

    totals = client.flow(range(50_000)).fold_by(lambda x: x % 2, lambda total, x: (total[0] + 1, 0), (0, 0), combine)
    assert [count for count, _ in totals.values()] == [25_000, 25_000]
    assert sum(joined_here for _, joined_here in totals.values()) < 5_000


def test_a_checkpoint_serves_only_the_same_stages(client, tmp_path):
    def flow(last):
        return client.flow(range(9), checkpoint=tmp_path / "journal").map(lambda x: time.time()).map(last)

    assert flow(float).sum() == flow(float).sum()
    with pytest.raises(gf.GrainflowError, match="function"):
        flow(int).sum()


def test_errors_keep_their_meaning(client):
    flow = client.flow([1, 0, 2], errors="return").flat_map(lambda x: [2 // x] * 2)
    assert [type(value) for value in flow.to_list()] == [int, int, ZeroDivisionError, int, int]
    with pytest.raises(ZeroDivisionError):
        client.flow([1, 0]).filter(lambda x: 1 / x).count()
    with pytest.raises(RuntimeError, match="StopIteration"):  # and not a list that ends early
        client.flow([1]).flat_map(lambda x: [[1], [], [2]]).map(lambda xs: next(iter(xs))).to_list()


def test_mistakes_are_explained(client):
    flow, lock = client.flow([1]), threading.Lock()
    for mistake, reason in [
        (lambda: flow.map(3), "must be callable"),
        (lambda: flow.flat_map(abs).count(), "iterable from abs, which returned a int"),
        (lambda: flow.fold_by(abs, operator.add, 0), "initial and combine together"),
        (lambda: flow.reduce(sum), "use gf.add"),
        (lambda: flow.map(lambda x: lock).map(id).to_list(), "'lock'"),
        (lambda: list(flow), "to_list"),
        (lambda: client.flow([1], sead=1), "did you mean 'seed'"),
        (lambda: client.flow(5).sum(), r"range\(5\)"),
    ]:
        with pytest.raises(TypeError, match=reason):
            mistake()


def test_an_async_flow(client):
    async def main():
        async with gf.AsyncClient(client.address) as remote:
            flow = remote.flow(range(6)).map(abs).filter(bool).choose(lambda x: x % 3 or None).flat_map(range)
            endings = flow.to_list(), flow.count(), flow.sum(), flow.mean(), flow.reduce(max), flow.fold_by(bool, max)
            return await asyncio.gather(*endings)

    assert asyncio.run(main()) == [[0, 0, 1, 0, 0, 1], 6, 2, 1 / 3, 1, {False: 0, True: 1}]


@pytest.mark.slow  # it compiles kernels
def test_device_values_in_flows_and_futures(tmp_path):
    def on_device(x):
        return gf.device().upload(np.full(50_000, x))

    with standin_cluster(tmp_path) as cluster, gf.Client(cluster) as client, client.executor() as executor:
        flow = client.flow(range(20)).filter(lambda x: x % 3).map(on_device)
        assert flow.reduce(lambda left, right: right).tolist() == [19] * 50_000
        assert flow.fold_by(len, lambda left, right: left)[50_000][-1] == 1
        assert [array[-1] for array in executor.map(on_device, range(20))] == list(range(20))
        small = executor.map(lambda x: gf.device().download(on_device(x)[:3]), range(20))
        assert [array.tolist() for array in small] == [[x] * 3 for x in range(20)]
