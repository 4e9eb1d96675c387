"""Where and when the broker starts gangs, in virtual time."""

import functools

import pytest

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Requirements, State, WaitReason
from simulator import Work, World, invariants, scripts


def cluster(*hosts, grain_s=0.01):
    world = World()
    for details in hosts:
        world.add_host(**{"grain_s": grain_s} | details)
    return world


def after(world, delay_s, script, **options):
    """Adds a user. The list that this returns gets what the script returned, and when."""
    ends = []

    def user(client):
        yield float(delay_s)
        ends.extend([(yield from script(client, **options)), world.now_s])

    world.add_client(user)
    return ends


def gang(world, size, seconds=0.01, *, at_s=0, **options):
    work = Work(size, lambda rank: seconds / 2 / 0.01, "gang", steps=1)
    return after(world, at_s, scripts.run_gang, work=work, **options)


def job(world, grains, each_s, *, at_s=0, **options):
    return after(world, at_s, scripts.run_once, work=Work(grains, lambda index: each_s / 0.01), **options)


def finish(world):
    world.run(3600)
    world.run_to_rest()
    invariants.check_nothing_is_left(world)


@pytest.mark.parametrize(("size", "sites"), [(2, "bb"), (3, "aaa"), (4, "aaac"), (5, "aaabb"), (6, "aaabbc")])
def test_neighbours_share_a_host_and_as_few_hosts_are_used_as_will_do(size, sites):
    world = cluster(*({"site": site} for site in "abcaba"))
    ends = gang(world, size)
    finish(world)
    assert "".join(world.hosts[int(name[1:])].site for name in ends[0][0]) == sites


def test_a_card_gets_one_rank_unless_they_may_share_and_then_as_few_as_can_be():
    world = cluster(*({"uuid": card, "kind": "cuda"} for card in "xxxyy"))
    alone, refused = gang(world, 2), gang(world, 3, at_s=1)
    shared = gang(world, 4, at_s=2, oversubscribe=True)
    finish(world)
    assert (alone[0][0], refused[0], shared[0][0]) == (["w0", "w3"], None, ["w0", "w1", "w3", "w4"])


@pytest.mark.parametrize(("size", "names"), [(2, ["w1", "w3"]), (3, ["w0", "w2", "w4"])])
def test_ranks_are_all_gpus_or_else_all_cpus(size, names):
    world = cluster(*({"kind": kind} for kind in ["cpu", "cuda", "cpu", "cuda", "cpu"]))
    ends = gang(world, size)
    finish(world)
    assert ends[0][0] == names


def test_weights_are_equal_until_a_job_has_timed_the_workers_and_gangs_leave_them_alone():
    world = cluster({"grain_s": 0.04}, {"grain_s": 0.01}, {"grain_s": 0.02})
    unknown = gang(world, 3)
    job(world, 200, 0.01, at_s=1)
    known, again, fastest = gang(world, 3, 1, at_s=5), gang(world, 3, at_s=15), gang(world, 2, at_s=20)
    finish(world)
    assert unknown[0][1] == [1, 1, 1]
    assert known[0][1] == again[0][1] == pytest.approx([0.25, 1, 0.5], rel=0.02)
    assert fastest[0][0] == ["w1", "w2"]


def test_gangs_that_fit_run_side_by_side_and_those_that_do_not_take_turns():
    world = cluster({}, {}, {}, {})
    ends = [gang(world, 2, 1), gang(world, 2, 1), gang(world, 3, 1, at_s=0.1), gang(world, 3, 1, at_s=0.2)]
    finish(world)
    assert [round(end[1]) for end in ends] == [1, 1, 2, 3]


def test_small_gangs_pass_a_large_one_only_while_it_would_wait_anyway():
    def again_and_again(client):
        for _ in range(12):
            yield from scripts.run_gang(client, Work(2, lambda rank: 15, "gang", steps=1))

    world = cluster({}, {}, {}, {})
    gang(world, 2, 1)
    large, passing = gang(world, 4, at_s=0.1), gang(world, 2, at_s=0.2)
    for at_s in (0.3, 0.4):
        after(world, at_s, again_and_again)
    finish(world)
    assert passing[1] < 0.5 and large[1] < 1.7


def test_a_gang_that_is_too_large_holds_nobody_up_and_starts_when_the_cluster_has_grown():
    def patient(client):
        call = client.gang(Work(3, name="gang"))
        yield 1.0
        assert (call.ledger.waiting[0], call.ledger.wait_reason) == (reason, WaitReason.WORKERS)
        yield call
        return call.outcome()

    reason = "the cluster has 2 of the 3 devices that its gang needs"
    world = cluster({}, {})
    large, small, plain = after(world, 0, patient), gang(world, 2, at_s=1), job(world, 100, 0.01, at_s=2)
    world.at(4, world.add_host, 0.01)
    finish(world)
    assert small[1] < 2 and plain[1] < 3 and 4 < large[1] < 5 and len(large[0]) == 3


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(limits, "TURN_S", 0.5)
    monkeypatch.setattr(limits, "IDLE_TURN_S", 0.05)


@pytest.mark.parametrize("requirements", [None, Requirements(exclusive=True), Requirements(memory=1)])
def test_a_stream_of_gangs_and_a_long_job_share_the_cluster(requirements, short_turns):
    def gangs(client):
        for _ in range(10):
            yield from scripts.run_gang(client, Work(2, lambda rank: 10, "gang", steps=1))
            ended_s.append(world.now_s)

    world, ended_s = cluster({}, {}), []
    plain = job(world, 200, 0.015, requirements=requirements)
    for at_s in (0.1, 0.2):
        after(world, at_s, gangs)
    finish(world)
    assert ended_s[0] < (1.2 if requirements and requirements.exclusive else 0.6)
    assert plain[1] < 2.3 * 1.5 < ended_s[-1]


def test_other_jobs_go_on_while_a_gang_waits_for_a_very_long_grain(short_turns):
    world = cluster({}, {}, {})
    job(world, 1, 10)
    waiting, plain = gang(world, 3, at_s=0.1), job(world, 50, 0.02, at_s=0.2)
    finish(world)
    assert plain[1] < 1.5 and 10 < waiting[1] < 10.5


def test_a_gang_is_not_starved_by_long_grains_that_never_end_together(short_turns):
    world = cluster({"grain_s": 0.01}, {"grain_s": 0.0137}, {"grain_s": 0.0171})
    plain, waiting = job(world, 45, 2), gang(world, 3, at_s=0.1)
    finish(world)
    assert waiting[1] < 20 < plain[1]


def test_gangs_that_declare_memory_wait_for_it_without_deadlock_and_keep_no_other_gang_waiting():
    world = cluster({}, {}, {})
    holder = job(world, 30, 0.1, requirements=Requirements(memory=1, labels={"name": "w0"}))
    needy = [gang(world, 3, at_s=at_s, requirements=Requirements(memory=1)) for at_s in (0.1, 0.2)]
    modest = gang(world, 3, at_s=0.3)
    finish(world)
    assert modest[1] < 1 and all(holder[1] < ends[1] < holder[1] + 1 and ends[0] for ends in needy)


def test_a_stuck_rank_is_stopped_even_beside_another_job_s_state():
    def inner(client):
        stuck = world.hosts[0].worker
        yield from scripts.run_gang(client, Work(2, name="gang", hangs={0}, raises={1}))
        yield 5.0
        assert world.hosts[0].worker is not stuck

    world = cluster({}, {})
    world.add_client(functools.partial(scripts.keep_open, inner=inner, state=State.CARRIED))
    finish(world)
