"""`imap` and `as_completed`."""

import itertools
import time

import pytest

from clusters import eventually


def square(x):
    return x * x


class Counted:
    """Endless items, which count how many were taken."""

    def __init__(self, make=int):
        self.taken, self._make = 0, make

    def __iter__(self):
        for self.taken in itertools.count(1):
            yield self._make(self.taken - 1)


@pytest.mark.parametrize("count", [0, 1, 16, 17, 50_000])
@pytest.mark.parametrize("container", [lambda items: items, list, iter], ids=["range", "list", "iterator"])
def test_each_result_comes_once(client, container, count):
    expected = [x * x for x in range(count)]
    assert list(client.imap(square, container(range(count)))) == expected
    assert sorted(client.as_completed(square, container(range(count)))) == list(enumerate(expected))


def test_as_completed_does_not_wait_for_a_slow_grain(client, tmp_path):
    def first_waits(index):
        return index or eventually((tmp_path / "go").exists)

    results = client.as_completed(first_waits, range(20))
    assert sorted(itertools.islice(results, 19)) == [(index, index) for index in range(1, 20)]
    (tmp_path / "go").touch()
    assert list(results) == [(0, True)]


def test_imap_gives_what_precedes_a_slow_grain(client, tmp_path):
    def one_waits(index):
        return eventually((tmp_path / "go").exists) if index == 500 else index

    results = client.imap(one_waits, range(1000))
    assert list(itertools.islice(results, 500)) == list(range(500))
    (tmp_path / "go").touch()
    assert list(results) == [True, *range(501, 1000)]


@pytest.mark.parametrize("method", ["imap", "as_completed"])
@pytest.mark.parametrize(
    ("make", "fn", "read", "most_ahead"),
    [
        (int, square, 600_000, 1_000_000),
        (lambda _: bytes(1 << 20), len, 300, 300),
        (int, lambda _: bytes(1 << 20), 100, 100_000),
    ],
    ids=["small", "large items", "large results"],
)
def test_endless_items_are_read_only_so_far_ahead(client, method, make, fn, read, most_ahead):
    items = Counted(make)
    results = getattr(client, method)(fn, items)
    for count, _ in enumerate(itertools.islice(results, read)):
        assert items.taken - count < most_ahead
    assert count == read - 1
    results.close()


def test_workers_pause_while_nobody_reads(client):
    def grains_run():
        return sum(worker.grains for worker in client.workers())

    before = grains_run()
    results = client.imap(lambda _: bytes(1 << 20), range(100_000))
    next(results)
    eventually(lambda: all(worker.state == "idle" for worker in client.workers()))
    assert grains_run() - before < 200
    assert len(list(itertools.islice(results, 300))) == 300


@pytest.mark.parametrize("method", ["imap", "as_completed"])
@pytest.mark.parametrize("read", [0, 3])
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_an_abandoned_stream_cancels_its_job(client, method, read, closes):
    results = getattr(client, method)(lambda _: time.sleep(0.001), range(10**9), name="abandoned")
    assert len(list(itertools.islice(results, read))) == read
    assert [job.name for job in client.jobs()] == ["abandoned"]
    if closes:
        results.close()
    else:
        del results
    eventually(lambda: not client.jobs())


def test_changing_the_list_after_the_call_changes_nothing(client):
    items = list(range(5000))
    results = client.imap(square, items)
    items.clear()
    assert list(results) == [x * x for x in range(5000)]


def test_imap_raises_where_a_loop_would(client):
    results = client.imap(lambda x: 1 / (x - 700), range(10**6))
    assert list(itertools.islice(results, 700)) == [1 / (x - 700) for x in range(700)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    eventually(lambda: not client.jobs())


@pytest.mark.parametrize("good", [0, 5, 3000])
def test_an_error_in_the_items_follows_the_results_before_it(client, good):
    def items():
        yield from range(good)
        raise OSError("the disk went away")

    results = client.imap(square, items())
    assert list(itertools.islice(results, good)) == [x * x for x in range(good)]
    with pytest.raises(OSError, match="the disk went away"):
        next(results)
    with pytest.raises(OSError, match="the disk went away"):
        client.map(square, items())


def test_streams_feed_one_another_and_allow_calls_in_between(client):
    squares = client.imap(square, range(3000))
    for number, text in enumerate(client.imap(str, squares)):
        assert text == str(number**2)
        if number % 1000 == 0:
            assert client.map(square, [number]) == [number**2]
    assert number == 2999
