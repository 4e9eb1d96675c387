"""Which receive gets which message, by MPI's rules. No I/O.

A message goes to the earliest receive that it fits, and a receive takes the earliest message that fits it.
Both take constant time, however many wait. Tags below `ANY_TAG` belong to collectives, and match no wildcard.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from typing import Generic, TypeVar

from grainflow_protocol.comm import ANY_SOURCE, ANY_TAG

COLLECTIVE = ANY_TAG - 1

Message = TypeVar("Message")
Receive = TypeVar("Receive")
Pattern = tuple[int, int]  # source and tag


def _patterns(source: int, tag: int) -> tuple[Pattern, ...]:
    if tag < 0:
        return ((source, COLLECTIVE),)
    return (source, tag), (source, ANY_TAG), (ANY_SOURCE, tag), (ANY_SOURCE, ANY_TAG)


class Matcher(Generic[Message, Receive]):
    def __init__(self) -> None:
        self.messages: dict[Pattern, OrderedDict[Message, tuple[Pattern, ...]]] = {}
        self.receives: dict[Pattern, deque[tuple[int, Receive]]] = {}
        self._serials = itertools.count()

    def arrive(self, message: Message, source: int, tag: int) -> Receive | None:
        """The receive that takes this message. If there is none, the message is kept."""
        patterns, receives = _patterns(source, tag), self.receives
        first = None
        for pattern in patterns if receives else ():
            if pattern in receives and (first is None or receives[pattern][0][0] < receives[first][0][0]):
                first = pattern
        if first is None:
            for pattern in patterns:
                if pattern not in self.messages:
                    self.messages[pattern] = OrderedDict()
                self.messages[pattern][message] = patterns
            return None
        receive = receives[first].popleft()[1]
        if not receives[first]:
            del receives[first]
        return receive

    def post(self, receive: Receive, source: int, tag: int) -> Message | None:
        """The message that this receive takes. If there is none, the receive is kept."""
        wanted = source, max(tag, COLLECTIVE)
        if (waiting := self.messages.get(wanted)) is None:
            self.receives.setdefault(wanted, deque()).append((next(self._serials), receive))
            return None
        message, patterns = next(iter(waiting.items()))
        for pattern in patterns:
            del self.messages[pattern][message]
            if not self.messages[pattern]:
                del self.messages[pattern]
        return message

    def withdraw(self, receive: Receive, source: int, tag: int) -> None:
        wanted = source, max(tag, COLLECTIVE)
        if rest := deque(entry for entry in self.receives.pop(wanted, ()) if entry[1] is not receive):
            self.receives[wanted] = rest
