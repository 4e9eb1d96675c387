"""Clients that die, freeze or read slowly."""

import signal

import cloudpickle
import psutil
import pytest

from clusters import eventually, in_background, pids
from grainflow_protocol.wire import limits
from logbook import Logbook, squares

HOARDER = """
import sys, time, numpy, grainflow as gf

class Hoard(gf.Grain):
    def init(self):
        self.cycle, self.memory = self, numpy.ones(50 << 20, "u1")

    def input(self, argument):
        self.argument = argument

client = gf.Client()
job = client.job(Hoard, range(2), setup=lambda device: numpy.ones(100 << 20, "u1"))
job.run(numpy.ones(100 << 20, "u1"))
print("loaded", flush=True)
time.sleep(3600)
"""

MAPPER = """
import pickle, sys, grainflow as gf

function = pickle.loads(bytes.fromhex(sys.argv[1]))
with gf.Client(connect_timeout=float(sys.argv[2])) as client, client.job(function, range(40), wait=2) as job:
    handle = job.start()
    for index, _ in handle.as_completed():
        print("delivered", index, flush=True)
    print(handle.result().results)
"""


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


def started(tcp, *flags):
    tcp.start_broker(*flags)
    tcp.start_worker("w")
    client = tcp.client()
    client.wait_for_workers(1)
    return client


def start_mapper(tcp, function, connect_timeout=60):
    return tcp.run_script(MAPPER, cloudpickle.dumps(function).hex(), connect_timeout)


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss >> 20


@pytest.mark.slow
def test_a_dead_client_s_jobs_and_memory_are_freed(tcp):
    client = started(tcp)
    worker, broker = pids(client)["w"], tcp.broker.pid
    script = tcp.run_script(HOARDER)
    eventually(lambda: "loaded" in script.log.read_text() or script.poll(), 60)
    loaded = resident_mib(worker), resident_mib(broker)
    assert [job.name for job in client.jobs()] == ["Hoard"]
    script.kill()
    eventually(lambda: not client.jobs())
    eventually(lambda: resident_mib(worker) < loaded[0] - 280)
    eventually(lambda: resident_mib(broker) < loaded[1] - 80)
    assert pids(client)["w"] == worker


@pytest.mark.slow
def test_a_dead_client_s_grain_is_stopped(tcp, book):
    client = started(tcp)
    script = start_mapper(tcp, book.seize)
    eventually(book.holders)
    script.kill()
    assert in_background(client.map, abs, [-1]).result(60) == [1]


@pytest.mark.slow
def test_a_client_that_is_frozen_past_the_silence_and_its_own_timers_gets_its_answer(tcp, book):
    client = started(tcp, "--silence", 1)
    script = start_mapper(tcp, book.square, connect_timeout=2)
    eventually(lambda: script.log.read_text().count("delivered") == 9)
    tcp.signal_host(script, signal.SIGSTOP)
    book.release()
    eventually(lambda: not client.jobs())
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(script.pid).wait(1.5)  # which takes the freeze past both of its timers
    tcp.signal_host(script, signal.SIGCONT)
    assert script.wait(60) == 0, script.log.read_text()
    assert str(squares(40)) in script.log.read_text()
    assert [book.counts()[item] for item in range(9)] == [1] * 9


@pytest.mark.slow
def test_a_slow_reader_slows_only_itself(tcp, book):
    client = started(tcp)
    size = 1 << 20
    stream = tcp.client().imap(lambda item: book.note(item) or bytes([item]) * size, range(200))
    assert next(stream) == bytes(size)
    eventually(lambda: len(book.entries()) >= 8 and client.workers()[0].state == "idle")
    for _ in range(20):
        assert client.map(abs, range(100)) == list(range(100))
    assert len(book.entries()) * size <= 2 * limits.STREAM_WINDOW_BYTES
    assert [result[-1] for result in stream] == list(range(1, 200))
    assert book.counts() == dict.fromkeys(range(200), 1)
