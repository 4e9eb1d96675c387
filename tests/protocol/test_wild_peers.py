"""No frame, and no message out of turn or with wild values, stops the broker."""

import random
import signal

import pytest

from clusters import eventually, in_background
from logbook import Logbook, squares
from wild_peers import Arena

FAULTY_TICK = """
import signal
from grainflow_broker.core.scheduler import Scheduler

def fail_once(self, now_s, tick=Scheduler.tick):
    Scheduler.tick = tick
    raise ZeroDivisionError

signal.signal(signal.SIGUSR1, lambda *_: setattr(Scheduler, "tick", fail_once))
"""


@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_the_scheduler_raises_nothing_and_recovers(first_seed):
    for seed in range(first_seed, first_seed + 20):
        print("seed", seed)
        arena = Arena()
        arena.misbehave(random.Random(seed), 300)
        arena.assert_recovers()


def test_a_fault_in_the_scheduler_itself_is_as_harmless_as_a_restart(tcp, tmp_path):
    book = Logbook(tmp_path)
    broker = tcp.start_broker(**tcp.patched(FAULTY_TICK))
    tcp.start_worker("w")
    answer = in_background(tcp.client().map, book.square, range(40))
    eventually(book.holders)
    broker.send_signal(signal.SIGUSR1)
    eventually(lambda: "ZeroDivisionError" in broker.log.read_text())
    book.release()
    assert answer.result(60) == squares(40)
    assert broker.log.read_text().count("Traceback") == 1
