"""Turns finished slices into reports, and gives back what should run elsewhere. The worker's lock is held."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.run.fair_share import FairShare
from grainflow_gpuworker.run.folding import HeldFold
from grainflow_gpuworker.run.jobs import ActiveBatch, Failure, ItemBlock, LoadedJob, Slice
from grainflow_gpuworker.run.lanes import SLICE_S
from grainflow_gpuworker.run.packing import ResultPacker
from grainflow_protocol import failures, values
from grainflow_protocol.errors import PickleError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import Cause, Folded, Loading, Message, Raised, Report, State, Withdraw

_LONG_S = 2 * SLICE_S
_REPORT_S = 0.2  # longer than a batch is meant to take, so that most have one report
_REPORT_IN_ORDER_S = 0.025
_LATEST_REPORT_S = 1.0
_REPORT_BYTES = 4 * limits.MIB
_REPORT_PARTS = 4096


class Reporter:
    def __init__(
        self, fair_share: FairShare, backend: Backend, packer: ResultPacker, send: Callable[[Message, Payload], None]
    ) -> None:
        self._fair_share = fair_share
        self._backend = backend
        self._packer = packer
        self._send = send
        self._reported_s = 0.0

    def finish(self, slice: Slice, clock: Callable[[], float]) -> None:
        batch = slice.batch
        job = batch.job
        done = len(slice.results)
        if slice.partial is not None and done and batch.is_wanted and not _fails_round(slice):
            self._fold(slice)
        now_s = clock()
        self._fair_share.end(slice, now_s)
        if job.is_closed:
            return
        if slice.failures and _fails_round(slice):
            batch.todo.add(slice.start + slice.accounted, slice.stop)
            self._send(Raised(job.handle, batch.id, batch.round.serial, 0, Cause.JOB), slice.failures[-1].parts)
            self.stop_round(job, batch.round.serial, now_s)
            return
        self._record(slice, done, now_s)
        if (reached := slice.start + done) < slice.stop:
            has_raised = any(failure.grain == reached for failure in slice.failures)
            batch.todo.add(reached + has_raised, slice.stop)
        if done and not batch.round.collect:
            job.failures_in_row = 0
            # An overlapped slice spent part of its wall time waiting for the slice before it.
            took_s = slice.busy_s if slice.may_overlap else now_s - slice.began_s
            job.pace_s = max((took_s - slice.init_s - slice.compile_s) / done, 1e-8)
        for block in slice.blocks:
            self._release_block(slice, block)
        if slice.failures:
            self._report_failures(slice, now_s)
        if not batch.is_wanted or batch.has_overrun or self._has_overrun(batch, 0.0):
            self.give_back(job, now_s, everything=batch.is_wanted and not batch.has_overrun, batch=batch)
        self.report_if_due(batch, now_s)

    def _fold(self, slice: Slice) -> None:
        job, serial = slice.batch.job, slice.batch.round.serial
        assert job.program is not None and job.program.reduce is not None
        if job.fold is None or job.fold.serial != serial:
            on_device = job.fold is not None and job.fold.on_device
            job.fold = HeldFold(job.program.reduce, job.spec.reproducible, serial, on_device)
        try:
            job.fold.absorb(slice.partial.fold, (slice.start, slice.index), slice.busy_s + slice.init_s, self._backend)
        except BaseException as error:
            failure = self._packer.pack_error(error, slice.start, "It was raised by the job's reduce.")
            slice.failures = [failure._replace(cause=Cause.JOB)]

    def _record(self, slice: Slice, done: int, now_s: float) -> None:
        """Add the slice's first `done` grains, except those already added, to its batch's next report."""
        batch = slice.batch
        job = batch.job
        times = batch.times
        busy_s = slice.busy_s
        if one_off_s := slice.init_s + slice.compile_s:  # one-off costs say nothing of the worker's speed
            scale = busy_s / max(now_s - slice.began_s, one_off_s)
            busy_s = max(busy_s - scale * one_off_s, 0.0)
            times.init_s += scale * slice.init_s
            times.setup_s += scale * slice.compile_s
        batch.busy_s += busy_s
        times.device_s += slice.device_s
        times.transfer_s += slice.transfer_s
        times.overlappable_s += slice.overlappable_s
        if job.setup_s:
            times.setup_s += job.setup_s
            batch.trace, job.setup_s, job.trace = job.trace + batch.trace, 0.0, b""

        spans = [(slice.start, slice.start + done)] if slice.partial is not None and done else []
        grains = done if spans else 0
        for start, stop, parts in slice.packed:
            spans.append((start, stop))
            grains += stop - start
            if batch.is_wanted:
                size = payload_bytes(parts)
                batch.delivered.append((start, stop))
                batch.parts += parts
                batch.unsent_bytes += size
                batch.result_bytes += size
                if not batch.round.collect:
                    job.result_bytes = size / (stop - start)
        if slice.marks and not one_off_s and spans == [(slice.start, slice.start + done)]:
            batch.ran += _samples(slice, done, busy_s, now_s)
        else:
            for start, stop in spans:
                batch.ran.append((start, stop, busy_s * (stop - start) / grains))
        if job.is_staged and spans and not batch.state_bytes:
            batch.state_bytes = values.estimate_bytes(job.grains.get(spans[0][0]))
        slice.packed, slice.accounted = [], done

    def _release_block(self, slice: Slice, block: ItemBlock) -> None:
        # Once a block is used up, drop its loaded items, so that the next round does not see what grains did to them.
        batch = slice.batch
        if not (slice.failures or batch.job.spec.rounds or slice.index >= block[1]):
            return
        if slice.failures or not batch.todo.within(*block[:2]):
            block[2].value = None

    def _report_failures(self, slice: Slice, now_s: float) -> None:
        batch = slice.batch
        job, serial = batch.job, batch.round.serial
        final: list[Failure] = []
        must_give_back = False
        for failure in slice.failures:
            index = failure.grain
            must_give_back |= failure.is_loading or failure.cause is Cause.INTERRUPTED
            if failure.is_loading:  # the grain itself is not at fault, and runs again elsewhere
                final += failure, Failure(index, Cause.INTERRUPTED, [], "")
            elif failure.cause is not Cause.OUT_OF_MEMORY or not self._make_room(job, failure, serial):
                job.failures_in_row += failure.cause is not Cause.INTERRUPTED and not failure.is_stopped
                final.append(failure)
            elif job.spec.state is not State.CARRIED or index in job.unbuilt:
                batch.todo.add(index, index + 1)  # first, since `report` retires a batch with nothing to do
            else:  # the grain stopped half way through a step, so its state must be rebuilt
                final.append(failure._replace(cause=Cause.INTERRUPTED))
        self.report(batch, now_s)  # earlier results go before the error, as in a plain loop
        for failure in final:
            self._send_failure(job, batch, failure)
        if must_give_back or 0 < batch.message.failure_limit <= job.failures_in_row:
            self.give_back(job, now_s)

    def _send_failure(self, job: LoadedJob, batch: ActiveBatch | None, failure: Failure) -> None:
        number, serial = (0, 0) if batch is None else (batch.id, batch.round.serial)
        raised = Raised(job.handle, number, serial, failure.grain, failure.cause, failure.text, failure.is_loading)
        raised.is_disk_full, raised.is_stopped = failure.is_disk_full, failure.is_stopped
        self._send(raised, failure.parts)

    def _make_room(self, job: LoadedJob, failure: Failure, serial: int) -> bool:
        """Free memory and reduce the job's lanes. Returns whether the grain is worth trying here again."""
        self._backend.free_caches()
        job.was_short_of_memory = True
        if job.spec.gang is not None:
            return False  # a rank cannot run again, since the others have already had its messages
        if failure.has_made_room:
            return True
        if job.lanes > 1:
            job.lanes //= 2
        elif job.short_on_one_lane.pop(failure.grain, None) == serial:
            return False
        else:
            job.short_on_one_lane[failure.grain] = serial
        return True

    def withdraw(self, job: LoadedJob, request: Withdraw, now_s: float) -> None:
        """Give a grain up if it has not started, and say which."""
        index = request.index
        for slice in self._fair_share.running:
            if slice.batch.job is job and slice.start <= index < slice.stop:
                slice.batch.todo.add(*slice.cut_short())
        for batch in job.batches:
            if batch.id == request.batch and index in batch.todo:
                batch.todo.remove(index, index + 1)
                self._send_failure(job, batch, Failure(index, Cause.WITHDRAWN, [], "", is_stopped=True))
                self.report_if_due(batch, now_s)
                return
        self._send(request, NO_PAYLOAD)

    def say_still_loading(self, job: LoadedJob) -> None:
        job.is_awaited = True
        self._send(Loading(job.handle, has_ended=False), NO_PAYLOAD)

    def finish_loading(self, job: LoadedJob, failure: Failure | None, now_s: float) -> None:
        if failure is not None:
            self._send_failure(job, job.batches[0] if job.batches else None, failure)
            self.give_back(job, now_s)
        elif job.is_awaited:
            self._send(Loading(job.handle, has_ended=True), NO_PAYLOAD)
        job.is_awaited = False

    def stop_round(self, job: LoadedJob, serial: int, now_s: float) -> None:
        job.stopped_serial = max(job.stopped_serial, serial)
        if job.fold is not None and job.fold.serial <= serial:
            job.fold = None
        for batch in [batch for batch in job.batches if not batch.is_wanted]:
            batch.delivered, batch.parts = [], []
            self.give_back(job, now_s, everything=False, batch=batch)

    def _has_overrun(self, batch: ActiveBatch, running_s: float) -> bool:
        message = batch.message
        if batch.result_bytes > message.result_bytes:
            return True
        return bool(message.expected_s) and batch.busy_s + running_s > 1.5 * message.expected_s + 0.005

    def give_back(
        self, job: LoadedJob, now_s: float, *, everything: bool = True, batch: ActiveBatch | None = None
    ) -> None:
        """Give the broker back the grains that have not started: those of the whole job, or of one batch."""
        batches = job.batches.copy() if everything or batch is None else [batch]
        is_stuck = False  # unless it is told so, the broker would dispatch the same grains straight back here
        for slice in self._fair_share.running:
            if slice.batch in batches:
                slice.batch.todo.add(*slice.cut_short())
                is_stuck |= now_s - slice.checked_s >= _LONG_S and self._has_overrun(slice.batch, now_s - slice.began_s)
        for each in batches:
            each.has_overrun = True
            each.returned += each.todo
            for span in each.returned:
                each.todo.remove(*span)
            self.report(each, now_s, stuck=is_stuck and bool(each.returned))

    def watch(self, now_s: float) -> None:
        """Runs on the background thread. If a grain is slow, report the results before it and free those after it."""
        self._fair_share.charge(now_s)
        for slice in self._fair_share.running.copy():
            batch = slice.batch
            if now_s - slice.checked_s < _LONG_S or batch.job.is_closed:
                continue
            batch.todo.add(*slice.cut_short())
            self._take_early_results(slice, now_s)
            if not batch.has_overrun and not slice.is_building and self._has_overrun(batch, slice.busy_s):
                self.give_back(batch.job, now_s)
                self.report(batch, now_s, stuck=True)
            self.report_if_due(batch, now_s)

    def _take_early_results(self, slice: Slice, now_s: float) -> None:
        done, job = len(slice.results), slice.batch.job
        if slice.source is None or slice.partial is not None or done <= slice.sent or not slice.lane.is_idle():
            return
        if slice.outputs:
            return  # a result must not arrive before its files
        early = Slice(slice.batch, slice.start, slice.stop, slice.block, slice.began_s)
        early.results = slice.results
        with slice.packing:
            early.sent, slice.sent = slice.sent, max(done, slice.sent)
        self._packer.pack_results(early, done)
        self._backend.synchronize()
        # The running grain caused the delay, so the finished ones are assumed to have run at the usual pace.
        early.busy_s = min(slice.busy_s, job.pace_s * max(done - early.accounted, 0))
        slice.busy_s -= early.busy_s
        slice.accounted = done
        self._record(early, done, now_s)
        if early.failures:
            self._report_failures(early, now_s)

    def report_if_due(self, batch: ActiveBatch, now_s: float) -> None:
        if (
            not (batch.todo.count or batch.slices)
            or batch.unsent_bytes >= _REPORT_BYTES
            or len(batch.parts) >= _REPORT_PARTS
            or self._is_time_to_report(batch, now_s)
        ):
            self.report(batch, now_s)

    def _is_time_to_report(self, batch: ActiveBatch, now_s: float) -> bool:
        """Whether a timed report is due. Jobs share one interval, or each would report as often on less work."""
        waited_s = now_s - batch.reported_s
        if batch.job.spec.in_order:
            return waited_s >= _REPORT_IN_ORDER_S
        # A broker with many workers sends longer batches, in order to hear from each less often.
        usual_s = 1.4 * batch.message.expected_s if batch.job.pace_s < _REPORT_S / 4 else 0.0
        interval_s = min(max(usual_s, _REPORT_S), _LATEST_REPORT_S)
        is_late = waited_s >= max(_LATEST_REPORT_S, 2 * interval_s)  # it may have waited behind another as long
        return is_late or min(waited_s, now_s - self._reported_s) >= interval_s

    def report(self, batch: ActiveBatch, now_s: float, *, stuck: bool = False) -> None:
        job = batch.job
        if batch.ran or batch.returned or stuck:
            node_bytes = job.fold.node_bytes() if job.fold else 0
            self._send_report(batch, now_s, stuck, node_bytes)
            if job.fold and (not batch.message.hold or job.fold.is_worth_sending(node_bytes)):
                self.flush(job, now_s)
        self._retire_if_done(batch)

    def _send_report(self, batch: ActiveBatch, now_s: float, stuck: bool = False, node_bytes: int = 0) -> None:
        report = Report(batch.job.handle, batch.id, batch.ran, batch.returned, batch.delivered, batch.times)
        report.age_s, report.stuck = now_s - batch.arrived_s, stuck
        report.value_bytes, report.state_bytes = node_bytes, batch.state_bytes
        report.trace = batch.trace
        if (tuner := batch.job.tuner) is not None:
            report.best_group, report.next_group = tuner.best, max(tuner.best, tuner.size)
        self._send(report, batch.parts)
        batch.reported_s = self._reported_s = now_s
        batch.clear_report()

    def flush(self, job: LoadedJob, now_s: float) -> None:
        """Send the partial reduction."""
        if not (fold := job.fold):
            return
        for batch in job.batches:
            if batch.ran:
                self._send_report(batch, now_s)  # the broker must first know of every grain in the value
        try:
            spans, dump = fold.take(self._backend)
        except Exception as error:
            if self._backend.diagnose(error) is Fault.FATAL:
                raise  # another lane's grain broke the device, and only a new process recovers
            failure = PickleError(f"the reduction's value cannot be sent: {error}")
            self._send(Raised(job.handle, 0, fold.serial, 0, Cause.JOB), failures.pack(failure, self._backend))
            return
        self._send(Folded(job.handle, fold.serial, spans, fold.on_device), dump.parts)

    def _retire_if_done(self, batch: ActiveBatch) -> None:
        if not (batch.todo.count or batch.slices or batch.ran) and batch in batch.job.batches:
            batch.job.batches.remove(batch)
            batch.is_retired, batch.wishes = True, {}


def _samples(slice: Slice, done: int, busy_s: float, now_s: float) -> list[tuple[int, int, float]]:
    """Split a long slice's busy time into a sample for each poll, since its grains may differ in cost."""
    marks = [(0, slice.began_s), *(mark for mark in slice.marks if mark[0] < done), (done, now_s)]
    scale = busy_s / (now_s - slice.began_s)
    return [
        (slice.start + first, slice.start + last, (end_s - start_s) * scale)
        for (first, start_s), (last, end_s) in itertools.pairwise(marks)
    ]


def _fails_round(slice: Slice) -> bool:
    return bool(slice.failures) and slice.failures[-1].cause is Cause.JOB and not slice.failures[-1].is_loading
