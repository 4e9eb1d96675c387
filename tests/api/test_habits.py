"""Things that people do in a plain loop either work here, or are told why not."""

import functools
import os
import sys

import numpy as np
import pytest

import grainflow as gf


def test_numpy_booleans_are_counted(client):
    for count in (10, 10_000):
        assert client.map_reduce(lambda item: np.float64(item) > 0.5, range(count), gf.add) == count - 1
    assert client.map_reduce(lambda item: np.array([item > 2, True]), range(10), gf.add).tolist() == [7, 10]


@functools.cache
def fibonacci(number):
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)


def test_a_cached_function_of_the_script_travels(client):
    assert client.map(fibonacci, [10, 80]) == [55, 23416728348467685]


def test_a_captured_generator_is_warned_of(client):
    generator = np.random.default_rng(0)
    with pytest.warns(RuntimeWarning, match=r"draws the same numbers: call gf\.rng"):
        client.map(lambda _: generator.random(), [0])


def test_a_grain_may_name_its_state_after_a_stage(client):
    class Doubler(gf.Grain):
        def input(self, value):
            self.input = value

        def compute(self):
            self.result = 2 * self.input

        def result(self):
            return self.result

    with client.job(Doubler, [0]) as job:
        assert [job.run(value).results for value in (1, 2)] == [[2], [4]]


def test_a_stage_that_is_used_wrongly_is_named(client):
    class Returns(gf.Grain):
        def compute(self):
            return 1

    class Takes(gf.Grain):
        def compute(self, value):
            pass

    with client.job(Returns, [0]) as job, pytest.raises(TypeError, match=r"return it from result\(\)"):
        job.run()
    with pytest.raises(TypeError, match=r"Takes\.compute takes only self"):
        client.job(Takes, [0])


@pytest.mark.parametrize(("ending", "status"), [(lambda: sys.exit(3), 3), (lambda: 1 / 0, 1), (lambda: None, 0)])
def test_a_forked_child_ends_with_its_grain(client, ending, status):
    def grain(_):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if (child := os.fork()) else ending()

    assert client.map(grain, [0]) == [status]


class Shelf:
    """Has a length and slices, and cannot be looped over."""

    def __init__(self):
        self.longest = 0

    def __len__(self):
        return 10_000

    def __getitem__(self, part):
        indices = range(len(self))[part.start : part.stop]
        self.longest = max(self.longest, len(indices))
        return [bytes(1000) + b"%d" % index for index in indices]


def test_anything_with_a_length_and_slices_is_read_on_demand(client):
    shelf = Shelf()
    assert client.map(lambda item: int(item[1000:]), shelf) == list(range(10_000))
    with client.job(lambda item: int(item[1000:]), shelf, gf.add) as job:
        assert job.run().value == sum(range(10_000))
    assert shelf.longest < 1000


def test_a_data_set_that_takes_any_index_ends_at_its_length(client, tmp_path):
    class Squares:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return index * index

    assert client.map(abs, Squares()) == list(client.imap(abs, Squares())) == [0, 1, 4, 9, 16]
    assert client.flow(Squares()).sum() == client.map_reduce(abs, Squares(), gf.add) == 30
    assert client.map(abs, Squares(), key=str) == [0, 1, 4, 9, 16]
    for checkpoint in None, tmp_path / "journal":
        with client.job(abs, Squares(), gf.add, checkpoint=checkpoint) as job:
            assert job.run().value == 30
