"""`client.executor()` keeps what `concurrent.futures` documents."""

import asyncio
import concurrent.futures as cf
import functools
import gc
import importlib
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually
from logbook import Logbook
from scripts import run_script, start_script

FACTOR = 1


@pytest.fixture
def gate(tmp_path):
    """`gate(x)` gives `x` once `gate.open()` has been called. `gate.entered()` lists the calls that have begun."""

    def wait(x=0):
        (tmp_path / f"entered-{x}").touch()
        while not (tmp_path / "open").exists():
            time.sleep(0.005)
        return x

    gate = functools.partial(wait)
    gate.open = (tmp_path / "open").touch
    gate.entered = lambda: sorted(int(path.name[8:]) for path in tmp_path.glob("entered-*"))
    yield gate
    gate.open()


@pytest.fixture
def executor(client):
    executor = client.executor()
    yield executor
    executor.terminate()


def test_results_arguments_and_exceptions(executor):
    assert isinstance(executor, cf.Executor)
    assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
    assert list(executor.map(pow, range(3000), [2] * 3000, chunksize=7)) == [x * x for x in range(3000)]
    error = executor.submit(lambda: 1 / 0).exception()
    assert type(error) is ZeroDivisionError and "on worker local-" in error.__notes__[-1]
    assert type(executor.submit(sys.exit, 3).exception()) is SystemExit
    assert type(executor.submit(ValueError, "returned, not raised").result()) is ValueError
    large = executor.submit(lambda a: np.negative(a, out=a), np.arange(100_000)).result()
    assert large.flags.writeable and (large == -np.arange(100_000)).all()


def test_calls_are_copied_as_they_are_at_submit(executor, gate, monkeypatch):
    class Settings:
        scale = 0

    def helper():
        return FACTOR

    blockers = [executor.submit(gate, x) for x in range(4)]
    listed, array, futures = [], np.zeros(10_000), []
    for number in range(3):
        listed.append(number)
        array[:] = Settings.scale = number
        monkeypatch.setitem(globals(), "FACTOR", number)
        functions = lambda: number, lambda: helper(), lambda: listed[-1], lambda x=number: x, lambda: Settings.scale  # noqa: B023
        futures.append([*map(executor.submit, functions), executor.submit(max, listed), executor.submit(max, array)])
    gate.open()
    assert [{future.result() for future in row} for row in futures] == [{0}, {1}, {2}]
    assert [future.result() for future in blockers] == [0, 1, 2, 3]
    assert [future.result() for future in [executor.submit(lambda: listed.pop()) for _ in range(9)]] == [2] * 9


def test_a_function_that_has_not_changed_is_pickled_once(executor, monkeypatch):
    from grainflow_protocol import payloads

    def scaled(x):
        return os.path.sep * x * FACTOR

    dumped, dump = [], payloads.dump
    monkeypatch.setattr(payloads, "dump", lambda value, *rest: dumped.append(value) or dump(value, *rest))
    assert list(executor.map(scaled, range(50)))[2] == "//" and dumped.count(scaled) == 1


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_bad_call_fails_alone(executor):
    lock = threading.Lock()
    calls = [
        ((len, lock), gf.PickleError, "argument 0 of len"),
        ((lambda: lock,), gf.PickleError, "uses 'lock'"),
        ((threading.Lock,), gf.PickleError, "the result of allocate_lock"),
        ((id, Unloadable()), ValueError, "not a number"),
        ((Unloadable,), gf.PickleError, "the result of Unloadable cannot be loaded"),
        ((5,), TypeError, "not callable"),
    ]
    good, bad = [], []
    for call, _, _ in calls * 3:
        good += [executor.submit(list, [x]) for x in range(100)]
        bad.append(executor.submit(*call))
    assert [future.result() for future in good] == [[x] for x in range(100)] * len(bad)
    for future, (_, kind, reason) in zip(bad, calls * 3, strict=True):
        with pytest.raises(kind, match=reason):
            future.result()


def test_a_crash_and_a_timeout_fail_only_their_own_futures():
    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client, client.executor(timeout=0.5) as ex:
        crash, slow = ex.submit(os._exit, 1), ex.submit(time.sleep, 60)
        assert list(ex.map(abs, range(20))) == list(range(20))
        assert type(crash.exception()) is gf.WorkerLost and type(slow.exception()) is gf.GrainTimeout


def test_only_calls_that_wait_can_be_cancelled(executor, gate):
    list(executor.map(abs, range(2000)))  # quick calls widen the window, but only for their own function
    futures = [executor.submit(gate, x) for x in range(10)]
    eventually(lambda: len(gate.entered()) == 2)
    assert futures[0].running() and not futures[0].cancel()
    assert not futures[7].running() and futures[7].cancel()
    gate.open()
    assert not cf.wait(futures).not_done and gate.entered() == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_shutdown(client, gate):
    executor = client.executor()
    futures = [executor.submit(gate, x) for x in range(10)]
    eventually(lambda: len(gate.entered()) == 2)
    executor.shutdown(wait=False, cancel_futures=True)
    assert cf.wait(futures, timeout=0).done >= set(futures[4:]) and not futures[0].done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    gate.open()
    executor.shutdown()
    assert [future.result(0) for future in futures if not future.cancelled()] == gate.entered()

    with client.executor(name="waited for") as executor:
        futures = [executor.submit(time.sleep, 0.01) for _ in range(10)]
    assert all(future.result(0) is None for future in futures)
    assert [(job.state, job.done) for job in client.jobs(ended=True) if job.name == "waited for"] == [("done", 10)]


def test_map_with_a_timeout_cancels_the_rest(executor, gate):
    with pytest.raises(TimeoutError):
        next(executor.map(gate, range(20), timeout=0.1))
    gate.open()
    executor.shutdown()
    assert len(gate.entered()) <= 4


def test_callbacks_may_submit_fail_and_shut_down(executor, gate, caplog):
    later = cf.Future()
    first = executor.submit(gate, 2)
    first.add_done_callback(lambda done: later.set_result(executor.submit(pow, done.result(), 5)))
    first.add_done_callback(lambda _: executor.shutdown())
    first.add_done_callback(lambda _: sys.exit())
    gate.open()
    assert later.result().result() == 32
    eventually(lambda: "callback failed" in caplog.text)


@pytest.mark.parametrize("is_shared", [True, False], ids=["its own", "another job's"])
def test_calls_do_not_starve_behind_a_long_one(client, executor, gate, is_shared):
    list(executor.map(abs, range(2000)))
    with client.executor() as other:
        try:
            long = (executor if is_shared else other).submit(gate)
            assert list(executor.map(abs, range(500), timeout=20)) == list(range(500))
            eventually(gate.entered)
            for _ in range(5):
                assert list(executor.map(time.sleep, [0.005] * 4, timeout=20)) == [None] * 4
            assert long.running()
        finally:
            gate.open()


def test_threads_share_an_executor(executor):
    with cf.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda x: executor.submit(abs, -x).result(), range(200))) == list(range(200))


def test_setup_runs_once_per_worker_and_a_seed_fixes_the_draws(client, tmp_path):
    def setup(device):
        with (tmp_path / "log").open("a") as log:
            print(device.name, file=log)
        return 7

    def draws():
        with client.executor(setup=setup, seed=3) as executor:
            return [executor.submit(lambda: gf.device().state + gf.rng().random()).result() for _ in range(20)]

    first = draws()
    names = (tmp_path / "log").read_text().split()
    assert len(names) == len(set(names)) and len(set(first)) == 20 and min(first) > 7 and draws() == first


def test_an_idle_or_dropped_executor_closes_its_job(client):
    def open_jobs():
        return {job.name for job in client.jobs()} & {"idle", "dropped"}

    idle, dropped = client.executor(name="idle"), client.executor(name="dropped", setup=id)
    futures = idle.submit(abs, -1), dropped.submit(abs, -2)
    del dropped
    gc.collect()
    assert [future.result() for future in futures] == [1, 2]
    eventually(lambda: not open_jobs())
    assert idle.submit(abs, -3).result() == 3
    idle.shutdown()


def test_what_ends_the_job_fails_every_future_and_the_executor_goes_on(client, tmp_path):
    with client.executor(setup=lambda device: 1 / 0) as executor:
        assert {type(executor.submit(abs, x).exception()) for x in range(3)} == {ZeroDivisionError}
    with gf.Client(client.address) as own:
        executor = own.executor(name="doomed")
        for end in (lambda: client.cancel("doomed"), own.close):
            assert executor.submit(abs, -1).result() == 1
            book = Logbook(tmp_path)
            futures = [executor.submit(book.hold, x) for x in range(30)]
            eventually(book.holders)
            end()
            assert {type(future.exception(20)) for future in futures} == {gf.Cancelled}
            book.release()
        with pytest.raises(gf.GrainflowError, match="closed"):
            executor.submit(abs, 1)


@pytest.mark.slow
def test_late_workers_and_a_broker_restart(tcp, gate):
    tcp.start_broker()
    client = tcp.client()
    assert type(client.executor(wait=0.1).submit(abs, 1).exception()) is gf.NoWorkers
    with client.executor() as executor:
        try:
            futures = [executor.submit(gate, x) for x in range(9)]
            tcp.start_worker("w", "--lanes", 3)
            eventually(lambda: len(gate.entered()) == 3)
            tcp.signal_host(tcp.broker, signal.SIGKILL)
            tcp.start_broker()
        finally:
            gate.open()
    assert [future.result() for future in futures] == list(range(9))


def test_modules_uploads_broadcasts_and_prints_follow_the_calls(tcp, tmp_path, monkeypatch, capsys):
    def read():
        from executors_own import VALUE

        return VALUE, gf.device().state

    tcp.start_broker()
    tcp.start_worker("w")
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.syspath_prepend(project)
    with tcp.client() as client, client.executor(setup=lambda device: os.urandom(8)) as executor:
        futures = [executor.submit(lambda handle: handle.value, client.broadcast(x)) for x in range(20)]
        gc.collect()
        assert [future.result() for future in futures] == list(range(20))
        for value in (1, 22):
            (project / "executors_own.py").write_text(f"VALUE = {value}")
            importlib.invalidate_caches()
            importlib.import_module("executors_own")
            first, second = executor.submit(read).result(), executor.submit(read).result()
            assert first[0] == value and first == second  # and `setup` ran again only for the edit
            del sys.modules["executors_own"]
        name = client.upload(project / "executors_own.py", name="data")
        assert executor.submit(os.path.getsize, name).result() == len("VALUE = 22")
        executor.submit(print, "hello").result()
    assert "[w] hello" in capsys.readouterr().out


def test_options_that_make_no_sense_are_refused(client):
    lock = threading.Lock()
    for options, reason in [
        ({"errors": "return"}, "its own exception"),
        ({"max_workers": 2}, "every worker"),
        ({"setup": lambda device: lock}, "'lock'"),
    ]:
        with pytest.raises(TypeError, match=reason):
            client.executor(**options)


def test_run_in_executor(client):
    async def main():
        async with gf.AsyncClient(client.address) as remote:
            loop = asyncio.get_running_loop()
            with remote.executor() as executor:
                return await asyncio.gather(*(loop.run_in_executor(executor, pow, x, 2) for x in range(50)))

    assert asyncio.run(main()) == [x * x for x in range(50)]


def test_a_program_does_not_exit_before_its_futures_are_done(tmp_path):
    source = """
        import time
        import grainflow as gf

        executor = gf.Client(gf.LocalCluster(1)).executor(seed=1)
        for number in range(5):
            executor.submit(lambda: time.sleep(0.05) or number).add_done_callback(lambda done: print(done.result()))
    """
    assert run_script(tmp_path, source).split() == list("01234")


def test_ctrl_c_stops_the_calls(tmp_path):
    source = """
        import time
        import grainflow as gf

        with gf.Client(gf.LocalCluster(1)).executor() as executor:
            futures = [executor.submit(time.sleep, 100) for _ in range(10)]
            while not futures[0].running():
                time.sleep(0.01)
            print(flush=True)
            futures[0].result()
    """
    with start_script(tmp_path, source) as script:
        script.stdout.readline()
        script.send_signal(signal.SIGINT)
        assert script.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
