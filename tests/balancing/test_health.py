"""Broken, flaky and slow workers in virtual time. A failure's id names its seed."""

import pytest

from grainflow_protocol.errors import WorkerLost
from simulator import Work, scripts
from simulator.cold_starts import Executor
from simulator.work import HostFault
from simulator.world import World


def cluster(count, seed=0, lanes=1, grain_s=0.02):
    world = World(seed, jitter=0.2, is_checked=False)
    for number in range(count):
        world.add_host(grain_s, lanes=lanes, site=f"machine-{number // 2}")
    return world


def run(world, work, kind="map", **options):
    """The results in any order, the client's warnings, and the seconds taken."""
    results, times = [], []

    def script(client):
        yield 0.1
        times.append(world.now_s)
        if kind == "executor":
            lanes = sum(host.lanes for host in world.hosts)
            yield from (executor := Executor(client, work, lanes, 0.02, tolerated=None, **options)).map()
            results.extend(executor.results)
        elif kind == "imap":
            call = client.stream(client.prepare(work, stream=True, tolerated=None, **options), ordered=True)
            while len(results) < work.count:
                yield call
                results.extend(call.next_chunk()[1])
        else:
            yield (call := client.start(client.prepare(work, tolerated=None, **options)))
            results.extend(call.outcome())
        times.append(world.now_s)

    client = world.add_client(script)
    world.run()
    assert len(results) == work.count
    return results, client.warnings, times[1] - times[0]


def failures(results):
    return sum(isinstance(result, HostFault) for result in results)


@pytest.mark.parametrize("kind", ["map", "imap", "executor"])
@pytest.mark.parametrize(("broken", "count"), [(1, 3), (2, 4)])
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_broken_worker_fails_few_grains_and_with_a_retry_none(seed, lanes, broken, count, kind):
    names = [f"w{number}" for number in range(broken)]
    for retries, most in (0, 10 * broken), (1, 0):
        work = Work(600, fails_on=dict.fromkeys(names, 1.0))
        results, warnings, _ = run(cluster(count, seed, lanes), work, kind, retries=retries)
        assert failures(results) <= most
        assert sorted(warning.split()[1] for warning in warnings) == names
        assert all("HostFault" in warning for warning in warnings)


@pytest.mark.parametrize("kind", ["map", "imap", "executor"])
@pytest.mark.parametrize("how", ["hangs", "holds the GIL", "raises", "crashes", 60.0])
def test_a_worker_that_cannot_prepare_costs_little_more_than_its_absence(kind, how):
    _, _, without_s = run(cluster(2), Work(300, setup_s=0.1), kind)
    results, warnings, with_s = run(cluster(3), Work(300, setup_s=0.1, setup_on={"w2": how}), kind)
    assert sorted(results) == list(range(300))
    assert with_s < 1.2 * without_s
    assert len(warnings) == 1 and "w2" in warnings[0]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 100))])
def test_nobody_is_set_aside_where_tries_fail_everywhere_alike(seed):
    world = cluster(4, seed)
    work = Work(600, fails_on={host.name: 0.3 for host in world.hosts})
    results, warnings, seconds = run(world, work, ["map", "imap", "executor"][seed % 3], retries=20)
    assert (failures(results), warnings) == (0, [])
    assert seconds < 1.3 * 600 * 0.02 / 4


@pytest.mark.parametrize("kind", ["map", "imap"])
@pytest.mark.parametrize("retries", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bad", [range(100), range(200, 400), range(250, 280), range(500, 600)], ids=str)
def test_nobody_is_set_aside_for_a_stretch_of_bad_items(bad, retries, kind):
    results, warnings, _ = run(cluster(3), Work(600, raises=set(bad)), kind, retries=retries)
    assert [index for index, result in enumerate(results) if result != index] == list(bad)
    assert warnings == []


@pytest.mark.parametrize("kind", ["map", "imap", "executor"])
def test_a_worker_that_is_mended_comes_back_within_the_job(kind):
    world, work = cluster(2), Work(1000, fails_on={"w0": 1.0})
    world.at(3.0, work.fails_on.clear)
    results, warnings, _ = run(world, work, kind, retries=1)
    assert (failures(results), len(warnings)) == (0, 1)
    assert world.grains_run(world.hosts[0]) > 300


@pytest.mark.parametrize("fault", ["kills_host", "kills_receiver"])
@pytest.mark.parametrize("group", [0, 8])
def test_a_grain_that_ends_whatever_takes_it_fails_alone(fault, group):
    results, _, _ = run(cluster(4), Work(100, **{fault: {37}}), group=group)
    assert isinstance(lost := results.pop(37), WorkerLost) and "grain 37 " in str(lost)
    assert results == [index for index in range(100) if index != 37]


@pytest.mark.slow
def test_a_long_grain_that_outlives_many_hosts_is_not_blamed():
    world, work = cluster(1, grain_s=600.0), Work(1)
    for life in range(1, 21):
        world.at(100.0 * life, world.hosts[0].crash_machine)
    world.add_client(lambda client: scripts.run_once(client, work))
    world.run(1e5)
    assert work.runs[0, 0] == 21
