"""Where a grain that has failed is tried next. It waits in the pool until the best worker for it asks for work."""

from __future__ import annotations

import itertools

from grainflow_broker.core.state.failures import Retry
from grainflow_broker.core.state.model import AWAIT_WORKER_S, Assignment, Round
from grainflow_protocol.wire.spans import Span, Spans

_CHOOSY_S = 2.0  # after this long, a retry no longer waits for a busy worker that is only somewhat more promising
_PROOF_S = 0.25  # and after this long, it no longer waits for other grains to be sent
_LOOKED_AT = 32  # bounds the search, where many retries wait for one worker


def next_for(assignment: Assignment, round: Round, now_s: float) -> Span | None:
    """The first failed grain in the pool that this worker should try."""
    pool, failures = assignment.job.grains.pool, round.failures
    waiting = (index for span in pool for failed in failures.retrying.within(*span) for index in range(*failed))
    for index in itertools.islice(waiting, _LOOKED_AT):
        if _is_best(assignment, round, failures.retries[index], now_s):
            return index, index + 1
    return None


def first_untried(round: Round, spans: Spans) -> Span | None:
    """The first range of these whose grains have not failed."""
    if not round.failures.retrying.count:
        return spans.first() if spans.count else None
    return next((gap for span in spans for gap in round.failures.retrying.gaps(*span)), None)


def _is_best(assignment: Assignment, round: Round, retry: Retry, now_s: float) -> bool:
    job, is_choosy = assignment.job, now_s - retry.failed_s < _CHOOSY_S
    rank = _rank(assignment, retry, is_choosy)
    if assignment.seems_broken and now_s - retry.failed_s < AWAIT_WORKER_S and job.may_gain_a_worker(now_s):
        return False
    # Other grains may soon show which workers are sound.
    has_more = job.total is None or job.grains.unsent.count > round.failures.retrying.count
    will_know_soon = assignment.share.sent or (has_more and now_s - retry.failed_s < _PROOF_S)
    for other in job.assignments.values():
        if other is assignment or not other.takes_work:
            continue
        theirs = _rank(other, retry, is_choosy)
        if theirs < rank:
            return False
        # Neither has passed a grain yet, and one of them is about to show whether it can.
        is_on_its_way = will_know_soon or other.share.sent or other.readiness.is_preparing
        if is_choosy and is_on_its_way and not assignment.pace.is_measured and theirs[:4] == rank[:4]:
            return False
    return True


def _rank(assignment: Assignment, retry: Retry, is_choosy: bool) -> tuple[int, ...]:
    """Lower is better."""
    worker = assignment.worker
    rank = worker.hardware.memory <= retry.too_small, assignment.seems_broken, retry.workers.get(worker.name, 0)
    if not is_choosy:
        return rank
    return *rank, not assignment.pace.is_measured, assignment.health.streak > 0, worker.hello.host in retry.hosts
