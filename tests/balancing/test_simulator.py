"""The scheduler, links and ledger in virtual time. A failure's id names its seed."""

import pytest

from grainflow_protocol.wire.messages import State
from simulator import Work, cases, cold_starts, scripts
from simulator.draws import run_with_faults

PACES = [0.002, 0.003, 0.004, 0.005, 0.006, 0.007]


# In 2674 a gang loses a rank whose result has arrived. In 7441 a vectorized group holds a failed grain.
@pytest.mark.parametrize("seed", [*range(5), 2674, 7441])
def test_every_answer_is_right_despite_faults(seed):
    assert all(client.is_done for client in run_with_faults(seed).clients)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 300))
def test_more_seeds(seed):
    assert all(client.is_done for client in run_with_faults(seed).clients)


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_without_faults_no_grain_runs_twice(seed):
    world = run_with_faults(seed, faults=False)
    assert max(count for work in world.works.values() for count in work.runs.values()) == 1


def test_one_seed_gives_one_history():
    first, second = (run_with_faults(3) for _ in range(2))
    assert (first.now_s, first.sent_crc) == (second.now_s, second.sent_crc)
    assert [work.runs for work in first.works.values()] == [work.runs for work in second.works.values()]


@pytest.mark.parametrize("seed", range(15))
def test_no_worker_idles_while_it_could_help(seed):
    """A schedule that leaves nobody idle ends within one grain of the ideal, give or take its messages."""
    draw = cases.random.Random(seed)
    paces = [draw.uniform(0.001, 0.01) for _ in range(draw.randint(2, 8))]
    costs = [draw.choice([1, 1, 1, 5]) for _ in range(draw.randint(50, 400))]
    world, work = cases.cluster(paces, seed), Work(len(costs), costs.__getitem__)
    for outcome in cases.play(world, work, 3):
        assert outcome.seconds < 1.02 * cases.ideal_s(world, work) + max(costs) * max(paces) + 0.002


def test_unequal_workers_finish_together_and_few_grains_move():
    outcomes = cases.play(cases.cluster(PACES), Work(1000), 4)
    assert max(outcome.ratio for outcome in outcomes) < 1.015
    assert max(outcome.moved for outcome in outcomes) <= 20


def test_one_off_costs_do_not_poison_the_estimates():
    work = Work(600, setup_s=0.5, init_s=0.01, first_grain_s=1.0)
    outcomes = cases.play(cases.cluster(PACES), work, 4, state=State.CARRIED)
    assert outcomes[-1].ratio < 1.03
    assert work.inits == work.count


def test_dear_grains_are_told_from_slow_workers():
    work = Work(1000, lambda index: 100 if index < 100 else 1)
    outcomes = cases.play(cases.cluster([pace / 20 for pace in PACES]), work, 4)
    assert outcomes[0].ratio < 1.15
    assert max(outcome.ratio for outcome in outcomes[2:]) < 1.04


def test_a_very_slow_worker_is_left_out_and_taken_back_once_it_recovers():
    world = cases.cluster([0.002, 0.002, 0.5])

    def recover(number):
        if number == 6:
            world.hosts[2].grain_s = 0.002

    counts = [outcome.counts.get("w2", 0) for outcome in cases.play(world, Work(100), 18, recover)]
    assert counts[1:6] == [1, 1, 1, 0, 0]
    assert counts[-1] > 30


def test_a_worker_that_joins_gets_work_in_that_round():
    world = cases.cluster([0.005])
    world.at(0.5, world.add_host, 0.005)
    (outcome,) = cases.play(world, Work(400), 1)
    assert outcome.counts["w1"] > 150


def test_a_slow_link_is_kept_full():
    outcomes = cases.play(cases.cluster(PACES[:2], latency_s=0.05), Work(3000), 2)
    assert outcomes[1].seconds < outcomes[1].seconds / outcomes[1].ratio + 3 * 0.05


def test_a_move_that_does_not_pay_is_not_made():
    world = cases.cluster([0.001, 0.001])

    def slow_down(number):
        world.hosts[1].grain_s = 0.0015 if number else 0.001

    outcomes = cases.play(world, Work(100, init_s=0.5), 4, slow_down, state=State.REBUILT)
    assert [outcome.moved for outcome in outcomes] == [0] * 4


def test_a_later_job_starts_from_what_was_learned():
    world = cases.cluster([0.01, 2.0])
    works = [*(Work(50) for _ in range(5)), Work(50, name="another")]
    seconds = []

    def script(client):
        for work in works:
            began_s = world.now_s
            yield from scripts.run_once(client, work)
            seconds.append(world.now_s - began_s)

    world.add_client(script)
    world.run()
    assert [taken_s < 1 for taken_s in seconds] == [False] * 4 + [True, False]  # it may only have been cold


def check_cold_start(kind, lanes, waves, grain_s, grains):
    shares = cold_starts.shares_once_warm(kind, lanes, waves, grain_s, grains, calls=4)
    assert len(shares) > 1 and min(shares[1:]) >= 0.4, shares


@pytest.mark.parametrize("kind", cold_starts.KINDS)
@pytest.mark.parametrize(("lanes", "waves"), [(1, [10, 1, 2]), (4, [1]), (4, [2, 10, 2])])
def test_a_cold_worker_has_its_share_from_the_second_call_after_it_is_warm(kind, lanes, waves):
    check_cold_start(kind, lanes, waves, 0.002, 60)


@pytest.mark.slow
@pytest.mark.parametrize("kind", cold_starts.KINDS)
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("grain_s", "grains"), [(0.001, 100), (0.005, 100), (0.05, 40)])
def test_more_cold_starts(kind, lanes, grain_s, grains):
    for waves in [], [1], [10], [2, 2], [1, 1, 1], [10, 3, 10]:
        check_cold_start(kind, lanes, waves, grain_s, grains)


@pytest.mark.parametrize("kind", ["map", "imap", "executor"])
def test_every_kind_of_call_retests_a_worker_that_stayed_slow_for_longer(kind):
    shares = cold_starts.shares_once_warm(kind, 1, [0.2] * 5, 0.005, 20, calls=250 if kind == "executor" else 50)
    assert min(shares[-5:]) >= 0.4
