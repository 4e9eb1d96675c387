"""Workers that are killed, frozen, cut off or told to leave."""

import os
import re
import signal

import pytest

import grainflow as gf
from clusters import eventually, in_background, pids
from grainflow_protocol.wire import limits
from logbook import Logbook, Tally, squares

NEVER = 3600  # a --silence that no test outlasts


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def two_hosts(tcp, silence_s, relayed=False):
    """Returns a client, host `a`, and the relay that its links go through."""
    tcp.start_broker("--silence", silence_s)
    relay = tcp.relay() if relayed else None
    host = tcp.start_worker("a", address=relay and relay.address)
    tcp.start_worker("b")
    client = tcp.client()
    client.wait_for_workers(2)
    return client, host, relay


def test_a_killed_worker_is_missed_at_once_by_every_kind_of_call(tcp, tmp_path):
    client, _, _ = two_hosts(tcp, NEVER)
    calls = [
        (lambda fn: client.map(fn, range(40)), squares(40)),
        (lambda fn: list(client.imap(fn, iter(range(40)))), squares(40)),
        (lambda fn: sorted(client.as_completed(fn, list(range(40)))), list(enumerate(squares(40)))),
        (lambda fn: client.map_reduce(lambda item: [fn(item)], range(40), lambda a, b: a + b), squares(40)),
    ]
    for call, expected in calls:
        book = Logbook(tmp_path)
        answer = in_background(call, book.square)
        name, victim = next(iter(eventually(book.holders).items()))
        os.kill(victim, signal.SIGKILL)
        book.release()
        assert answer.result(60) == expected
        eventually(lambda name=name, victim=victim: pids(client).get(name, victim) != victim)


def test_the_grains_of_a_killed_host_run_elsewhere_and_no_others_run_again(tcp, book):
    client, host, _ = two_hosts(tcp, NEVER)
    answer = in_background(client.map, book.square, range(40))
    eventually(lambda: len(book.holders()) == 2)
    tcp.signal_host(host, signal.SIGKILL)
    book.release()
    assert answer.result(60) == squares(40)
    assert sorted(set(on_b := [item for item, worker, _ in book.entries() if worker == "b"])) == sorted(on_b)
    assert list(pids(client)) == ["b"]


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
@pytest.mark.slow
def test_a_silent_host_is_dropped_and_rejoins_without_its_stale_results(tcp, book, fault):
    client, host, relay = two_hosts(tcp, 1.5, relayed=True)

    def whose(item):
        return book.square(item), gf.device().name

    with client.job(whose, range(40)) as job:
        handle = job.start()
        eventually(lambda: len(book.holders()) == 2)
        stale = next(item for item, worker, _ in book.entries("held") if worker == "a")
        tcp.signal_host(host, signal.SIGSTOP) if fault == "frozen" else relay.cut()
        book.release()
        results = handle.result(60).results
        assert [square for square, _ in results] == squares(40)
        assert results[stale][1] == "b"

        tcp.signal_host(host, signal.SIGCONT) if fault == "frozen" else relay.heal()
        assert [worker.name for worker in client.wait_for_workers(2, 60)] == ["a", "b"]
        later = job.run()
        assert [square for square, _ in later.results] == squares(40)
        assert sum(later.counts.values()) == 40


def test_a_worker_that_returns_within_the_round_delivers_nothing_twice(tcp, book):
    client, _, relay = two_hosts(tcp, NEVER, relayed=True)
    answer = in_background(lambda: list(client.as_completed(book.square, range(40))))
    eventually(lambda: len(book.holders()) == 2)
    links = relay.link_count
    relay.hang_up()
    eventually(lambda: relay.link_count >= links + 2 and "a" in pids(client))
    book.release()
    assert sorted(answer.result(60)) == list(enumerate(squares(40)))


def test_lost_state_is_rebuilt_from_the_arguments_of_earlier_rounds(tcp, book):
    client, host, _ = two_hosts(tcp, NEVER)
    with client.job(Tally, range(40)) as job:
        job.run("first")
        job.run("second")
        handle = job.start("third", book)
        eventually(lambda: len(book.holders()) == 2)
        tcp.signal_host(host, signal.SIGKILL)
        book.release()
        assert handle.result(60).results == [[item, "first", "second", "third"] for item in range(40)]
        assert job.run("last").results == [[item, "first", "second", "third", "last"] for item in range(40)]


@pytest.mark.slow
def test_state_that_cannot_be_rebuilt_is_an_error_that_says_why(tcp, book, monkeypatch):
    monkeypatch.setattr(limits, "SNAPSHOT_BYTES", 0)
    tcp.start_broker()
    tcp.start_worker("a")
    client = tcp.client()
    with client.job(Tally, range(10)) as cancelled, client.job(Tally, range(1)) as bulky:
        handle = cancelled.start("first", book)
        eventually(book.holders)
        handle.cancel()
        book.release()
        cancelled.run("second")

        class Bulk(bytes):
            def __reduce__(self):
                return len, (bytes(self),)

        bulky.run(Bulk(65 << 20))
        bulky.run("second")
        os.kill(pids(client)["a"], signal.SIGKILL)
        with pytest.raises(gf.WorkerLost, match="round 0 failed or was cancelled"):
            cancelled.run("third")
        with pytest.raises(gf.WorkerLost, match="64 MiB"):
            bulky.run("third")


def test_sigterm_finishes_started_grains_hands_state_over_and_exits_cleanly(tcp, book, tmp_path):
    client, host, _ = two_hosts(tcp, NEVER)
    births = Logbook(tmp_path)

    class Noted(Tally):
        def init(self):
            births.note(self.item)
            super().init()

    with client.job(Noted, range(40)) as job:
        job.run("first")
        handle = job.start("second", book)
        eventually(lambda: len(book.holders()) == 2)
        host.terminate()
        eventually(lambda: client.workers()[0].state == "draining")
        book.release()
        handle.result(60)
        assert host.wait(60) == 0
        assert job.run("third").results == [[item, "first", "second", "third"] for item in range(40)]
    assert book.counts() == births.counts() == dict.fromkeys(range(40), 1)


@pytest.mark.slow
def test_a_second_sigterm_stops_at_once_and_a_dead_supervisor_leaves_no_worker(tcp, book):
    client, host, _ = two_hosts(tcp, NEVER)
    other = tcp.start_worker("c")
    client.wait_for_workers(3)
    answer = in_background(client.map, book.square, range(60))
    eventually(lambda: len(book.holders()) == 3)
    host.terminate()
    eventually(lambda: "signal again" in host.log.read_text())
    host.terminate()
    other.kill()
    eventually(lambda: list(pids(client)) == ["b"])
    book.release()
    assert answer.result(60) == squares(60)


@pytest.mark.slow
def test_a_grain_whose_hosts_keep_going_away_is_not_blamed(tcp, book):
    tcp.start_broker()
    answer = in_background(tcp.client().map, book.square, [9])
    for name in "abc":
        host = tcp.start_worker(name)
        eventually(lambda name=name: name in book.holders())
        tcp.signal_host(host, signal.SIGKILL)
    book.release()
    tcp.start_worker("d")
    assert answer.result(60) == [81]


@pytest.mark.slow
def test_a_reduction_advances_in_each_life_of_its_only_worker(tcp, book):
    tcp.start_broker()
    client = tcp.client()
    lives = {"first": 9, "second": 19, "last": None}

    def grain(item):
        book.note(item)
        if item == lives[gf.device().name]:
            book.hold(item)
        return item

    answer = in_background(client.map_reduce, grain, range(30), gf.add)
    for name, held in lives.items():
        eventually(lambda: [job.state for job in client.jobs()] == ["waiting"])
        host = tcp.start_worker(name)
        if held is not None:
            eventually(lambda name=name: name in book.holders())
            tcp.signal_host(host, signal.SIGKILL)
    assert answer.result(60) == sum(range(30))
    assert book.counts()[0] == 1, book.entries()


@pytest.mark.slow
def test_a_worker_that_keeps_dying_is_restarted_ever_more_slowly(tcp):
    tcp.start_broker()
    host = tcp.start_worker("a")
    client = tcp.client()
    victim = None
    for _ in range(4):
        victim = eventually(lambda last=victim: (pid := pids(client).get("a")) != last and pid)
        os.kill(victim, signal.SIGKILL)
    assert client.map(abs, [-1]) == [1]
    delays = [float(delay) for delay in re.findall(r"SIGKILL.*restarting it in ([\d.]+) s", host.log.read_text())]
    assert len(delays) == 4
    assert delays == sorted(set(delays))


KILLED_WHILE_STARTING = """
import os, signal, sys

if "grainflow_gpuworker.run.main" in sys.orig_argv:
    with open(os.environ["STARTS"], "a") as starts:
        print(file=starts, flush=True)
        if starts.tell() <= int(os.environ["KILLS"]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("kills", [2, 100])
def test_a_worker_that_is_killed_while_it_starts_is_tried_a_few_times(tcp, tmp_path, kills):
    tcp.start_broker()
    host = tcp.start_worker(
        "w", STARTS=str(tmp_path / "starts"), KILLS=str(kills), **tcp.patched(KILLED_WHILE_STARTING)
    )
    if kills == 2:
        assert tcp.client().map(abs, [-1], wait=60) == [1]
    else:
        assert host.wait(60) == 1 and "was killed by SIGKILL" in host.log.read_text()
