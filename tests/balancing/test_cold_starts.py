"""Two equal workers, of which one starts cold. The simulator's tests cover more cases."""

import functools
import sys
import time
import uuid

import pytest

import grainflow as gf

GRAINS, GRAIN_S = 60, 0.01


def grain(key, waves, _):
    """On `local-1`, each wave holds up every lane that starts a grain during it, as a compile does."""
    name = gf.device().name
    state = vars(sys).setdefault(key, {"waves": list(waves) if name == "local-1" else [], "warm_at_s": 0.0})
    if state["waves"] and time.monotonic() > state["warm_at_s"]:
        state["warm_at_s"] = time.monotonic() + state["waves"].pop(0)
    time.sleep(max(state["warm_at_s"] - time.monotonic(), 0) + GRAIN_S)
    return name, not state["waves"]


def calls_of(kind, client, function, lanes):
    """Yields the results of one call after another."""
    items = range(GRAINS * lanes)
    if kind == "rounds":
        with client.job(function, items, lanes=lanes) as job:
            yield from iter(lambda: job.run().results, None)
    elif kind == "executor":
        with client.executor(lanes=lanes) as executor:
            yield from iter(lambda: list(executor.map(function, items)), None)
    else:
        yield from iter(lambda: list(getattr(client, kind)(function, items, lanes=lanes)), None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rounds", "map", "imap", "executor"])
@pytest.mark.parametrize(("lanes", "waves"), [(1, [1.5, 1, 1]), (4, [3]), (4, [2, 1, 1])])
def test_a_cold_worker_gets_its_share_once_it_is_warm(kind, lanes, waves):
    function = functools.partial(grain, uuid.uuid4().hex, waves)
    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client:
        client.wait_for_workers(2)
        calls = calls_of(kind, client, function, lanes)
        assert any(("local-1", True) in next(calls) for _ in waves), "it was not tried often enough to get warm"
        next(calls)
        names = [name for _ in range(3) for name, _ in next(calls)]
        calls.close()
    assert names.count("local-1") >= 0.4 * len(names)
