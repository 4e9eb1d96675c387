"""What follows when a worker reports on a batch: its timings are learned, and its results go to the client."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter, lt

from grainflow_broker.core.balance import shares
from grainflow_broker.core.control import migration, records
from grainflow_broker.core.control.dispatch import Dispatcher
from grainflow_broker.core.control.faults import Faults
from grainflow_broker.core.control.lifecycle import JobLifecycle
from grainflow_broker.core.state.costs import Sample
from grainflow_broker.core.state.model import Assignment, Round
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Folded, Report, Results
from grainflow_protocol.wire.spans import Span

_SECONDS = itemgetter(2)  # of a sample
_LEARNING_ROUNDS = 8
_FEW_RANGES = 8


class Reports:
    def __init__(self, lifecycle: JobLifecycle, dispatcher: Dispatcher, faults: Faults) -> None:
        self._lifecycle = lifecycle
        self._dispatcher = dispatcher
        self._faults = faults

    def report(self, assignment: Assignment, report: Report, payload: Payload, now_s: float) -> None:
        job, share, worker = assignment.job, assignment.share, assignment.worker
        if (batch := share.sent.get(report.batch)) is None:
            return
        round, is_current = batch.round, batch.round is job.round
        (ran, grains), seconds = _joined(report.ran), sum(map(_SECONDS, report.ran), 0.0)
        self._dispatcher.note_report(assignment, is_on_round=is_current)
        keep = bool(report.returned) and assignment.keeps_returned_grains
        keep = keep and report.returned[0][0] not in round.failures.retrying
        job.grains.record(share, report.batch, ran, report.returned, keep=keep)

        delay_s, times = max(now_s - batch.sent_s - report.age_s, 1e-5), report.times
        # Items cross before their batch, so their time is in its delay too. Later rounds find them on the worker.
        size = max(payload_bytes(payload), 0 if job.rounds_run else int(grains * job.blobs.item_bytes))
        timed = grains if is_current and not round.spec.collect else 0
        latency_s = assignment.timing.time_link(worker.timing.bandwidth, delay_s, size, timed, now_s)
        worker.timing.reported(latency_s, grains, seconds, times.setup_s + times.init_s, now_s)
        assignment.timing.heard(now_s, batch_has_ended=not batch.remaining, is_stuck=report.stuck and bool(share.sent))
        if not batch.remaining:
            assignment.note_batch_ended()
        if job.spec.rounds:
            for span in ran:
                migration.note_ran(assignment, round, *span)
        began_s = assignment.readiness.asked_s if assignment.readiness.asked_s >= round.started_s else batch.sent_s
        round.totals.add_report(worker.name, began_s, batch.sent_s, report, grains, seconds, now_s)
        if report.next_group:
            assignment.pace.note_group(report.next_group)
        if report.value_bytes:
            job.results.note_value(report.value_bytes)
        if job.is_staged:
            job.homes.note_costs(report.state_bytes, times.init_s / grains if timed else 0.0)
        if not is_current:
            self._lifecycle.start_when_settled(job, now_s)
            return

        if report.trace and round.totals.add_trace((worker.name, worker.hello.id, now_s, report.trace)):
            records.send_trace(job, round, now_s)
        if timed:
            # In a round that is as brief as expected, a timing is mostly noise.
            if not (seconds < shares.BRIEF_S and job.rounds_run > _LEARNING_ROUNDS and self._dispatcher.is_brief(job)):
                assignment.timing.observe(report.ran, ran, grains, seconds, job.costs, len(job.assignments))
            self._faults.passed(assignment, round, report.ran, grains, now_s)
        if report.returned:
            assignment.timing.end_trial()  # or a worker that another job ties up would get that grain again and again
            self._dispatcher.note_requeued(job)
        if report.delivered:
            self._deliver(assignment, round, report.delivered, payload, on_device=False)
        elif ran and report.value_bytes and round.totals.is_time_to_say_held(now_s):
            job.client.send(Results(job.id, round.spec.serial, worker.name, [], False, job.grains.held_count))
        if job.spec.reduces and not round.spec.collect:
            self._lifecycle.check_later(job)  # the values may follow in this very frame
        else:
            self._lifecycle.check_progress(job, now_s)

    def folded(self, assignment: Assignment, folded: Folded, payload: Payload, now_s: float) -> None:
        """The partial reduction of held grains has come."""
        job = assignment.job
        if (round := job.round) is not None and round.spec.serial == folded.serial:
            job.grains.note_flush(assignment.share, is_pending=False)
            self._deliver(assignment, round, folded.spans, payload, on_device=folded.on_device)
            self._lifecycle.check_progress(job, now_s)

    def _deliver(
        self, assignment: Assignment, round: Round, spans: list[Span], payload: Payload, *, on_device: bool
    ) -> None:
        job = assignment.job
        if (grains := job.grains.deliver(assignment.share, _joined(spans)[0] if len(spans) > 1 else spans)) is None:
            self._dispatcher.note_requeued(job)
            return
        size = payload_bytes(payload)
        job.results.charge(size, grains, is_typical=not job.spec.reduces and not round.spec.collect)
        results = Results(job.id, round.spec.serial, assignment.worker.name, spans, on_device, job.grains.held_count)
        if job.grains.undelivered.count and size < limits.INLINE_PART_BYTES and self._dispatcher.is_brief(job):
            job.client.connection.send_later(results, payload)  # the rest is about to come, and one wake-up will do
        else:
            job.client.send(results, payload)
        if job.results.last_step is not None and not round.spec.collect:
            job.results.last_step.keep(results, payload)


def _joined(ranges: Sequence[Span] | Sequence[Sample]) -> tuple[list[Span], int]:
    """The ranges with neighbours made one, and their grains. A long batch has many, and they usually make one."""
    spans: list[Span] = []
    if not ranges:
        return spans, 0
    if len(ranges) > _FEW_RANGES:
        starts, stops, *_ = zip(*ranges, strict=True)
        if starts[1:] == stops[:-1] and all(map(lt, starts, stops)):
            return [(starts[0], stops[-1])], stops[-1] - starts[0]
    first = reach = ranges[0][0]
    grains = 0
    for each in ranges:
        if each[0] != reach:
            spans.append((first, reach))
            first, grains = each[0], grains + reach - first
        if (reach := each[1]) <= each[0]:
            raise ProtocolError("a report names an empty range")
    return [*spans, (first, reach)], grains + reach - first
