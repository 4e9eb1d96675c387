"""Decides what each lane runs next. Jobs take turns with the whole device, and pay for it in wall time. No I/O."""

from __future__ import annotations

import math

from grainflow_gpuworker.run.jobs import ActiveBatch, LoadedJob, Slice
from grainflow_gpuworker.run.lanes import SLICE_S
from grainflow_protocol.wire import limits

_SLICE_RESULT_BYTES = 4 * limits.MIB
_LONG_SLICE_S = 0.15
_LONG_SLICE_IN_ORDER_S = 0.03
_BOUND_BY_RESULTS_S = 1e-6  # the client takes as long over such a grain's result, and should start on them soon
_PAUSE_CREDIT_S = 0.05  # a job with a limit may make up for this much of a pause, such as that between two rounds
_WAIT_CREDIT_S = 1.0  # and this much of the time that it waited for other jobs
_COLLECTED_AT_ONCE = 1024  # the broker has sized the batch by its bytes
_FIRST_ALONE_S = 1.0  # besides compiling. A long first grain must not keep the other lanes idle.
_WORTH_OVERLAP_S = 0.001


class _Account:
    def __init__(self) -> None:
        self.charged_s = 0.0  # the job's time on the device, divided by its weight
        self.throttled_until_s = 0.0  # a job with a limit may not run before this time


class FairShare:
    def __init__(self, *, is_gpu: bool = False) -> None:
        self._is_gpu = is_gpu
        self._warm: dict[str, None] = {}  # the functions that have run here, oldest first
        self.running: list[Slice] = []
        self.loading: LoadedJob | None = None
        self.is_paused = False
        self.throttle_ends_s: float | None = None  # if `next_task` found only jobs that are at their limit
        self._accounts: dict[LoadedJob, _Account] = {}
        self._running_account = _Account()  # kept apart, since a closed job's last slices are still charged
        self._active: dict[LoadedJob, _Account] = {}  # have, or lately had, grains to run
        self._turn: LoadedJob | None = None
        self._turn_ends_s = 0.0
        self._clock_s = 0.0
        self._virtual_s = 0.0  # what a job would have been charged if it had always had exactly its share
        self._weights = 0.0  # of the jobs that the turn was chosen from

    def wake(self, job: LoadedJob, now_s: float) -> None:
        """Call before giving it a task. Time spent idle earns nothing, and time spent alone is not held against it."""
        account = self._accounts.get(job) or self._accounts.setdefault(job, _Account())
        if job.limit < 1 and not job.batches:
            until_s = account.throttled_until_s
            account.throttled_until_s = max(until_s, now_s - _PAUSE_CREDIT_S) if until_s else now_s
        if job not in self._active:
            start_s = self._virtual_s
            for other, theirs in self._active.items():
                if other.batches:  # it waits for at most one turn of a job that is owed more
                    start_s = min(start_s, theirs.charged_s + SLICE_S / other.weight)
            account.charged_s = max(account.charged_s, start_s)
            self._active[job] = account
        for slice in self.running:
            if slice.long_s and slice.batch.job is not job:
                slice.long_s = SLICE_S

    def forget(self, job: LoadedJob) -> None:
        self._accounts.pop(job, None)
        self._active.pop(job, None)
        if self._turn is job or len(self._active) == 1:  # a job that is left alone must be weighed again
            self._turn = None

    def charge(self, now_s: float) -> None:
        """Share out the time since the last call. Lanes overlap, so their own times would add up to more."""
        if self.running:
            elapsed_s = now_s - self._clock_s
            job, account = self.running[0].batch.job, self._running_account
            account.charged_s += elapsed_s / job.weight
            self._virtual_s += elapsed_s / self._weights
            if job.limit < 1:
                account.throttled_until_s += elapsed_s / job.limit
            # One lane's slices overlap only on the host: the device runs the oldest.
            sharing = self.running if job.lanes > 1 else self.running[:1]
            for slice in sharing:
                slice.busy_s += elapsed_s / len(sharing)
        self._clock_s = now_s

    def next_batch(self, lane: int, now_s: float) -> ActiveBatch | None:
        self.throttle_ends_s = None
        if self.loading is not None or self.is_paused:
            return None
        job = self._turn
        batch = None if job is None else job.next_batch()
        if job is None or batch is None or (now_s >= self._turn_ends_s and (len(self._active) > 1 or job.limit < 1)):
            job = self._choose(now_s)
            if job is None or (self.running and self.running[0].batch.job is not job):
                return None
            self._turn, self._turn_ends_s = job, now_s + SLICE_S
            batch = job.next_batch()
        # Its lanes may have been cut for lack of memory, while slices from before are still running.
        if job is None or batch is None or lane >= job.lanes:
            return None
        if self.running and sum(slice.await_device is None for slice in self.running) >= job.lanes:
            return None
        # Loading and crash suspects run alone, on the main thread.
        if job.program is None or batch.message.isolated:
            return None if lane or self.running else batch
        if not self.running:
            return batch
        first = self.running[0]
        if first.batch.message.isolated or first.batch.round != batch.round or self._runs_alone(first, now_s):
            return None
        return batch

    def _runs_alone(self, slice: Slice, now_s: float) -> bool:
        """A worker's first grain of a function does, or each lane would compile the same kernels."""
        if slice.batch.job.spec.function in self._warm or slice.await_device is not None:
            return False
        return slice.is_compiling or now_s - slice.began_s - slice.compile_s < _FIRST_ALONE_S

    def _choose(self, now_s: float) -> LoadedJob | None:
        """Of the jobs that can run, the one that is furthest behind its share."""
        self.charge(now_s)
        best, least_s, weights = None, math.inf, 0.0
        for job, account in list(self._active.items()):
            if not job.batches:
                del self._active[job]
            elif account.throttled_until_s > now_s:
                account.charged_s = max(
                    account.charged_s, self._virtual_s
                )  # what its limit denies it is not owed later
                if job.next_batch() is not None:
                    self.throttle_ends_s = min(
                        account.throttled_until_s, self.throttle_ends_s or account.throttled_until_s
                    )
            else:
                weights += job.weight
                if account.charged_s < least_s and job.next_batch() is not None:
                    best, least_s = job, account.charged_s
        if best is not None:
            self._weights = weights
            if least_s > self._virtual_s or weights == best.weight:
                self._virtual_s = least_s
            if best.limit < 1:
                account = self._active[best]
                account.throttled_until_s = max(account.throttled_until_s, now_s - _WAIT_CREDIT_S)
        return best

    def _long_s(self, job: LoadedJob) -> float:
        """Ending a slice costs as much as a small grain, and one lane has no other to hide that behind."""
        if job.lanes > 1 or job.limit < 1 or job.pace_s < _BOUND_BY_RESULTS_S:
            return 0.0
        if any(other.batches for other in self._active if other is not job):
            return 0.0
        return _LONG_SLICE_IN_ORDER_S if job.spec.in_order else _LONG_SLICE_S

    def _slice_grains(self, batch: ActiveBatch, seconds: float) -> int:
        job, count = batch.job, 1
        if batch.round.collect:
            count = _COLLECTED_AT_ONCE
        elif job.pace_s:
            count = int(min(seconds / job.pace_s, _SLICE_RESULT_BYTES / (job.result_bytes + 1)))
        if job.lanes > 1:
            count = min(count, -(-(batch.message.stop - batch.message.start) // job.lanes))
        return max(count, 1)

    def _may_overlap(self, batch: ActiveBatch, count: int) -> bool:
        job = batch.job
        # A timeout, a suspect and a rank each need to know which grain the device is running.
        if job.lanes > 1 or job.is_staged or job.spec.timeout_s or job.spec.gang or batch.message.isolated:
            return False
        return not job.was_short_of_memory and (job.pace_s * count > _WORTH_OVERLAP_S or job.next_batch() is not None)

    def begin(self, batch: ActiveBatch, now_s: float, *, may_be_long: bool = False) -> Slice:
        """`may_be_long` is for grains that have ended when they return, so that the slice can be cut short."""
        job = batch.job
        start, stop = batch.todo.first()
        long_s = 0.0
        if stop - start > 1:
            long_s = self._long_s(job) if may_be_long else 0.0
            reach = start + self._slice_grains(batch, long_s or SLICE_S)
            stop = min(stop, reach + -reach % (job.spec.group or 1))
        block = None
        for each in batch.blocks:
            if each[0] > start:
                stop = min(stop, each[0])
                break
            if start < each[1]:
                block, stop = each, min(stop, each[1])
                break
        batch.todo.remove(start, stop)
        batch.slices += 1
        if not batch.has_started:
            batch.has_started = True
            batch.times.queue_s += (now_s - batch.arrived_s) * (batch.message.stop - batch.message.start)
        self.charge(now_s)
        slice = Slice(batch, start, stop, block, now_s)
        slice.long_s = long_s and max(min(long_s, 1.5 * job.pace_s * (stop - start)), 1.5 * SLICE_S)
        slice.may_overlap = self._is_gpu and self._may_overlap(batch, stop - start)
        self.running.append(slice)
        self._running_account = self._accounts[job]
        return slice

    def end(self, slice: Slice, now_s: float) -> None:
        self.charge(now_s)
        self.running.remove(slice)
        slice.batch.slices -= 1
        if (function := slice.batch.job.spec.function) not in self._warm and not slice.batch.round.collect:
            self._warm[function] = None
            if len(self._warm) > limits.REMEMBERED_FUNCTIONS:
                del self._warm[next(iter(self._warm))]
