"""`Grain` classes, whose state stays on the workers between rounds."""

import dataclasses
import itertools
import os
import threading
import time

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually


class Counter(gf.Grain):
    def init(self):
        self.count = 0
        self.table = np.zeros(3)

    def input(self, slow=None):
        self.pause = 0.004 if self.device.name == slow else 0.0005

    def compute(self):
        time.sleep(self.pause)
        self.count += 1
        self.table += self.item

    def result(self):
        return self.count


def rounds_until(job, condition=lambda done: done.moved):
    """Rounds in which the slow worker keeps changing. When a move first pays depends on the machine's load."""
    rounds, slow = [], itertools.cycle(["local-0", "local-1", "local-1", "local-0"])
    eventually(lambda: rounds.append(job.run(next(slow))) or condition(rounds[-1]))
    return rounds


def test_the_five_stages_run_in_order(client):
    class Diary(gf.Grain):
        def init(self):
            self.seen = [("init", self.item, self.index)]

        def input(self, word, *, loud):
            self.seen.append(("input", self.round, word, loud))

        def compute(self):
            self.seen.append("compute")

        def output(self):
            self.seen.append("output")

        def result(self):
            return [*self.seen, self.device is gf.device()]

    with client.job(Diary, "ab") as job:
        job.run("x", loud=True)
        results = job.run("y", loud=False).results
    steps = [("input", 0, "x", True), "compute", "output", ("input", 1, "y", False), "compute", "output", True]
    assert results == [[("init", "a", 0), *steps], [("init", "b", 1), *steps]]


def test_every_stage_is_optional(client):
    class Idle(gf.Grain):
        pass

    with client.job(Idle, range(3)) as job:
        assert job.run("unused").results == [None] * 3


def test_a_class_may_have_its_own_constructor_or_slots(client):
    @dataclasses.dataclass
    class Fields(gf.Grain):
        seen: list = dataclasses.field(default_factory=list)

        def result(self):
            self.seen.append(self.item)
            return self.seen

    class Slots(gf.Grain):
        __slots__ = ("seen",)

        def __init__(self):
            super().__init__()
            self.seen = []

        result = Fields.result

    class Demanding(gf.Grain):
        def __init__(self, item):
            self.item = item

    for kind in (Fields, Slots):
        with client.job(kind, "ab") as job:
            job.run()
            assert job.run().results == [grain.seen for grain in job.grains()] == [["a", "a"], ["b", "b"]]
    with pytest.raises(TypeError, match=r"use init\(self\)"):
        client.job(Demanding, "ab")


def test_grains_gives_copies_and_is_not_a_round(client):
    with client.job(Counter, range(10, 50)) as job:
        assert [grain.count for grain in job.grains()] == [0] * 40
        job.start()
        job.start()
        grains = job.grains()
        assert all(type(grain) is Counter for grain in grains)
        assert [(g.index, g.item, g.count, g.table[0]) for g in grains] == [
            (i, i + 10, 2, 2 * i + 20) for i in range(40)
        ]
        grains[0].table[:] = grains[0].count = -5
        done = job.run()
    assert (done.number, done.results) == (2, [3] * 40)
    with client.job(abs, [1]) as job, pytest.raises(TypeError, match="only a Grain class"):
        job.grains()


def test_reducing_never_changes_a_grains_state(client):
    class Table(Counter):
        def result(self):
            return self.table

    with client.job(Table, [1] * 33, gf.add) as job:
        assert [job.run().value[0] for _ in range(3)] == [33, 66, 99]
        assert {grain.table[0] for grain in job.grains()} == {3}


def test_init_draws_the_same_in_any_round_and_rounds_draw_as_functions_do(client):
    class Walker(gf.Grain):
        rebuildable = True

        def init(self):
            self.start = gf.rng().random()

        def input(self, slow):
            time.sleep(0.004 * (self.device.name == slow))

        def result(self):
            return self.start, gf.rng().random()

    with client.job(Walker, range(40), seed=3) as job:
        rounds = rounds_until(job)
    starts, steps = zip(*(zip(*done.results, strict=True) for done in rounds), strict=True)
    assert len(set(starts)) == 1
    assert len({*starts[0], *itertools.chain(*steps)}) == 40 * (len(rounds) + 1)
    assert list(steps[0]) == client.map(lambda _: gf.rng().random(), range(40), seed=3)


def test_every_counter_reaches_100_while_workers_slow_join_and_leave():
    with (
        gf.LocalCluster(2, device="cpu") as cluster,
        gf.Client(cluster) as client,
        client.job(Counter, range(24)) as job,
    ):
        handles = [job.start("local-0" if number >= 20 else None) for number in range(50)]
        cluster.scale(3)
        handles += [job.start("local-1") for _ in range(25)]
        handles[-1].result()
        handles += [job.start() for _ in range(25)]
        cluster.scale(1)
        rounds = [handle.result() for handle in handles]
        grains = job.grains()
    assert [set(done.results) for done in rounds] == [{number} for number in range(1, 101)]
    assert [grain.table[0] for grain in grains] == [100 * item for item in range(24)]
    assert sum(done.moved for done in rounds) and any(done.counts.get("local-2") for done in rounds)


@pytest.mark.parametrize("is_rebuildable", [False, True])
def test_state_moves_unless_it_is_rebuildable(client, is_rebuildable):
    class Settler(Counter):
        rebuildable = is_rebuildable

        def init(self):
            super().init()
            self.born_on = self.device.name

        def result(self):
            return self.born_on == self.device.name

    with client.job(Settler, range(60)) as job:
        rounds = rounds_until(job)
    assert all(rounds[-1].results) is is_rebuildable


def test_state_that_cannot_be_pickled_stays_put_with_a_warning(client, caplog):
    class Locked(Counter):
        def init(self):
            super().init()
            self.lock = threading.Lock()

    with client.job(Locked, range(60)) as job:
        rounds = rounds_until(job, lambda _: "cannot pickle" in caplog.text)
        with pytest.raises(gf.PickleError, match="lock"):
            job.grains()
        rounds += [job.run(slow) for slow in ("local-0", "local-1")]
    assert rounds[-1].results == [len(rounds)] * 60
    assert all(done.counts == rounds[0].counts for done in rounds)
    assert caplog.text.count("cannot pickle") == 1


class Witness:
    """Keeps a file for as long as it lives, wherever that is."""

    def __init__(self, folder):
        self.path = folder / os.urandom(8).hex()
        self.path.touch()

    def __reduce__(self):
        return Witness, (self.path.parent,)

    def __del__(self):
        self.path.unlink()


@pytest.mark.parametrize("is_rebuildable", [False, True])
def test_state_is_freed_when_a_grain_leaves_and_when_the_job_closes(client, tmp_path, is_rebuildable):
    class Holder(Counter):
        rebuildable = is_rebuildable

        def init(self):
            super().init()
            self.witness = Witness(tmp_path / "grains")

    for folder in ("grains", "setup"):
        (tmp_path / folder).mkdir()
    with client.job(Holder, range(60), setup=lambda _: Witness(tmp_path / "setup")) as job:
        rounds_until(job)
        eventually(lambda: len(os.listdir(tmp_path / "grains")) == 60)
        assert os.listdir(tmp_path / "setup")
    eventually(lambda: not list(tmp_path.glob("*/*")))


def test_a_failed_init_is_tried_again_in_the_next_round(client, tmp_path):
    class Reader(gf.Grain):
        def init(self):
            self.text = (tmp_path / "data").read_text()

        def result(self):
            return self.text

    with client.job(Reader, range(4)) as job:
        with pytest.raises(FileNotFoundError, match=r"grain \d of Reader"):
            job.run()
        (tmp_path / "data").write_text("here")
        assert job.run().results == ["here"] * 4


def test_a_job_outlives_a_first_round_that_never_reached_most_grains(client):
    class Picky(Counter):
        def input(self, bad):
            self.pause = 0 / (self.index != bad)

    with client.job(Picky, range(5000)) as job:
        with pytest.raises(ZeroDivisionError):
            job.run(3)
        counts = job.run(None).results
        assert counts[3] == 1 and set(counts) == {1, 2}
        assert job.run(None).results == [count + 1 for count in counts]


def test_a_cancelled_round_leaves_each_grain_before_or_after_its_step(client):
    class Patient(Counter):
        def input(self, pause):
            self.pause = pause

    with client.job(Patient, range(2000)) as job:
        job.run(0)
        handle = job.start(0.01)
        eventually(lambda: handle.done_count)
        handle.cancel()
        counts = [grain.count for grain in job.grains()]
        assert set(counts) == {1, 2}
        assert job.run(0).results == [count + 1 for count in counts]


def test_two_jobs_of_one_class_keep_what_each_was_given(client):
    factor = 2

    class Scaled(gf.Grain):
        def result(self):
            return self.item * factor

    with client.job(Scaled, [1] * 50) as first:
        assert set(first.run().results) == {2}
        factor = 3
        with client.job(Scaled, [1] * 50) as second:
            assert set(second.run().results) == {3}
        assert set(first.run().results) == {2}
