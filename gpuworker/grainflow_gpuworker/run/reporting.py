"""Turns finished slices into reports, and gives back what should run elsewhere. The worker's lock is held."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.run.folding import HeldFold
from grainflow_gpuworker.run.jobs import LoadedJob, Packed, Slice, Task
from grainflow_gpuworker.run.lanes import SLICE_S, Runner
from grainflow_gpuworker.run.turns import Turns
from grainflow_protocol import failures, values
from grainflow_protocol.errors import PickleError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer, Payload, payload_bytes
from grainflow_protocol.wire.messages import Cause, Folded, Message, Raised, Report, State

_LONG_S = 2 * SLICE_S
_REPORT_S = 0.2  # longer than a batch is meant to take, so that most have one report
_REPORT_IN_ORDER_S = 0.025
_LATEST_REPORT_S = 1.0
_REPORT_BYTES = 4 * limits.MIB
_REPORT_PARTS = 4096


class Reporter:
    def __init__(self, turns: Turns, backend: Backend, send: Callable[[Message, Payload], None]) -> None:
        self._turns = turns
        self._backend = backend
        self._send = send
        self._reported_s = 0.0

    def finish(self, piece: Slice, runner: Runner, clock: Callable[[], float]) -> None:
        task = piece.task
        job = task.job
        done = len(piece.results)
        if runner.swapped_bytes:
            task.times.swapped_bytes += runner.swapped_bytes
            runner.swapped_bytes = 0
        if piece.partial is not None and done and task.is_wanted and not _fails_round(piece):
            self._fold(piece, runner)
        now_s = clock()
        self._turns.end(piece, now_s)
        if job.is_closed:
            return
        if piece.failures and _fails_round(piece):
            task.todo.add(piece.start + piece.accounted, piece.stop)
            self.fail_round(task, piece.failures[-1][2], now_s)
            return
        self._record(piece, done, now_s)
        if (reached := piece.start + done) < piece.stop:
            has_raised = any(index == reached for index, _, _ in piece.failures)
            task.todo.add(reached + has_raised, piece.stop)
        if done and not task.batch.round.collect:
            # A slice that overlapped another spent part of its life waiting behind it.
            took_s = piece.busy_s if piece.may_overlap else now_s - piece.began_s
            job.pace_s = max((took_s - piece.init_s - piece.compile_s) / done, 1e-8)
        if piece.block is not None:
            self._release_block(piece, piece.block)
        if piece.failures:
            self._report_failures(piece, now_s)
        if not task.is_wanted or task.has_overrun or self._has_overrun(task, 0.0):
            self.give_back(job, now_s, everything=task.is_wanted and not task.has_overrun, task=task)
        self.report_if_due(task, now_s)

    def _fold(self, piece: Slice, runner: Runner) -> None:
        job, serial = piece.task.job, piece.task.batch.round.serial
        assert job.program is not None and job.program.reduce is not None
        if job.fold is None or job.fold.serial != serial:
            on_device = job.fold is not None and job.fold.on_device
            job.fold = HeldFold(job.program.reduce, job.spec.reproducible, serial, on_device)
        try:
            job.fold.absorb(piece.partial.fold, (piece.start, piece.index), piece.busy_s + piece.init_s, self._backend)
        except BaseException as error:
            piece.failures = [
                (piece.start, Cause.JOB, runner.pack_error(error, "It was raised by the job's reduce.")[1])
            ]

    def _record(self, piece: Slice, done: int, now_s: float) -> None:
        """Add the slice's first `done` grains, less those already added, to its task's next report."""
        task = piece.task
        job = task.job
        times = task.times
        busy_s = piece.busy_s
        if one_off_s := piece.init_s + piece.compile_s:  # these say nothing of the worker's speed
            scale = busy_s / max(now_s - piece.began_s, one_off_s)
            busy_s = max(busy_s - scale * one_off_s, 0.0)
            times.init_s += scale * piece.init_s
            times.setup_s += scale * piece.compile_s
        task.busy_s += busy_s
        times.device_s += piece.device_s
        times.transfer_s += piece.transfer_s
        times.overlappable_s += piece.overlappable_s
        times.setup_s += job.setup_s
        job.setup_s = 0.0

        spans = [(piece.start, piece.start + done)] if piece.partial is not None and done else []
        grains = done if spans else 0
        for start, stop, parts in piece.packed:
            spans.append((start, stop))
            grains += stop - start
            if task.is_wanted:
                size = payload_bytes(parts)
                task.delivered.append((start, stop))
                task.parts += parts
                task.unsent_bytes += size
                task.result_bytes += size
                if not task.batch.round.collect:
                    job.result_bytes = size / (stop - start)
        if piece.marks and not one_off_s and spans == [(piece.start, piece.start + done)]:
            task.ran += _stretches(piece, done, busy_s, now_s)
        else:
            for start, stop in spans:
                task.ran.append((start, stop, busy_s * (stop - start) / grains))
        if job.is_staged and spans and not task.state_bytes:
            task.state_bytes = values.estimate_bytes(job.grains.get(spans[0][0]))
        piece.packed, piece.accounted = [], done

    def _release_block(self, piece: Slice, block: tuple[int, int, Packed]) -> None:
        # The next round loads it afresh, so that what a grain did to its item is not seen again.
        task = piece.task
        if not (piece.failures or task.job.spec.rounds or piece.index >= block[1]):
            return
        if piece.failures or not task.todo.within(*block[:2]):
            block[2].value = None

    def _report_failures(self, piece: Slice, now_s: float) -> None:
        task = piece.task
        job, serial = task.job, task.batch.round.serial
        final = []
        for index, cause, packed in piece.failures:
            if cause is Cause.OUT_OF_MEMORY and self._make_room(job, index, serial):
                if job.spec.state is not State.CARRIED or index in job.unbuilt:
                    task.todo.add(index, index + 1)  # before the report, which retires a task with nothing to do
                    continue
                cause = Cause.CROWDED  # it stopped half way through a step, so the broker must have it rebuilt
            final.append((Raised(job.handle, task.batch.batch, serial, index, cause), packed))
        self.report(task, now_s)  # earlier results first, as a loop would have given them
        for raised, packed in final:
            self._send(raised, packed)

    def _make_room(self, job: LoadedJob, index: int, serial: int) -> bool:
        """Returns whether the grain is worth trying here again."""
        self._backend.free_caches()
        job.was_short_of_memory = True
        if job.spec.gang is not None:
            return False  # the other ranks have already heard from it
        if job.lanes > 1:
            job.lanes //= 2
        elif job.short_on_one_lane.pop(index, None) == serial:
            return False
        else:
            job.short_on_one_lane[index] = serial
        return True

    def fail_loading(self, task: Task, cause: Cause, packed: list[Buffer], now_s: float) -> None:
        if cause is Cause.JOB:
            self.fail_round(task, packed, now_s)
        else:  # the broker knows whether there is a larger device
            self._send(Raised(task.job.handle, task.batch.batch, task.batch.round.serial, 0, cause), packed)
            self.give_back(task.job, now_s)

    def fail_round(self, task: Task, packed: list[Buffer], now_s: float) -> None:
        self._send(Raised(task.job.handle, task.batch.batch, task.batch.round.serial, 0, Cause.JOB), packed)
        self.stop_round(task.job, task.batch.round.serial, now_s)

    def stop_round(self, job: LoadedJob, serial: int, now_s: float) -> None:
        job.stopped_serial = max(job.stopped_serial, serial)
        if job.fold is not None and job.fold.serial <= serial:
            job.fold = None
        for task in [task for task in job.tasks if not task.is_wanted]:
            task.delivered, task.parts = [], []
            self.give_back(job, now_s, everything=False, task=task)

    def _has_overrun(self, task: Task, running_s: float) -> bool:
        batch = task.batch
        if task.result_bytes > batch.result_bytes:
            return True
        return bool(batch.expected_s) and task.busy_s + running_s > 1.5 * batch.expected_s + 0.005

    def give_back(self, job: LoadedJob, now_s: float, *, everything: bool = True, task: Task | None = None) -> None:
        """Return the grains that have not started: of the whole job, or of one task."""
        tasks = job.tasks.copy() if everything or task is None else [task]
        is_stuck = False  # unless it hears so, the broker deals the same grains straight back
        for piece in self._turns.running:
            if piece.task in tasks:
                piece.task.todo.add(*piece.cut_short())
                is_stuck |= now_s - piece.checked_s >= _LONG_S and self._has_overrun(piece.task, now_s - piece.began_s)
        for each in tasks:
            each.has_overrun = True
            each.returned += each.todo
            for span in each.returned:
                each.todo.remove(*span)
            self.report(each, now_s, stuck=is_stuck and bool(each.returned))

    def watch(self, runner: Runner, now_s: float) -> None:
        """For the keeper: a long grain must hold up neither the results before it nor the grains after it."""
        self._turns.charge(now_s)
        for piece in self._turns.running.copy():
            task = piece.task
            if now_s - piece.checked_s < _LONG_S or task.job.is_closed:
                continue
            task.todo.add(*piece.cut_short())
            self._take_early_results(piece, runner, now_s)
            if not task.has_overrun and not piece.is_building and self._has_overrun(task, piece.busy_s):
                self.give_back(task.job, now_s)
                self.report(task, now_s, stuck=True)
            self.report_if_due(task, now_s)

    def _take_early_results(self, piece: Slice, runner: Runner, now_s: float) -> None:
        done, job = len(piece.results), piece.task.job
        if piece.source is None or piece.partial is not None or done <= piece.sent or not piece.lane.is_idle():
            return
        early = Slice(piece.task, piece.start, piece.stop, None, piece.began_s)
        early.results = piece.results
        with piece.packing:
            early.sent, piece.sent = piece.sent, max(done, piece.sent)
        runner.pack_results(early, done)
        self._backend.synchronize()
        # The time went to the grain that is still running, so these are taken to have been as quick as usual.
        early.busy_s = min(piece.busy_s, job.pace_s * max(done - early.accounted, 0))
        piece.busy_s -= early.busy_s
        piece.accounted = done
        self._record(early, done, now_s)
        if early.failures:
            self._report_failures(early, now_s)

    def report_if_due(self, task: Task, now_s: float) -> None:
        if (
            not (task.todo.count or task.slices)
            or task.unsent_bytes >= _REPORT_BYTES
            or len(task.parts) >= _REPORT_PARTS
            or self._is_time_to_report(task, now_s)
        ):
            self.report(task, now_s)

    def _is_time_to_report(self, task: Task, now_s: float) -> bool:
        """Jobs that share the worker take turns at this too, or each would report as often on less work."""
        waited_s = now_s - task.reported_s
        if task.job.spec.in_order:
            return waited_s >= _REPORT_IN_ORDER_S
        return waited_s >= _LATEST_REPORT_S or min(waited_s, now_s - self._reported_s) >= _REPORT_S

    def report(self, task: Task, now_s: float, *, stuck: bool = False) -> None:
        job = task.job
        if task.ran or task.returned or stuck:
            node_bytes = job.fold.node_bytes() if job.fold else 0
            self._send_report(task, now_s, stuck, node_bytes)
            if job.fold and (not task.batch.hold or job.fold.is_worth_sending(node_bytes)):
                self.flush(job, now_s)
        self._retire_if_done(task)

    def _send_report(self, task: Task, now_s: float, stuck: bool = False, node_bytes: int = 0) -> None:
        report = Report(task.job.handle, task.batch.batch, task.ran, task.returned, task.delivered, task.times)
        report.age_s, report.stuck = now_s - task.arrived_s, stuck
        report.value_bytes, report.state_bytes = node_bytes, task.state_bytes
        report.trace = task.trace
        self._send(report, task.parts)
        task.reported_s = self._reported_s = now_s
        task.clear_report()

    def flush(self, job: LoadedJob, now_s: float) -> None:
        """Send the partial reduction."""
        if not (fold := job.fold):
            return
        for task in job.tasks:
            if task.ran:
                self._send_report(task, now_s)  # the broker must first know of every grain that is in it
        try:
            spans, dump = fold.take(self._backend)
        except Exception as error:
            if self._backend.diagnose(error) is Fault.FATAL:
                raise  # another lane's grain broke the device, and only a new process mends it
            failure = PickleError(f"the reduction's value cannot be sent: {error}")
            self._send(Raised(job.handle, 0, fold.serial, 0, Cause.JOB), failures.pack(failure, self._backend))
            return
        self._send(Folded(job.handle, fold.serial, spans, fold.on_device), dump.parts)

    def _retire_if_done(self, task: Task) -> None:
        if not (task.todo.count or task.slices or task.ran) and task in task.job.tasks:
            task.job.tasks.remove(task)


def _stretches(piece: Slice, done: int, busy_s: float, now_s: float) -> list[tuple[int, int, float]]:
    """A long slice's time, piece by piece, since its grains may differ in cost."""
    marks = [(0, piece.began_s), *(mark for mark in piece.marks if mark[0] < done), (done, now_s)]
    scale = busy_s / (now_s - piece.began_s)
    return [
        (piece.start + first, piece.start + last, (end_s - start_s) * scale)
        for (first, start_s), (last, end_s) in itertools.pairwise(marks)
    ]


def _fails_round(piece: Slice) -> bool:
    return bool(piece.failures) and piece.failures[-1][1] is Cause.JOB
