"""What a staged job's lost grains are rebuilt from: a snapshot, and the arguments of the rounds since. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from grainflow_protocol import payloads
from grainflow_protocol.errors import WorkerLost
from grainflow_protocol.program import BrokenHistory, InterruptedHistory
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import RoundEnd
from grainflow_protocol.wire.spans import Blocks, Span, Spans

_ENTRY_BYTES = 256
_WORK_PER_SNAPSHOT = 60  # a snapshot is due once the rounds have taken this many times its cost
_LEAST_WORK_S = 1.0
_UNNOTICED_S = 0.05
# To price the first snapshot. Later ones are priced by the last.
_GUESSED_BYTES_PER_S = 200e6
_GUESSED_GRAIN_S = 1e-5


class Recipe(NamedTuple):
    """A log as it was at one time."""

    base: int
    snapshot: Blocks[Payload]
    rounds: list[tuple[int, payloads.Frozen | None]]
    why_not: str


class ReplayLog:
    def __init__(self, total: int) -> None:
        self.base = 0  # the rounds that the snapshot has been through; 0 if there is none
        self.snapshot: Blocks[Payload] = Blocks()
        self._total = total
        self._seen = Spans()  # grains whose state has shown in a result
        self._rounds: list[tuple[int, payloads.Frozen | None]] = []  # with how many in a row had them
        self._size = 0
        self._why_not = ""
        self._stepped: list[Span] | None = None  # if the last of the rounds was cancelled, who is known to have run it
        self._work_s = 0.0  # since the last try at a snapshot
        self._state_bytes = 0
        self._can_snapshot = True
        self._cost_s = 0.0
        self._failures = 0  # of snapshots, in a row

    def add(self, arguments: payloads.Frozen | None, seconds: float, end: RoundEnd | None) -> None:
        self._work_s += seconds
        if end is not None:
            self._state_bytes, self._can_snapshot = end.state_bytes * self._total, end.can_snapshot
        if self._size > limits.REPLAY_BYTES:  # no snapshot could be taken in time
            self.give_up(f"the arguments of the rounds so far exceed the {limits.REPLAY_BYTES >> 20} MiB that are kept")
        if self._why_not:
            self.note_state_seen()
            return
        if self._rounds and _parts(self._rounds[-1][1]) == _parts(arguments):
            self._rounds[-1] = self._rounds[-1][0] + 1, arguments
            return
        self._rounds.append((1, arguments))
        self._size += payload_bytes(_parts(arguments)) + _ENTRY_BYTES

    def add_cancelled(self, arguments: payloads.Frozen | None, missing: Spans, why: str, seconds: float) -> None:
        """A grain whose result had not arrived may be rebuilt without this step, until its state has been seen."""
        self._work_s += seconds
        if not self._why_not:
            self._rounds.append((1, arguments))
            self._why_not, self._stepped = why, missing.gaps(0, self._total)
        elif missing.count < self._total:
            self.note_state_seen()

    def note_state_seen(self) -> None:
        if self._stepped is not None:
            self.give_up(self._why_not)

    def note_results(self, spans: list[Span]) -> None:
        if self._seen.count < self._total:
            for span in spans:
                self._seen.add(*span)

    def give_up(self, why: str, seconds: float = 0.0) -> None:
        self._work_s += seconds
        self._why_not = self._why_not or why
        self._rounds, self._size, self._stepped = [], 0, None

    @property
    def can_rebuild(self) -> bool:
        return not self._why_not or self._stepped is not None

    @property
    def is_broken(self) -> bool:
        return bool(self._why_not)

    def wants_snapshot(self) -> bool:
        if not self._total or not self._can_snapshot or self._state_bytes > limits.SNAPSHOT_BYTES:
            return False
        cost_s = self._cost_s or self._guessed_cost_s()
        if not self._failures and (self._size > limits.REPLAY_BYTES or (self._why_not and cost_s < _UNNOTICED_S)):
            return True
        return self._work_s >= max(_LEAST_WORK_S, _WORK_PER_SNAPSHOT * cost_s) * (1 << min(self._failures, 20))

    def _guessed_cost_s(self) -> float:
        return 0.002 + self._state_bytes / _GUESSED_BYTES_PER_S + self._total * _GUESSED_GRAIN_S

    def rebase(self, number: int, blocks: list[tuple[int, int, Payload]], seconds: float) -> None:
        self.base, self.snapshot = number, Blocks()
        for block in sorted(blocks, key=lambda block: block[0]):
            self.snapshot.put(*block)
        self._seen.add(0, self._total)
        self._rounds, self._size, self._why_not, self._stepped = [], 0, "", None
        self._work_s, self._failures = 0.0, 0
        if seconds:  # capped, since it may have waited for a worker or for another job
            self._cost_s = min(seconds, 4 * self._cost_s or 50 * self._guessed_cost_s())

    def note_failed_snapshot(self) -> None:
        self._work_s = 0.0
        self._failures += 1

    def recipe(self) -> Recipe:
        return Recipe(self.base, self.snapshot, self._rounds.copy(), self._why_not)

    def payload(self) -> Payload:
        if not self.can_rebuild:
            reason = (
                f"the state of some grains was lost with a worker or a link, and cannot be rebuilt: {self._why_not}"
            )
            if self._seen.count == self._total:
                raise WorkerLost(reason)
            return payloads.dump(BrokenHistory(list(self._seen), reason))
        rounds: list[object] = [(repeats, arguments or ((), {})) for repeats, arguments in self._rounds]
        return payloads.dump(rounds if self._stepped is None else InterruptedHistory(rounds, self._stepped))


def _parts(arguments: payloads.Frozen | None) -> Payload:
    return () if arguments is None else arguments.parts
