"""The balancer's promises, on the real scheduler in virtual time."""

import pytest

from grainflow_protocol.wire.messages import State
from simulator import Work, cases, scripts
from simulator.work import Run, Tally

PACES = [0.002, 0.003, 0.004, 0.005, 0.006, 0.007]


def test_a_worker_that_is_slow_for_one_function_is_not_held_slow_for_another():
    world = cases.cluster([0.01, 0.01])
    paces = {"blur": [0.01, 2.0], "solve": [2.0, 0.01]}
    counts = []

    def script(client):
        for name in [*paces] * 5:
            for host, grain_s in zip(world.hosts, paces[name], strict=True):
                host.grain_s = grain_s
            work = Work(50, name=name)
            yield (call := client.start(client.prepare(work)))
            scripts.check_call(work, call)
            counts.append(call.round.counts)

    world.add_client(script)
    world.run()
    assert counts[-2:] == [{"w0": 50}, {"w1": 50}]


@pytest.mark.parametrize(("before_s", "after_s"), [(0.002, 0.01), (0.01, 0.002)], ids=["slows", "recovers"])
def test_a_change_of_speed_is_followed_within_its_round(before_s, after_s):
    world, change_after_s = cases.cluster([before_s, *PACES[1:]]), 0.3

    def change(number):
        if number == 3:
            world.after(change_after_s, setattr, world.hosts[0], "grain_s", after_s)

    *_, during, following = cases.play(world, Work(1000), 5, change)
    early, late = (sum(1 / pace for pace in (first, *PACES[1:])) for first in (before_s, after_s))
    assert during.seconds < 1.1 * (change_after_s + (1000 - change_after_s * early) / late)
    assert following.ratio < 1.03


@pytest.mark.parametrize(("state_bytes", "moves"), [(0, True), (4 << 20, False)])
def test_the_bytes_of_a_grain_s_state_count_against_moving_it(state_bytes, moves, monkeypatch):
    monkeypatch.setattr(Tally, "start", lambda grain, _, start=Tally.start: start(grain, state_bytes))
    world = cases.cluster([0.001, 0.001])

    def slow_down(number):
        world.hosts[1].grain_s = 0.002 if number else 0.001

    outcomes = cases.play(world, Work(40), 4, slow_down, state=State.CARRIED)
    assert any(outcome.moved for outcome in outcomes) == moves


@pytest.mark.parametrize(("reproducible", "most"), [(True, 8), (False, 1)])
def test_few_large_values_cross_the_wire(reproducible, most, monkeypatch):
    world, work, sent = cases.cluster(PACES), Work(1000, value_bytes=32 << 20), []
    monkeypatch.setattr(Run, "__deepcopy__", lambda run, memo: Run(**vars(run)), raising=False)
    monkeypatch.setattr(Run, "__getstate__", lambda run: sent.append(run) or vars(run), raising=False)
    world.add_client(lambda client: scripts.run_once(client, work, reduces=True, reproducible=reproducible))
    world.run()
    assert len(PACES) <= len(sent) <= most * len(PACES)


@pytest.mark.parametrize(("grain_s", "slowdown"), [(0.002, 10), (0.02, 10), (0.002, 1)])
def test_shares_follow_the_links_when_results_are_large(grain_s, slowdown):
    world, work = cases.cluster([grain_s] * 4, bytes_per_s=25e6), Work(200, padding=1 << 18)
    world.hosts[1].worker.dialer.bytes_per_s /= slowdown
    speed = sum(1 / max(grain_s, work.padding / host.worker.dialer.bytes_per_s) for host in world.hosts)
    outcomes = cases.play(world, work, 3)
    assert max(outcome.seconds for outcome in outcomes) < 1.1 * work.count / speed
    assert max(outcome.moved for outcome in outcomes) <= 10


def test_a_worker_whose_link_has_recovered_gets_its_share_back():
    world = cases.cluster([0.002] * 2)

    def recover(number):
        world.hosts[1].worker.dialer.bytes_per_s = 1e9 if number > 1 else 1e6

    counts = [outcome.counts.get("w1", 0) for outcome in cases.play(world, Work(40, padding=1 << 18), 5, recover)]
    assert counts[1] <= 1 and counts[-1] >= 18


def test_a_worker_whose_one_grain_would_only_just_fit_gets_none():
    outcomes = cases.play(cases.cluster([0.002, 0.002, 0.95]), Work(1000), 12)
    assert [outcome.counts.get("w2", 0) for outcome in outcomes[8:]] == [0] * 4
