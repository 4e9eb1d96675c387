"""`GrainTable` under seeded walks of its transitions, beside a count of each grain's deliveries."""

import itertools
import random
from collections import Counter

import pytest

from grainflow_broker.core.state.costs import Costs
from grainflow_broker.core.state.grains import GrainTable, Load
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire.spans import Spans

GRAINS = 60


class Walk:
    def __init__(self, seed, speculates):
        self.draw = random.Random(seed)
        self.table = GrainTable(Costs(), speculates=speculates)
        self.shares = [self.table.add_worker(Load()) for _ in range(3)]
        self.numbers = itertools.count()
        self.delivered = Counter()
        self.steps = [self.enqueue, self.dispatch, self.record, self.deliver] * 3
        self.steps += [self.move, self.release, self.group, self.fail, self.replace_worker]
        self.steps += [self.copy] * speculates

    def part_of(self, spans):
        start, stop = self.draw.choice(list(spans))
        return start, self.draw.randint(start + 1, stop)

    def enqueue(self, share):
        if self.table.pool:
            self.table.enqueue(share, self.part_of(self.table.pool))

    def move(self, share):
        if share.awaiting:
            self.table.state_arrived(share, self.part_of(share.awaiting), self.draw.choice([None, *self.shares]))
        elif self.table.pool:
            self.table.await_state(share, self.part_of(self.table.pool))

    def release(self, share):
        if share.queue:
            match self.draw.randrange(3):
                case 0:
                    self.table.release(share)
                case 1:
                    self.table.release_first(share, self.part_of([share.queue[0]])[1])
                case 2:
                    self.table.release_last(share, self.draw.randrange(*share.queue[-1]))

    def group(self, share):
        self.table.drop_delivered(share)
        if share.queue and not any(other.awaiting for other in self.shares):  # staged jobs have no groups
            self.table.complete_groups(share, 4, Spans())

    def dispatch(self, share):
        self.table.drop_delivered(share)
        if share.queue:
            self.table.dispatch(share, next(self.numbers), *self.part_of([share.queue[0]]), 0.0)

    def copy(self, share):
        if originals := [batch for other in self.shares if other is not share for batch in other.sent.values()]:
            original = self.draw.choice(originals)
            if original.round is self.table.round and not (share.sent or share.held):
                self.table.dispatch_copy(share, next(self.numbers), original, original.remaining.first()[1], 0.0)

    def record(self, share):
        if share.sent:
            number = self.draw.choice(list(share.sent))
            spans = [self.part_of(share.sent[number].remaining)]
            ran, returned = (spans, []) if self.draw.random() < 0.8 else ([], spans)
            self.table.record(share, number, ran, returned, keep=self.draw.random() < 0.5)

    def deliver(self, share):
        if share.held and self.table.deliver(share, [span := self.part_of(share.held)]):
            self.delivered.update(range(*span))

    def fail(self, share):
        if share.held:
            index = share.held.first()[0]
            if self.draw.random() < 0.5:
                self.table.requeue(share, index, keep=self.draw.random() < 0.5)
            else:
                self.delivered[index] += self.table.fail(share, index)

    def replace_worker(self, share):
        if self.draw.random() < 0.2:
            self.table.drop_worker(share)
            assert share.load.batches == 0
            self.shares[self.shares.index(share)] = self.table.add_worker(Load())

    def step(self):
        self.draw.choice(self.steps)(self.draw.choice(self.shares))
        self.table.check()
        assert all(share.load.batches == len(share.sent) for share in self.shares)


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_each_grain_is_delivered_once_even_after_a_cancelled_round(seed, speculates):
    walk = Walk(seed, speculates)
    walk.table.start_round("cancelled", [(0, GRAINS)])
    for _ in range(40):
        walk.step()
    walk.table.end_round()
    walk.table.check()
    walk.delivered.clear()
    walk.table.start_round("finished", [(0, GRAINS)])
    for _ in itertools.takewhile(lambda _: walk.table.undelivered, range(20_000)):
        walk.step()
    assert walk.delivered == Counter(range(GRAINS))


def test_a_report_on_other_grains_is_refused_and_changes_nothing():
    table = GrainTable(Costs(), speculates=False)
    share = table.add_worker(Load())
    table.start_round("round", [(0, 10)])
    table.dispatch(share, 1, 0, 4, 0.0)
    with pytest.raises(ProtocolError, match="not in its batch"):
        table.record(share, 1, [(0, 2), (3, 5)], [], keep=True)
    with pytest.raises(ProtocolError, match="did not run"):
        table.deliver(share, [(0, 1)])
    table.check()
    assert list(share.sent[1].remaining) == [(0, 4)]
