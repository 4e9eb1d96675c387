"""One seed draws a cluster, its users and its faults. After the faults the world is calm, and every job must end."""

import contextlib
import functools
import random
from unittest import mock

from grainflow.ledger.replay import ReplayLog
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Requirements, Restart, State
from simulator import invariants, scripts
from simulator.network import SILENCE_S
from simulator.work import Work
from simulator.world import World

# With these, a few hundred small grains meet every bound.
_SMALL_LIMITS = {
    "CHUNK_BYTES": 2048,
    "INLINE_PART_BYTES": 512,
    "LINK_WINDOW_BYTES": 8192,
    "BLOCK_BYTES": 512,
    "PULL_BYTES": 4096,
    "SENT_WITH_REQUEST_BYTES": 100,
    "WORKER_ITEM_BYTES": 4096,
    "RESULT_WINDOW_BYTES": 16384,
    "STREAM_WINDOW_BYTES": 8192,
    "MOVE_BYTES": 2048,
    "TURN_S": 0.1,
    "IDLE_TURN_S": 0.02,
    "IDLE_MEMORY_S": 0.05,
}


def run_with_faults(seed, *, faults=True):
    draw = random.Random(seed)
    is_tight = draw.random() < 0.5
    is_shared = faults and seed % 3 == 0
    has_bad_hosts = faults and seed % 5 < 2
    is_direct = seed % 7 > 2
    rounds_per_snapshot = 1 + seed % 4

    def wants_snapshot(replay):
        return replay._can_snapshot and sum(repeats for repeats, _ in replay._rounds) >= rounds_per_snapshot

    with (
        mock.patch.multiple(limits, **_SMALL_LIMITS) if is_tight else contextlib.nullcontext(),
        mock.patch.object(limits, "DIRECT_BYTES", 1000) if is_direct else contextlib.nullcontext(),
        mock.patch.object(ReplayLog, "wants_snapshot", wants_snapshot),
    ):
        world = World(seed, jitter=draw.choice([0, 0.05, 0.5]), cache_bytes=8192 if is_tight else 1 << 28)
        world.reading_s = [0.0, 0.0, 0.001, 0.05][seed // 4 % 4]
        add_host(world, draw, memory=2)  # this one never leaves for good
        for _ in range(draw.randrange(6)):
            add_host(world, draw)
        # The first host is always sound. Of the others, those that are bad are so for every job, each in its own way.
        bad = [host.name for host in world.hosts[1:] if has_bad_hosts and draw.random() < 0.6]
        for _ in range(draw.choice([2, 3, 4] if is_shared else [1, 1, 2, 3])):
            script = draw_script(draw, faults, is_shared, bad)
            world.add_client(script, latency_s=draw.choice([1e-4, 1e-4, 0.01]), is_direct=is_direct)
        for _ in range(draw.randint(1, 3) if seed % 4 == 2 else 0):
            world.add_client(draw_gangs(draw, faults), latency_s=draw.choice([1e-4, 0.01]))
        kills = [None] * 2  # a third death in one grain would rightly be taken for its fault
        for _ in range(draw.randrange(10) if faults else 0):
            world.at(0.2 + draw.expovariate(draw.choice([1, 10])), strike, world, draw, kills, bool(bad))
        for _ in range(draw.randrange(8) if is_direct and faults else 0):
            world.at(0.15 + draw.expovariate(draw.choice([3, 20])), strike_direct_links, world, draw)
        world.run()
        world.run_to_rest()
        invariants.check_nothing_is_left(world)
    return world


def add_host(world, draw, memory=1):
    world.add_host(
        draw.choice([1e-4, 1e-3, 1e-3, 3e-3, 0.03]) * draw.uniform(1, 2),
        lanes=draw.choice([1, 1, 3]),
        latency_s=draw.choice([5e-5, 2e-4, 0.01]),
        bytes_per_s=draw.choice([1e6, 1e9]),
        memory=memory,
        kind=draw.choice(["cpu", "cuda", "cuda"]),
        uuid="card" if len(world.hosts) in (1, 3) else "",
        site=f"machine-{(len(world.hosts) + 1) // 2}",
    )


def strike(world, draw, kills, has_bad_hosts):
    # A job that opens while only bad hosts are connected is right to fail, so then the sound one stays.
    if not (hosts := [host for host in world.hosts[has_bad_hosts:] if not host.is_gone]):
        return
    host = draw.choice(hosts)
    client = draw.choice(world.clients)
    match draw.randrange(12):
        case 0 if kills:
            kills.pop()
            host.kill_worker("was killed by SIGKILL")
        case 1 if host is not world.hosts[0]:
            host.vanish(draw.choice([0.0, SILENCE_S]))
        case 2 if host is not world.hosts[0]:
            host.drain()
        case 3:
            host.partition()
        case 4 if host.worker:
            host.worker.dialer.stall(draw.uniform(0, SILENCE_S / 2))
        case 5:
            add_host(world, draw)
        case 6:
            host.grain_s = min(host.grain_s * draw.choice([0.1, 5, 30]), 0.06)
        case 7 if not has_bad_hosts:
            world.restart_broker(draw.uniform(0, 0.5))
        case 8:
            client.dialer.cut(draw.uniform(0, SILENCE_S), draw.uniform(0, SILENCE_S))
        case 9 if host.worker:
            host.worker.dialer.cut(draw.uniform(0, 0.01), draw.uniform(0, 0.01))
        case 10 if len(world.clients) > 1:
            client.die()
        case 11:
            client.dialer.send(Restart({host.name: 0}, force=draw.random() < 0.3))
            client.dialer.flush()


def strike_direct_links(world, draw):
    host = draw.choice(world.hosts)
    match draw.randrange(4):
        case 0:
            host.is_walled = not host.is_walled
        case 1:
            host.dial_s = draw.uniform(0, 2 * limits.DIRECT_PATIENCE_S)
        case _:
            host.cut_direct_links(draw.choice([0.0, 0.01, limits.DIRECT_SILENCE_S]))


def draw_script(draw, faults, is_shared, bad):
    parts = [draw_job(draw, faults, is_shared, bad) for _ in range(draw.choice([1, 2]))]

    def script(client):
        for part in parts:
            yield from part(client)

    if is_shared and draw.random() < 0.4:
        state = draw.choice([State.NONE, State.CARRIED])
        return functools.partial(scripts.keep_open, inner=script, state=state, requirements=draw_requirements(draw))
    return script


def draw_gangs(draw, faults):
    gangs = []
    for _ in range(draw.randint(1, 3)):
        work = Work(draw.choice([1, 2, 2, 3, 4]), name="gang", padding=draw.choice([0, 3000]), steps=draw.randrange(9))
        work.setup_s = draw.choice([0, 0, 0.1])
        options = {"may_break": faults, "oversubscribe": draw.random() < 0.3}
        options["requirements"] = Requirements(memory=draw.choice([0, 0, 1, 2]))
        if faults and draw.random() < 0.4:
            draw.choice([work.raises, work.crashes, work.hangs]).add(draw.randrange(work.count))
        if work.hangs and draw.random() < 0.5:
            options["timeout_s"] = 0.5
        elif work.hangs or draw.random() < 0.1:
            options["cancel_after_s"] = draw.uniform(0, 0.5)
        gangs.append((draw.choice([0.0, 0.05, 0.3]), work, options))

    def script(client):
        for pause_s, work, options in gangs:
            yield pause_s
            yield from scripts.run_gang(client, work, **options)

    return script


def draw_requirements(draw):
    return Requirements(
        memory=draw.choice([0, 1, 1, 2]),
        labels=draw.choice([{}, {}, {}, {"name": "w0"}]),
        weight=draw.choice([1, 1, 0.1, 3]),
        limit=draw.choice([1, 1, 1, 0.3]),
        exclusive=draw.random() < 0.4,
    )


def draw_job(draw, faults, is_shared, bad):
    kind = draw.choice(["once", "stream", "rounds", "staged"])
    count = draw.choice([1, 2, 7, 40, 100, 300])
    costs = [draw.choice([1, 1, 1, 0.1, 8]) for _ in range(count)] if draw.random() < 0.5 else [1] * count
    work = Work(count, costs.__getitem__, draw.choice("ab"), padding=draw.choice([0, 0, 100, 3000]))
    work.setup_s, work.first_grain_s = (draw.choice([0, 0, 0.1]) for _ in range(2))
    work.init_s, work.value_bytes = draw.choice([0, 0.002]), draw.choice([8, 1 << 25])
    options = {"source": draw.choice([range, list, iter])}
    if is_shared and draw.random() < 0.8:
        options["requirements"] = draw_requirements(draw)
    if kind != "stream" and draw.random() < 0.4:
        options |= {"reduces": True, "reproducible": draw.random() < 0.7}
    if kind == "staged":
        options["state"] = draw.choice([State.CARRIED, State.CARRIED, State.REBUILT])
    elif faults:
        options["speculate"] = draw.random() < 0.25
        options["group"] = draw.choice([0, 0, 0, 8])
    may_fail = kind != "staged" and "reduces" not in options
    if faults and draw.random() < 0.5:
        _add_bad_grains(draw, work, options, may_fail, may_kill_hosts=not bad and draw.random() < 0.2)
    if bad:
        _add_bad_hosts(draw, work, options, may_fail, bad)
    if kind == "once":
        return functools.partial(scripts.run_once, work=work, **options)
    if kind == "stream":
        options |= {"ordered": draw.random() < 0.7, "pause_s": draw.choice([0.0, 0.01])}
        return functools.partial(scripts.read_stream, work=work, stop_after=draw.choice([5, 1e9, 1e9]), **options)
    if faults and draw.random() < 0.25:
        options["cancel"] = draw.randrange(3), draw.uniform(0, 0.05)
    return functools.partial(scripts.run_rounds, work=work, count=draw.randint(1, 5), **options)


def _add_bad_grains(draw, work, options, may_fail, may_kill_hosts):
    indices = draw.sample(range(work.count), min(work.count, 6))
    kinds = [work.raises_once, *([work.raises, work.crashes, work.hangs, work.too_large] if may_fail else [])]
    if may_fail and may_kill_hosts:
        draw.choice([work.kills_host, work.kills_receiver]).add(indices.pop())
    for index in indices[: draw.randint(1, 6)]:
        draw.choice(kinds).add(index)
    options |= {"retries": int(bool(work.raises_once)), "tolerated": None if may_fail else 0}
    if work.hangs:
        options["timeout_s"] = 2.0


def _add_bad_hosts(draw, work, options, may_fail, names):
    work.name += str(draw.getrandbits(32))  # the broker expects a function to fare on a host as it did before
    for name in names:
        if draw.random() < 0.5:
            work.setup_on[name] = draw.choice([0.4, 3.0, "raises", "crashes", "hangs", "holds the GIL"])
        else:
            work.fails_on[name] = draw.choice([1.0, 1.0, 0.5, 0.1, "crashes"])
    if not work.fails_on:
        return
    if may_fail and not work.raises_once and draw.random() < 0.5:
        work.may_meet_host_faults, options["tolerated"] = True, None
    else:  # a broken host may spoil one try, and a flaky one many, since it passes grains too
        is_flaky = any(rate in (0.5, 0.1) for rate in work.fails_on.values())
        if is_flaky:  # twenty timeouts would keep the sound host from other jobs for longer than those wait for it
            work.hangs.clear()
        # Once a grain has raised on a sound host too, nothing tells that from a broken one.
        spoiled = len(work.fails_on) * (1 + options.get("retries", 0))
        options["retries"] = options.get("retries", 0) + (20 if is_flaky else spoiled)
