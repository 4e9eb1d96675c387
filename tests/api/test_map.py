"""`map`, and what may be a function, an item or a result."""

import collections
import dataclasses
import enum
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import grainflow as gf


def square(x):
    return x * x


def same(x):
    return x


@dataclasses.dataclass
class Point:
    x: int

    def scaled(self, factor):
        return Point(self.x * factor)

    def __call__(self, y):
        return self.x + y


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("count", [0, 1, 2, 63, 64, 65, 100_001])
@pytest.mark.parametrize("container", [same, list, tuple, iter, np.array], ids=lambda make: make.__name__)
def test_results_come_in_the_order_of_the_items(client, container, count):
    assert client.map(square, container(range(count))) == [x * x for x in range(count)]


@pytest.mark.parametrize(
    "items",
    [
        range(10, -50, -7),
        range(2**70, 2**70 + 3),
        "text",
        b"bytes",
        {"a": 1, "b": 2},
        {"a": 1, "b": 2}.items(),
        {3, 4},
        collections.deque([None, 1.5, "\udc80"]),
        [ValueError, ..., (), []],
    ],
    ids=lambda items: type(items).__name__,
)
def test_any_iterable_gives_what_a_loop_would(client, items):
    assert client.map(same, items) == list(items)


def test_any_callable_serves(client):
    offset = 10

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    for fn in (lambda x: x + offset, factorial, math.sqrt, np.exp, str, Point, Point(3), Point(3).scaled):
        assert client.map(fn, [1, 4]) == [fn(1), fn(4)]
    assert client.map(functools.partial(pow, 2), [1, 4]) == [2, 16]


def test_each_call_sees_its_closure_as_it_is_then(client):
    settings = {}

    def read(_):
        return settings["value"]

    for settings["value"] in range(3):
        assert client.map(read, range(4)) == [settings["value"]] * 4


def test_classes_come_back_as_the_callers_own(client):
    method = Point.scaled
    [(point, colour)] = client.map(lambda p: (p.scaled(2), Colour.RED), [Point(2)])
    assert type(point) is Point and point.x == 4 and colour is Colour.RED
    assert Point.scaled is method


ARRAYS = {
    "small": np.arange(5, dtype="f4"),
    "large": np.arange(300_000.0),
    "under a frame": np.arange(3000.0),
    "fortran": np.asfortranarray(np.arange(60_000).reshape(200, 300)),
    "strided": np.arange(100_000)[::-3],
    "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
    "empty": np.empty((0, 3)),
    "0-d": np.array(2.5),
    "big-endian": np.arange(4, dtype=">i4"),
    "dates": np.array(["2020-01-01"], "M8[D]"),
    "records": np.array([(1, 2.0)], [("a", "i1"), ("b", "f8")]),
    "text": np.array(["a", "bcd"]),
    "strings": np.array(["a", "b" * 100], "T"),
    "objects": np.array([{"a": 1}, None]),
    "long double": np.arange(9000, dtype=np.clongdouble),
    "masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    "recarray": np.rec.array([(1, 2.0)], [("a", "i4"), ("b", "f8")]),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_arrays_travel_whole_and_arrive_writable_and_aligned(client, array):
    def inspect(item):
        return item, item.flags.writeable and item.flags.aligned

    for back, was_usable in client.map(inspect, [array, array.copy(), array.copy()]):
        assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
        assert back.tolist() == array.tolist()
        assert was_usable and back.flags.writeable and back.flags.aligned


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_arrays_in_a_closure_are_read_only_and_come_back_writable(client, array):
    [(was_writable, back)] = client.map(lambda _: (array.flags.writeable, array), [0])
    assert not was_writable
    assert back.flags.writeable and back.tolist() == array.tolist()


def test_a_grain_may_change_its_item_and_the_callers_stays(client):
    def double(row):
        row *= 2
        return row.sum()

    rows = np.ones((50, 10_000))
    assert client.map(double, rows) == [20_000] * 50
    assert (rows == 1).all()


def test_an_iterator_may_reuse_what_it_yields(client):
    def frames():
        frame = np.zeros(10_000)
        for number in range(40):
            frame[:] = number
            yield frame

    assert client.map(np.mean, frames()) == list(range(40))


def test_items_of_very_unequal_size(client):
    items = [b"x" * (20_000_000 if index == 700 else index % 3) for index in range(1500)]
    assert client.map(same, items) == items


def test_an_iterator_is_read_on_the_callers_thread(client):
    readers = set()

    def items():
        for number in range(5000):
            readers.add(threading.current_thread())
            yield number

    assert client.map(same, items()) == list(range(5000))
    assert readers == {threading.current_thread()}


def test_threads_share_a_client(client):
    def work(thread):
        for turn in range(10):
            assert client.map(lambda x: (thread, x), range(turn)) == [(thread, x) for x in range(turn)]
            assert list(client.imap(square, iter(range(50)))) == [x * x for x in range(50)]
            assert client.map_reduce(same, range(100), gf.add, thread) == 4950 + thread

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.slow
def test_finished_calls_leave_no_job_open(client):
    for number in range(1100):  # more than a client may hold at once
        assert client.map(same, [number]) == [number]
    assert client.jobs() == []
