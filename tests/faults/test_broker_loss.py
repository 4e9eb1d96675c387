"""A broker that is killed, frozen, out of reach or never there."""

import signal
import socket

import pytest

import grainflow as gf
from clusters import eventually, in_background, pids, worker_processes
from logbook import Logbook, Tally, squares


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def started(tcp, *flags, procs=2, **options):
    tcp.start_broker(*flags)
    tcp.start_worker("w", procs=procs)
    client = tcp.client(**{"connect_timeout": 60} | options)
    client.wait_for_workers(procs)
    return client


def restart(tcp):
    tcp.signal_host(tcp.broker, signal.SIGKILL)
    tcp.start_broker()


@pytest.mark.slow
def test_delivered_grains_do_not_run_again_after_a_restart(tcp, book):
    with started(tcp).job(book.square, list(range(40))) as job:
        handle = job.start()
        arrivals = handle.as_completed()
        delivered = [next(arrivals)[0] for _ in range(8)]
        eventually(lambda: len(book.holders()) == 2)
        restart(tcp)
        book.release()
        assert handle.result(60).results == squares(40)
    assert [book.counts()[item] for item in delivered] == [1] * 8


def test_every_kind_of_call_gives_its_answer_through_a_restart(tcp, tmp_path):
    client = started(tcp)

    def noisy(book):
        return lambda item: book.square(item) * gf.rng().random()

    def rounds(book):
        with client.job(Tally, range(40)) as job:
            job.run("first")
            job.run("second", book)
            return job.run("third").results

    calls = [
        lambda book: client.map(noisy(book), range(40), seed=1),
        lambda book: list(client.imap(book.square, iter(range(40)))),
        lambda book: client.map_reduce(noisy(book), range(40), gf.add, seed=1),
        rounds,
    ]
    for call in calls:
        book = Logbook(tmp_path)
        answer = in_background(call, book)
        eventually(book.holders)
        restart(tcp)
        book.release()
        assert answer.result(60) == call(book)


@pytest.mark.parametrize("holds_the_gil", [False, True])
@pytest.mark.slow
def test_a_worker_that_is_deep_in_a_grain_rejoins_a_new_broker(tcp, book, holds_the_gil):
    client = started(tcp, procs=1)

    def grain(item):
        if not book.holders():
            book.seize(item) if holds_the_gil else book.hold(item)
        return item

    answer = in_background(client.map, grain, range(5))
    eventually(book.holders)
    restart(tcp)
    assert answer.result(60) == list(range(5))


@pytest.mark.slow
def test_a_broker_that_stays_away_is_a_connect_error_and_the_client_outlives_it(tcp, book):
    client = started(tcp, procs=1, connect_timeout=2)
    answer = in_background(client.map, book.square, range(40))
    eventually(book.holders)
    tcp.signal_host(tcp.broker, signal.SIGKILL)
    with pytest.raises(gf.ConnectError, match=f"no broker answered at {tcp.address}.*grainflow broker"):
        answer.result(60)
    book.release()
    tcp.start_broker()
    assert client.map(book.square, range(40)) == squares(40)


def test_a_frozen_broker_is_noticed_within_its_own_silence(tcp, book, caplog):
    client = started(tcp, "--silence", 1, procs=1)
    answer = in_background(client.map, book.square, range(40))
    eventually(book.holders)
    tcp.signal_host(tcp.broker, signal.SIGSTOP)
    eventually(lambda: f"lost the broker at {tcp.address}" in caplog.text, 7)  # under the default silence
    tcp.signal_host(tcp.broker, signal.SIGCONT)
    book.release()
    assert answer.result(60) == squares(40)


def test_a_proxy_whose_broker_is_restarting_is_not_taken_for_a_wrong_token(tcp, book):
    started(tcp, procs=1)
    relay = tcp.relay()
    answer = in_background(tcp.client(relay.address, connect_timeout=60).map, book.square, range(40))
    eventually(book.holders)
    restart(tcp)
    book.release()
    assert answer.result(60) == squares(40)


def test_workers_may_start_before_their_broker_and_be_killed_while_they_wait(tcp):
    tcp.start_broker()
    relay = tcp.relay()
    relay.cut()
    host = tcp.start_worker("early", address=relay.address)
    (worker,) = eventually(lambda: worker_processes(host))
    eventually(worker.net_connections)
    worker.kill()
    relay.heal()
    client = tcp.client()
    assert in_background(client.map, abs, [-1]).result(60) == [1]
    assert pids(client)["early"] != worker.pid


def test_a_listener_that_is_no_broker_is_a_connect_error(tcp):
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(gf.ConnectError, match="no broker answered"):
        tcp.client(f"tcp://127.0.0.1:{mute.getsockname()[1]}", connect_timeout=0.3)
