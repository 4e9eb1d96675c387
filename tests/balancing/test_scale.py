"""The scheduler's work in a large cluster. It is counted in Python calls, which no load on the machine changes."""

import random
import sys

import pytest

from simulator import Work, cases
from simulator.network import Broker


def calls_per_worker(workers, cost, source, monkeypatch):
    """In two rounds, with the same work for each worker."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    def serve(broker, serve=Broker._serve):
        sys.setprofile(count)
        try:
            serve(broker)
        finally:
            sys.setprofile(None)

    draw = random.Random(0)
    world = cases.cluster([draw.uniform(0.01, 0.03) for _ in range(workers)])
    world.is_checked = False
    with monkeypatch.context() as patch:
        patch.setattr(Broker, "_serve", serve)
        outcomes = cases.play(world, Work(20 * workers, cost), 2, source=source)
    assert outcomes[-1].ratio < 1.35  # a round is only 20 grains long
    return calls / workers


@pytest.mark.parametrize(
    ("cost", "source"), [(lambda index: 1, list), (lambda index: 1 + index // 100 % 2, range)], ids=["items", "uneven"]
)
def test_the_scheduler_s_work_for_each_worker_does_not_grow_with_their_number(cost, source, monkeypatch):
    assert calls_per_worker(160, cost, source, monkeypatch) < 1.2 * calls_per_worker(20, cost, source, monkeypatch)


def test_a_very_slow_worker_among_many_gives_back_its_first_batch():
    world = cases.cluster([0.2] + [0.005] * 59)
    (outcome,) = cases.play(world, Work(60 * 160), 1)
    assert outcome.counts["w0"] < 160 // 16
    assert outcome.ratio < 1.1
