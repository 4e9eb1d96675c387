"""Which workers a job uses when only some hold its model, in the simulator."""

import pytest

from grainflow_protocol.wire import messages as m
from simulator.work import Work
from simulator.world import World

LOAD_S, GRAIN_S = 5.0, 0.01


def run(grains, calls=1, rounds=False, **spec):
    """`w1` is warm, and `w0` must load the model with its first grain. Returns seconds and `w0`'s grains by call."""
    world, work, outcomes = World(), Work(grains), []
    cold, warm = world.add_host(GRAIN_S), world.add_host(GRAIN_S)
    cold.cold_waves = [LOAD_S]

    def script(client):
        warm.worker.dialer.send(m.Kept([m.KeptValue("model", "model()", LOAD_S, None, ())]))
        warm.worker.dialer.flush()
        yield 0.1
        job = client.prepare(work, rounds=True, **spec) if rounds else None
        for _ in range(calls):
            began_s, before = world.now_s, world.grains_run(cold)
            yield (call := client.start(job, 0) if job else client.start(client.prepare(work, **spec)))
            call.check()
            outcomes.append((world.now_s - began_s, world.grains_run(cold) - before))

    world.add_client(script)
    world.run()
    return outcomes


@pytest.mark.parametrize("grains", [1, 2, 100])
def test_a_short_job_does_not_wait_for_a_cold_worker(grains):
    ((seconds, on_cold),) = run(grains, keeps=("model",))
    assert on_cold == 0 and seconds < 1.1 * grains * GRAIN_S + 0.01


def test_a_job_that_names_no_model_uses_both():
    assert run(100, keeps=("other",))[0][1] > 0


def test_a_long_job_is_worth_the_loading():
    ((seconds, _),) = run(4000, keeps=("model",))
    assert seconds < 1.15 * (4000 * GRAIN_S + LOAD_S) / 2


@pytest.mark.parametrize("rounds", [False, True], ids=["calls", "rounds"])
def test_many_short_jobs_warm_the_other_worker_in_the_end(rounds):
    outcomes = run(100, 14, rounds, keeps=("model",))
    assert not any(on_cold for _, on_cold in outcomes[:3]) and outcomes[-1][1] >= 40
