"""What is only slow is never taken for dead."""

import os
import time

import pytest

import grainflow as gf
from clusters import eventually, in_background, pids
from logbook import Logbook

MIB = 1 << 20


def assert_nobody_was_dropped(tcp, *hosts):
    assert " left" not in tcp.broker.log.read_text()
    assert all(host.log.read_text().count("connected to the broker") == 1 for host in hosts)


@pytest.mark.slow
def test_a_setup_and_a_grain_may_hold_the_gil_for_longer_than_the_silence(tcp, tmp_path):
    book = Logbook(tmp_path)
    tcp.start_broker("--silence", 1)
    host = tcp.start_worker("w")
    results = tcp.client().map(lambda item: book.seize(item, 2) or item, [1], setup=lambda _: book.seize(0, 2))
    assert results == [1]
    assert book.counts("held") == {0: 1, 1: 1}
    assert_nobody_was_dropped(tcp, host)


@pytest.mark.slow
def test_a_transfer_may_outlast_the_silence_in_each_direction(tcp, tmp_path):
    book = Logbook(tmp_path)
    tcp.start_broker("--silence", 1.5)
    relay = tcp.relay(8 * MIB)
    host = tcp.start_worker("w", address=relay.address)
    item = os.urandom(16 * MIB)
    assert tcp.client().map(lambda data: book.note(0) or data[::-1], [item]) == [item[::-1]]
    assert book.counts() == {0: 1}
    assert_nobody_was_dropped(tcp, host)


@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.slow
def test_cancelling_ends_a_transfer_on_a_slow_link(tcp, direction):
    tcp.start_broker()
    host = tcp.start_worker("w")
    relay = tcp.relay(8 * MIB)
    client = tcp.client(relay.address)
    before = client.wait_for_workers(1)[0].pid
    stream = client.imap(len, [bytes(64 * MIB)]) if direction == "upload" else client.imap(bytes, [64 * MIB])
    eventually(lambda: len(relay.recorded) > 2 * MIB)
    stream.close()
    assert client.map(bytes, [MIB]) == [bytes(MIB)]
    # The link is in order, so once two such answers are back nothing of a transfer that had ended is left in it.
    settled = len(relay.recorded)
    assert client.map(bytes, [4 * MIB]) == [bytes(4 * MIB)]
    assert len(relay.recorded) - settled < 5 * MIB
    assert pids(client) == {"w": before}
    assert_nobody_was_dropped(tcp, host)


@pytest.mark.slow
def test_a_cancelled_round_does_not_wait_for_its_arguments_to_cross(tcp):
    tcp.start_broker()
    tcp.start_worker("w")
    relay = tcp.relay(8 * MIB)
    with tcp.client(relay.address).job(lambda item, data: len(data), range(2)) as job:
        handle = job.start(bytes(64 * MIB))
        eventually(lambda: len(relay.recorded) > 2 * MIB)
        handle.cancel()
        with pytest.raises(gf.Cancelled):
            handle.result()
        assert job.run(b"abc").results == [3, 3]
    assert len(relay.recorded) < 32 * MIB


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_64_mib_cross_a_link_of_1_mib_a_second(tcp):
    tcp.start_broker()
    relay = tcp.relay(MIB)
    host = tcp.start_worker("w", address=relay.address)
    assert tcp.client().map(len, [bytes(64 * MIB)]) == [64 * MIB]
    assert_nobody_was_dropped(tcp, host)


def test_a_batch_that_waits_behind_another_job_s_long_grain_moves(tcp, tmp_path):
    book = Logbook(tmp_path)
    tcp.start_broker()
    tcp.start_worker("w", procs=2)
    client = tcp.client()
    client.wait_for_workers(2)
    with client.job(abs, range(8)) as short, client.job(book.hold, [0]) as long:
        short.run()
        waiting = long.start()
        eventually(book.holders)
        assert [short.start().result(30).results for _ in range(5)] == [list(range(8))] * 5
        book.release()
        waiting.result(30)


def test_the_trial_grain_of_a_slow_worker_does_not_wait_behind_another_job_s_long_grain(tcp, tmp_path):
    def grain(item):
        time.sleep(0.1 * (gf.device().name == "slow"))
        return item

    book = Logbook(tmp_path)
    tcp.start_broker()
    tcp.start_worker("slow", "--label", "slow=yes")
    tcp.start_worker("quick")
    client = tcp.client()
    client.wait_for_workers(2)
    client.map(grain, range(8))
    long = in_background(client.map, book.hold, [0], needs=gf.Needs(labels={"slow": "yes"}))
    eventually(book.holders)
    for _ in range(5):
        assert in_background(client.map, grain, range(8)).result(20) == list(range(8))
    book.release()
    long.result(30)
