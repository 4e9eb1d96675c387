"""`gf.device()`, `gf.rng()` and `gf.seed()`, in a cluster and outside one."""

import os

import numpy as np

import grainflow as gf
from scripts import run_script


def draw(_):
    return gf.seed(), gf.rng().random(), gf.rng().random()


def test_the_device_is_the_workers(client):
    def describe(_):
        device = gf.device()
        doubled = device.download(device.upload(np.arange(3)) * 2)
        return device.name, os.getpid(), device.kind, device.memory, device.xp.__name__, device.stream, doubled.tolist()

    workers = {worker.name: worker for worker in client.workers()}
    assert sorted(workers) == ["local-0", "local-1"]
    for name, *rest in client.map(describe, range(20)):
        assert rest == [workers[name].pid, "cpu", workers[name].memory, "numpy", None, [0, 2, 4]]
        assert workers[name].memory > 0 and workers[name].kind == "cpu"


def test_streams_depend_on_seed_round_and_index_alone(client):
    first = client.map(draw, range(3000), seed=1)
    assert len({number for drawn in first for number in drawn}) == 9000
    assert all(0 <= seed < 2**64 for seed, _, _ in first) and max(first)[0] >= 2**63
    assert list(client.imap(draw, iter("x" * 3000), seed=1)) == first
    assert client.map(draw, range(500, 510), seed=1) == first[:10]
    with client.job(draw, range(3000), seed=1) as job:
        assert job.run().results == first
        assert set(job.run().results).isdisjoint(first)


def test_every_seed_has_its_own_streams(client):
    seeds = [None, None, 0, 1, -1, 2**64 - 1, 2**64, 2**200]
    assert len({drawn for seed in seeds for drawn in client.map(draw, range(2), seed=seed)}) == 2 * len(seeds)


def test_seed_is_steady_within_a_grain_and_setup_draws_alike_everywhere(client):
    assert all(client.map(lambda _: gf.seed() == gf.seed(), range(10)))
    assert len(set(client.map(lambda _: gf.device().state, range(2000), setup=draw))) == 1


def test_the_generator_has_numpys_methods(client):
    def sample(_):
        rng = gf.rng()
        return rng.normal(5, 2, 20_000), rng.choice([3, 4], 50), rng.permutation(10)

    [(normal, chosen, shuffled)] = client.map(sample, [0], seed=1)
    np.testing.assert_allclose([normal.mean(), normal.std()], [5, 2], atol=0.05)
    assert set(chosen) == {3, 4} and sorted(shuffled) == list(range(10)) != list(shuffled)


def test_a_grain_runs_as_an_ordinary_function(tmp_path):
    output = run_script(
        tmp_path,
        """
        import grainflow as gf

        class Tile(gf.Grain):
            def init(self):
                self.data = self.device.upload([self.item] * 2)

        tile = Tile(4)
        tile.init()
        print(gf.device().kind, gf.device().xp.__name__, tile.data.sum())
        print(len({gf.rng().random() for _ in range(5)}), len({gf.seed() for _ in range(5)}))
        """,
    )
    assert output.split() == ["cpu", "numpy", "8", "5", "5"]
