"""A script's settings hold in its grains, and what one client's grains change does not reach another's."""

import contextlib
import csv
import decimal
import gc
import importlib
import io
import locale
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import warnings

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually


@contextlib.contextmanager
def setting(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


def by_functions(get, set, value):
    return lambda: setting(get, set, value), lambda: get()


SENT = {
    "argv": by_functions(lambda: sys.argv, lambda words: setattr(sys, "argv", words), ["a.py", "--é", "\udcff"]),
    "recursion": by_functions(sys.getrecursionlimit, sys.setrecursionlimit, 4321),
    "digits": by_functions(sys.get_int_max_str_digits, sys.set_int_max_str_digits, 0),
    "csv": by_functions(csv.field_size_limit, csv.field_size_limit, 1 << 30),
    "socket": by_functions(lambda: socket.getdefaulttimeout(), socket.setdefaulttimeout, 77.0),
    "logging": by_functions(lambda: logging.root.manager.disable, logging.disable, logging.INFO),
    "locale": by_functions(
        lambda: locale.setlocale(locale.LC_TIME), lambda name: locale.setlocale(locale.LC_TIME, name), "C.UTF-8"
    ),
    "decimal": (lambda: decimal.localcontext(prec=5, rounding="ROUND_UP"), lambda: decimal.Decimal(1) / 3),
    "seterr": (lambda: np.errstate(divide="raise"), lambda: np.geterr()),
    "printing": (lambda: np.printoptions(formatter={"float": "<{}>".format}), lambda: str(np.ones(2))),
}


@pytest.mark.parametrize("name", SENT)
def test_a_setting_holds_while_the_script_has_it(alone, name):
    made, observe = SENT[name]
    usual = observe()
    with alone.executor() as pool:
        assert pool.submit(observe).result() == usual
        with made():
            changed = observe()
            job = alone.job(lambda _: observe(), [0])
            assert alone.map(lambda _: observe(), [0]) == [pool.submit(observe).result()] == [changed] != [usual]
        assert alone.map(lambda _: observe(), [0]) == [pool.submit(observe).result()] == [usual]
    with job:
        assert job.run().results == [changed]


def test_warning_filters_hold_without_importing_their_categories(alone, write):
    write("noisy.py", "class Noise(UserWarning): pass")

    class Own(UserWarning):
        pass

    class Derived(Own):
        pass

    def warn(kind):
        warnings.warn("careful", kind, stacklevel=1)
        return "noisy" in sys.modules

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", importlib.import_module("noisy").Noise)
        warnings.filterwarnings("error", "care", Own)
        results = alone.map(warn, [Derived, UserWarning], errors="return")
    assert (type(results[0]), results[1]) == (Derived, False)


def test_new_filters_alone_do_not_run_an_executor_s_setup_again(alone):
    def state():
        return gf.device().state

    with alone.executor(setup=lambda _: os.urandom(8)) as pool, warnings.catch_warnings():
        first = pool.submit(state).result()
        warnings.simplefilter("ignore", BytesWarning)
        assert pool.submit(state).result() == first
        with np.errstate(all="raise"):
            assert pool.submit(state).result() != first


@pytest.mark.parametrize("how", ["map", "executor"])
def test_modules_are_imported_as_before_the_script_s_settings(alone, write, how):
    write("first.py", "import decimal, warnings\ndecimal.getcontext().prec = 3\nwarnings.warn('old', FutureWarning)")
    write("second.py", "from decimal import Decimal\nimport first\nAT_IMPORT = Decimal(1) / 3")
    write("third.py", "from second import *\ndef thirds(_): return str(AT_IMPORT), str(Decimal(1) / 3)")
    with decimal.localcontext() as context, warnings.catch_warnings(), alone.executor() as pool:
        warnings.simplefilter("ignore")
        thirds = importlib.import_module("third").thirds
        context.prec = 5
        warnings.simplefilter("error", FutureWarning)
        assert list((alone if how == "map" else pool).map(thirds, [0])) == [thirds(0)] == [("0.333", "0.33333")]


def test_every_lane_has_the_script_s_settings_and_those_of_setup(lone_cluster, alone):
    class Look(gf.Grain):
        def result(self):
            import threading

            time.sleep(0.002)
            return threading.get_ident(), decimal.getcontext().prec, np.geterr()["over"]

    def seen(client, **options):
        with client.job(Look, range(24), lanes=3, **options) as job:
            results = job.run().results + job.run().results
        assert len({thread for thread, _, _ in results}) > 1
        return {result[1:] for result in results}

    with decimal.localcontext(prec=7):
        assert seen(alone, setup=lambda _: np.seterr(over="ignore")) == {(7, "ignore")}
    assert seen(lone_cluster.client()) == {(28, "warn")}


def test_a_setting_that_cannot_travel_warns_and_the_job_runs(alone, caplog):
    with np.errstate(call=socket.socket().close):
        assert alone.map(abs, [-1]) == [1]
    assert "numpy.seterrcall does not hold in grains" in caplog.text


@pytest.mark.slow
def test_a_library_that_a_grain_imports_gets_the_script_s_settings(alone):
    sklearn = pytest.importorskip("sklearn")
    with sklearn.config_context(working_memory=7):
        assert alone.map(lambda name: __import__(name).get_config()["working_memory"], ["sklearn"]) == [7]


@pytest.mark.slow
def test_pytorch_s_settings_follow_the_script_and_stay_with_their_client(lone_cluster, alone):
    torch = pytest.importorskip("torch")

    def look(_=None):
        import torch

        return (
            (torch.ones(1, requires_grad=True) * 2).requires_grad,
            str(torch.ones(1).dtype),
            torch.ones(1).device.type,
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.get_float32_matmul_precision(),
        )

    def spoil():
        import torch

        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float16)
        torch.set_default_device("meta")
        torch.set_num_threads(5)
        torch.manual_seed(0)

    usual = look()
    with (
        torch.no_grad(),
        setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
        setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        setting(lambda: False, lambda value: setattr(torch.backends.cudnn, "benchmark", value), True),
    ):
        assert alone.map(look, [0]) == [look()] != [usual]
    assert alone.map(look, [0]) == [usual]
    alone.on_each_worker(spoil)
    other = lone_cluster.client()
    assert other.map(look, [0]) == [usual]
    [(threads, seed)] = other.map(lambda _: (torch.get_num_threads(), torch.initial_seed()), [0])
    assert threads != 5 and seed != 0
    assert alone.map(look, [0])[0][:3] == (False, "torch.float16", "meta")


def change_everything():
    os.environ["LEFT"] = "behind"
    del os.environ["EVERYWHERE"]
    os.umask(0o027)
    sys.path.insert(0, "/left/behind")
    sys.stdin, sys.excepthook = None, print
    sys.setrecursionlimit(2345)
    sys.setswitchinterval(0.125)
    gc.disable()
    tempfile.tempdir = "/left/behind"
    multiprocessing.set_start_method("spawn")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.alarm(3600)
    warnings.simplefilter("error")
    logging.captureWarnings(True)
    logging.root.addHandler(logging.NullHandler())
    logging.getLogger("left").setLevel(logging.CRITICAL)
    logging.getLogger("behind").disabled = True
    decimal.getcontext().prec = 3
    np.seterr(all="raise")
    np.set_printoptions(precision=1)
    sys.modules["__main__"].left = "behind"
    return look_at_everything()


def look_at_everything():
    os.umask(mask := os.umask(0))
    return [
        b"LEFT" in os.environb,
        b"EVERYWHERE" in os.environb,
        mask,
        sys.path[0],
        sys.stdin is None,
        sys.excepthook is print,
        sys.getrecursionlimit(),
        sys.getswitchinterval(),
        gc.isenabled(),
        tempfile.gettempdir(),
        multiprocessing.get_start_method(allow_none=True),
        signal.getsignal(signal.SIGTERM) == signal.SIG_IGN,
        signal.getitimer(signal.ITIMER_REAL)[0] > 0,
        warnings.filters[0],
        warnings.showwarning.__module__,
        len(logging.root.handlers),
        logging.getLogger("left").level,
        logging.getLogger("behind").disabled,
        decimal.getcontext().prec,
        np.geterr(),
        np.get_printoptions()["precision"],
        hasattr(sys.modules["__main__"], "left"),
    ]


def test_what_grains_change_stays_with_their_client(lone_cluster, alone):
    usual = alone.on_each_worker(look_at_everything)["w"]
    changed = alone.on_each_worker(change_everything)["w"]
    assert all(one != other for one, other in zip(usual, changed, strict=True))
    with lone_cluster.client() as other:
        for _ in range(2):
            assert other.on_each_worker(look_at_everything)["w"] == usual
            assert alone.on_each_worker(look_at_everything)["w"] == changed
        assert other.on_each_worker(change_everything)["w"] == changed


def test_global_generators_go_on_for_their_client_and_start_afresh_for_the_next(lone_cluster, alone):
    def seed():
        random.seed(1)
        np.random.seed(1)

    def draw():
        return random.random(), np.random.random()

    alone.on_each_worker(seed)
    others = [lone_cluster.client().on_each_worker(draw)["w"] for _ in range(2)]
    own = alone.on_each_worker(draw)["w"]
    assert own == (random.Random(1).random(), np.random.RandomState(1).random())
    assert len({*own, *others[0], *others[1]}) == 6


def rewrap_buffer():
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")


def rewrap_detached():
    sys.stdout = io.TextIOWrapper(sys.stdout.detach())


def rewrap_original():
    sys.stdout = io.TextIOWrapper(sys.__stdout__.buffer)


def reopen():
    sys.stdout = os.fdopen(sys.stdout.fileno(), "w")


def silence():
    with open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), 1)


@pytest.mark.parametrize("change", [rewrap_buffer, rewrap_detached, rewrap_original, reopen, silence])
def test_a_grain_that_replaces_its_output_is_heard_and_so_is_the_next_client(lone_cluster, alone, capsys, change):
    alone.on_each_worker(lambda: change() or print("first"))
    assert capsys.readouterr().out == "[w] first\n"
    lone_cluster.client().on_each_worker(lambda: print("text") or os.write(1, b"bytes\n"))
    assert capsys.readouterr().out == "[w] text\n[w] bytes\n"


def test_a_job_keeps_its_folder_through_the_turns_of_others(alone, tmp_path):
    with alone.job(lambda _: os.getcwd(), [0], setup=lambda _: os.chdir(tmp_path)) as job:
        assert job.run().results == [str(tmp_path)] != alone.map(lambda _: os.getcwd(), [0])
        assert job.run().results == [str(tmp_path)]


@pytest.mark.slow
def test_a_worker_can_be_stopped_once_the_client_that_ignored_the_signal_has_gone(tcp):
    def is_ignored(pid):
        with open(f"/proc/{pid}/status") as status:
            return int(status.read().split("SigIgn:")[1].split()[0], 16) >> (signal.SIGTERM - 1) & 1

    tcp.start_broker()
    host = tcp.start_worker("w")
    with tcp.client() as client:
        [pid] = client.map(lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN) and os.getpid(), [0])
        assert is_ignored(pid)
    eventually(lambda: not is_ignored(pid))
    host.terminate()
    assert host.wait(30) == 0
