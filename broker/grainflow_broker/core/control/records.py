"""Writes down how rounds and jobs went: for `status`, for the log and for the client's trace."""

from __future__ import annotations

import logging

from grainflow_broker.core.state.history import EndedJob, PastRound
from grainflow_broker.core.state.model import Job, Round
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Timeline, plain_text

log = logging.getLogger("grainflow.broker")


def send_trace(job: Job, round: Round, now_s: float) -> None:
    job.client.send(Timeline(job.id, round.spec, round.started_s, now_s, round.totals.take_trace()))


def of_round(job: Job, round: Round, now_s: float) -> PastRound:
    """The record of a round that is ending, finished or not."""
    left, failures = job.grains.undelivered.count, round.failures
    done = (limits.GRAINS if job.total is None else job.total) - left
    is_failed = failures.is_spoiled or failures.count > job.spec.max_errors
    state = "failed" if is_failed else "cancelled" if left else "done"
    seconds = now_s - round.started_s
    return PastRound(round.spec.number, state, now_s, seconds, done, failures.count, round.totals.workers)


def of_job(job: Job, now_s: float, cancelled_by: str) -> EndedJob:
    """The record of a job that is closing, which is also logged. Unless cancelled, it ends as its last round did."""
    state = "cancelled" if cancelled_by else job.past[-1].state if job.past else "done"
    note = cancelled_by
    if state == "cancelled" and not note:
        note = "by its client" if job.client.connection.is_open else "its client left"
    level = logging.INFO if cancelled_by else logging.DEBUG
    if log.isEnabledFor(level):
        name, id, seconds = plain_text(job.spec.name), f"{job.id:016x}", now_s - job.opened_s
        fields = {"job": name, "job_id": id, "state": state, "seconds": seconds}
        log.log(level, "job %s (%s) ended after %.3f s: %s", name, id, seconds, state, extra=fields)
    return EndedJob(job.id, job.spec, state, note, job.total, job.opened_s, now_s, job.past)
