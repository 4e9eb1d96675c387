"""A grain finds its script's command line, classes, functions and globals where a plain loop would."""

import textwrap

import pytest


def run(cluster, source, *arguments):
    script = cluster.run_script(textwrap.dedent(source), *arguments)
    assert script.wait(60) == 0, script.log.read_text()
    return script.log.read_text().splitlines()


def test_a_module_that_parses_options_gets_the_script_s(lone_cluster, write):
    write(
        "options.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--rate", type=int, default=1)
        RATE = parser.parse_args().rate
        def scaled(x):
            return x * RATE
        """,
    )
    source = "import grainflow as gf, options; print(gf.Client().map(options.scaled, [1, 2]))"
    assert run(lone_cluster, source, "--rate", "7") == ["[7, 14]"]


def test_the_standard_pickle_finds_the_script_s_classes_and_functions(lone_cluster):
    source = """
        import collections, dataclasses, enum, functools, multiprocessing, pickle
        import grainflow as gf

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Model:
            weight: int

            def predict(self):
                return square(self.weight)

        Point = collections.namedtuple("Point", "x")

        def square(x):
            return x * x

        @functools.lru_cache
        def cached(x):
            return -x

        def main(x):  # the worker has one of its own
            return x + 1

        def copy(value):
            return pickle.loads(pickle.dumps(value))

        def named(model):
            return copy(model).predict(), copy(square)(2), copy(cached)(2), copy(main)(2), copy(named) is named

        def fan_out(n):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(square, range(n)), pool.map(Model, [n])

        class Saver(gf.Grain):
            def result(self):
                return copy(self.item), copy(type(self)) is type(self)

        values = [Model(1), Colour.RED, Point(2)]
        with gf.Client() as client, client.executor(setup=lambda _: square(1)) as pool:
            for each in client, pool:
                assert list(each.map(copy, values)) == values
                assert list(each.map(lambda function: copy(function)(3), [square, main])) == [9, 4]
                assert list(each.map(named, [Model(3)] * 2)) == [named(Model(3))] * 2
                assert list(each.map(fan_out, [3])) == [([0, 1, 4], [Model(3)])]
            assert client.job(Saver, values, lanes=2).run().results == [(value, True) for value in values]
            shared = client.broadcast(values)
            for _ in range(2):
                assert client.map(lambda _: copy(shared.value), [0]) == [values]
        with gf.Client() as other:
            print(other.map(pickle.loads, [pickle.dumps(Model(1))], errors="return"))
    """
    [error] = run(lone_cluster, source)
    assert "AttributeError" in error and "only those names of the script that the job" in error


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_spawned_child_runs_the_script_s_functions(lone_cluster, method):
    source = """
        import concurrent.futures, dataclasses, multiprocessing, sys, threading
        import grainflow as gf

        GAIN = 1

        @dataclasses.dataclass
        class Sample:
            value: int

        def start(gain):
            global GAIN
            GAIN = gain

        def boost(x):
            return Sample(GAIN * x)

        def guarded(_):
            return LOCK.locked()

        def fan_out(n):
            global LOCK
            context = multiprocessing.get_context(sys.argv[1])
            with concurrent.futures.ProcessPoolExecutor(1, context, start, [10]) as pool:
                LOCK = threading.Lock()
                return list(pool.map(boost, range(n))), str(pool.submit(guarded, 0).exception())

        print(*gf.Client().map(fan_out, [3])[0], sep="\\n")
    """
    samples, refusal = run(lone_cluster, source, method)
    assert samples == "[Sample(value=0), Sample(value=10), Sample(value=20)]"
    assert refusal.startswith("guarded cannot be sent to a spawned child")


def test_what_setup_does_to_globals_reaches_functions_that_travel_apart_from_it(lone_cluster):
    source = """
        import functools
        import grainflow as gf

        ASSIGNED, FILLED, ONLY_READ, CALLS = 1, {"tables": []}, {"rate": 1}, 0

        @functools.cache
        def model():
            return []

        class Loader:
            def fill(self):
                FILLED["tables"].append(ONLY_READ["rate"])

        def load(_):
            global ASSIGNED, NEW, CALLS
            ASSIGNED, NEW, CALLS = 10, "new", 100
            Loader().fill()
            model().append("warm")

        def look(_=None):
            return ASSIGNED, NEW, FILLED, model(), ONLY_READ["rate"]

        def count(_):
            global CALLS
            CALLS += 1
            return CALLS

        with gf.Client() as client, client.executor(setup=load) as pool, client.executor() as plain:
            print(*client.map(look, [0], setup=load))
            print(*client.map(lambda item: item(), [look], setup=load))
            print(*client.job(lambda _, function: function(), [0], setup=load).run(look).results)
            print(pool.submit(look).result())
            print(*pool.map(count, range(2)), *client.map(count, range(2), setup=load), *plain.map(count, range(2)))
            ONLY_READ["rate"] = 2
            print(pool.submit(look).result()[-1])
            shared = client.broadcast(lambda: ASSIGNED)  # it serves later jobs too
            print(*(client.map(lambda _: shared.value(), [0], setup=setup)[0] for setup in (load, None)))
    """
    expected = str((10, "new", {"tables": [1]}, ["warm"], 1))
    assert run(lone_cluster, source) == [expected] * 4 + ["101 102 101 102 1 1", "2", "1 1"]


@pytest.mark.parametrize("how", ["map", "executor"])
def test_setup_shares_the_variables_of_the_function_around_it(alone, how):
    gain, table = 1, {}

    def remembering(function):
        known = {}
        return lambda item: known.setdefault(item, function(item))

    double, negate = remembering(lambda x: 2 * x), remembering(lambda x: -x)

    def load(_):
        nonlocal gain
        gain, table["offset"] = 10, double(1)

    def apply(x):
        return gain * x + table["offset"], negate(x)

    with alone.executor(setup=load) as pool:
        results = alone.map(apply, [1, 2], setup=load) if how == "map" else list(pool.map(apply, [1, 2]))
    assert results == [(12, -1), (22, -2)]
