"""Exclusive jobs take turns with a device, and all the other jobs together take turns with them."""

from __future__ import annotations

from grainflow_broker.core.placement.memory import idle_s
from grainflow_broker.core.state.model import Assignment, Job
from grainflow_protocol.wire import limits

_LEAST_TURN = 0.1  # of `limits.TURN_S`


class Turn:
    """Whose a device is: one exclusive job's, or with `None` that of all the others together."""

    def __init__(self, owner: Job | None, promised_s: float) -> None:
        self.owner = owner
        self.promised_s = promised_s  # how long it is safe from a job that waits
        self.began_s: float | None = None  # once the batches of the turn before have ended
        self.worked_s = 0.0  # when it was last seen to be in use

    def why_not(self, assignment: Assignment) -> str:
        """Why the job may not use the device now, if so. The reason reads after the worker's name."""
        if _party(assignment) is self.owner and self.began_s is not None:
            return ""
        if self.owner is None or self.owner is assignment.job:
            return "other jobs are using the device"
        return f"{self.owner.spec.name} has the device to itself"

    def is_over(self, own: list[Assignment], waited_s: float, now_s: float) -> bool:
        """Whether to give way to a rival that has waited this long."""
        if self.began_s is None:
            return self.worked_s < now_s or not (self.owner or self.promised_s)
        lasted_s = now_s - self.began_s
        if self.owner is None:
            return now_s - self.worked_s >= limits.IDLE_TURN_S or lasted_s >= self.promised_s
        is_idle = all(idle_s(each, self.began_s, now_s) >= limits.IDLE_TURN_S for each in own)
        return is_idle or min(lasted_s, waited_s) >= limits.TURN_S


def next_turn(turn: Turn | None, assignments: list[Assignment], now_s: float) -> Turn | None:
    """The turn that holds now on the device of these assignments. `None` if no exclusive job is involved."""
    # A turn that was waited for is still owed, in case one exclusive job follows another.
    is_spent = turn is None or (not turn.owner and turn.began_s is not None and now_s > turn.began_s + turn.promised_s)
    if is_spent and not any(map(_party, assignments)):
        return None
    turn = turn or Turn(None, 0.0)
    own = [each for each in assignments if _party(each) is turn.owner]
    rivals = [each for each in assignments if _party(each) is not turn.owner and _wants_turn(each)]
    if any(each.is_using_worker or _wants_turn(each) for each in own):
        turn.worked_s = now_s
    if rivals:
        rival = min(rivals, key=lambda each: each.admission.asked_s or 0.0)
        waited_s = now_s - (rival.admission.asked_s or 0.0)
        if turn.is_over(own, waited_s, now_s):
            least_s = _LEAST_TURN * limits.TURN_S if turn.owner else 0.0
            turn = Turn(_party(rival), min(max(waited_s, least_s), limits.TURN_S))
            for each in own:
                each.admission.go_to_back(now_s)
    elif turn.owner and not own:
        turn = Turn(None, 0.0)
    if turn.began_s is None and not any(each.is_using_worker for each in assignments if _party(each) is not turn.owner):
        turn.began_s = turn.worked_s = now_s
    return turn


def _wants_turn(assignment: Assignment) -> bool:
    return assignment.admission.has_memory and assignment.admission.asked_s is not None


def _party(assignment: Assignment) -> Job | None:
    """The owner of the turns in which it may run."""
    needs = assignment.job.spec.requirements
    return assignment.job if needs is not None and needs.exclusive else None
