"""Dask, joblib and scikit-learn on a cluster."""

import multiprocessing
import os
import threading
import time

import dask
import dask.array
import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import grainflow as gf
from clusters import pids
from scripts import run_script


@pytest.mark.slow
def test_dask_computes_on_the_workers(client):
    data = np.random.default_rng(0).random((300, 200))
    blocks = dask.array.from_array(data, chunks=100)
    with client.executor() as executor:
        np.testing.assert_allclose(
            (blocks.T @ blocks - blocks.mean()).compute(scheduler=executor), data.T @ data - data.mean()
        )
        with dask.config.set(scheduler=executor):
            assert dask.delayed(os.getpid)().compute() in pids(client).values()
            with pytest.raises(ZeroDivisionError):
                dask.delayed(lambda: 1 / 0)().compute()


def test_dask_fills_the_cluster_and_not_just_this_machines_cores():
    def meet(_):
        return gf.device().state.wait(20)

    lanes = min(os.cpu_count() + 1, 64)
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as own:
        executor = own.executor(lanes=lanes, setup=lambda device: threading.Barrier(lanes))
        places = dask.compute(*map(dask.delayed(meet), range(lanes)), scheduler=executor)
    assert sorted(places) == list(range(lanes))


def test_joblib_runs_on_the_cluster(client):
    with joblib.parallel_config(backend="grainflow", client=client, setup=lambda device: 10):
        assert joblib.effective_n_jobs(-1) == 2
        assert Parallel()(delayed(pow)(x, 2) for x in range(500)) == [x * x for x in range(500)]
        with Parallel(n_jobs=2) as parallel:
            assert set(parallel(delayed(os.getpid)() for _ in range(9))) <= set(pids(client).values())
            with pytest.raises(ZeroDivisionError):
                parallel(delayed(divmod)(1, x) for x in range(-5, 50))
        with pytest.raises(gf.PickleError):
            Parallel()(delayed(id)(threading.Lock() if x == 30 else x) for x in range(50))
        assert Parallel()(delayed(lambda: gf.device().state)() for _ in range(3)) == [10] * 3
    assert "joblib" not in [job.name for job in client.jobs()]


def test_joblib_generators_overlap_and_calls_nest(client):
    def nested(x):
        return sum(Parallel(n_jobs=2)(delayed(abs)(y) for y in range(x)))

    with joblib.parallel_config(backend="grainflow", client=client):
        first = Parallel(return_as="generator")(delayed(lambda x: time.sleep(0.01) or x)(x) for x in range(40))
        with pytest.raises(ZeroDivisionError):
            Parallel()(delayed(divmod)(1, 0) for _ in range(2))
        assert Parallel()(delayed(nested)(x) for x in (3, 4)) == [3, 6]
        assert list(first) == list(range(40))


def test_a_large_array_that_many_calls_share_is_not_sent_with_each(tcp):
    tcp.start_broker()
    tcp.start_worker("w")
    relay = tcp.relay()
    data = np.zeros(250_000)
    with joblib.parallel_config(backend="grainflow", client=tcp.client(relay.address)), Parallel(batch_size=1) as run:
        for value in (1, 2):
            data[:] = value
            calls = (delayed(lambda a, *, b: a[0] + b[-1])(data, b=data) for _ in range(20))
            assert run(calls) == [2 * value] * 20
    assert len(relay.recorded) < 5 * data.nbytes


def test_n_jobs_bounds_the_calls_at_once(client):
    def overlap(_):
        began_s = time.monotonic()
        time.sleep(0.02)
        return began_s, time.monotonic()

    with joblib.parallel_config(backend="grainflow", client=client, lanes=4):
        spans = Parallel(n_jobs=2, batch_size=1)(delayed(overlap)(x) for x in range(12))
    assert max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans) <= 2


@pytest.mark.slow  # three processes import scikit-learn
def test_a_grid_search_runs_on_the_newest_client_and_agrees_with_a_local_one(client):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores(estimator, x, y):
        return {"accuracy": estimator.score(x, y), "pid": os.getpid()}

    def search():
        grid = GridSearchCV(SVC(), {"C": [0.01, 1, 100]}, scoring=scores, refit="accuracy", cv=3)
        return grid.fit(*load_iris(return_X_y=True)).cv_results_

    with gf.Client(client.address), joblib.parallel_config(backend="grainflow"):
        remote = search()
    assert remote["mean_test_accuracy"].tolist() == search()["mean_test_accuracy"].tolist()
    assert set(remote["split0_test_pid"]) <= set(pids(client).values())


@pytest.mark.parametrize("first", ["grainflow", "joblib"])
def test_importing_grainflow_is_all_that_joblib_needs(tmp_path, client, first):
    source = f"""
        import importlib.util, os, sys
        import {first}

        print("joblib" in sys.modules, bool(importlib.util.find_spec("joblib")))
        import grainflow, joblib

        print(type(joblib.__loader__).__name__)
        print(joblib.Parallel(backend="grainflow")([joblib.delayed(os.getpid)()])[0])
    """
    *flags, pid = run_script(tmp_path, source, GRAINFLOW_ADDRESS=client.address).split()
    assert flags == [str(first == "joblib"), "True", "SourceFileLoader"] and int(pid) in pids(client).values()


def test_options_of_one_parallel_are_honoured_and_stay_its_own(client):
    def states(**options):
        return Parallel(return_as="generator", **options)(delayed(lambda: gf.device().state)() for _ in range(9))

    assert list(states(backend="grainflow", client=client, setup=lambda device: 1)) == [1] * 9
    with joblib.parallel_config(backend="grainflow", client=client, setup=lambda device: 2):
        first, second = states(setup=lambda device: 3), states()
        assert (list(second), list(first)) == ([2] * 9, [3] * 9)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"initializer": print}, "no initializer: pass setup="),
        ({"idle_worker_timeout": 5}, "no idle_worker_timeout"),
        ({"temp_folder": "scratch"}, "no temp_folder"),
        ({"mmap_mode": "r+"}, "no mmap_mode"),
        ({"inner_max_num_threads": 2}, "inner_max_num_threads"),
        ({"retrys": 2}, "did you mean 'retries'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(client, given, words):
    calls, refusals = [delayed(abs)(-1)], (TypeError, ValueError, AssertionError)
    with pytest.raises(refusals, match=words):
        Parallel(2, backend="grainflow", client=client, **given)(calls)
    with pytest.raises(refusals, match=words), joblib.parallel_config(backend="grainflow", client=client, **given):
        Parallel(2)(calls)


def test_shared_memory_that_a_block_requires_is_refused(client):
    with pytest.raises(TypeError, match="share no memory"), joblib.parallel_config(require="sharedmem"):
        Parallel(2, backend="grainflow", client=client)([delayed(abs)(-1)])


@pytest.mark.parametrize(
    ("size", "given", "is_writable"),
    [
        (200_000, {}, False),
        (200_000, {"max_nbytes": None}, True),
        (200_000, {"mmap_mode": "c"}, True),
        (200, {"max_nbytes": "1K"}, False),
    ],
)
def test_max_nbytes_and_mmap_mode_choose_the_arrays_that_are_shared(client, size, given, is_writable):
    data = np.zeros(size)
    run = Parallel(2, backend="grainflow", client=client, **given)
    assert run(delayed(lambda array: array.flags.writeable)(data) for _ in range(3))[-1] is is_writable


def test_the_timeout_of_parallel_stops_its_calls(client):
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(2, backend="grainflow", client=client, timeout=0.05)([delayed(time.sleep)(0.3)])


def test_an_inner_parallel_that_names_the_back_end_stays_on_its_worker(client):
    def inner(_):
        calls = [delayed(os.getpid)()] * 3
        with joblib.parallel_config(backend="grainflow"):
            found = Parallel()(calls) + Parallel(-1)(calls)
        return {*found, *Parallel(2, backend="grainflow")(calls)} == {os.getpid()}

    assert client.map(inner, [0]) == Parallel(2, backend="grainflow", client=client)([delayed(inner)(0)]) == [True]
    with pytest.raises(TypeError, match="worker's threads, and takes no retries"):
        client.map(lambda _: Parallel(2, backend="grainflow", retries=1)([]), [0])
