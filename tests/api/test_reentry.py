"""A client that is used from a signal handler, or by its own items, does not wait for itself."""

import logging
import threading

import pytest

import grainflow as gf
from clusters import eventually, in_background
from grainflow.journal import checkpoint
from grainflow.journal.database import Database
from scripts import run_script


def test_a_signal_handler_may_use_and_close_the_client_that_is_waiting(tmp_path):
    source = """
        import os, signal, time
        import grainflow as gf

        def on_signal(*_):
            print([job.name for job in client.jobs()])
            client.close()

        def signalling(pid):
            os.kill(pid, signal.SIGTERM)
            time.sleep(60)

        signal.signal(signal.SIGTERM, on_signal)
        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            try:
                client.map(signalling, [os.getpid()])
            except gf.Cancelled as error:
                print(error)
    """
    assert run_script(tmp_path, source) == "['signalling']\nthe client was closed\n"


@pytest.mark.parametrize("first_asking", [0, 5000], ids=["with the request", "when pulled"])
def test_items_that_use_their_own_client_get_an_error(client, first_asking):
    class Asking:
        def __len__(self):
            return 10_000

        def __getitem__(self, part):
            if part.stop > first_asking:
                client.workers()
            return list(range(10_000)[part])

    with pytest.raises(gf.GrainflowError, match="cannot be used by code that it is running"):
        client.map(abs, Asking())
    assert client.map(abs, [-1]) == [1]


@pytest.mark.parametrize("is_awaited", [True, False], ids=["by its caller", "by a thread"])
def test_the_client_serves_others_while_items_are_being_read(client, is_awaited):
    is_reading, may_go_on = threading.Event(), threading.Event()

    class Stalled:
        def __len__(self):
            return 10_000

        def __getitem__(self, part):
            if part.stop > 5000:
                is_reading.set()
                may_go_on.wait(60)
            return list(range(10_000)[part])

    with client.job(abs, Stalled()) as job:
        answer = in_background(job.run) if is_awaited else job.start()
        assert is_reading.wait(60)
        assert in_background(lambda: (len(client.workers()), client.map(abs, [-1]))).result(30) == (2, [1])
        may_go_on.set()
        assert answer.result(60).results == list(range(10_000))


def test_a_log_handler_may_use_the_client(client):
    seen = []

    class Asking(logging.Handler):
        def emit(self, record):
            seen.append((record.getMessage(), len(client.workers())))

    logging.getLogger("grainflow").addHandler(handler := Asking())
    try:
        with pytest.raises(gf.NoWorkers):
            client.map(abs, [1], needs=gf.Needs(gpu=True), wait=2.2)
    finally:
        logging.getLogger("grainflow").removeHandler(handler)
    assert [("is waiting for a worker" in text, workers) for text, workers in seen] == [(True, 2)]


def test_a_stalled_journal_slows_its_own_job_and_no_other(client, tmp_path, monkeypatch):
    is_stalled, may_write, ran = threading.Event(), threading.Event(), tmp_path / "ran"
    monkeypatch.setattr(checkpoint, "_BACKLOG_BYTES", 1 << 20)
    monkeypatch.setattr(
        Database,
        "set_arguments",
        lambda *args, real=Database.set_arguments: (is_stalled.set(), may_write.wait(60), real(*args)),
    )

    def grain(_):
        with ran.open("ab") as file:
            file.write(b".")
        return bytes(1 << 20)

    answer = in_background(client.map, grain, range(160), checkpoint=tmp_path / "run.db")
    assert is_stalled.wait(60)
    eventually(lambda: ran.stat().st_size > 40 and {worker.state for worker in client.workers()} == {"idle"})
    assert in_background(client.map, abs, [-1]).result(30) == [1] and ran.stat().st_size < 160
    may_write.set()
    assert len(answer.result(60)) == 160
