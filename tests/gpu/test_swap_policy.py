"""Who is swapped out, decided with no device."""

import random

import pytest

from grainflow_gpuworker.memory.policy import Account, Entry, Policy, Visit


class Card:
    def __init__(self, room):
        self.policy, self.account, self.room = Policy(), Account(), room
        self.loaded = self.waited_for = 0

    def buffers(self, sizes):
        entries = [Entry(size) for size in sizes]
        for entry in entries:
            self.policy.assign(entry, self.account)
        return entries

    def load(self, entry, is_early=False):
        while self.policy.resident_bytes + entry.size > self.room:
            victim = self.policy.victim()
            if is_early and not self.policy.is_worth_trading(victim, entry):
                return
            self.policy.depart(victim)
        self.policy.arrive(entry)
        self.loaded += entry.size
        self.waited_for += entry.size * (not is_early)

    def run(self, grains):
        """A round, in which each grain is a list of uses. Returns the bytes brought in."""
        self.loaded = self.waited_for = 0
        for uses in grains:
            visit = Visit()
            for entry in uses:
                coming = self.policy.use(entry, visit)
                if not entry.is_resident:
                    self.load(entry)
                self.policy.hold(entry)
                for other in coming:
                    self.load(other, is_early=True)
                self.policy.release(entry)
            self.policy.leave(visit)
        return self.loaded


SWEEPS = {
    "a buffer for each grain": lambda entries: [[entry] for entry in entries],
    "two for each, used in every stage": lambda entries: [entries[n : n + 2] * 3 for n in range(0, len(entries), 2)],
    "one used many times": lambda entries: [[entry] * 20 for entry in entries],
    "every grain uses all": lambda entries: [entries],
}


@pytest.mark.parametrize("count", [160, 256, 512])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_sweep_brings_in_little_more_than_what_does_not_fit(sweep, count):
    card = Card(128)
    grains = SWEEPS[sweep](card.buffers([1] * count))
    card.run(grains)
    assert sum(card.run(grains) for _ in range(4)) <= 1.15 * 4 * (count - 128)


@pytest.mark.parametrize("factor", [1.25, 2, 4])
def test_so_does_a_sweep_of_unequal_buffers(factor):
    sizes = random.Random(1).choices([1, 2, 5, 16], k=int(160 * factor))
    card = Card(int(sum(sizes) / factor))
    grains = [[entry] for entry in card.buffers(sizes)]
    card.run(grains)
    assert sum(card.run(grains) for _ in range(4)) <= 1.15 * 4 * (sum(sizes) - card.room)


def test_a_sweep_is_fetched_before_it_is_asked_for():
    card = Card(128)
    grains = [[entry] for entry in card.buffers([1] * 256)]
    for _ in range(3):
        card.run(grains)
    assert card.waited_for <= 1 < card.loaded


def test_of_buffers_that_are_used_alike_the_large_one_goes():
    card = Card(1000)
    entries = card.buffers([1] * 40 + [8, 1, 1])
    for _ in range(2):
        card.run([[entry] for entry in entries])
    assert card.policy.victim().size == 8


def test_a_large_busy_buffer_stays_while_small_idle_ones_go():
    card = Card(200)
    table, *own = card.buffers([150] + [1] * 100)
    grains = [[table, entry] for entry in own]
    card.run(grains)
    assert card.run(grains) < table.size


def test_buffers_that_are_no_longer_used_make_way():
    card = Card(64)
    old, new = card.buffers([1] * 60), card.buffers([1] * 60)
    for entries in [old] * 3 + [new] * 5:
        loaded = card.run([[entry] for entry in entries])
    assert loaded == 0
