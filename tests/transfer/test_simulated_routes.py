"""Direct links in the simulator. The seeds of `draws.py` add them to every other kind of job and fault."""

import functools
from unittest import mock

import pytest

from grainflow_protocol.wire import limits
from simulator import Work, invariants, scripts
from simulator.world import World

SIZE = 2 * limits.DIRECT_BYTES


def play(prepare=lambda world: None, bytes_per_s=1e9):
    """Two workers run a job of large items and results. Gives its time, and the bytes that the broker has sent."""
    world, work = World(), Work(40, padding=SIZE)
    for _ in range(2):
        world.add_host(0.01, bytes_per_s=bytes_per_s)
    world.add_client(functools.partial(scripts.run_once, work=work, source=list), is_direct=True)
    prepare(world)
    with mock.patch.object(world.broker, "_send", wraps=world.broker._send) as send:
        world.run()
    took_s = world.now_s
    world.run_to_rest()
    invariants.check_nothing_is_left(world)
    assert max(work.runs.values()) == 1
    frames = [frame for call in send.call_args_list for _, frames in call.args[0] for frame in frames]
    return took_s, sum(map(len, frames))


def test_the_broker_sends_only_references():
    assert play()[1] < SIZE


def test_a_blocked_route_costs_one_short_wait():
    def wall(world):
        for host in world.hosts:
            host.is_walled = True

    took_s, relayed_bytes = play(wall)
    assert took_s < play()[0] + 1.5 * limits.DIRECT_PATIENCE_S and relayed_bytes < 81 * SIZE


@pytest.mark.parametrize("at_s", [0.21, 0.25, 0.3])
def test_a_link_that_breaks_runs_no_grain_twice_and_is_made_again(at_s):
    took_s, relayed_bytes = play(lambda world: world.at(at_s, world.hosts[0].cut_direct_links, 0.02), 1e8)
    assert took_s < 1.25 * play(bytes_per_s=1e8)[0] and 0 < relayed_bytes // SIZE < 30
