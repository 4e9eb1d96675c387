"""Decides what each lane runs next. Jobs take turns with the whole device, and pay for it in wall time. No I/O."""

from __future__ import annotations

from grainflow_gpuworker.run.jobs import LoadedJob, Slice, Task
from grainflow_gpuworker.run.lanes import SLICE_S
from grainflow_protocol.wire import limits

_SLICE_RESULT_BYTES = 4 * limits.MIB
_LONG_SLICE_S = 0.15
_LONG_SLICE_IN_ORDER_S = 0.03
_BOUND_BY_RESULTS_S = 1e-6  # the client takes as long over such a grain's result, and should start on them soon
_SAVED_S = 0.05  # a job with a limit may make up for this much of a pause, such as that between two rounds
_OWED_S = 1.0  # and this much of the time that it waited for other jobs
_COLLECTED_AT_ONCE = 1024  # the broker has sized the batch by its bytes
_FIRST_ALONE_S = 1.0  # besides compiling. A long first grain must not keep the other lanes idle.
_WORTH_OVERLAP_S = 0.001


class Turns:
    def __init__(self, *, is_gpu: bool = False) -> None:
        self._is_gpu = is_gpu
        self._warm: dict[str, None] = {}  # the functions that have run here, oldest first
        self.running: list[Slice] = []
        self.loading: LoadedJob | None = None
        self.is_paused = False
        self.rest_ends_s: float | None = None  # if `next_task` found only jobs that are at their limit
        self._active: dict[LoadedJob, None] = {}  # have, or lately had, grains to run
        self._turn: LoadedJob | None = None
        self._turn_ends_s = 0.0
        self._clock_s = 0.0
        self._par_s = 0.0  # what a job would have been charged if it had always had exactly its share
        self._weights = 0.0  # of the jobs that the turn was chosen from

    def wake(self, job: LoadedJob, now_s: float) -> None:
        """Call before giving it a task. Time spent idle earns nothing, and time spent alone is not held against it."""
        if job.limit < 1 and not job.tasks:
            job.rests_until_s = max(job.rests_until_s, now_s - _SAVED_S) if job.rests_until_s else now_s
        if job not in self._active:
            start_s = self._par_s
            for other in self._active:
                if other.tasks:  # it waits for at most one turn of a job that is owed more
                    start_s = min(start_s, other.charged_s + SLICE_S / other.weight)
            job.charged_s = max(job.charged_s, start_s)
            self._active[job] = None
        for piece in self.running:
            if piece.long_s and piece.task.job is not job:
                piece.long_s = SLICE_S

    def forget(self, job: LoadedJob) -> None:
        self._active.pop(job, None)
        if self._turn is job or len(self._active) == 1:  # a job that is left alone must be weighed again
            self._turn = None

    def charge(self, now_s: float) -> None:
        """Share out the time since the last call. Lanes overlap, so their own times would add up to more."""
        if self.running:
            elapsed_s = now_s - self._clock_s
            job = self.running[0].task.job
            job.charged_s += elapsed_s / job.weight
            self._par_s += elapsed_s / self._weights
            if job.limit < 1:
                job.rests_until_s += elapsed_s / job.limit
            # One lane's slices overlap only on the host: the device runs the oldest.
            sharing = self.running if job.lanes > 1 else self.running[:1]
            for piece in sharing:
                piece.busy_s += elapsed_s / len(sharing)
        self._clock_s = now_s

    def next_task(self, lane: int, now_s: float) -> Task | None:
        self.rest_ends_s = None
        if self.loading is not None or self.is_paused:
            return None
        job = self._turn
        task = None if job is None else job.next_task()
        if job is None or task is None or (now_s >= self._turn_ends_s and (len(self._active) > 1 or job.limit < 1)):
            job = self._choose(now_s)
            if job is None or (self.running and self.running[0].task.job is not job):
                return None
            self._turn, self._turn_ends_s = job, now_s + SLICE_S
            task = job.next_task()
        # Its lanes may have been cut for lack of memory, while slices from before are still running.
        if job is None or task is None or lane >= job.lanes:
            return None
        if self.running and sum(piece.await_device is None for piece in self.running) >= job.lanes:
            return None
        # Loading and crash suspects run alone, on the main thread.
        if job.program is None or task.batch.isolated:
            return None if lane or self.running else task
        if not self.running:
            return task
        first = self.running[0]
        if first.task.batch.isolated or first.task.batch.round != task.batch.round or self._runs_alone(first, now_s):
            return None
        return task

    def _runs_alone(self, piece: Slice, now_s: float) -> bool:
        """A worker's first grain of a function does, or each lane would compile the same kernels."""
        if piece.task.job.spec.function in self._warm or piece.await_device is not None:
            return False
        return piece.is_compiling or now_s - piece.began_s - piece.compile_s < _FIRST_ALONE_S

    def _choose(self, now_s: float) -> LoadedJob | None:
        """Of the jobs that can run, the one that is furthest behind its share."""
        self.charge(now_s)
        best, weights = None, 0.0
        for job in list(self._active):
            if not job.tasks:
                del self._active[job]
            elif job.rests_until_s > now_s:
                job.charged_s = max(job.charged_s, self._par_s)  # what its limit denies it is not owed later
                if job.next_task() is not None:
                    self.rest_ends_s = min(job.rests_until_s, self.rest_ends_s or job.rests_until_s)
            else:
                weights += job.weight
                if (best is None or job.charged_s < best.charged_s) and job.next_task() is not None:
                    best = job
        if best is not None:
            self._weights = weights
            if best.charged_s > self._par_s or weights == best.weight:
                self._par_s = best.charged_s
            if best.limit < 1:
                best.rests_until_s = max(best.rests_until_s, now_s - _OWED_S)
        return best

    def _long_s(self, job: LoadedJob) -> float:
        """Ending a slice costs as much as a small grain, and one lane has no other to hide that behind."""
        if job.lanes > 1 or job.limit < 1 or job.pace_s < _BOUND_BY_RESULTS_S:
            return 0.0
        if any(other.tasks for other in self._active if other is not job):
            return 0.0
        return _LONG_SLICE_IN_ORDER_S if job.spec.in_order else _LONG_SLICE_S

    def _slice_grains(self, task: Task, seconds: float) -> int:
        job, count = task.job, 1
        if task.batch.round.collect:
            count = _COLLECTED_AT_ONCE
        elif job.pace_s:
            count = int(min(seconds / job.pace_s, _SLICE_RESULT_BYTES / (job.result_bytes + 1)))
        if job.lanes > 1:
            count = min(count, -(-(task.batch.stop - task.batch.start) // job.lanes))
        return max(count, 1)

    def _may_overlap(self, task: Task, count: int) -> bool:
        job = task.job
        # A timeout, a suspect and a rank each need to know which grain the device is running.
        if job.lanes > 1 or job.is_staged or job.spec.timeout_s or job.spec.gang or task.batch.isolated:
            return False
        return not job.was_short_of_memory and (job.pace_s * count > _WORTH_OVERLAP_S or job.next_task() is not None)

    def begin(self, task: Task, now_s: float, *, may_be_long: bool = False) -> Slice:
        """`may_be_long` is for grains that have ended when they return, so that the slice can be cut short."""
        job = task.job
        start, stop = task.todo.first()
        long_s = 0.0
        if stop - start > 1:
            long_s = self._long_s(job) if may_be_long else 0.0
            reach = start + self._slice_grains(task, long_s or SLICE_S)
            stop = min(stop, reach + -reach % (job.spec.group or 1))
        block = None
        for each in task.blocks:
            if each[0] > start:
                stop = min(stop, each[0])
                break
            if start < each[1]:
                block, stop = each, min(stop, each[1])
                break
        task.todo.remove(start, stop)
        task.slices += 1
        if not task.has_started:
            task.has_started = True
            task.times.queue_s += (now_s - task.arrived_s) * (task.batch.stop - task.batch.start)
        self.charge(now_s)
        piece = Slice(task, start, stop, block, now_s)
        piece.long_s = long_s and max(min(long_s, 1.5 * job.pace_s * (stop - start)), 1.5 * SLICE_S)
        piece.may_overlap = self._is_gpu and self._may_overlap(task, stop - start)
        self.running.append(piece)
        return piece

    def end(self, piece: Slice, now_s: float) -> None:
        self.charge(now_s)
        self.running.remove(piece)
        piece.task.slices -= 1
        if (function := piece.task.job.spec.function) not in self._warm and not piece.task.batch.round.collect:
            self._warm[function] = None
            if len(self._warm) > limits.REMEMBERED_FUNCTIONS:
                del self._warm[next(iter(self._warm))]
