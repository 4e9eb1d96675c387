"""Under `vectorize`, grains run in aligned groups, wherever shares and thefts have cut them."""

from __future__ import annotations

from collections import deque

from grainflow_broker.core.jobs import Round, Seat
from grainflow_protocol.wire.spans import Span


def complete(seat: Seat, round: Round) -> Span:
    """Widen the front of the seat's queue to whole groups, taking the undealt grains from whoever has them."""
    size, (start, stop) = seat.job.spec.group, seat.queue[0]
    if not start % size and (not stop % size or stop not in round.undealt):
        return start, stop
    around = round.undealt.within(start - start % size, stop + -stop % size)
    low, high = next((span for span in around if span[0] <= start < span[1]), (start, stop))
    # A grain that has failed stays where it was sent, or two seats could pass it back and forth for ever.
    low = max([low, *(last for _, last in round.troubled.within(low, start))])
    high = min([high, *(first for first, _ in round.troubled.within(stop, high))])
    round.pool.remove(low, high)
    for other in seat.job.seats.values():
        pieces = (piece for first, last in other.queue for piece in ((first, min(last, low)), (max(first, high), last)))
        other.queue = deque([(first, last) for first, last in pieces if first < last])
    seat.queue.appendleft((low, high))
    return low, high
