"""A call that is made again with its checkpoint runs only the missing grains, and gives the same answer."""

import asyncio
import functools
import itertools
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually
from grainflow.calls import reducing
from grainflow.ledger import replay
from grainflow_protocol.wire import limits
from logbook import Logbook, Tally


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


class Flaky:
    """A grain with random draws that fails at 70, until it is mended from outside."""

    def __init__(self, folder):
        self.book, self._mended = Logbook(folder), folder / "mended"

    def __call__(self, item, scale=1):
        if item == 70 and not self._mended.exists():
            raise ValueError(item)
        self.book.note(item, "after" if self._mended.exists() else "before")
        return gf.rng().random(3, "float32") * item * scale

    def mend(self):
        self._mended.touch()


def run_rounds(client, grain, items, reduce=None, **options):
    with client.job(grain, items, reduce, **options) as job:
        return [job.run(scale).value if reduce else job.run(scale).results for scale in (1, 2)]


def run_async(client, grain, items, **options):
    async def main():
        async with gf.AsyncClient(client.cluster) as other:
            return [result async for result in other.imap(grain, items, **options)]

    return asyncio.run(main())


CALLS = {
    "map": gf.Client.map,
    "imap": lambda client, *given, **options: list(client.imap(*given, **options)),
    "as_completed": lambda client, *given, **options: [
        result for _, result in sorted(client.as_completed(*given, **options), key=lambda pair: pair[0])
    ],
    "map_reduce": functools.partial(gf.Client.map_reduce, reduce=gf.add, initial=np.float32(1)),
    "rounds": run_rounds,
    "reducing rounds": functools.partial(run_rounds, reduce=gf.add),
    "async": run_async,
}


@pytest.mark.parametrize("source", [lambda items: items, list, iter, np.array], ids=["range", "list", "iter", "array"])
@pytest.mark.parametrize("kind", CALLS)
def test_a_call_goes_on_where_it_stopped(client, path, tmp_path, kind, source):
    call, grain = CALLS[kind], Flaky(tmp_path)
    with pytest.raises(ValueError) as caught:
        call(client, grain, source(range(100)), checkpoint=path, seed=5)
    arrived = {index for key in gf.partial(caught.value) for index in (key if isinstance(key, range) else [key])}
    grain.mend()
    resumed = call(client, grain, source(range(100)), checkpoint=path, seed=5)
    ran = grain.book.counts("after")
    assert {ran[index] for index in arrived} <= {int("rounds" in kind)}
    again = call(client, grain, source(range(100)), checkpoint=path)
    unbroken = call(client, grain, source(range(100)), seed=5)
    assert np.array(resumed).tobytes() == np.array(again).tobytes() == np.array(unbroken).tobytes()
    assert [entry.name for entry in tmp_path.glob("journal*")] == ["journal.db"]


@pytest.mark.parametrize("kind", CALLS)
def test_a_finished_call_runs_nothing(client, path, tmp_path, kind):
    grain = Flaky(tmp_path)
    grain.mend()
    first = CALLS[kind](client, grain, iter(range(100)), checkpoint=path)
    ran = grain.book.counts("after")
    assert np.array_equal(CALLS[kind](client, grain, iter(range(100)), checkpoint=path), first)
    assert grain.book.counts("after") == ran


def test_only_failed_grains_run_again(client, path, tmp_path):
    grain = Flaky(tmp_path)
    assert isinstance(client.map(grain, range(100), errors="return", checkpoint=path)[70], ValueError)
    grain.mend()
    client.map(grain, range(100), errors="return", checkpoint=path)
    assert grain.book.counts("after") == {70: 1}


def test_an_endless_stream_goes_on(client, path):
    def read(count):
        with closing(client.imap(lambda _: gf.seed(), itertools.count(), checkpoint=path)) as stream:
            return list(itertools.islice(stream, count))

    assert read(500) == read(5000)[:500]


def test_what_the_user_does_to_a_result_is_not_kept(client, path):
    for _ in range(2):
        for result in client.imap(np.ones, [100_000] * 4, checkpoint=path):
            assert result.sum() == 100_000
            result[:] = 0


def test_a_reduction_s_journal_stays_small(client, path, tmp_path, monkeypatch):
    monkeypatch.setattr(reducing, "_COMPACT_AT_BYTES", 1 << 18)
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    monkeypatch.setattr(limits, "PULL_BYTES", 1)
    book = Logbook(tmp_path)

    def leaf(item):
        book.note(item)
        return gf.rng().random(1 << 14)

    def one_at_a_time(count):
        """So that each value comes alone, and none pile up before the call has taken them."""
        for item in range(count):
            yield item
            eventually(lambda item=item: item in book.counts())

    values = [client.map_reduce(leaf, one_at_a_time(100), gf.add, seed=1, checkpoint=path) for _ in range(2)]
    assert path.stat().st_size < 60 * 8 << 14
    assert np.array_equal(values, [client.map_reduce(leaf, range(100), gf.add, seed=1)] * 2)


@pytest.mark.parametrize("snapshots", [False, True])
def test_grains_come_back_with_their_state(client, path, monkeypatch, snapshots):
    monkeypatch.setattr(replay.ReplayLog, "wants_snapshot", lambda _: snapshots)

    def run(rounds, looks=()):
        with client.job(Tally, range(6), checkpoint=path) as job:
            restored = []
            for step in range(rounds):
                done = job.run(step)
                assert done.results == [[item, *range(step + 1)] for item in range(6)]
                restored.append(done.restored)
                if step in looks:
                    assert [grain.seen for grain in job.grains()] == done.results
            return restored

    assert run(4, [1]) == [0] * 4
    assert run(6, [0, 1, 2]) == [6] * 4 + [0] * 2
    assert run(7, [3, 6]) == [6] * 6 + [0]


def test_rounds_after_a_failed_one_are_not_kept(client, path, caplog):
    class Fragile(Tally):
        def input(self, step):
            self.seen.append(1 // step)

    def run():
        with client.job(Fragile, range(2), errors="return", checkpoint=path) as job:
            return [job.run(step).restored for step in (1, 0, 1)]

    assert (run(), run()) == ([0, 0, 0], [2, 0, 0])
    assert "no longer checkpointed, since round 1 failed" in caplog.text


def scaled(factor):
    return lambda item: item * factor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, **o: c.map(scaled(3), [1, 2], **o), "another function. What differs: 'factor', which the function"),
        (lambda c, **o: c.map(lambda item: item, [1, 2], **o), "the code of the function.*mended=True"),
        (lambda c, **o: c.map(scaled(2), [1, 2], setup=print, **o), "the code of setup"),
        (lambda c, **o: c.map(scaled(2), [1, 3], mended=True, **o), r"other items: as many \(2\), but not the same"),
        (lambda c, **o: c.map(scaled(2), [1, 2, 3], **o), "it had 2, and this call has 3"),
        (lambda c, **o: c.map(scaled(2), [1, 2], seed=2, **o), "another seed"),
        (lambda c, **o: c.map_reduce(scaled(2), [1, 2], gf.add, **o), "is of a map, and this is a reduction"),
    ],
)
def test_another_job_s_journal_is_refused_and_left_alone(client, path, call, message):
    client.map(scaled(2), [1, 2], seed=1, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(gf.CheckpointError, match=message):
        call(client, checkpoint=path)
    assert path.read_bytes() == before


def test_other_items_of_an_iterator_and_other_arguments_are_refused(client, path, tmp_path):
    client.map(abs, iter([1, 2, 3]), checkpoint=path)
    for items, message in ([1, 5, 3], "the first 3 are not all the same"), ([1], "it had 3 or more, and these are 1"):
        with pytest.raises(gf.CheckpointError, match=message):
            client.map(abs, iter(items), checkpoint=path)
    run_rounds(client, pow, range(3), checkpoint=tmp_path / "rounds")
    with client.job(pow, range(3), checkpoint=tmp_path / "rounds") as job:
        assert job.run(1).restored == 3
        with pytest.raises(gf.CheckpointError, match="round 1 with other arguments"):
            job.run(3)


def test_a_mended_function_keeps_the_earlier_results(client, path):
    client.map(lambda item: 6 // item, range(4), errors="return", checkpoint=path)
    assert client.map(lambda item: -1, range(4), checkpoint=path, mended=True) == [-1, 6, 3, 2]
    assert client.map(lambda item: -1, range(4), checkpoint=path) == [-1, 6, 3, 2]


def test_a_journal_in_use_is_refused(client, path):
    with client.job(abs, [1], checkpoint=path), pytest.raises(gf.CheckpointError, match="in use"):
        client.map(abs, [1], checkpoint=path)


def sql(statement):
    def run(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)

    return run


def cut_to(size):
    return lambda path: path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_to(-1), "cut short"),
        (cut_to(-4096), "cut short"),
        (cut_to(5000), "cut short"),
        (cut_to(50), "cut short|not a grainflow journal"),
        (cut_to(1), "not a grainflow journal"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"xxxx", b"xxyx", 1)), "damaged"),
        (sql("PRAGMA user_version = 3"), "format 3, and this grainflow reads up to 2"),
        (sql("PRAGMA application_id = 0"), "not a grainflow journal"),
        (lambda path: path.write_text("my thesis\n" * 100), "not a grainflow journal"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(client, path, spoil, message):
    client.map(scaled("x"), [5000] * 4, checkpoint=path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(gf.CheckpointError, match=message):
        client.map(scaled("x"), [5000] * 4, checkpoint=path)
    assert path.read_bytes() == before


def test_bad_paths_are_named(client, tmp_path):
    for path, message in (tmp_path, "is not a file"), (tmp_path / "no" / "file", "folder that does not exist"):
        with pytest.raises(gf.CheckpointError, match=message):
            client.map(abs, [1], checkpoint=path)
    with pytest.raises(TypeError, match="checkpoint must be a path"):
        client.map(abs, [1], checkpoint=True)
