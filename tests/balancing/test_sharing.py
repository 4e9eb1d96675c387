"""Placement, and the sharing of time. Fractions of time are checked in the simulator, whose clock is exact."""

import time

import pytest

import grainflow as gf
from clusters import eventually, in_background
from cuda_clusters import standin_environment
from grainflow_protocol.needs import parse_labels
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Requirements, State
from simulator import scripts
from simulator.work import Work
from simulator.world import World
from standin_device import Card, MigSlice

MIB = 1 << 20


def where(_):
    return gf.device().name


def nap(_):
    began_s = time.monotonic()
    time.sleep(0.002)
    return began_s, gf.device().name


def refusal(client, **options):
    with pytest.raises(gf.NoWorkers) as caught:
        client.map(where, [0], wait=0, **options)
    return str(caught.value)


def test_needs_are_written_in_the_usual_ways():
    for capability in 8.6, "8.6", (8, 6), "sm_86":
        assert gf.Needs(compute_capability=capability).compute_capability == (8, 6)
    assert gf.Needs(memory="1GiB", labels={"rack": 3}) == gf.Needs(memory=2.0**30, labels={"rack": "3"})
    assert repr(gf.Needs(gpu=True)) == "Needs(gpu=True)"
    assert parse_labels(["a=1, b=x=y", "c=z"]) == {"a": "1", "b": "x=y", "c": "z"}


@pytest.mark.parametrize(
    "bad",
    [{"gpu": 2}, {"memory": "lots"}, {"memory": -1}, {"compute_capability": 86}, {"profile": 1}, {"labels": ["a"]}],
    ids=str,
)
def test_a_bad_need_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        gf.Needs(**bad)


@pytest.mark.parametrize(
    "bad",
    [{"weight": 0}, {"weight": float("nan")}, {"limit": 0}, {"limit": 25}, {"exclusive": "no"}, {"needs": {}}],
    ids=str,
)
def test_a_bad_option_is_named(client, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        client.map(where, [0], **bad)


@pytest.mark.slow
def test_labels_and_declared_memory_decide_where_and_when_a_job_runs(tcp):
    tcp.start_broker()
    tcp.start_worker("a", "--label", "rack=1", "--label", "fast=yes", "--memory", "100MiB")
    tcp.start_worker("b", "--memory", "50MiB", GRAINFLOW_LABEL="rack=2")
    bad = tcp.start_worker("c", "--label", "rack")
    client = tcp.client()
    assert [w.labels for w in client.wait_for_workers(2)] == [{"rack": "1", "fast": "yes"}, {"rack": "2"}]
    assert set(client.map(where, range(50), needs=gf.Needs(labels={"rack": 2}))) == {"b"}
    assert (
        "a: no GPU, and label rack=1, not 2; b: no GPU, and memory 50 MiB, not 60 MiB, and no label fast=yes"
        in refusal(client, needs=gf.Needs(gpu=True, memory="60MiB", labels={"rack": 2, "fast": "yes"}))
    )

    assert client.on_each_worker(lambda: 1, needs=gf.Needs(labels={"rack": 2}), wait=None) == {"b": 1}
    status = tcp.run("status", tcp.address, COLUMNS="200")

    large = gf.Needs(memory="60MiB")
    with client.job(lambda _: time.sleep(0.01), range(10**6), name="first", needs=large) as first:
        first.start()
        eventually(lambda: [w.memory_declared for w in client.workers()] == [60 * MIB, 0])
        assert "a: memory declared by first leaves no room for 60 MiB" in refusal(client, needs=large)
        assert client.map(where, [0], needs=gf.Needs(memory="40MiB", labels={"rack": 1})) == ["a"]
        second = in_background(client.map, where, range(3), needs=large)
        eventually(lambda: any(job.state == "waiting" for job in client.jobs()))
    assert second.result(30) == ["a"] * 3
    assert status.wait(30) == 0 and "rack=1,fast=yes" in status.log.read_text()
    assert bad.wait(30) == 2 and "--label: 'rack' is not KEY=VALUE" in bad.log.read_text()


@pytest.mark.slow
def test_gpus_are_told_apart_by_what_nvml_says(tcp, tmp_path):
    cards = [
        Card(name="Whole", compute_capability=(7, 5), memory_used=900 * MIB),
        Card(name="GRID A100-4C", virtualization_mode=2),
        Card(name="Sliced", mig_slices=[MigSlice()], virtualization_mode=1),
    ]
    tcp.start_broker()
    environment = standin_environment(tmp_path, cards=cards)
    del environment["CUDA_VISIBLE_DEVICES"]  # with it, a MIG slice would hide the other devices
    tcp.environment.pop("CUDA_VISIBLE_DEVICES", None)
    tcp.start_worker("g", "--memory", "200MiB", device="cuda", **environment)
    client = tcp.client()
    assert [w.form for w in client.wait_for_workers(3)] == ["card", "vgpu", "mig"]
    assert set(client.map(where, range(9), needs=gf.Needs(gpu=True, profile="*mig 1g.*"))) == {"g-2"}
    assert set(client.map(where, range(9), needs=gf.Needs(compute_capability=8, profile="[GW]*"))) == {"g-1"}
    assert "g-0: compute_capability 7.5, not 10.0; g-1, g-2: compute_capability 9.0" in refusal(
        client, needs=gf.Needs(compute_capability=10)
    )
    eventually(lambda: client.workers()[0].memory_used)
    assert "g-0: memory 124 MiB free" in refusal(client, needs=gf.Needs(memory="150MiB", profile="whole"))
    with pytest.raises(MemoryError, match="limit set to"):
        client.map(lambda _: gf.device().xp.empty(201 * MIB, "uint8").size, [0], needs=gf.Needs(profile="GRID*"))


def test_nothing_runs_between_the_grains_of_an_exclusive_job(client):
    with client.job(nap, range(10**6), wait=0) as other:
        handle, seen = other.start(), []
        arriving = handle.as_completed()
        seen.append(next(arriving)[1])
        alone = client.map(nap, range(100), exclusive=True)
        while seen[-1][0] < max(alone)[0] + 0.2:
            seen.append(next(arriving)[1])
    for name in {name for _, name in alone}:
        times = [began_s for began_s, worker in alone if worker == name]
        assert not [began_s for began_s, worker in seen if worker == name and min(times) < began_s < max(times)]


def test_an_idle_exclusive_executor_lets_others_in_and_is_let_in_again(client):
    with client.executor(exclusive=True, seed=1, wait=30) as pool:
        assert list(pool.map(abs, range(-9, 0))) == list(range(9, 0, -1))
        assert len(client.on_each_worker(lambda: 1, wait=0)) == 2
        assert pool.submit(abs, -1).result(30) == 1


def test_a_limit_leaves_the_device_idle(client):
    starts = client.map(nap, range(80), limit=0.1)
    assert max(starts)[0] - min(starts)[0] > 0.2


class Timed:
    """Simulated users, each with one job. `ends` has the time at which each finished."""

    def __init__(self, hosts=1, **details):
        self.world, self.ends = World(), {}
        for _ in range(hosts):
            self.world.add_host(0.001, memory=4, **details)

    def add(self, name, seconds, grain_ms=1, *, after_s=0.0, repeats=1, **requirements):
        def script(client):
            yield after_s
            for _ in range(repeats):
                work = Work(round(seconds * 1000 / grain_ms), lambda _: grain_ms, name)
                yield from scripts.run_once(client, work, requirements=Requirements(**requirements))
            self.ends[name] = self.world.now_s - 0.2

        self.world.add_client(script)
        return self

    def run(self):
        self.world.run()
        return self.ends


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(("grain_ms", "other_ms"), [(1, 20), (20, 1)])
@pytest.mark.parametrize(
    ("requirements", "share"), [({}, 0.5), ({"weight": 3}, 0.75), ({"limit": 0.25}, 0.25)], ids=str
)
def test_time_is_shared_by_weight_and_limit(requirements, share, grain_ms, other_ms, lanes):
    ends = Timed(lanes=lanes).add("a", 2 * lanes * share, grain_ms, **requirements).add("b", 2 * lanes, other_ms).run()
    assert 2 * share / ends["a"] == pytest.approx(share, abs=0.03)


def test_a_job_with_a_limit_is_still_balanced():
    timed = Timed()
    timed.world.add_host(0.004)
    assert timed.add("a", 1.25, limit=0.25).run()["a"] == pytest.approx(4, rel=0.05)


def test_time_alone_is_not_held_against_a_job():
    timed = Timed().add("late", 20, 100, after_s=10.5)

    def script(client):
        job = client.prepare(Work(100, lambda _: 100), rounds=True)
        for _ in range(2):
            yield client.start(job)
            yield 1.0
        timed.ends["early"] = timed.world.now_s

    timed.world.add_client(script)
    assert timed.run()["early"] < 33


@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.slow
def test_exclusive_jobs_do_not_starve_others(repeats):
    timed = Timed().add("alone", 40 / repeats, 100, repeats=repeats, exclusive=True)
    ends = timed.add("other", 0.1, 10, after_s=0.5, repeats=5).run()
    assert 1 < ends["other"] < limits.TURN_S + 2


def test_an_exclusive_job_takes_every_process_of_a_card():
    timed = Timed(2, uuid="card").add("alone", 2, 100, exclusive=True, labels={"name": "w0"})
    assert timed.add("other", 0.1, 10, after_s=0.5, labels={"name": "w1"}).run()["other"] > 2


def test_small_jobs_pass_a_large_one_only_where_they_cannot_delay_it():
    timed = Timed().add("first", 2, 100, memory=2).add("large", 0.1, 100, after_s=0.1, memory=3)
    ends = timed.add("tiny", 0.1, 100, after_s=0.2, memory=1).add("small", 0.1, 100, after_s=0.3, memory=2).run()
    assert list(ends) == ["tiny", "first", "large", "small"]


def test_an_idle_job_lends_its_memory_and_keeps_its_state():
    world = Timed(2).world

    def borrow(client):
        yield from scripts.run_once(client, Work(9), requirements=Requirements(memory=3))
        assert limits.IDLE_MEMORY_S < world.now_s < limits.IDLE_MEMORY_S + 1

    world.add_client(
        lambda client: scripts.keep_open(client, borrow, state=State.CARRIED, requirements=Requirements(memory=3))
    )
    world.run()
    assert [work.inits for work in world.works.values()] == [7, 0]


def test_an_idle_job_is_given_room_for_the_state_of_a_worker_that_leaves():
    world = Timed().world

    def replace_worker(client):
        world.add_host(0.001, memory=4)
        yield 0.5
        world.hosts[0].drain()
        yield 0.5

    requirements = Requirements(memory=3, exclusive=True)
    world.add_client(
        lambda client: scripts.keep_open(client, replace_worker, state=State.CARRIED, requirements=requirements)
    )
    world.run()
    assert world.hosts[0].is_gone and [work.inits for work in world.works.values()] == [7]
