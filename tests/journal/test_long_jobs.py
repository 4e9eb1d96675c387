"""Clients that are killed or asleep, and workers that do not live long."""

import contextlib
import os
import random
import re
import shutil
import signal
import socket
import time

import cloudpickle
import numpy as np
import pytest

import grainflow as gf
from clusters import eventually, in_background, pids
from grainflow.journal.database import Database
from grainflow.ledger import replay
from grainflow_protocol.settings import host_and_port
from grainflow_protocol.wire import limits
from logbook import Logbook, Tally

PARTICLES = """
import dataclasses, hashlib, sys, time, numpy as np, grainflow as gf

@dataclasses.dataclass
class Summary:
    centre: np.ndarray

class Cloud(gf.Grain):
    def init(self):
        self.at = np.random.default_rng(self.item).random((50, 2))
        self.speed = np.zeros_like(self.at)

    def input(self, centre, slow):
        time.sleep(0.006 if self.device.name == slow else 0.001)
        self.speed += 0.01 * (centre - self.at) + np.random.default_rng([self.item, self.round]).normal(0, 1e-3, 2)
        self.at += self.speed

    def result(self):
        return Summary(self.at.mean(axis=0))

def simulate(step):
    centre = np.zeros(2)
    for number in range(200):
        summaries = step(number, centre, "a" if number // 40 % 2 else "")
        assert {type(summary) for summary in summaries} == {Summary}
        centre = np.mean([summary.centre for summary in summaries], axis=0)

def plain_step(number, *arguments):
    for cloud in clouds:
        cloud.round = number
        cloud.input(*arguments)
    return [cloud.result() for cloud in clouds]

def spread_step(number, *arguments):
    done = job.run(*arguments)
    print("restored" if done.restored else "ran", number, flush=True)
    return done.results

if sys.argv[1] == "plain":
    time.sleep = lambda seconds: None
    clouds = [Cloud(item, item) for item in range(24)]
    for cloud in clouds:
        cloud.init()
    simulate(plain_step)
else:
    with gf.Client() as client, client.job(Cloud, range(24), checkpoint=sys.argv[1]) as job:
        simulate(spread_step)
        clouds = job.grains()
print("digest", hashlib.sha256(np.array([cloud.at for cloud in clouds]).tobytes()).hexdigest())
"""

SUMMER = """
import os, sys, time, grainflow as gf

WORDS = {"a set", "whose", "order", "differs", "in each", "process"}

def draw(item):
    time.sleep(float(os.environ.get("GRAIN_S", 0)))
    with open(log, "a") as file:
        print(item, file=file)
    return gf.rng().random(dtype="float32") * len(WORDS)

log = sys.argv[2]
with gf.Client() as client:
    print("starting", flush=True)
    options = {"checkpoint": sys.argv[1]} if sys.argv[1] else {}
    print("sum", float(client.map_reduce(draw, range(10_000), gf.add, seed=3, **options)).hex())
"""

MAPPER = """
import pathlib, pickle, sys, grainflow as gf

grain = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
print(gf.Client().map(grain, range(10_000), seed=1, checkpoint=sys.argv[2]))
"""

FILLER = """
import resource, sys, grainflow as gf

with gf.Client() as client:
    def run(count):
        with client.job(lambda item, size: bytes(size), range(4), checkpoint=sys.argv[1]) as job:
            return [job.run(10 if number < 2 else 1 << 20).restored for number in range(count)]

    run(2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
    try:
        run(4)
    except gf.CheckpointError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    print(run(4))
"""


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def output_of(process):
    assert process.wait(90) == 0, process.log.read_text()
    return process.log.read_text()


def wait_for_text(process, text):
    eventually(lambda: text in process.log.read_text() or process.poll() is not None, 60)


@pytest.mark.slow
def test_a_simulation_ends_bit_identical_to_a_plain_loop(tcp, tmp_path):
    tcp.start_broker()
    tcp.start_worker("a")
    doomed = tcp.start_worker("b")
    plain, script = tcp.run_script(PARTICLES, "plain"), tcp.run_script(PARTICLES, tmp_path / "journal")
    wait_for_text(script, "ran 30\n")
    tcp.signal_host(doomed, signal.SIGKILL)
    doomed = tcp.start_worker("c")
    wait_for_text(script, "ran 110\n")
    tcp.signal_host(script, signal.SIGKILL)
    script = tcp.run_script(PARTICLES, tmp_path / "journal")
    tcp.start_worker("d")
    wait_for_text(script, "ran 160\n")
    tcp.signal_host(doomed, signal.SIGKILL)
    output = output_of(script)
    assert "restored 30\n" in output
    assert output.splitlines()[-1] == output_of(plain).strip()


@pytest.mark.slow
def test_a_client_killed_at_any_moment_goes_on_to_the_same_sum(tcp, tmp_path):
    tcp.start_broker()
    tcp.start_worker("w", procs=2, GRAIN_S="0.0007")
    journal, log, draw = tmp_path / "journal", tmp_path / "log", random.Random(1)
    log.touch()

    def count():
        return log.read_bytes().count(b"\n")

    for more in [0, 0, *(draw.randrange(1500, 2500) for _ in range(4))]:
        script, until = tcp.run_script(SUMMER, journal, log), count() + more
        wait_for_text(script, "starting")
        time.sleep(draw.uniform(0, 0.02))  # a random moment, which may be while the file is made
        eventually(lambda script=script, until=until: count() >= until or script.poll() is not None)
        tcp.signal_host(script, signal.SIGKILL)
        assert "Error" not in script.log.read_text()
    before = count()
    resumed = output_of(tcp.run_script(SUMMER, journal, log))
    assert count() - before < 10_000
    tcp.start_worker("quick")
    # Each run also warns that GRAIN_S differs, and names whichever worker read it first.
    (total,) = re.findall("^sum .*", resumed, re.MULTILINE)
    assert total in output_of(tcp.run_script(SUMMER, "", log)).splitlines()


def test_a_client_killed_at_70_percent_runs_only_the_rest(tcp, tmp_path, book):
    def grain(item):
        if item >= 7000:
            book.hold(item)
        book.note(item)
        return gf.rng().random()

    def saved_count():
        shutil.copy(journal, tmp_path / "copy")  # the journal itself is locked
        # The file shows a write before it is committed. With SQLite's rollback file, the copy is what a kill leaves.
        (tmp_path / "copy-journal").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(f"{journal}-journal", tmp_path / "copy-journal")
        with contextlib.suppress(Exception), contextlib.closing(Database(str(tmp_path / "copy"))) as copy:
            return sum(stop - start for _, header in copy.headers(1) for start, stop in header.spans)

    client, _ = started(tcp)
    journal, source = tmp_path / "journal", tmp_path / "grain.pickle"
    source.write_bytes(cloudpickle.dumps(grain))
    script = tcp.run_script(MAPPER, source, journal)
    eventually(book.holders)
    eventually(lambda: saved_count() == 7000)
    tcp.signal_host(script, signal.SIGKILL)
    book.release()
    resumed = output_of(tcp.run_script(MAPPER, source, journal))
    counts = book.counts()
    assert {counts[item] for item in range(7000)} == {1}
    assert resumed == f"{client.map(grain, range(10_000), seed=1)}\n"


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_the_earlier_results_stay(tcp, tmp_path):
    tcp.start_broker()
    tcp.start_worker("w")
    complaint, restored = output_of(tcp.run_script(FILLER, tmp_path / "journal")).splitlines()
    assert re.search("journal.* (space and quota|disk is full)", complaint)
    assert restored == "[4, 4, 0, 0]"


class Logged(Tally):
    def input(self, step, book, holds=False):
        book.note(step)
        if holds and self.item == 1:
            book.hold(self.item)
        self.seen.append(step)


def started(tcp, *flags):
    tcp.start_broker(*flags)
    worker = tcp.start_worker("w")
    client = tcp.client()
    client.wait_for_workers(1)
    return client, worker


@pytest.mark.slow
def test_only_the_rounds_since_the_snapshot_are_replayed(tcp, book, monkeypatch):
    client, worker = started(tcp)
    monkeypatch.setattr(replay.ReplayLog, "wants_snapshot", lambda self: len(self._rounds) == 3)
    with client.job(Logged, list(range(4))) as job:
        for step in range(5):
            job.run(step, book)
        tcp.signal_host(worker, signal.SIGKILL)
        tcp.start_worker("next")
        assert job.run(5, book).results == [[item, *range(6)] for item in range(4)]
    assert book.counts() == {0: 4, 1: 4, 2: 4, 3: 8, 4: 8, 5: 4}


def test_state_outlives_arguments_that_are_too_large_to_keep_and_a_failed_round(tcp, monkeypatch):
    class Sum(gf.Grain):
        total = 0

        def input(self, array):
            self.total += int(array[0])

        def result(self):
            return self.total

    client, _ = started(tcp)
    monkeypatch.setattr(limits, "REPLAY_BYTES", 1 << 16)
    with client.job(Sum, range(3)) as job:
        for step in range(5):
            job.run(np.full(1 << 14, step))
        with pytest.raises(IndexError):
            job.run(np.zeros(0))
        job.run([100])
        lost = pids(client)["w"]
        os.kill(lost, signal.SIGKILL)
        assert job.run([1000]).results == [1110] * 3


@pytest.mark.parametrize(("grace", "runs"), [("10m", {0: 2, 1: 2, 2: 2}), ("0", {0: 4, 1: 4, 2: 2})])
@pytest.mark.slow
def test_a_client_that_is_cut_off_finds_its_state_or_has_it_rebuilt(tcp, book, monkeypatch, grace, runs):
    monkeypatch.setattr(replay.ReplayLog, "wants_snapshot", lambda _: False)
    watcher, _ = started(tcp, "--silence", 1, "--grace", grace)
    relay = tcp.relay()
    with tcp.client(relay.address, connect_timeout=60).job(Logged, range(2)) as job:
        job.run(0, book)
        handle = job.start(1, book, holds=True)
        eventually(book.holders)
        relay.cut()
        book.release()
        eventually(lambda: all("gone silent" in each.note for each in watcher.jobs()))
        eventually(lambda: bool(watcher.jobs()) == (grace != "0"))
        relay.heal()
        assert handle.result(60).results == [[item, 0, 1] for item in range(2)]
        assert job.run(2, book).results == [[item, 0, 1, 2] for item in range(2)]
    assert book.counts() == runs


@pytest.mark.slow
def test_a_call_outwaits_a_network_that_is_gone_and_says_so(tcp, book, caplog):
    started(tcp)
    relay = tcp.relay()
    answer = in_background(tcp.client(relay.address, connect_timeout=1).map, book.square, range(10))
    eventually(book.holders)
    relay.stop_accepting()
    # With its queue full, the kernel drops new connections without a word, as a dead network does.
    fillers = [socket.socket() for _ in range(3)]
    for filler in fillers:
        filler.setblocking(False)
        filler.connect_ex(host_and_port(relay.address))
    relay.hang_up()
    book.release()
    eventually(lambda: "is out of reach" in caplog.text or answer.done())
    for filler in fillers:
        filler.close()
    relay.accept_again()
    assert answer.result(60) == [item * item for item in range(10)]


@pytest.mark.slow
def test_a_worker_declines_a_grain_that_would_outlast_it(tcp, book):
    tcp.start_broker()
    client = tcp.client()
    answer = in_background(
        client.map, lambda item: book.note(item) or time.sleep(4 * (gf.device().name == "brief")), range(2)
    )
    brief = tcp.start_worker("brief", "--lifetime", "8s")
    assert brief.wait(60) == 0
    assert len(book.entries()) == 1
    assert "another grain would outlast its lifetime" in brief.log.read_text()
    tcp.start_worker("next")
    assert answer.result(60) == [None, None]


@pytest.mark.slow
def test_at_the_end_of_its_lifetime_a_worker_hands_its_state_over(tcp, book, monkeypatch):
    monkeypatch.setattr(replay.ReplayLog, "wants_snapshot", lambda _: False)
    tcp.start_broker()
    client = tcp.client()
    brief = tcp.start_worker("brief", "--lifetime", "0:00:06")
    with client.job(Logged, range(4)) as job:
        assert job.run(0, book).counts == {"brief": 4}
        tcp.start_worker("next")
        assert brief.wait(60) == 0
        assert job.run(1, book).results == [[item, 0, 1] for item in range(4)]
    assert book.counts() == {0: 4, 1: 4}


@pytest.mark.slow
def test_a_grain_of_unknown_length_is_stopped_at_the_end_and_not_blamed(tcp, book):
    tcp.start_broker()
    answer = in_background(tcp.client().map, book.square, [9])
    assert tcp.start_worker("brief", "--lifetime", 3).wait(60) == 0
    book.release()
    tcp.start_worker("next")
    assert answer.result(60) == [81]


@pytest.mark.slow
def test_a_reduction_of_large_values_advances_in_each_short_life(tcp, book, caplog):
    def leaf(item):
        time.sleep(0.05)
        book.note(item)
        return np.full(1 << 19, item)

    tcp.start_broker()
    client = tcp.client()
    answer = in_background(client.map_reduce, leaf, range(40), gf.add)
    eventually(lambda: "is waiting for a worker" in caplog.text)
    for life in range(1, 9):
        worker = tcp.start_worker("w")
        eventually(lambda life=life: len(book.entries()) >= 16 * life or answer.done())
        tcp.signal_host(worker, signal.SIGKILL)
        if answer.done():
            break
    assert (answer.result(0) == sum(range(40))).all()
