"""Spans, the reduction tree and values, against plain models of them. A failure's name gives its seed."""

import copy
import itertools
import operator
import random

import numpy as np
import pytest

from grainflow_protocol import values
from grainflow_protocol.tree import Fold, aligned_ranges, new_fold
from grainflow_protocol.wire.spans import Blocks, SpanMap, Spans

SIZE = 40


@pytest.fixture(params=range(10))
def draw(request):
    return random.Random(request.param)


def any_range(draw):
    return sorted(draw.choices(range(SIZE + 1), k=2))


def any_cuts(draw, count):
    edges = sorted({0, count, *draw.choices(range(count), k=draw.randrange(12))})
    pieces = list(itertools.pairwise(edges))
    draw.shuffle(pieces)
    return pieces


def members(spans):
    return [index for start, stop, *_ in spans for index in range(start, stop)]


def test_spans_behave_as_a_set(draw):
    spans, model = Spans(), set()
    for _ in range(300):
        ours, theirs = draw.choice([(spans.add, model.update), (spans.remove, model.difference_update)])
        start, stop = any_range(draw)
        ours(start, stop)
        theirs(range(start, stop))
        assert (members(spans), spans.count, bool(spans)) == (sorted(model), len(model), bool(model))
        assert all(a < b for a, b in itertools.pairwise(itertools.chain(*spans)))
        start, stop = any_range(draw)
        asked = set(range(start, stop))
        assert members(spans.within(start, stop)) == sorted(asked & model)
        assert members(spans.gaps(start, stop)) == sorted(asked - model)
        assert spans.covers(start, stop) == (bool(asked) and asked <= model)
        assert (start in spans) == (start in model)


def test_a_span_map_behaves_as_a_list(draw):
    owners, model = SpanMap(), [None] * (SIZE + 1)
    for _ in range(300):
        (start, stop), owner = any_range(draw), draw.choice(["a", "b", None])
        owners.assign(start, stop, owner)
        model[start:stop] = [owner] * (stop - start)
        assert [owners.owner(index) for index in range(SIZE + 1)] == model
        runs = [(owner, len(list(run))) for owner, run in itertools.groupby(model) if owner]
        assert [(owner, stop - start) for start, stop, owner in owners] == runs
        start, stop = any_range(draw)
        assert [owner for a, b, owner in owners.pieces(start, stop) for _ in range(a, b)] == model[start:stop]


def test_blocks_are_found_by_any_index_in_them(draw):
    blocks, model = Blocks(), [(start, stop, str(start)) for start, stop in any_cuts(draw, SIZE)]
    for block in model:
        blocks.put(*block)
    while model:
        start, _, value = model.pop()
        assert (blocks.pop(start), blocks.pop(start)) == (value, None)
        for index in range(SIZE):
            assert blocks.find(index) == next((block for block in model if block[0] <= index < block[1]), None)
            assert blocks.next_start(index, -1) == min((a for a, _, _ in model if a > index), default=-1)
            assert blocks.touching(index, index + 5) == sorted(b for b in model if b[0] < index + 5 and b[1] > index)


def test_aligned_ranges_tile_a_range(draw):
    for _ in range(100):
        start, stop = any_range(draw)
        nodes = list(aligned_ranges(start, stop))
        assert members((first, first + size) for first, size in nodes) == list(range(start, stop))
        assert all(size.bit_count() == 1 and first % size == 0 for first, size in nodes)


def bracket(left, right):
    return f"({left} {right})"


def fold_in_pieces(draw, leaves, reduce, reproducible):
    whole, workers = new_fold(reduce, reproducible), [new_fold(reduce, reproducible) for _ in range(3)]
    for start, stop in any_cuts(draw, len(leaves)):
        draw.choice(workers).add_run(start, leaves[start:stop], reduce)
    for node in itertools.chain(*(worker.nodes() for worker in workers)):
        whole.add(*node)
    return whole.total()


def test_the_tree_is_the_same_however_the_grains_are_dealt(draw):
    assert fold_in_pieces(draw, list("abcdefg"), bracket, True) == "((((a b) (c d)) (e f)) g)"
    for count in draw.sample(range(1, 300), 20):
        leaves, in_order = list(map(str, range(count))), Fold(bracket)
        for index, leaf in enumerate(leaves):
            in_order.add(index, 1, leaf)
        assert fold_in_pieces(draw, leaves, bracket, True) == in_order.total()
        assert fold_in_pieces(draw, list(range(count)), operator.add, False) == sum(range(count))


def any_value(draw, made):
    """Nested tuples and dicts, in which earlier parts turn up again."""
    kind = draw.randrange(5 if len(made) < 12 else 2)
    if kind == 0:
        return draw.choice(made)
    if kind == 1:
        made.append(draw.choice([draw.random(), np.full(2, draw.random()), np.ones(2, "i2")]))
    else:
        made.append(made[0])
        inner = [any_value(draw, made) for _ in range(3)]
        made.append(tuple(inner) if kind == 2 else dict(enumerate(inner)))
    return made[-1]


def test_adding_in_place_to_a_detached_value_equals_adding(draw):
    for _ in range(30):
        value = any_value(draw, [np.ones(2)])
        before = copy.deepcopy(value)
        total = values.add_into(values.add_into(values.detach(value), value), value)
        np.testing.assert_equal(total, values.add(values.add(value, value), value))
        np.testing.assert_equal(value, before)


def test_detach_keeps_cycles_and_the_identity_of_objects():
    node = [1]
    graph = {"root": node, "nodes": [node]}
    graph["self"] = graph
    made = values.detach(graph)
    assert made["self"] is made and made["root"] is made["nodes"][0] is not node


def test_sizes_are_estimated_within_a_factor_of_two(draw):
    arrays = [np.zeros(draw.randrange(900, 1100)) for _ in range(draw.randrange(1, 500))]
    size = sum(array.nbytes for array in arrays)
    assert size / 2 < values.estimate_bytes({"state": arrays, "name": "x"}) < size * 2
