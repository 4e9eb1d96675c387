"""Cancelling a job from outside its owner."""

import asyncio
import itertools
import time

import pytest
from click.testing import CliRunner

import grainflow as gf
from clusters import eventually, in_background
from grainflow.cli.main import main

NAPS = [0.01] * 100_000


@pytest.fixture(scope="module")
def other(client):
    with gf.Client(client.address) as other:
        yield other


def cancel(client, job):
    return CliRunner().invoke(main, ["cancel", job, client.address])


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.map(time.sleep, NAPS, name="long"),
        lambda client: client.map_reduce(time.sleep, NAPS, lambda left, right: None, name="long"),
        lambda client: list(client.imap(time.sleep, itertools.repeat(0.01), name="long")),
        lambda client: client.job(time.sleep, NAPS, name="long").run(),
    ],
    ids=["map", "reduce", "stream", "round"],
)
def test_the_owner_s_call_raises_and_the_workers_are_freed(client, other, call):
    answer = in_background(call, client)
    (job,) = eventually(lambda: [job for job in other.jobs() if job.done])
    assert cancel(client, job.id[:8].upper()).output == f"Cancelled long ({job.id})\n"
    with pytest.raises(gf.Cancelled, match="grainflow cancel"):
        answer.result(60)
    ended = other.jobs(ended=True)[0]
    assert (ended.id, ended.state, ended.note) == (job.id, "cancelled", "on request") and ended.done >= job.done
    eventually(lambda: all(worker.state == "idle" for worker in other.workers()))
    assert client.map(abs, [-1]) == [1]


def test_queued_and_later_rounds_raise_too_and_other_jobs_go_on(client, other):
    with client.job(time.sleep, NAPS, name="doomed") as job, client.job(abs, [-1], name="spared") as spared:
        spared.run()
        handles = [job.start(), job.start()]
        eventually(lambda: len(other.jobs()) == 2)
        assert other.cancel("doomed").state == "cancelled"
        for call in (handles[0].result, handles[1].result, job.run):
            with pytest.raises(gf.Cancelled, match="doomed"):
                call()
        assert spared.run().results == [1]


def test_a_job_between_rounds_raises_at_its_next(client, other):
    with client.job(abs, [1]) as job:
        job.run()
        other.cancel(job.id)
        with pytest.raises(gf.Cancelled):
            job.run()


def test_a_job_that_is_not_one_is_explained(client):
    with client.job(abs, [1], name="twin") as first, client.job(abs, [1], name="twin") as second:
        first.run(), second.run()
        for wanted, text in (("twin", "2 jobs match"), ("twi", "no job has"), ("", "no job has")):
            result = cancel(client, wanted)
            assert result.exit_code == 1 and all(part in result.output for part in (text, first.id, second.id))
        assert len(client.jobs()) == 2
    assert client.jobs() == []  # the command has a link of its own, which could overtake the closing
    assert "already ended (done)" in cancel(client, first.id).output
    with pytest.raises(TypeError, match="its id, its name or a record"):
        client.cancel(7)


def test_the_async_client_cancels_and_is_cancelled(client):
    async def scene():
        async with gf.AsyncClient(client.address) as owner:
            task = asyncio.create_task(owner.map(time.sleep, NAPS))
            while not (jobs := await owner.jobs()):
                pass
            await owner.cancel(jobs[0])
            with pytest.raises(gf.Cancelled):
                await task
            return (await owner.jobs(ended=True))[0].state

    assert asyncio.run(scene()) == "cancelled"
