"""`gf.failure` and `gf.replay`."""

import os
import pickle
import re
import time
import traceback

import numpy as np
import pytest

import grainflow as gf


def unlucky(item, scale=1):
    drawn = gf.rng().random() * scale, gf.seed(), gf.device().state
    if item == 7:
        raise ValueError(drawn)
    return item


def caught(call, *args, **kwargs):
    with pytest.raises(Exception) as raised:
        call(*args, **kwargs)
    return raised.value


def setup(device):
    return gf.rng().random()


ITEMS = list(range(4, 10))
CALLS = {
    "list": lambda client, **options: client.map(unlucky, ITEMS, **options),
    "range": lambda client, **options: client.map(unlucky, range(4, 10), **options),
    "array": lambda client, **options: client.map(unlucky, np.array(ITEMS), **options),
    "iterator": lambda client, **options: list(client.imap(unlucky, iter(ITEMS), **options)),
    "reduce": lambda client, **options: client.map_reduce(unlucky, ITEMS, gf.add, **options),
    "round": lambda client, **options: client.job(unlucky, ITEMS, **options).run(scale=3),
    "key": lambda client, **options: client.map(unlucky, ITEMS, key=str, **options),
    "flow": lambda client, **options: client.flow(ITEMS, **options).map(unlucky).sum(),
    "vectorize": lambda client, **options: client.map(lambda xs: [*map(unlucky, xs)], ITEMS, vectorize=4, **options),
    "auto": lambda client, **options: client.map(lambda xs: [*map(unlucky, xs)], ITEMS, vectorize="auto", **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_replay_meets_the_same_item_state_arguments_and_random_numbers(client, call):
    error = caught(call, client, setup=setup)
    failure = gf.failure(error)
    assert (failure.index, failure.item, failure.round) == (3, 7, 0) and failure.worker.startswith("local-")
    again = caught(gf.replay, error)
    assert type(again) is ValueError and again.args == error.args and gf.device().state is None
    *_, (frame, _) = traceback.walk_tb(again.__traceback__)
    assert frame.f_locals["drawn"] == error.args[0]


def test_the_note_names_a_drawn_seed_which_gives_the_failure_again(client):
    error = caught(client.map, unlucky, ITEMS)
    seed = int(re.search(r"drew seed=(\d+)", "\n".join(error.__notes__))[1])
    again = caught(client.map, unlucky, ITEMS, seed=seed)
    assert seed == gf.failure(error).seed == gf.failure(again).seed and again.args == error.args
    assert gf.failure(caught(client.map, unlucky, ITEMS, seed=-5)).seed == -5


def test_a_returned_error_is_replayed_from_a_fresh_copy_after_its_client_has_closed(client):
    def spoil(item):
        item.append(0)
        return 1 / (os.getpid() == ours) * len(item)

    ours = os.getpid()
    with gf.Client(client.address) as other:
        errors = other.map(spoil, [[], [1]], errors="return")
    assert [gf.replay(error) for error in errors * 2] == [1, 2, 1, 2] and gf.failure(errors[1]).item == [1]
    assert gf.failure(pickle.loads(pickle.dumps(errors[0]))) is None


def test_it_runs_the_code_as_it_was_sent_and_changes_nothing_of_the_user_s(client, tmp_path, monkeypatch):
    class Scale:
        def of(self):
            return divisor

    def grain(scale):
        gf.output("result.txt").write_text("replayed")
        return 1 / scale.of()

    monkeypatch.chdir(tmp_path)
    divisor, method = 0, Scale.of
    error = caught(client.map, lambda scale: grain(scale) and 1 / divisor, [Scale()])
    divisor = 1
    assert type(caught(gf.replay, error)) is ZeroDivisionError
    assert Scale.of is method and not list(tmp_path.iterdir())


class Walk(gf.Grain):
    def init(self):
        self.place = self.item + gf.rng().random()

    def input(self, step, fails=False, pause_s=0):
        time.sleep(pause_s)
        self.place += step * gf.rng().random()
        if fails and self.index == 1:
            raise ValueError(self.round, self.place)


@pytest.mark.parametrize("pause_s", [0, 0.3], ids=["from init", "from a snapshot"])
def test_a_grain_gets_its_state_again(client, pause_s):
    with client.job(Walk, [10, 20]) as job:
        for step in 1, 2, 2, 3, 4:
            job.run(step, pause_s=pause_s)
        error = caught(job.run, 5, fails=True)
    assert gf.failure(error).round == 5 and caught(gf.replay, error).args == error.args


def test_an_executor_s_call(client):
    with client.executor(setup=setup) as executor:
        errors = [executor.submit(unlucky, item, scale=2).exception() for item in (6, 7)]
    failure = gf.failure(errors[1])
    assert (failure.index, failure.item[1:]) == (1, ((7,), {"scale": 2}))
    assert caught(gf.replay, errors[1]).args == errors[1].args


def test_a_timeout_and_a_crash_name_their_grain_and_a_rank_is_not_replayed():
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        assert gf.failure(caught(client.map, time.sleep, [0, 60], timeout=0.2)).item == 60
        assert gf.failure(caught(client.map, os._exit, [3])).item == 3
        error = caught(client.gang, lambda comm: 1 / comm.rank, 1)
        assert gf.failure(error).index == 0 and "other ranks" in str(caught(gf.replay, error))


def test_an_error_of_no_grain_has_no_failure(client):
    for error in ValueError(), caught(client.map, abs, [0], setup=lambda _: 1 / 0):
        assert gf.failure(error) is None and "none to replay" in str(caught(gf.replay, error))
    with pytest.raises(TypeError, match="takes the exception"):
        gf.replay(3)
