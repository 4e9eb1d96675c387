"""What `client.workers()`, `client.jobs()`, `status` and `top` show, and the bounds on the broker's history."""

import functools
import io
import json
import re
import signal
import subprocess
import sys
import time

import msgspec
import pexpect
import pytest
from rich.console import Console

import grainflow as gf
from clusters import COMMAND, eventually, in_background
from cuda_clusters import standin_environment
from grainflow.display.status import overview
from grainflow_broker.core import status
from grainflow_broker.core.state.timing import Activity
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from logbook import Logbook
from scripts import script_environment
from standin_device import Card, MigSlice
from wild_peers import Arena

NAME = "[/b]<i>:smile:\x1b[2J"
SHOWN = r"[/b]<i>:smile:\x1b[2J"
GIB = 1 << 30


def latest(client, name):
    return next((job for job in client.jobs(ended=True) if job.name == name), None)


def test_ended_jobs_say_how_they_ended(client):
    def ending(name):
        job = eventually(lambda: (job := latest(client, name)).ended_seconds_ago is not None and job)
        return job.state, job.failed, job.note

    client.map(abs, range(9), name="fine")
    client.map(lambda x: 1 / x, range(9), name="tolerant", errors="return")
    with pytest.raises(ZeroDivisionError):
        client.map(lambda x: 1 / x, [0], name="raises")
    with pytest.raises(ZeroDivisionError):
        client.map(abs, [0], name="no setup", setup=lambda device: 1 / 0)
    client.imap(time.sleep, [0.01] * 10_000, name="dropped").close()
    with client.job(lambda x, by: x / by, [1], name="recovers") as job:
        with pytest.raises(ZeroDivisionError):
            job.run(0)
        job.run(1)
    assert ending("fine") == ending("recovers") == ("done", 0, "")
    assert ending("tolerant") == ("done", 1, "")
    assert ending("raises") == ("failed", 1, "")
    assert ending("no setup") == ("failed", 0, "")
    assert ending("dropped") == ("cancelled", 0, "by its client")
    assert client.jobs() == []
    last = client.jobs(ended=True)[0]
    assert (last.id, last.round, last.done, last.total) == (job.id, 1, 1, 1)
    assert latest(client, "recovers").seconds == last.seconds > 0


def test_a_job_shows_its_progress_and_workers_their_shares(client, tmp_path):
    book = Logbook(tmp_path)
    with client.job(book.square, range(10), name="watched") as job:
        handle = job.start()
        eventually(lambda: book.holders() and latest(client, "watched").done == 9)
        workers = client.workers()
        assert {worker.name for worker in workers if worker.state == "busy"} == set(book.holders())
        assert sum(worker.share for worker in workers) == pytest.approx(1)
        book.release()
        counts = handle.result().counts
        workers = client.workers()
    assert {worker.name: worker.share * 10 for worker in workers} == pytest.approx(counts)
    assert sum(worker.grains_per_second for worker in workers) > 0
    assert all(worker.temperature is worker.throttling is None for worker in workers)


@pytest.mark.parametrize("grain_s", [0.01, 1, 30])
def test_speed_and_busy_time_are_right_for_short_grains_and_long(grain_s):
    activity = Activity()
    for count in range(1, int(120 / grain_s) + 1):
        activity.note(count * grain_s, grain_s, 1)
    assert activity.rates(120 + grain_s / 2, grain_s / 2) == pytest.approx((1 / grain_s, 1), rel=0.01)
    assert activity.rates(122.5, 0)[1] == pytest.approx(0.5, rel=0.01)
    assert activity.rates(126, 0) == (0, 0)


def settle(arena):
    while due := [peer for peer in arena.peers if peer.due]:
        arena.send(due[0], due[0].due.pop(0))
        arena.pass_time(0.001)


def test_time_left_follows_the_pace_and_is_blank_when_unknown():
    def left_s():
        return status.of(arena.scheduler.cluster, arena.now_s).jobs[0].seconds_left

    arena = Arena()
    worker, client = arena.join("worker"), arena.join("client")
    worker.hear = lambda message: batches.append(message) if isinstance(message, m.Batch) else None
    batches = []
    client.start_job(1, m.JobSpec(indexed=True, lanes=1), 10)
    settle(arena)
    assert left_s() is None
    for _ in range(3):
        arena.pass_time(30)
        batch = batches.pop(0)
        span = batch.start, batch.stop
        arena.send(worker, m.Report(batch.job, batch.batch, [(*span, 30.0)], [], [span], m.Times(), 30.0))
        arena.pass_time(0)
    arena.pass_time(20)
    assert left_s() == pytest.approx(7 * 30 - 20, abs=1)
    arena.pass_time(1000)
    assert left_s() is None


def test_history_is_bounded():
    arena = Arena()
    arena.join("worker")
    client = arena.join("client")
    for job in range(2 * limits.ENDED_JOBS):
        client.start_job(job, m.JobSpec(), 1)
        settle(arena)
    assert [int(job.id, 16) for job in status.of(arena.scheduler.cluster, 0).ended] == list(range(job, job // 2, -1))
    client.start_job(job + 1, m.JobSpec(rounds=True), 6)  # this peer starts a round as soon as one ends
    history = arena.scheduler.cluster.history
    while history.round_count < 2 * limits.BUSY_INTERVALS:
        peer = next(peer for peer in arena.peers if peer.due)
        arena.send(peer, peer.due.pop(0))
        arena.pass_time(0.05)
    (job,), (worker,) = arena.scheduler.cluster.jobs.values(), arena.scheduler.cluster.workers.values()
    assert len(job.past) == limits.PAST_ROUNDS
    assert limits.BUSY_INTERVALS / 2 < len(worker.timing.activity.ends) <= limits.BUSY_INTERVALS


def test_readings_that_stop_coming_are_left_blank():
    arena = Arena()
    supervisor, worker = arena.join("supervisor"), arena.join("worker")
    worker.due[0].supervisor = supervisor.id
    supervisor.due.append(m.Readings({"": m.Reading(temperature=50)}))
    settle(arena)
    assert [status.of(arena.scheduler.cluster, arena.now_s + s).workers[0].temperature for s in (1, 60)] == [50, None]


@pytest.mark.slow
def test_nvml_s_readings_arrive_and_a_refused_one_is_blank(tmp_path):
    hot = Card(memory=GIB, memory_used=GIB // 2, utilization=93, temperature=88, clock_event_reasons=0x1 | 0x4 | 0x20)
    shy = Card(refuses={"temperature": 3, "power": 4, "clock_event_reasons": 999})
    cards = [hot, shy, Card(temperature=55, mig_slices=[MigSlice()])]
    environment = script_environment(**standin_environment(tmp_path, cards=cards))

    def gauges():
        workers = [worker for worker in client.workers() if worker.kind == "cuda"]
        return [(w.utilization, w.memory_used, w.memory_total, w.temperature, w.power, w.throttling) for w in workers]

    with gf.LocalCluster(0, device="cpu") as cluster, gf.Client(cluster) as client:
        supervisor = subprocess.Popen([*COMMAND, "worker", cluster.address], env=environment)
        try:
            client.wait_for_workers(3, timeout=60)
            assert eventually(lambda: all(row[2] for row in gauges()) and gauges()) == [
                (93, GIB // 2, GIB, 88, 70.0, ("power", "thermal")),
                (0, 0, GIB, None, None, None),
                (None, 0, MigSlice.memory, 55, 70.0, ()),
            ]
            lines = screen(m.Status(0, client.workers(), []), 200)
            assert re.search(r"93% +0.5/1.0 GiB +88 C +70/300 W +power, thermal *$", lines[2])
            assert re.search(r"0% +0.0/1.0 GiB *$", lines[3])
            standin_environment(tmp_path, cards=[Card(temperature=41), Card(refuses={"memory": 15}), cards[2]])
            eventually(lambda: [row[2:4] for row in gauges()[:2]] == [(GIB, 41), (None, 40)])
        finally:
            supervisor.kill()
            supervisor.wait()


def screen(status, width, height=None):
    console = Console(file=io.StringIO(), width=width)
    console.print(overview(status, "", width, height))
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize(("width", "height"), [(80, 22), (120, 40), (200, 30)])
def test_a_large_cluster_fits_a_screen_with_its_numbers_whole(client, width, height):
    gauges = {"memory_used": 79 * GIB, "memory_total": 80 * GIB, "power": 699.0, "power_limit": 700.0}
    like = functools.partial(msgspec.structs.replace, client.workers()[0], kind="cuda", grains_per_second=1234.0)
    workers = [like(name=f"{number}-{'長' * 60}", host="h" * 60, **gauges) for number in range(100)]
    jobs = [gf.JobRecord("0" * 16, "j" * 200, "running", 1, 999_999, 1_000_000, 1.0, 90.0)] * 100
    lines = screen(m.Status(0, workers, jobs), width, height)
    assert height - 2 <= len(lines) <= height
    for text in ("1,234", "79.0/80.0 GiB", "699/700 W", "999,999/1,000,000", "1m30s", "more workers", "more jobs"):
        assert text in "\n".join(lines)


def test_status_lists_ended_jobs_after_open_ones(client):
    client.map(abs, [1], name=NAME)
    with client.job(abs, [1], name="open") as job:
        job.run()
        text, report = (
            in_background(subprocess.check_output, [*COMMAND, "status", client.address, *flags], text=True)
            for flags in ([], ["--json"])
        )
        text, report = text.result(), json.loads(report.result())
    assert list(report) == ["workers", "jobs", "runs"] and report["workers"][0]["power"] is None
    assert [(job["name"], job["state"]) for job in report["jobs"][:2]] == [("open", "idle"), (SHOWN, "done")]
    assert re.search(rf"{re.escape(SHOWN)} +\w{{8}} +done .* ago", text) and "\x1b" not in text


@pytest.mark.slow
def test_top_is_live_outlasts_the_broker_and_puts_the_terminal_back(tcp):
    tcp.start_broker()
    arguments = [*COMMAND[1:], "top", tcp.address, "--interval", "0.1"]
    environment = tcp.environment | {"TERM": "xterm"}
    with pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("No workers")
        with tcp.client().job(abs, [1], name=NAME) as job:
            job.start()
            terminal.expect_exact(f"{SHOWN} is waiting: no worker is connected")
        tcp.signal_host(tcp.broker, signal.SIGKILL)
        terminal.expect_exact("No answer")
        tcp.start_broker()
        terminal.expect_exact("No jobs")
        terminal.send("q")
        rest = terminal.read()
        assert "\x1b[?1049l" in rest and "\x1b[?25h" in rest and terminal.getecho()
    assert terminal.exitstatus == 0


def test_top_in_a_pipe_prints_one_table_after_another(client):
    command = [*COMMAND, "top", client.address, "--interval", "0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as top:
        rows = (line for line in top.stdout if line.startswith("local-1"))
        assert "CPU core" in next(rows) and "\x1b" not in next(rows)
        top.stdout.close()  # as `head` does
        assert top.stderr.read() == ""
