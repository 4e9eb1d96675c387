"""Puts grains in a seat's queue, fetching their state first if it is on another worker.

The holder is asked, gives the state up, and the taker confirms that it has landed. Only then can the grain
be dealt, so its state is never in two places and no step is applied twice.
"""

from __future__ import annotations

import enum

from grainflow_broker.core.jobs import Job, Seat
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Adopt, Adopted, Export, Exported, State, Warn
from grainflow_protocol.wire.spans import Span

_AT_ONCE = 2  # per taker, which bounds the state that passes through the broker


class Step(enum.Enum):
    WAITING = enum.auto()
    EXPORTING = enum.auto()
    ADOPTING = enum.auto()


class Move:
    def __init__(self, span: Span, holder: Seat, due: bool) -> None:
        self.span = span
        self.holder = holder
        self.due = due  # its grains have yet to run in this round
        self.step = Step.WAITING
        self.started_s = 0.0
        self.size = 0


def place(seat: Seat, span: Span, now_s: float, *, due: bool = True) -> None:
    job = seat.job
    if job.spec.state is not State.CARRIED:
        seat.queue.append(span)
        return
    for start, stop, home in job.homes.pieces(*span):
        if home is None or home is seat:
            seat.queue.append((start, stop))
        elif home.takes_work and not seat.can_adopt_from(home):
            home.queue.append((start, stop))
        else:
            seat.moves_in.append(Move((start, stop), home, due))
            job.move_count += 1
    _start_moves(seat, now_s)


def _start_moves(taker: Seat, now_s: float) -> None:
    job = taker.job
    at = 0
    while at < min(_AT_ONCE, len(taker.moves_in)):
        move = taker.moves_in[at]
        at += 1
        if move.step is not Step.WAITING:
            continue
        start, stop = move.span
        cut = start + max(1, limits.MOVE_BYTES // (job.state_bytes + 200))
        if cut < stop:
            move.span = start, cut
            taker.moves_in.insert(at, Move((cut, stop), move.holder, move.due))
            job.move_count += 1
        move.step, move.started_s = Step.EXPORTING, now_s
        move.holder.worker.send(Export(job.handle, *move.span))


def exported(holder: Seat, message: Exported, payload: Payload, now_s: float) -> Seat | None:
    """Returns the seat that may now have more to run."""
    job, span = holder.job, (message.start, message.stop)
    for taker in job.seats.values():
        for move in taker.moves_in:
            if move.span != span or move.holder is not holder or move.step is not Step.EXPORTING:
                continue
            if message.refusal:
                return _refused(taker, move, message.refusal, now_s)
            move.step, move.size = Step.ADOPTING, payload_bytes(payload)
            job.state_bytes = move.size // (message.stop - message.start)
            job.homes.assign(*span, None)
            taker.load()
            taker.worker.send(Adopt(job.handle, *span), payload)
            return None
    return None


def _refused(taker: Seat, move: Move, reason: str, now_s: float) -> Seat:
    job, holder = taker.job, move.holder
    if not job.is_pinned:
        job.is_pinned = True
        job.client.send(
            Warn(f"the grains of {job.spec.name} stay where they are, as their state cannot move: {reason}")
        )
    if not holder.takes_work:
        job.homes.assign(*move.span, None)  # its worker is leaving, so it will be rebuilt
    runner = holder if holder.takes_work else taker
    _end(taker, move, runner)
    _start_moves(taker, now_s)
    return runner


def adopted(taker: Seat, message: Adopted, now_s: float) -> None:
    job, span = taker.job, (message.start, message.stop)
    for move in taker.moves_in:
        if move.span == span and move.step is Step.ADOPTING:
            if message.landed:
                job.homes.assign(*span, taker)
            if move.size >= limits.MIB:
                job.move_bytes_per_s = move.size / max(now_s - move.started_s, 1e-4)
            if job.round is not None and move.due:
                job.round.moved += message.stop - message.start
            _end(taker, move, taker)
            _start_moves(taker, now_s)
            return


def _end(taker: Seat, move: Move, runner: Seat) -> None:
    job = taker.job
    taker.moves_in.remove(move)
    job.move_count -= 1
    job.plan = None
    if move.due and job.round is not None:
        if runner.takes_work:
            runner.queue.append(move.span)
        else:
            job.round.pool.add(*move.span)


def abandon(lost: Seat, now_s: float) -> None:
    """End every move to or from a seat whose worker has gone."""
    job = lost.job
    for move in lost.moves_in:
        job.move_count -= 1
        if move.step is Step.EXPORTING:
            job.homes.assign(*move.span, None)  # the holder gives it up all the same
        if move.due and job.round is not None:
            job.round.pool.add(*move.span)
    lost.moves_in = []
    for taker in job.seats.values() if job.move_count else ():
        for move in [move for move in taker.moves_in if move.holder is lost and move.step is not Step.ADOPTING]:
            _end(taker, move, taker)
        _start_moves(taker, now_s)


def cancel_due(job: Job) -> None:
    """The round is over. Moves under way finish, and the others never start."""
    for seat in job.seats.values():
        kept = [move for move in seat.moves_in if move.step is not Step.WAITING or not move.due]
        job.move_count -= len(seat.moves_in) - len(kept)
        seat.moves_in = kept
        for move in kept:
            move.due = False


def evacuate(seat: Seat, now_s: float) -> bool:
    """Hand a leaving worker's state to the others. Returns whether none is left to wait for."""
    job = seat.job
    if job.spec.state is not State.CARRIED:
        return True
    if job.move_count:
        return not seat.moves_in and not any(home is seat for _, _, home in job.homes)
    takers = [taker for taker in job.working_seats() if taker.can_adopt_from(seat)] or job.working_seats()
    spans = [(start, stop) for start, stop, home in job.homes if home is seat]
    if not takers or not spans or job.is_pinned:
        return True
    # Only between rounds, or once this round needs nothing from it: a grain must not be in two moves.
    if job.round is not None and any(job.round.undealt.within(*span) for span in spans):
        return False
    for start, stop in spans:
        step = -(-(stop - start) // len(takers))
        for first, taker in zip(range(start, stop, step), takers, strict=False):
            place(taker, (first, min(first + step, stop)), now_s, due=False)
    return False
