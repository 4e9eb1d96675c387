"""Passes grains' reports to their client, and its requests to stop or withdraw a grain back to the workers."""

from __future__ import annotations

from msgspec.structs import replace

from grainflow_broker.core.state.model import Assignment, Job, Round, Worker
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes


def forward(assignment: Assignment, progress: m.Progress, payload: Payload) -> None:
    job = assignment.job
    assignment.note_progress(progress.latest)
    if features.EXPERIMENTS not in job.client.hello.features:
        return
    if is_dropped := job.results.unread_report_bytes > limits.UNREAD_REPORT_BYTES:
        if job.results.is_dropping_reports:
            return  # the client has been told, and even a message without a payload would pile up
        payload = NO_PAYLOAD
    job.results.charge_reports(payload_bytes(payload), is_dropping=is_dropped)
    job.client.send(replace(progress, job=job.id, worker=assignment.worker.name, is_dropped=is_dropped), payload)


def stop(job: Job, request: m.StopGrain) -> None:
    """A grain that no worker has is left alone. If it runs again and reports, its client asks again."""
    if (round := job.round) is not None and round.spec.serial == request.serial:
        for worker, _ in _holders(job, round, request.index):
            worker.send(replace(request, job=job.handle))


def withdraw(job: Job, request: m.Withdraw) -> bool:
    """Returns whether the grain was still at the broker, and has been given up.

    It takes a worker's refusal too, since that may only mean that the worker had just given the grain back.
    """
    round, index = job.round, request.index
    if round is not None and round.spec.serial == request.serial and index not in round.failures.retrying:
        if index in job.grains.pool:
            job.grains.withdraw(index)
            job.results.charge(0, 1)
            job.client.send(m.Failed(job.id, request.serial, "", index, m.Cause.WITHDRAWN, is_stopped=True))
            return True
        if len(holders := _holders(job, round, index)) == 1 and (batch := holders[0][1]) != request.batch:
            holders[0][0].send(replace(request, job=job.handle, batch=batch))
            return False
    job.client.send(replace(request, job=job.id))
    return False


def _holders(job: Job, round: Round, index: int) -> list[tuple[Worker, int]]:
    """Each with the number of the batch."""
    return [
        (worker, number)
        for worker, assignment in job.assignments.items()
        for number, batch in assignment.share.sent.items()
        if batch.round is round and index in batch.remaining and features.EXPERIMENTS in worker.hello.features
    ]
