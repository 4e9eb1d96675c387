"""Decides what each lane runs next. Jobs take turns with the whole device, and are charged its wall time. No I/O."""

from __future__ import annotations

import math

from grainflow_gpuworker.run.jobs import ActiveBatch, LoadedJob, Slice
from grainflow_gpuworker.run.lanes import SLICE_S
from grainflow_protocol.wire import limits

_SLICE_RESULT_BYTES = 4 * limits.MIB
_LONG_TURN_S = 0.08
_LONG_SLICE_S = 0.15
_LONG_SLICE_IN_ORDER_S = 0.03
# The client takes this long to unpickle a result. Quicker grains get short slices, so that it can start early.
_BOUND_BY_RESULTS_S = 1e-6
_PAUSE_CREDIT_S = 0.05  # a job with a limit may make up this much of a pause, as between two rounds
_WAIT_CREDIT_S = 1.0  # and it may make up this much of the time that it waited for other jobs
_COLLECTED_AT_ONCE = 1024  # this can be high, since the broker has sized the batch by its bytes
_FIRST_ALONE_S = 1.0  # how long a function's first grain may keep the other lanes idle, besides compiling
_WORTH_OVERLAP_S = 0.001


class _Account:
    def __init__(self) -> None:
        self.charged_s = 0.0  # the job's time on the device, divided by its weight
        self.run_s = 0.0  # the same, undivided
        self.awaits_turn = False  # it was idle, and has not had a turn since
        self.throttled_until_s = 0.0  # a job with a limit may not run before this time


class FairShare:
    def __init__(self, *, is_gpu: bool = False) -> None:
        self._is_gpu = is_gpu
        self._warm: dict[str, None] = {}  # the functions that have run here, oldest first
        self.running: list[Slice] = []
        self.loading: LoadedJob | None = None
        self.to_load: list[LoadedJob] = []  # they go before any batch, and load alone on the main thread
        self.is_paused = False
        self.throttle_ends_s: float | None = None  # set if `next_batch` found only jobs that are at their limit
        self._accounts: dict[LoadedJob, _Account] = {}
        self._running_account = _Account()  # kept apart, since a closed job's last slices are still charged
        self._active: dict[LoadedJob, _Account] = {}  # the jobs that have, or lately had, grains to run
        self._turn: LoadedJob | None = None
        self._turn_began_s = self._turn_ends_s = 0.0
        self._clock_s = 0.0
        self._virtual_s = 0.0  # what a job would have been charged if it had always had exactly its share
        self._weights = 0.0  # the total weight of the jobs that the current turn was chosen from

    def wake(self, job: LoadedJob, now_s: float) -> None:
        """Call before adding a batch to a job. Its idle time earns no credit, and time run alone is no debt."""
        account = self._accounts.get(job) or self._accounts.setdefault(job, _Account())
        if job.limit < 1 and not job.batches:
            until_s = account.throttled_until_s
            account.throttled_until_s = max(until_s, now_s - _PAUSE_CREDIT_S) if until_s else now_s
        if job not in self._active:
            start_s = self._virtual_s
            for other, theirs in self._active.items():
                if other.batches:  # the job should wait at most one turn for another that is further behind
                    start_s = min(start_s, theirs.charged_s + SLICE_S / other.weight)
            account.charged_s = max(account.charged_s, start_s)
            self._active[job] = account
        # A job that is ahead of its share must wait for the others anyway, however short their turns.
        if not job.batches and (account.charged_s < self._virtual_s + SLICE_S / job.weight or job.limit < 1):
            account.awaits_turn = job is not self._turn
            self._shorten_turn(job, SLICE_S)
        elif not job.batches:
            self._shorten_turn(job, _LONG_TURN_S)

    def _shorten_turn(self, waiting: LoadedJob, seconds: float) -> None:
        if waiting is not self._turn:
            self._turn_ends_s = min(self._turn_ends_s, self._turn_began_s + seconds)
        for slice in self.running:
            if slice.batch.job is not waiting:
                slice.long_s = min(slice.long_s, seconds)

    def request_loading(self, job: LoadedJob, now_s: float) -> None:
        if job is not self.loading and job not in self.to_load:
            job.asked_s = now_s
            self.to_load.append(job)
            self._shorten_turn(job, SLICE_S)

    def begin_loading(self, lane: int, now_s: float) -> LoadedJob | None:
        """The job that this lane should load now, if any. Set `loading` to `None` afterwards."""
        if lane or not self.to_load or self.running or self.loading is not None or self.is_paused:
            return None
        self.loading = job = self.to_load.pop(0)
        job.queued_s = 0.0 if job.batches else now_s - job.asked_s
        return job

    def forget(self, job: LoadedJob) -> None:
        if job in self.to_load:
            self.to_load.remove(job)
        self._accounts.pop(job, None)
        self._active.pop(job, None)
        if self._turn is job or len(self._active) == 1:  # a job left alone needs `_weights` recomputed
            self._turn = None

    def charge(self, now_s: float) -> None:
        """Charge the time since the last call to the running job, and divide it among the slices, which overlap."""
        if self.running:
            elapsed_s = now_s - self._clock_s
            job, account = self.running[0].batch.job, self._running_account
            account.run_s += elapsed_s
            account.charged_s += elapsed_s / job.weight
            self._virtual_s += elapsed_s / self._weights
            if job.limit < 1:
                account.throttled_until_s += elapsed_s / job.limit
            # With one lane, slices overlap only on the host. The device is running the oldest, so that gets the time.
            sharing = self.running if job.lanes > 1 else self.running[:1]
            for slice in sharing:
                slice.busy_s += elapsed_s / len(sharing)
        self._clock_s = now_s

    def next_batch(self, lane: int, now_s: float) -> ActiveBatch | None:
        self.throttle_ends_s = None
        if self.loading is not None or self.to_load or self.is_paused:
            return None
        job = self._turn
        batch = None if job is None else job.next_batch()
        if job is None or batch is None or (now_s >= self._turn_ends_s and (len(self._active) > 1 or job.limit < 1)):
            job = self._choose(now_s)
            if job is None or (self.running and self.running[0].batch.job is not job):
                return None
            self._active[job].awaits_turn = False
            self._turn, self._turn_began_s, self._turn_ends_s = job, now_s, now_s + self._turn_s(job.weight)
            batch = job.next_batch()
        # A lack of memory may have reduced the job's lanes while its earlier slices are still running.
        if job is None or batch is None or lane >= job.lanes:
            return None
        if self.running and sum(slice.await_device is None for slice in self.running) >= job.lanes:
            return None
        if batch.message.isolated:  # a grain that is suspected of a crash runs alone, on the main thread
            return None if lane or self.running else batch
        if not self.running:
            return batch
        first = self.running[0]
        if first.batch.message.isolated or first.batch.round != batch.round or self._runs_alone(first, now_s):
            return None
        return batch

    def _runs_alone(self, slice: Slice, now_s: float) -> bool:
        """Whether this is a function's first slice here. It runs alone, or each lane would compile the same kernels."""
        if slice.batch.job.spec.function in self._warm or slice.await_device is not None:
            return False
        return slice.is_compiling or now_s - slice.began_s - slice.compile_s < _FIRST_ALONE_S

    def _choose(self, now_s: float) -> LoadedJob | None:
        """Return the job that is furthest behind its share, of those that can run."""
        self.charge(now_s)
        best, least_s, weights = None, math.inf, 0.0
        for job, account in list(self._active.items()):
            if not job.batches:
                del self._active[job]
            elif account.throttled_until_s > now_s:
                account.charged_s = max(account.charged_s, self._virtual_s)  # time denied by a limit is not made up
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

    def _turn_s(self, weight: float) -> float:
        """Changing jobs has a cost, so turns grow. They stay within twice what the youngest job has run."""
        seconds, most = _LONG_TURN_S, weight
        for job, account in self._active.items():
            if account.awaits_turn or job.limit < 1 or job.spec.in_order:
                return SLICE_S
            seconds, most = min(seconds, 2 * account.run_s), max(most, job.weight)
        return max(seconds * weight / most, SLICE_S)

    def _long_s(self, job: LoadedJob, now_s: float) -> float:
        """How long a slice may run, or 0 for the usual time. With one lane, nothing hides the cost of ending one."""
        if job.lanes > 1 or job.limit < 1 or job.pace_s < _BOUND_BY_RESULTS_S:
            return 0.0
        if any(other.batches for other in self._active if other is not job):
            left_s = self._turn_ends_s - now_s
            return left_s + SLICE_S / 2 if left_s > SLICE_S else 0.0  # a little over, so that it is the turn's last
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
        # With a timeout, a crash suspect or a gang, the worker must know which grain the device is running.
        if job.lanes > 1 or job.is_staged or job.spec.timeout_s or job.spec.gang or batch.message.isolated:
            return False
        return not job.was_short_of_memory and (job.pace_s * count > _WORTH_OVERLAP_S or job.next_batch() is not None)

    def begin(self, batch: ActiveBatch, now_s: float, *, may_be_long: bool = False) -> Slice:
        """Cut the next slice. Pass `may_be_long` if grains leave no work queued, so that it can be cut short."""
        job = batch.job
        start, stop = batch.todo.first()
        long_s = 0.0
        if stop - start > 1:
            long_s = self._long_s(job, now_s) if may_be_long else 0.0
            count = self._slice_grains(batch, long_s or SLICE_S)
            stop = min(stop, start + count + -(count if job.tuner else start + count) % job.group)
        block = None
        for each in batch.blocks:
            if each[0] > start:
                stop = min(stop, each[0])
                break
            if start < each[1]:
                block, stop = each, stop if job.tuner else min(stop, each[1])  # a tuned call may span blocks
                break
        batch.todo.remove(start, stop)
        batch.slices += 1
        if not batch.has_started:
            batch.has_started = True
            queued_s, job.queued_s = job.queued_s + now_s - batch.arrived_s, 0.0
            batch.times.queue_s += queued_s * (batch.message.stop - batch.message.start)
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
