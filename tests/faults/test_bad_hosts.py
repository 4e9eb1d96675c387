"""One host is broken, slow to prepare or short of something, and the others finish the job."""

import os
import resource
import subprocess
import sys
import time

import psutil
import pytest

import grainflow as gf
from clusters import COMMAND, eventually, in_background, pids
from logbook import Logbook, squares


@pytest.fixture(scope="module")
def cluster():
    with gf.LocalCluster(3, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def three(cluster):
    with gf.Client(cluster) as client:
        if stuck := [worker for worker in client.wait_for_workers(3) if worker.state != "idle"]:
            client.restart_workers(*stuck, force=True)
        yield client


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def warnings_about(name, caplog):
    return [record.message for record in caplog.records if name in record.message]


def square_slowly(item):
    time.sleep(0.002)
    return item * item


def through_executor(client, function, items, errors, **options):
    with client.executor(**options) as executor:
        return [each.exception() or each.result() for each in [executor.submit(function, item) for item in items]]


CALLS = {"map": gf.Client.map, "imap": gf.Client.imap, "executor": through_executor}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("retries", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("broken", "count"), [(1, 3), pytest.param(2, 4, marks=pytest.mark.slow)])
def test_workers_that_fail_every_grain_spoil_a_few_and_with_a_retry_none(broken, count, retries, kind, caplog):
    names = [f"local-{number}" for number in range(broken)]

    def grain(item):
        if gf.device().name in names:
            raise OSError("no driver")
        return square_slowly(item)

    with gf.LocalCluster(count, device="cpu") as cluster, gf.Client(cluster) as client:
        client.wait_for_workers(count)
        results = list(CALLS[kind](client, grain, range(600), errors="return", retries=retries))
    wrong = [result for result, right in zip(results, squares(600), strict=True) if result != right]
    assert len(wrong) <= (0 if retries else 10 * broken)
    assert all(isinstance(error, OSError) for error in wrong)
    for name in names:
        (warning,) = warnings_about(name, caplog)
        assert "OSError: no driver" in warning


def raises():
    raise OSError("no driver")


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (raises, "raised OSError: no driver"),
        pytest.param(lambda: os._exit(139), "exited with status 139", marks=pytest.mark.slow),
        pytest.param(lambda: time.sleep(3600), "is still loading", marks=pytest.mark.slow),
    ],
    ids=["raises", "crashes", "hangs"],
)
@pytest.mark.parametrize("where", ["setup", "loading"])
def test_the_others_finish_where_one_worker_cannot_prepare(three, book, caplog, trouble, said, where):
    def prepare(*_):
        if gf.device().name == "local-0":
            trouble()

    class Loaded:
        def __reduce__(self):
            return prepare, ()

    captured = Loaded() if where == "loading" else None
    options = {"setup": prepare} if where == "setup" else {}
    answer = in_background(three.map, lambda item: captured or book.square(item), range(60), **options)
    eventually(lambda: warnings_about("local-0", caplog))
    book.release()
    assert answer.result(60) == squares(60)
    (warning,) = warnings_about("local-0", caplog)
    assert said in warning
    assert "local-0" not in {worker for _, worker, _ in book.entries()}


def test_a_setup_that_raises_everywhere_is_the_error_with_no_warning(three, caplog):
    with pytest.raises(OSError, match="no driver"):
        three.map(abs, range(60), setup=lambda _: raises(), retries=3, errors="return")
    assert not caplog.records


@pytest.mark.parametrize("trouble", ["full disk", "no reader", "stalled reader"])
@pytest.mark.slow
def test_a_log_that_cannot_be_written_fails_no_grain(tcp, trouble):
    tcp.start_broker()
    command = [*COMMAND, "worker", tcp.address, "--device", "cpu", "--procs", "1"]
    with open("/dev/full", "w") as full:
        log = full if trouble == "full disk" else subprocess.PIPE
        with subprocess.Popen(command, env=tcp.environment, stdout=log, stderr=subprocess.STDOUT) as host:
            try:
                if trouble == "no reader":
                    host.stdout.close()
                assert tcp.client().map(lambda _: print("." * 4000), range(50)) == [None] * 50
            finally:
                host.kill()


def test_a_grain_that_closes_its_output_harms_no_later_one(client, capsys):
    client.on_each_worker(lambda: sys.stdout.close())
    assert client.map(print, ["still here"]) == [None]
    assert "still here" in capsys.readouterr().out


@pytest.mark.slow
def test_an_item_too_large_for_a_worker_fails_alone(tcp):
    tcp.start_broker()
    host, client = tcp.start_worker("small"), tcp.client()
    worker = psutil.Process(client.wait_for_workers(1)[0].pid)
    most = worker.memory_info().vms + (200 << 20)
    for process in worker, psutil.Process(host.pid):
        process.rlimit(resource.RLIMIT_AS, (most, most))
    results = client.map(len, [b"ab", bytes(most), b"abc"], errors="return")
    assert results[::2] == [2, 3]
    assert isinstance(results[1], gf.WorkerLost) and "grain 1 " in str(results[1]) and "MemoryError" in str(results[1])


@pytest.mark.slow
def test_a_grain_that_takes_its_host_down_fails_alone(tcp):
    def grain(item):
        if item == 7:
            os.killpg(0, 9)  # its own host, which has a session to itself
        return square_slowly(item)

    def is_done():
        hosts[:] = [host if host.poll() is None else tcp.start_worker(f"w{at}") for at, host in enumerate(hosts)]
        return answer.done()

    tcp.start_broker()
    hosts = [tcp.start_worker("w0"), tcp.start_worker("w1")]
    answer = in_background(tcp.client().map, grain, range(40), errors="return")
    eventually(is_done, 100)
    results = answer.result()
    assert isinstance(lost := results.pop(7), gf.WorkerLost) and "grain 7 " in str(lost)
    assert results == [item * item for item in range(40) if item != 7]


@pytest.mark.slow
def test_a_worker_that_alone_gets_sigterm_is_restarted_and_that_is_logged(tcp):
    tcp.start_broker()
    host, client = tcp.start_worker("w"), tcp.client()
    psutil.Process(old := client.wait_for_workers(1)[0].pid).terminate()
    eventually(lambda: pids(client).get("w", old) != old)
    assert "w was stopped by SIGTERM; restarting it" in host.log.read_text()


@pytest.mark.slow
def test_a_call_raises_if_the_embedded_supervisor_dies(book):
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        answer = in_background(client.map, book.hold, [0])
        psutil.Process(eventually(book.holders)["local-0"]).parent().kill()
        with pytest.raises(gf.GrainflowError, match="supervisor has stopped"):
            answer.result(60)


@pytest.mark.slow
def test_a_broker_without_descriptors_says_so_and_recovers(tcp, caplog):
    broker = tcp.start_broker()
    tcp.start_worker("w")
    client = tcp.client()
    client.wait_for_workers(1)
    process = psutil.Process(broker.pid)
    _, most = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (8, most))
    eventually(lambda: client.workers() and "run out of file descriptors" in caplog.text)
    assert "ulimit -n" in broker.log.read_text()
    assert client.map(abs, [-1]) == [1]
    process.rlimit(resource.RLIMIT_NOFILE, (most, most))
    assert tcp.client().map(abs, [-2]) == [2]


@pytest.mark.slow
def test_a_broker_without_memory_says_so_and_goes_on(tcp):
    broker = tcp.start_broker()
    tcp.start_worker("w", GRAINFLOW_DIRECT="off")
    client = tcp.client()
    assert client.map(len, [bytes(20 << 20)]) == [20 << 20]
    process = psutil.Process(broker.pid)
    most = process.memory_info().vms + (100 << 20)
    process.rlimit(resource.RLIMIT_AS, (most, most))
    with pytest.raises(gf.GrainflowError, match="broker has run out of memory"):
        in_background(client.map, len, [bytes(1 << 30)]).result(60)
    assert tcp.client().map(abs, [-2]) == [2]


def test_an_older_worker_is_named_once_and_still_works(tcp, caplog):
    tcp.start_broker()
    old = "import grainflow_protocol as p; p.VERSION = ''; import grainflow_protocol.wire.features as f; f.ALL = ()"
    tcp.start_worker("old", **tcp.patched(old))
    client = tcp.client()
    assert [client.map(abs, [-1], setup=id) for _ in range(2)] == [[1], [1]]
    (warning,) = warnings_about("worker old", caplog)
    assert "runs grainflow 0.1.0" in warning
    with pytest.raises(gf.GrainflowError, match=r"worker old runs grainflow 0\.1\.0, which cannot restart"):
        client.restart_workers()
