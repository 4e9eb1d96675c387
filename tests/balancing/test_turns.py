"""Jobs that share a worker, in virtual time: few turns and few batches, yet fair and quick to start."""

import itertools

import pytest

from grainflow_gpuworker.run.fair_share import FairShare
from grainflow_protocol.wire.messages import Requirements
from simulator import Work, cases, scripts


@pytest.fixture
def slices(monkeypatch):
    """The job and the time of each slice, as it begins."""
    begun = []

    def begin(fair_share, batch, now_s, begin=FairShare.begin):
        begun.append((batch.job.spec.name, now_s))
        return begin(fair_share, batch, now_s)

    monkeypatch.setattr(FairShare, "begin", begin)
    return begun


def add_job(world, work, delay_s=0.0, **options):
    def script(client):
        yield delay_s
        yield from scripts.run_once(client, work, **options)

    world.add_client(script)


def test_long_jobs_seldom_change_turns_and_keep_their_batches_long(slices):
    world = cases.cluster([0.002])
    for number in range(5):
        add_job(world, Work(500, name=f"job {number}"))
    world.run()
    turns = len(list(itertools.groupby(name for name, _ in slices)))
    assert turns < 5 * 1.0 / 0.04
    assert world.broker.scheduler.dispatcher.batch_count < 5 * 1.0 / 0.07


@pytest.mark.parametrize("delay_s", [1.0, 1.03, 1.06])
def test_a_new_job_does_not_wait_for_long_turns(delay_s, slices):
    world = cases.cluster([0.002])
    for number in range(2):
        add_job(world, Work(500, name=f"job {number}"))
    add_job(world, Work(4, name="small"), delay_s)
    world.run()
    began_s = [now_s - 0.2 - delay_s for name, now_s in slices if name == "small"]  # scripts start at 0.2 s
    assert began_s[0] < 0.05 and began_s[-1] < 0.08


@pytest.mark.parametrize("cost", [1, 10])
def test_long_turns_keep_to_the_weights(cost):
    world, heavy, light = cases.cluster([0.002]), Work(1500 // cost, lambda _: cost, "heavy"), Work(1000, name="light")
    add_job(world, heavy, requirements=Requirements(weight=3))
    add_job(world, light)
    seen = []
    world.at(3.2, lambda: seen.append(heavy.runs.total() * cost / (heavy.runs.total() * cost + light.runs.total())))
    world.run()
    assert seen == [pytest.approx(0.75, abs=0.02)]
