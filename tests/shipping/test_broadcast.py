"""A broadcast value crosses to a host once, and is shared there."""

import asyncio
import gc
import os
import threading

import numpy as np
import psutil
import pytest

import grainflow as gf
from clusters import eventually, pids
from grainflow_gpuworker.host.cache import Cache

MIB = 1 << 20


@pytest.mark.slow
def test_it_crosses_to_a_host_once_for_all_its_workers_and_jobs(tcp):
    tcp.start_broker()
    relay = tcp.relay()
    tcp.start_worker("w", procs=3, address=relay.address)
    array = np.arange(MIB, dtype="float64")
    for _ in range(2):
        with tcp.client() as client:
            client.wait_for_workers(3)
            for _ in range(3):
                shared = client.broadcast(array.copy())
                assert set(client.on_each_worker(lambda shared=shared: shared.value.sum()).values()) == {array.sum()}
    assert array.nbytes < len(relay.recorded) < 1.1 * array.nbytes


def test_it_is_a_read_only_copy_wherever_its_handle_goes(client):
    value = {"weights": np.arange(100_000), "names": ["a"]}
    shared = client.broadcast(value)
    value["weights"][:] = 0
    assert client.map(lambda handle: handle.on_device()["weights"][5], [shared]) == [5] == [shared.value["weights"][5]]
    assert client.map(lambda _: shared, [0]) == [shared]
    for write in (lambda _: shared.value["weights"].fill(1), lambda _: shared.value["names"].append("b")):
        with pytest.raises((ValueError, TypeError), match="read-only"):
            client.map(write, [0])


def test_a_job_keeps_a_value_whose_handle_was_dropped(client):
    def adder(shared):
        return lambda item, other: shared.value + item.value + other.value

    items = ([client.broadcast(number)][0] for number in (10, 20))
    with client.job(adder(client.broadcast(100)), items) as job:
        gc.collect()
        assert [job.run(client.broadcast(number)).results for number in (1, 2)] == [[111, 121], [112, 122]]
    assert client.map(lambda pair: pair[0].value, ((client.broadcast(-n),) for n in range(3))) == [0, -1, -2]


def test_the_async_client_has_it_too(client):
    async def main():
        async with gf.AsyncClient(client.cluster) as other:
            shared = await other.broadcast("x")
            return await other.on_each_worker(lambda: shared.value)

    assert asyncio.run(main()) == {"local-0": "x", "local-1": "x"}


def test_a_value_that_cannot_be_pickled_is_named(client):
    with pytest.raises(gf.PickleError, match=r"the value to broadcast \(a lock\)"):
        client.broadcast(threading.Lock())


@pytest.mark.slow
def test_workers_free_it_when_the_client_has_gone(tcp):
    tcp.start_broker()
    tcp.start_worker("w")
    client = tcp.client()
    client.wait_for_workers(1)
    worker, shared = psutil.Process(pids(client)["w"]), client.broadcast(bytes(64 * MIB))
    assert client.map(lambda _: len(shared.value), [0]) == [64 * MIB]
    loaded = worker.memory_info().rss
    client.close()
    eventually(lambda: worker.memory_info().rss < loaded - 100 * MIB)


def test_it_works_where_the_host_has_no_room_for_a_cache(tcp):
    tcp.start_broker()
    tcp.start_worker("w", **tcp.patched("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, -1))"))
    client = tcp.client()
    shared = client.broadcast(np.ones(MIB))
    assert client.map(lambda _: shared.value.sum(), [0]) == [MIB]


def test_the_cache_drops_the_oldest_that_nobody_holds(tmp_path):
    def get(letter):
        def fill(folder):
            filled.append(letter)
            with open(os.path.join(folder, "content"), "wb") as file:
                file.write(bytes(MIB))

        return cache.get(letter * 64, fill)

    cache, filled = Cache(str(tmp_path / "cache"), int(2.5 * MIB)), []
    held = get("a")
    for letter in "bbcca":
        get(letter)
    assert filled == ["a", "b", "c"]
    assert sorted(path.name[0] for path in tmp_path.glob("cache/[a-z]*")) == ["a", "c"]
    held.close()
