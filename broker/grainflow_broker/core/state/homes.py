"""Which worker has each grain's state or cached item, and the moves of state that are under way."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Generic, TypeVar

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Span, SpanMap

Home = TypeVar("Home")

_MOVES_AT_ONCE = 2  # to one worker, which bounds the state that passes through the broker
_GRAIN_OVERHEAD_BYTES = 200


class Step(enum.Enum):
    WAITING = enum.auto()
    EXPORTING = enum.auto()
    ADOPTING = enum.auto()


class Move(Generic[Home]):
    """The state of some grains, on its way from `holder` to `taker`."""

    def __init__(self, span: Span, holder: Home, taker: Home) -> None:
        self.span = span
        self.holder = holder
        self.taker = taker
        self.step = Step.WAITING
        self.started_s = 0.0
        self.size = 0


class Homes(Generic[Home]):
    """A grain's home is where it last ran, or where its state has landed since."""

    def __init__(self) -> None:
        self._homes: SpanMap[Home] = SpanMap()
        self.of = self._homes.owner
        self.pieces = self._homes.pieces
        self.moves: dict[Home, list[Move[Home]]] = {}  # by taker, with no empty list
        self.is_pinned = False  # the state cannot be pickled, so it never moves
        self.state_bytes = 0  # of one grain
        self.init_s = 0.0  # of one grain
        self.bytes_per_s = 200e6  # a guess, until a move has been timed

    def __iter__(self) -> Iterator[tuple[int, int, Home]]:
        return iter(self._homes)

    def spans_on(self, home: Home) -> list[Span]:
        return [(start, stop) for start, stop, each in self._homes if each is home]

    def ran_on(self, start: int, stop: int, home: Home) -> None:
        self._homes.assign(start, stop, home)

    def drop(self, start: int, stop: int) -> None:
        """These grains have no state any more, and will be rebuilt wherever they run next."""
        self._homes.assign(start, stop, None)

    def note_costs(self, state_bytes: int, init_s: float) -> None:
        """Each is for one grain, or 0 if the report did not measure it."""
        self.state_bytes = state_bytes or self.state_bytes
        self.init_s = init_s or self.init_s

    def pin(self) -> None:
        self.is_pinned = True

    def add_move(self, span: Span, holder: Home, taker: Home) -> None:
        self.moves.setdefault(taker, []).append(Move(span, holder, taker))

    def begin_moves(self, taker: Home, now_s: float) -> list[Move[Home]]:
        """Returns the moves whose holders must now be asked to export. A large move is first cut down."""
        moves, begun = self.moves.get(taker, []), []
        for at in range(_MOVES_AT_ONCE):
            if at < len(moves) and (move := moves[at]).step is Step.WAITING:
                start, stop = move.span
                cut = start + max(1, limits.MOVE_BYTES // (self.state_bytes + _GRAIN_OVERHEAD_BYTES))
                if cut < stop:
                    move.span = start, cut
                    moves.insert(at + 1, Move((cut, stop), move.holder, taker))
                move.step, move.started_s = Step.EXPORTING, now_s
                begun.append(move)
        return begun

    def find_move(self, span: Span, step: Step) -> Iterator[Move[Home]]:
        return (move for moves in self.moves.values() for move in moves if move.span == span and move.step is step)

    def exported(self, move: Move[Home], size: int) -> None:
        move.step, move.size = Step.ADOPTING, size
        self.state_bytes = size // (move.span[1] - move.span[0])
        self.drop(*move.span)

    def adopted(self, move: Move[Home], has_landed: bool, now_s: float) -> None:
        if has_landed:
            self._homes.assign(*move.span, move.taker)
        if move.size >= limits.MIB:
            self.bytes_per_s = move.size / max(now_s - move.started_s, 1e-4)

    def end_move(self, move: Move[Home]) -> None:
        self.moves[move.taker].remove(move)
        if not self.moves[move.taker]:
            del self.moves[move.taker]

    def drop_worker(self, lost: Home) -> None:
        """Forget the state that it had, and the moves to it."""
        for span in self.spans_on(lost):
            self.drop(*span)
        for move in self.moves.pop(lost, []):
            if move.step is Step.EXPORTING:
                self.drop(*move.span)  # the holder gives it up all the same
