"""`AsyncClient`."""

import asyncio
import itertools
import time

import pytest
import uvloop

import grainflow as gf
from clusters import eventually


def square(x):
    return x * x


@pytest.fixture
def run(client):
    """Runs `scenario(async_client)` against the shared workers."""

    def run(scenario, runner=asyncio.run):
        async def main():
            async with gf.AsyncClient(client.cluster) as connected:
                return await scenario(connected)

        return runner(main())

    return run


def test_it_has_every_method_of_the_blocking_client():
    for blocking, awaited in (gf.Client, gf.AsyncClient), (gf.Job, gf.AsyncJob), (gf.RoundHandle, gf.AsyncRoundHandle):
        assert {name for name in dir(blocking) if not name.startswith("_")} <= set(dir(awaited))


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_the_calls_give_the_same_results(run, runner):
    async def scenario(client):
        squares = [x * x for x in range(3000)]
        assert await client.map(square, range(3000)) == await client.map(square, iter(range(3000))) == squares
        assert [result async for result in client.imap(square, iter(range(3000)))] == squares
        assert sorted([pair async for pair in await client.as_completed(square, range(3000))]) == list(
            enumerate(squares)
        )
        assert await client.map_reduce(square, range(3000), gf.add, 1) == 1 + sum(squares)
        assert await client.map(square, []) == [result async for result in client.imap(square, [])] == []
        assert len(await client.workers()) == len(await client.wait_for_workers(2)) == 2
        with pytest.raises(gf.NoWorkers):
            await client.wait_for_workers(3, timeout=0)
        with pytest.raises(ZeroDivisionError, match="grain 0 "):
            await client.map(lambda x: 1 / x, range(5))
        with pytest.raises(ZeroDivisionError):
            await anext(client.imap(lambda x: 1 / x, range(5)))

    run(scenario, runner)


def test_rounds(run):
    class Total(gf.Grain):
        total = 0

        def input(self, amount):
            self.total += amount * self.item

        def result(self):
            return self.total

    async def scenario(client):
        async with client.job(Total, [1, 2]) as job:
            assert (await job.run(1)).results == [1, 2]
            handle = job.start(10)
            assert sorted([pair async for pair in handle.as_completed()]) == [(0, 11), (1, 22)]
            assert (await handle.result()).number == 1 and handle.done_count == 2
            assert [grain.total for grain in await job.grains()] == [11, 22]
        job = await client.job(square, range(4), gf.add)
        assert (await (await job.start()).result()).value == 14
        await job.close()
        assert await client.jobs() == []

    run(scenario)


def test_calls_overlap_and_the_loop_stays_free(run, tmp_path):
    async def scenario(client):
        waiting = asyncio.create_task(client.map(lambda path: eventually(path.exists), [tmp_path / "go"]))
        results = await asyncio.gather(*(client.map(square, range(count)) for count in range(40)))
        assert results == [[x * x for x in range(count)] for count in range(40)]
        assert not waiting.done()
        (tmp_path / "go").touch()
        assert await waiting == [True]

    run(scenario)


def test_cancelling_a_task_or_leaving_a_stream_cancels_the_job(run, client):
    async def scenario(connected):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connected.map(time.sleep, [0.01] * 100_000), 0.05)
        async for result in connected.imap(square, itertools.count()):
            if result > 100:
                break
        stream = connected.as_completed(square, itertools.count())
        await anext(stream)
        await stream.aclose()
        assert await asyncio.to_thread(eventually, lambda: not client.jobs())

    run(scenario)


def test_a_stream_keeps_the_items_as_they_were_at_the_call(run):
    async def scenario(client):
        items = [1, 2]
        stream = client.imap(square, items)
        items.clear()
        assert [result async for result in stream] == [1, 4]

    run(scenario)


def test_async_items_are_refused_with_the_remedy(run):
    async def items():
        yield 1

    with pytest.raises(TypeError, match="async for item in items"):
        run(lambda client: client.map(square, items()))


def test_it_connects_on_first_use_and_serves_one_loop_after_another(client):
    connected = gf.AsyncClient(client.cluster)
    assert asyncio.run(connected.map(square, [2])) == asyncio.run(connected.map(square, [-2])) == [4]
    with pytest.raises(gf.PickleError, match="a grain cannot use it"):
        asyncio.run(connected.map(lambda _: connected, [0]))
    asyncio.run(connected.close())
    with pytest.raises(gf.GrainflowError, match="closed"):
        asyncio.run(connected.map(square, [2]))


def test_closing_the_client_ends_the_calls_that_wait(run):
    async def scenario(client):
        waiting = asyncio.create_task(client.map(time.sleep, [0.01] * 100_000))
        while not await client.jobs():
            pass
        await client.close()
        with pytest.raises(gf.Cancelled, match="closed"):
            await waiting

    run(scenario)
