"""`gf.report`, `on_report`, stopping a trial, and cancelling gently."""

import asyncio
import concurrent.futures
import itertools
import queue
import signal
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner

import grainflow as gf
from clusters import eventually, in_background, pids
from grainflow.cli.main import main
from scripts import start_script


def train(epochs):
    for epoch in range(epochs):
        gf.report(epoch=epoch)
    return epochs


def endless(marker):
    """It writes its marker only if it is stopped gently."""
    try:
        for epoch in itertools.count():
            gf.report(epoch=epoch, note="[red]<b>")
            time.sleep(0.005)
    finally:
        with open(marker, "a") as file:
            file.write("ended")


def epochs_by_index(reports):
    found = {}
    for report in reports:
        found.setdefault(report.index, []).append(report.values["epoch"])
    return found


async def on_async(client, **options):
    async with gf.AsyncClient(client.address) as other:
        return await other.map(train, [50] * 4, **options)


CALLS = {
    "map": lambda client, **options: client.map(train, [50] * 4, **options),
    "imap": lambda client, **options: list(client.imap(train, iter([50] * 4), **options)),
    "reduce": lambda client, **options: client.map_reduce(train, [50] * 4, gf.add, **options),
    "lanes": lambda client, **options: client.job(train, [50] * 4, lanes=2, **options).run(),
    "flow": lambda client, **options: client.flow([50] * 4, **options).map(train).sum(),
    "executor": lambda client, **options: list(client.executor(**options).map(train, [50] * 4)),
    "async": lambda client, **options: asyncio.run(on_async(client, **options)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_report_arrives_in_order_before_the_call_returns(client, call):
    reports = []
    call(client, on_report=reports.append)
    assert epochs_by_index(reports) == {index: list(range(50)) for index in range(4)}
    assert {report.worker for report in reports} <= {"local-0", "local-1"}


def test_values_are_copied_and_scalars_become_numbers(client):
    def grain(_):
        history = np.zeros(2)
        gf.report(loss=np.float32(0.5), history=history)
        history += 1

    reports = []
    client.map(grain, [0], on_report=reports.append)
    assert type(reports[0].values["loss"]) is float and reports[0].values["history"].tolist() == [0, 0]
    with pytest.raises(gf.LimitExceeded, match="a report takes"):
        client.map(lambda _: gf.report(weights=bytes(2 << 20)), [0], on_report=reports.append)
    with pytest.raises(gf.PickleError, match=r"gf\.report"):
        client.map(lambda _: gf.report(lock=threading.Lock()), [0], on_report=reports.append)


def test_a_flood_is_thinned_but_keeps_its_order_and_its_last_report(client):
    reports = []
    client.map(train, [300_000], on_report=reports.append)
    epochs = epochs_by_index(reports)[0]
    assert epochs == sorted(set(epochs)) and epochs[-1] == 299_999 and len(epochs) < 150_000


def test_a_slow_listener_costs_reports_and_not_memory(tcp, caplog):
    tcp.start_broker(**tcp.patched("from grainflow_protocol.wire import limits\nlimits.UNREAD_REPORT_BYTES = 100"))
    tcp.start_worker("box")
    client, watcher, heard = tcp.client(), tcp.client(), []

    def slow(report):
        heard.append(report)
        eventually(lambda: not watcher.jobs())

    def grain(_):
        return [gf.report(text="x" * 150) or time.sleep(0.01) for _ in range(40)]

    client.map(grain, [0], on_report=slow)
    assert 0 < len(heard) < 40 and "cannot keep up" in caplog.text


def test_a_stopped_trial_runs_its_finally_and_is_no_failure(client, tmp_path):
    before, heard = pids(client), []
    markers = [tmp_path / str(n) for n in range(12)]

    def prune(report):
        heard.append(report)
        report.stop()

    results = client.map(endless, markers, errors="return", max_errors=0, retries=2, on_report=prune)
    assert [type(result) for result in results] == [gf.Stopped] * 12 and len(heard) == 12
    assert [marker.read_text() for marker in markers] == ["ended"] * 12
    assert pids(client) == before and {worker.note for worker in client.workers()} == {""}
    assert client.jobs(ended=True)[0].state == "done"
    with pytest.raises(gf.Stopped, match="grain 0 of endless"):
        client.map(endless, markers[:1], on_report=prune)


def test_only_that_grain_of_that_round_stops(client):
    def grain(index, stopping):
        while index == stopping:
            gf.report(waiting=True)
        gf.report(waiting=False)

    with client.job(grain, range(2), errors="return", on_report=lambda r: r.values["waiting"] and r.stop()) as job:
        assert [type(each) for each in job.run(1).results] == [type(None), gf.Stopped]
        assert job.run(None).results == [None, None]


def test_a_vectorized_call_stops_as_one_and_so_does_a_gang(client, tmp_path):
    markers = [tmp_path / "a", tmp_path / "b"]
    options = {"vectorize": 2, "errors": "return", "on_report": gf.Report.stop}
    assert {type(each) for each in client.map(lambda some: endless(some[0]), markers, **options)} == {gf.Stopped}
    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as own, pytest.raises(gf.Stopped):
        own.gang(lambda comm: endless(markers[1]), 2, on_report=lambda report: report.index == 1 and report.stop())


def test_reports_are_heard_while_nobody_waits_and_show_in_status(client, tmp_path):
    heard = queue.Queue()
    with client.job(endless, [tmp_path / "marker"], on_report=heard.put) as job:
        handle = job.start()
        report = heard.get(timeout=30)
        assert "reports: endless #0 epoch=" in (shown := CliRunner().invoke(main, ["status", client.address]).output)
        assert "note=[red]<b>" in shown
        report.stop()
        with pytest.raises(gf.Stopped):
            handle.result()


def test_the_progress_bar_shows_the_latest(client, capsys):
    client.map(lambda _: gf.report(loss=0.25, note="[red]"), [0], progress=True)
    assert "loss=0.25 note=[red]" in " ".join(capsys.readouterr().err.split())


def test_a_long_report_leaves_room_for_the_bar(client, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    client.map(lambda _: gf.report(**{f"value{n}": n for n in range(20)}), [0], progress=True, name="training")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("training " + "━" * 24 + " 1/1 0:00:0") and "value0=0" in line


def test_a_stop_that_ends_the_call_says_how_to_go_on(client):
    def train(_):
        while True:
            gf.report(loss=1)

    with pytest.raises(gf.Stopped, match='pass errors="return"'):
        client.map(train, [0], on_report=lambda report: report.stop())


def test_an_error_in_on_report_ends_the_call(client, tmp_path):
    with pytest.raises(KeyError, match="on_report"):
        client.map(endless, [tmp_path / "marker"], on_report=lambda report: report.values["loss"])
    eventually((tmp_path / "marker").exists)
    with pytest.raises(TypeError, match=r"on_report\(report\)"):
        client.map(train, [1], on_report=lambda: None)


def test_a_stop_reaches_a_grain_that_is_run_again(tcp, tmp_path):
    tcp.start_broker()
    tcp.start_worker("box")

    def restart_and_stop(report):
        tcp.signal_host(tcp.broker, signal.SIGKILL)
        report.stop()
        tcp.start_broker()

    with pytest.raises(gf.Stopped, match="told to stop"):
        tcp.client().map(endless, [tmp_path / "marker"], on_report=restart_and_stop)


def test_cancelling_asks_first_and_waits_for_cancel_grace(client, tmp_path):
    def slow_to_stop(marker):
        try:
            endless(tmp_path / "other")
        finally:
            time.sleep(1.5)  # longer than a silent grain gets
            marker.touch()

    before = pids(client)
    answer = in_background(client.map, slow_to_stop, [tmp_path / "marker"])
    eventually(lambda: any(worker.report for worker in client.workers()))
    client.cancel("slow_to_stop")
    with pytest.raises(gf.Cancelled):
        answer.result(30)
    eventually(lambda: all(worker.state == "idle" for worker in client.workers()))
    assert (tmp_path / "marker").exists() and pids(client) == before


def test_a_grain_that_does_not_stop_is_ended_after_cancel_grace():
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        heard = threading.Event()
        with client.job(
            lambda _: gf.report() or time.sleep(600), [0], cancel_grace=0.1, on_report=lambda _: heard.set()
        ) as job:
            job.start()
            assert heard.wait(30)
        assert client.map(abs, [-1]) == [1]


def test_ctrl_c_lets_trials_finish_up_before_an_embedded_cluster_ends(tmp_path):
    source = f"""
        import time, grainflow as gf

        def train(_):
            try:
                while True:
                    gf.report()
                    time.sleep(0.01)
            finally:
                time.sleep(0.3)
                open({str(tmp_path / "saved")!r}, "w").close()

        with gf.Client() as client:
            client.map(train, [0], on_report=lambda _: print("running"))
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert (tmp_path / "saved").exists()


def test_an_executor_numbers_reports_by_submission_and_cancels_whatever_has_not_started(client, tmp_path):
    heard, markers = {}, [tmp_path / str(n) for n in range(12)]
    with client.executor(on_report=lambda report: heard.setdefault(report.index, report)) as executor:
        list(executor.map(abs, range(200)))  # quick calls, after which many are sent ahead
        futures = [executor.submit(endless, marker) for marker in markers]
        eventually(lambda: len(heard) == 2)
        started = {number - 200 for number in heard}
        assert {n for n, future in enumerate(futures) if not future.cancel()} == started
        for report in heard.values():
            report.stop()
        assert not concurrent.futures.wait(futures, 30).not_done
        assert {n for n, marker in enumerate(markers) if marker.exists()} == started
        assert all(isinstance(futures[n].exception(), gf.Stopped) for n in started)
        assert executor.submit(abs, -1).result() == 1


def test_shutting_down_and_callbacks_cancel_calls_that_have_been_sent(client, tmp_path):
    heard, markers = {}, [tmp_path / str(n) for n in range(4)]
    executor = client.executor(on_report=lambda report: heard.setdefault(report.index, report))
    futures = [executor.submit(endless, marker) for marker in markers]
    eventually(lambda: len(heard) == 2 and all(future.running() for future in futures))
    first, second = (future for n, future in enumerate(futures) if n not in heard)
    first.add_done_callback(lambda _: second.cancel())
    executor.shutdown(wait=False, cancel_futures=True)
    for report in heard.values():
        report.stop()
    executor.shutdown()
    assert first.cancelled() and second.cancelled() and sum(marker.exists() for marker in markers) == 2


def test_in_a_plain_loop_and_in_setup_it_does_nothing(client):
    reports = []
    assert train(3) == 3
    assert client.map(abs, [-1], setup=lambda _: gf.report(step=0), on_report=reports.append) == [1] and not reports
