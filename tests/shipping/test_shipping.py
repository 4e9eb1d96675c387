"""The user's modules and files follow a job to workers that cannot see them."""

import importlib
import os
import shutil
import signal
import sys
import traceback

import pytest

import grainflow as gf
from clusters import TcpCluster, eventually
from logbook import Logbook


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with TcpCluster(folder, TMPDIR=str(folder)) as cluster:
        cluster.start_broker()
        cluster.start_worker("w", procs=2)
        cluster.client().wait_for_workers(2)
        yield cluster


@pytest.fixture
def remote(cluster):
    with cluster.client() as client:
        yield client


def version(_=None):
    import mine

    return mine.VERSION


def test_a_package_travels_with_what_it_imports_and_its_data(remote, write, tmp_path):
    write("shop/__init__.py", "from .prices import Price, total")
    write("shop/rates.txt", "3")
    write("loose/tax.py", "RATE = 10")
    write(
        "shop/prices.py",
        """
        import dataclasses, importlib, pathlib

        @dataclasses.dataclass
        class Price:
            amount: int

        def total(price):
            rate = int((pathlib.Path(__file__).parent / "rates.txt").read_text())
            return Price(price.amount * rate + importlib.import_module("loose.tax").RATE)
        """,
    )
    shop = importlib.import_module("shop")
    assert remote.map(shop.total, [shop.Price(1), shop.Price(2)]) == [shop.Price(13), shop.Price(16)]
    write("shop/rates.txt", "4")
    with remote.job(shop.total, [shop.Price(1)] * 50) as job:
        shutil.rmtree(tmp_path / "project" / "shop")  # so the workers cannot be reading the original
        assert job.run().results == [shop.Price(14)] * 50


def test_an_edit_takes_effect_in_the_next_job_and_not_in_an_open_one(cluster, remote, write):
    write("mine.py", "VERSION = 0")
    with remote.job(version, range(20)) as old:
        assert old.run().results == [0] * 20
        for number in range(1, 6):
            write("mine.py", f"VERSION = {number}")
            assert set(remote.on_each_worker(version).values()) == {number}
            assert old.run().results == [0] * 20


@pytest.mark.slow
def test_a_late_joiner_gets_the_job_s_own_version_and_moved_state(tcp, write, tmp_path):
    write(
        "mine.py",
        """
        import grainflow as gf

        class Counter(gf.Grain):
            count = 0

            def result(self):
                self.count += 1
                return "old", self.count, self.device.name
        """,
    )
    tcp.start_broker()
    first, client = tcp.start_worker("first"), tcp.client()
    with client.job(importlib.import_module("mine").Counter, range(3)) as job:
        job.run()
        write("mine.py", "VERSION = 'new'")
        assert client.map(version, [0]) == ["new"]
        tcp.start_worker("late")
        client.wait_for_workers(2)
        first.send_signal(signal.SIGTERM)
        assert first.wait(60) == 0
        done = job.run()
        assert (done.results, done.moved) == ([("old", 2, "late")] * 3, 0)


@pytest.mark.slow
def test_two_clients_never_see_each_other_s_module(cluster, tmp_path):
    source = """
import sys, grainflow as gf
sys.path.insert(0, sys.argv[1])

def version(_):
    import mine
    return mine.VERSION

with gf.Client() as client, client.job(version, range(50)) as job:
    job.run()
    open(sys.argv[1] + ".ready", "w").close()
    while not all(__import__("os").path.exists(name + ".ready") for name in sys.argv[2:]):
        job.run()
    print({each for _ in range(50) for each in job.run().results + client.map(version, range(5))})
"""
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
        (folder / "mine.py").write_text(f"VERSION = {folder.name!r}")
    scripts = [cluster.run_script(source, folder, *folders) for folder in folders]
    assert [(script.wait(60), script.log.read_text()) for script in scripts] == [(0, "{'a'}\n"), (0, "{'b'}\n")]
    with pytest.raises(ModuleNotFoundError):
        cluster.client().map(version, [0])


def test_a_module_is_imported_once_while_it_stays_the_same(remote, write):
    write("mine.py", "import os\nVERSION = os.urandom(8)")
    assert remote.on_each_worker(version) == remote.on_each_worker(version)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_grain_s_child_process_can_import_and_be_terminated(remote, write, method):
    write("mine.py", "VERSION = 1")
    write("tasks.py", "import time\ndef task(name): return __import__(name).__name__")

    def grain(_):
        import multiprocessing

        import tasks

        with multiprocessing.get_context(method).Pool(1) as pool:
            name = pool.apply(tasks.task, ["mine" if method == "fork" else "tasks"])
            pool.apply_async(tasks.time.sleep, [3600])
            return name

    assert remote.map(grain, [0]) == ["mine" if method == "fork" else "tasks"]


def test_a_reduce_may_be_the_first_to_import(remote, write):
    write("mine.py", "VERSION = 1")
    assert remote.map_reduce(abs, range(2), lambda left, right: left + right + version()) == 2


def test_a_traceback_shows_the_client_s_source(remote, write):
    write("mine.py", "def fail(item):\n    return item / 0  # here\n")
    with pytest.raises(ZeroDivisionError) as caught:
        remote.map(importlib.import_module("mine").fail, [1])
    assert "return item / 0  # here" in "".join(traceback.format_exception(caught.value))


def test_a_missing_package_names_the_worker_and_itself(remote, write, tmp_path, monkeypatch):
    write("site-packages/installed_here.py", "def f(item): return item")
    monkeypatch.syspath_prepend(tmp_path / "project" / "site-packages")
    with pytest.raises(ModuleNotFoundError, match=r"Worker w-\d needs installed_here"):
        remote.map(importlib.import_module("installed_here").f, [1])


def test_a_package_that_was_installed_from_a_path_travels(remote, write, tmp_path, monkeypatch):
    write("site-packages/by_hand.py", "def f(item): return -item")
    write("site-packages/by_hand-1.dist-info/direct_url.json", "{}")
    write("site-packages/by_hand-1.dist-info/RECORD", "by_hand.py,,")
    monkeypatch.syspath_prepend(tmp_path / "project" / "site-packages")
    assert remote.map(importlib.import_module("by_hand").f, [1]) == [-1]


def read(name):
    with open(name) as file:
        return file.read()


def test_uploads_open_by_their_relative_names_and_follow_edits(cluster, remote, write, tmp_path):
    write("kernels/add.cu", "first")
    write("data/deep/é 1.txt", "deep")
    (tmp_path / "outside.txt").write_text("outside")
    names = [remote.upload("kernels/add.cu"), remote.upload("data"), remote.upload(tmp_path / "outside.txt")]
    assert names == ["kernels/add.cu", "data", "outside.txt"]
    assert remote.upload("data/deep") == "data/deep"
    assert remote.map(read, ["kernels/add.cu", "data/deep/é 1.txt", "outside.txt"]) == ["first", "deep", "outside"]
    write("kernels/add.cu", "later")
    assert remote.map(read, ["kernels/add.cu"]) == ["later"]
    (tmp_path / "outside.txt").unlink()
    listed = remote.map(lambda top: sorted(name for _, _, names in os.walk(top) for name in names), ["."])
    assert listed == [["add.cu", "outside.txt", "é 1.txt"]]
    with pytest.raises(FileNotFoundError):
        cluster.client().map(read, ["outside.txt"])
    with pytest.raises(FileNotFoundError, match="nothing"):
        remote.upload("nothing")
    with pytest.raises(ValueError, match="relative name"):
        remote.upload("data", name="../data")


def test_an_embedded_cluster_follows_the_client_s_folder_and_path(client, write):
    write("mine.py", "VERSION = 7")
    write("near.txt", "near")
    assert client.map(lambda name: (read(name), version()), ["near.txt"]) == [("near", 7)]


@pytest.mark.slow
def test_a_supervisor_takes_its_cache_with_it_and_clears_a_killed_one_s(tcp, write, tmp_path):
    def caches():
        return [name for name in os.listdir(tmp_path) if name.startswith("grainflow-cache-")]

    write("mine.py", "VERSION = 1")
    tcp.start_broker()
    client = tcp.client()
    for number in signal.SIGKILL, signal.SIGTERM:
        host = tcp.start_worker("w", TMPDIR=str(tmp_path))
        assert client.map(version, [0]) == [1] and len(caches()) == 1
        tcp.signal_host(host, number)
        host.wait(60)
        eventually(lambda: not client.workers())
    assert not caches()


def test_each_worker_answers_once(remote, tmp_path):
    book = Logbook(tmp_path)
    answers = remote.on_each_worker(lambda: book.note(0) or (gf.device().name, sys.version))
    assert answers == {name: (name, sys.version) for name in ("w-0", "w-1")}
    assert len(book.entries()) == 2
    with pytest.raises(ZeroDivisionError, match="on worker w-1"):
        remote.on_each_worker(lambda: 1 / (gf.device().name != "w-1"))


def test_a_checkpoint_notices_an_edit_to_a_module(client, write, tmp_path):
    write("mine.py", "VERSION = 1")
    mine = importlib.import_module("mine")
    client.map(lambda _: mine.VERSION, [0], checkpoint=tmp_path / "journal")
    mine.VERSION = 2
    with pytest.raises(gf.CheckpointError, match=r"mine\.VERSION"):
        client.map(lambda _: mine.VERSION, [0], checkpoint=tmp_path / "journal")
