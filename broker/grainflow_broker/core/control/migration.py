"""Puts grains in a worker's queue, fetching their state first if it is on another worker.

The holder is asked, gives the state up, and the taker confirms that it has landed. Only then can the grain
be sent, so its state is never in two places and no step is applied twice.
"""

from __future__ import annotations

from grainflow_broker.core.state.homes import Move, Step
from grainflow_broker.core.state.model import Assignment, Job, Round
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Adopt, Adopted, DropGrains, Export, Exported, State, Warn
from grainflow_protocol.wire.spans import Span


def place(taker: Assignment, span: Span, now_s: float) -> None:
    """Give grains from the pool to a worker. Those whose state cannot go there are queued where it is."""
    job = taker.job
    if job.spec.state is not State.CARRIED:
        job.grains.enqueue(taker.share, span)
        return
    for start, stop, home in job.homes.pieces(*span):
        if home is None or home is taker:
            job.grains.enqueue(taker.share, (start, stop))
        elif home.takes_work and not taker.can_adopt_from(home):
            job.grains.enqueue(home.share, (start, stop))
        elif not taker.readiness.is_ready:
            taker.readiness.want()  # it may never be ready, so the grains stay in the pool and their state where it is
        else:
            job.grains.await_state(taker.share, (start, stop))
            job.homes.add_move((start, stop), home, taker)
    _begin_moves(taker, now_s)


def _begin_moves(taker: Assignment, now_s: float) -> None:
    for move in taker.job.homes.begin_moves(taker, now_s):
        move.holder.worker.send(Export(taker.job.handle, *move.span))


def exported(holder: Assignment, message: Exported, payload: Payload, now_s: float) -> Assignment:
    """Pass the state on to its taker. Returns the assignment that may now have more to run."""
    job, span = holder.job, (message.start, message.stop)
    for move in job.homes.find_move(span, Step.EXPORTING):
        if move.holder is holder:
            if message.refusal:
                return _refused(move, message.refusal, now_s)
            job.homes.exported(move, payload_bytes(payload))
            move.taker.load()
            move.taker.worker.send(Adopt(job.handle, *span), payload)
            break
    return holder


def _refused(move: Move[Assignment], reason: str, now_s: float) -> Assignment:
    job, holder = move.taker.job, move.holder
    if not job.homes.is_pinned:
        job.homes.pin()
        text = f"the grains of {job.spec.name} stay where they are, as their state cannot move: {reason}"
        job.client.send(Warn(text))
    if not holder.takes_work:
        job.homes.drop(*move.span)  # its worker is leaving, so the state will be rebuilt
    runner = holder if holder.takes_work else move.taker
    _end(move, runner)
    _begin_moves(move.taker, now_s)
    return runner


def adopted(taker: Assignment, message: Adopted, now_s: float) -> None:
    job, span = taker.job, (message.start, message.stop)
    for move in job.homes.find_move(span, Step.ADOPTING):
        if move.taker is taker:
            job.homes.adopted(move, message.landed, now_s)
            if job.round is not None and taker.share.awaiting.covers(*span):
                job.round.totals.add_moved(message.stop - message.start)
            _end(move, taker)
            _begin_moves(taker, now_s)
            return


def _end(move: Move[Assignment], runner: Assignment) -> None:
    job = runner.job
    job.homes.end_move(move)
    job.forget_plan()
    is_wanted = runner.takes_work or runner.needs_trial
    job.grains.state_arrived(move.taker.share, move.span, runner.share if is_wanted else None)


def note_ran(assignment: Assignment, round: Round, start: int, stop: int) -> None:
    """In a job with rounds, make a worker the home of grains that ran or raised there. Their old homes drop them."""
    job = assignment.job
    if job.results.last_step is not None and not round.spec.collect:
        job.results.last_step.note_ran(start, stop)
    pieces = job.homes.pieces(start, stop)
    if len(pieces) == 1 and pieces[0][2] is assignment:
        return
    for first, last, home in pieces:
        if home is not None and home is not assignment:
            round.totals.add_moved(last - first)
            if job.is_staged:
                home.worker.send(DropGrains(job.handle, first, last))
    job.homes.ran_on(start, stop, assignment)
    job.forget_plan()


def drop_state(job: Job, span: Span) -> None:
    """Have these grains rebuilt wherever they run next."""
    for start, stop, home in job.homes.pieces(*span):
        if home is not None:
            home.worker.send(DropGrains(job.handle, start, stop))
    job.homes.drop(*span)


def abandon_moves_from(lost: Assignment, now_s: float) -> None:
    """End the moves whose state was still on a worker that has gone. Their takers rebuild it."""
    job = lost.job
    for taker in job.assignments.values() if job.homes.moves else ():
        for move in list(job.homes.moves.get(taker, ())):
            if move.holder is lost and move.step is not Step.ADOPTING:
                _end(move, taker)
        _begin_moves(taker, now_s)


def cancel_round_moves(job: Job) -> None:
    """The round is about to end. Its moves that are under way finish, and the others never start."""
    for move in [move for moves in job.homes.moves.values() for move in moves]:
        if move.step is Step.WAITING and move.taker.share.awaiting.covers(*move.span):
            job.homes.end_move(move)


def evacuate(leaving: Assignment, now_s: float) -> bool:
    """Hand a leaving worker's state to the others. Returns whether none is left to wait for."""
    job = leaving.job
    if job.spec.state is not State.CARRIED:
        return True
    spans = job.homes.spans_on(leaving)
    if job.homes.moves:
        return not leaving.is_receiving_state and not spans
    ready = [taker for taker in job.working() if taker.readiness.is_ready] or job.working()
    takers = [taker for taker in ready if taker.can_adopt_from(leaving)] or ready
    if not takers or not spans or job.homes.is_pinned:
        return True
    # A grain must not be in two moves, so this waits until the round needs nothing more from the worker.
    if job.round is not None and any(job.grains.unsent.within(*span) for span in spans):
        return False
    for start, stop in spans:
        step = -(-(stop - start) // len(takers))
        for first, taker in zip(range(start, stop, step), takers, strict=False):
            job.homes.add_move((first, min(first + step, stop)), leaving, taker)
            _begin_moves(taker, now_s)
    return False
