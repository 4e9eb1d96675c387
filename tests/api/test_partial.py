"""Whatever ends a call early, what had arrived can be read."""

import asyncio
import pickle
import signal

import pytest

import grainflow as gf
from clusters import eventually
from logbook import Logbook
from scripts import start_script


@pytest.fixture(scope="module")
def alone():
    """One worker runs grains in order, so what had finished is known."""
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client


def fails_at_990(item):
    if item == 990:
        raise ValueError(item)
    return item * 2


def test_a_map_gives_what_had_finished(alone):
    with pytest.raises(ValueError) as caught:
        alone.map(fails_at_990, range(1000))
    assert gf.partial(caught.value) == {item: item * 2 for item in range(990)}
    assert gf.partial(pickle.loads(pickle.dumps(caught.value))) == {}


def test_it_is_found_through_the_error_that_wraps_it(alone):
    with pytest.raises(RuntimeError) as caught:
        try:
            with alone.job(fails_at_990, range(1000)) as job:
                job.run()
        except ValueError as error:
            raise RuntimeError from error
    assert len(gf.partial(caught.value)) == 990


def test_an_iterator_that_raises_keeps_the_results_before_it(client):
    with pytest.raises(ZeroDivisionError) as caught:
        client.map(abs, (10 // (5 - item) for item in range(9)))
    assert gf.partial(caught.value) == dict(enumerate([2, 2, 3, 5, 10]))


@pytest.mark.parametrize("reproducible", [True, False])
def test_a_reduction_gives_its_values_by_range(alone, reproducible):
    with pytest.raises(ValueError) as caught:
        alone.map_reduce(fails_at_990, range(1000), gf.add, reproducible=reproducible)
    values = gf.partial(caught.value)
    covered = {key: [*key] if reproducible else [index for part in key for index in part] for key in values}
    assert sorted(index for indices in covered.values() for index in indices) == list(range(990))
    assert values == {key: 2 * sum(indices) for key, indices in covered.items()}


def test_a_stream_gives_what_it_had_not_yielded(client, tmp_path):
    book = Logbook(tmp_path)

    def first_fails_last(item):
        if item:
            return book.note(item) or item
        eventually(lambda: len(book.entries()) == 5)
        book.hold(item)
        raise ValueError

    stream = client.imap(first_fails_last, range(6))
    eventually(lambda: [job.done for job in client.jobs()] == [5])
    book.release()
    with pytest.raises(ValueError) as caught:
        next(stream)
    assert gf.partial(caught.value) == {item: item for item in range(1, 6)}


def test_a_cancelled_round_and_a_timeout_give_what_had_arrived(alone, tmp_path):
    book = Logbook(tmp_path)
    with alone.job(book.square, range(20)) as job:
        handle = job.start()
        eventually(lambda: handle.done_count == 9)
        with pytest.raises(TimeoutError) as late:
            handle.result(0)
        handle.cancel()
        with pytest.raises(gf.Cancelled) as cancelled:
            handle.result()
        book.release()
    assert gf.partial(late.value) == gf.partial(cancelled.value) == {item: item * item for item in range(9)}


def test_a_cancelled_task_gives_what_had_arrived(alone, tmp_path):
    book = Logbook(tmp_path)

    async def main():
        async with gf.AsyncClient(alone.cluster) as client:
            task = asyncio.create_task(client.map(book.square, range(20)))
            await asyncio.to_thread(eventually, lambda: [job.done for job in alone.jobs()] == [9])
            await client.jobs()  # its answer comes after those results
            task.cancel()
            with pytest.raises(asyncio.CancelledError) as caught:
                await task
            return gf.partial(caught.value)

    assert asyncio.run(main()) == {item: item * item for item in range(9)}
    book.release()


def test_ctrl_c_keeps_the_results(tmp_path):
    source = """
        import threading, time, grainflow as gf

        def say_when_stuck():
            while [job.done for job in client.jobs()] != [990]:
                time.sleep(0.01)
            print("stuck")

        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            threading.Thread(target=say_when_stuck).start()
            try:
                client.map(lambda item: time.sleep(3600) if item == 990 else -item, range(1000))
            except KeyboardInterrupt as error:
                print(gf.partial(error) == {item: -item for item in range(990)})
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "True\n"


def test_another_error_has_none():
    assert gf.partial(KeyError()) == {}
    with pytest.raises(TypeError, match="takes the exception"):
        gf.partial(print)
