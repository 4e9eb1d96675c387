"""Runs user code on a lane. Nothing here holds the worker's lock, and nothing that user code raises escapes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.host.progress import COUNT, DEADLINE_NS, INDEX, JOB
from grainflow_gpuworker.models.reports import Reports
from grainflow_gpuworker.run import compiling, forks, interruptions, overlap
from grainflow_gpuworker.run.folding import SliceFold
from grainflow_gpuworker.run.groups import GroupCaller, TunedCaller
from grainflow_gpuworker.run.interruptions import Interruption
from grainflow_gpuworker.run.jobs import Arguments, Failure, LoadedJob, Rejected, Slice
from grainflow_gpuworker.run.packing import ResultPacker
from grainflow_gpuworker.run.stages import History, Stager, check_loaded
from grainflow_gpuworker.run.workspaces import Workspaces
from grainflow_protocol import current, failures, payloads, values
from grainflow_protocol.errors import Stopped
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import BlobKind, Cause, State
from grainflow_protocol.wire.spans import Span

SLICE_S = 0.01
_TINY_S = 25e-6  # for quicker grains, recording each one and reading the clock would cost more than 1%
_LONGEST_COMPILE_NS = 600 * 10**9  # after this long in a compiler, a grain's `timeout` runs again
_SLOWEST_CALL = 10  # times what a tuned call is expected to take
_NO_ARGUMENTS: Arguments = ((), {})
_LOADING_CAUSES = {Cause.RAISED: Cause.JOB, Cause.OUT_OF_MEMORY: Cause.SETUP_OUT_OF_MEMORY}


class JobError(Exception):
    """Wraps an exception that is no single grain's fault, and so fails the whole round."""


class _LoadError(JobError):
    """Wraps an exception that another worker might not meet, such as a package that is missing here."""


class Runner:
    """Runs slices on one lane, or finishes them on the result thread. Create it on the thread that will use it."""

    def __init__(
        self, backend: Backend, progress: Any, packer: ResultPacker, workspaces: Workspaces, reports: Reports | None
    ) -> None:
        """The result thread has no `reports`."""
        is_lane, self._reports = reports is not None, reports
        self.poll_link: Callable[[], None] = lambda: None  # called between the grains of a long slice
        self._workspaces = workspaces
        self.progress = progress
        self.lane = backend.lane()
        self._backend = backend
        self._is_gpu = backend.stream is not None
        self._running = current.enter_lane() if is_lane else current.Running(_no_grain)
        self._packer = packer
        self.swapped_bytes = 0  # swapped during the latest slice
        self.slice: Slice | None = None
        self._interruption: Interruption | None = None
        self._results_before = 0  # how many results the slice had when it was interrupted
        self._pausing = threading.Lock()
        self._pauses = self._left_ns = 0  # how many threads have stopped the grain's clock, and its time left then
        if is_lane:
            self._running.runner = self
            backend.serve_lane(self._running, lambda: workspaces.job)
            compiling.watch_this_thread(self.timing_as_setup)

    def load(self, job: LoadedJob) -> Failure | None:
        """Unpickle the program and run `setup`."""
        tries = 2
        while (failure := self._try_loading(job)) is not None and failure.cause is Cause.SETUP_OUT_OF_MEMORY:
            if not (tries := tries - (not failure.has_made_room)):
                break
            self._backend.collect()
        return failure

    def _try_loading(self, job: LoadedJob) -> Failure | None:
        self.progress[COUNT], self.progress[JOB] = 0, job.handle
        self._running.follow(lambda: (job.seed, current.SETUP_ROUND, 0))
        began_s = time.perf_counter()
        doing = "loading the job's function"
        self._allow_interruptions(job)
        try:
            if current.kept_values:
                current.kept_values.prepare_for(job)
            program = self._workspaces.load_program(job, lambda: self._load(job.blobs[BlobKind.PROGRAM].payload))
            program.definitions.reinstate()
            if program.setup is not None:
                doing = "setup"
                state = self._workspaces.run_setup(job, program.setup, self._backend)
                job.state = self._backend.state if state is None else state
                forks.stop_child()
                self._backend.synchronize()  # other lanes will read what `setup` built
        except BaseException as error:
            raised: BaseException | None = error
        else:
            raised = None
        interruptions.thread.on_interrupt = None
        if (raised := self._interruption or raised) is None:
            job.program, job.setup_s = program, time.perf_counter() - began_s
            self.progress[JOB] = 0
            return None
        failure = self._packer.pack_error(raised, note=f"It was raised by {doing}.")
        self._interruption = raised = None  # its traceback would keep what `setup` had built
        self.progress[JOB] = 0
        return failure._replace(cause=_LOADING_CAUSES.get(failure.cause, failure.cause), is_loading=True)

    def _allow_interruptions(self, job: LoadedJob) -> None:
        # A rank cannot run again, and neither can the steps behind a partial reduction.
        if job.spec.gang is None and not (job.is_staged and job.spec.reduces and job.program is not None):
            interruptions.thread.on_interrupt = self._note_interruption

    def _note_interruption(self, interruption: Interruption) -> None:
        """Remember it, and let no further grain start, since a bare `except:` in the user's code may swallow it."""
        if self._interruption is None:
            self._interruption = interruption
            if (slice := self.slice) is not None:
                self._results_before = 0 if slice.partial is not None else len(slice.results)
                deque(slice.source or (), maxlen=0)

    def _load(self, payload: Payload) -> Any:
        value = payloads.load(payload, self._backend)
        self._backend.synchronize()
        return value

    def _load_arguments(self, payload: Payload) -> Arguments:
        args, kwargs = self._load(payload)
        return values.read_only(args), values.read_only(kwargs)

    def _load_history(self, payload: Payload) -> Any:
        return values.read_only(self._load(payload), 10)

    def run(self, slice: Slice) -> None:
        """Run a slice's grains until they end, one fails or time is up. `progress` stays set until `mark_idle`.

        If this sets the slice's `await_device`, another thread's runner must `finish` the slice.
        """
        job, progress = slice.batch.job, self.progress
        progress[INDEX], progress[COUNT], progress[JOB] = slice.start, slice.stop - slice.start, job.handle
        self._running.follow(slice.identify)
        self.slice = slice
        try:
            self.lane.start_timing()
            self._run_until_failure(slice)
            forks.stop_child()
            if slice.may_overlap and not slice.failures and self._backend.swapper is None:
                job.waits_for_device = self.lane.is_idle()
                if overlap.isolate_results(slice, self._backend, job.waits_for_device):
                    job.waits_for_device = False
                    slice.source, slice.await_device = None, self.lane.finish_later()
                    return
            self._await_and_pack(slice, self.lane.finish)
            if self._backend.swapper is not None:
                self.swapped_bytes = self._backend.swapper.end_slice()
        except BaseException as error:
            self._fail_round(slice, error)
        finally:
            self.slice = None
            slice.copies.clear()
            while slice.outputs:
                current.worker_files().discard(slice.outputs.popitem()[1])

    def _run_until_failure(self, slice: Slice) -> None:
        self._allow_interruptions(slice.batch.job)
        try:
            self._run_grains(slice)
        except BaseException as error:
            interruptions.thread.on_interrupt = None
            if self._interruption is None:
                if isinstance(error, JobError):
                    raise
                slice.failures.append(self._packer.pack_error(error, slice.index))
        if slice.outputs:
            forks.stop_child()
            self._deliver_outputs(slice)
        interruptions.thread.on_interrupt = None
        if self._interruption is not None:
            del slice.results[self._results_before :]
            slice.failures.append(self._packer.pack_error(self._interruption, slice.index))
            self._interruption = None

    def _deliver_outputs(self, slice: Slice) -> None:
        """A grain whose outputs do not arrive fails after all."""
        finished = {(at, at + 1): each for at, each in slice.outputs.items() if slice.start <= at < slice.index}
        if not finished:
            return
        self.progress[DEADLINE_NS] = 0
        self._allow_interruptions(slice.batch.job)
        errors = {}
        if self._interruption is None:
            with contextlib.suppress(Interruption):
                errors = current.worker_files().deliver(slice, finished)
        if self._interruption is not None:
            self._results_before, slice.failures = min(self._results_before, min(finished)[0] - slice.start), []
        for (index, _), error in errors.items():
            if slice.partial is not None:  # its value is folded already
                raise JobError from error
            slice.results[index - slice.start] = Rejected(error)

    @contextlib.contextmanager
    def pausing_timeout(self) -> Iterator[None]:
        """Stop the running grain's clock while it waits for a file. Several of its threads may wait at once."""
        slice = self.slice
        with self._pausing:
            if deadline_ns := self.progress[DEADLINE_NS]:
                self._left_ns, self.progress[DEADLINE_NS] = deadline_ns - time.monotonic_ns(), 0
            self._pauses += 1
        try:
            yield
        finally:
            with self._pausing:
                self._pauses -= 1
                if not self._pauses:
                    if self._left_ns and self.slice is slice and not self.progress[DEADLINE_NS]:
                        self.progress[DEADLINE_NS] = time.monotonic_ns() + self._left_ns
                    self._left_ns = 0

    def finish(self, slice: Slice) -> None:
        """Wait for the work that another lane has queued for a slice, and pack its results."""
        assert slice.await_device is not None
        try:
            self._await_and_pack(slice, slice.await_device)
        except BaseException as error:
            self._fail_round(slice, error)

    def _await_and_pack(self, slice: Slice, await_device: Callable[[], tuple[float, float]]) -> None:
        job = slice.batch.job
        # Pickling copies small host arrays at once, so wait first for any download into one, whoever started it.
        slice.device_s, slice.transfer_s = await_device()
        self.progress[DEADLINE_NS] = 0
        slice.source = None
        if slice.transfer_s and job.lanes == 1:
            slice.overlappable_s = max(min(slice.transfer_s, slice.device_s - slice.transfer_s), 0.0)
        if not job.spec.reduces or slice.batch.round.collect:
            self.lane.start_timing()
            self._packer.pack_results(slice, len(slice.results))
            if self.lane.is_downloading:
                copy_s = self.lane.finish()[1]
                slice.device_s += copy_s
                slice.transfer_s += copy_s
        slice.inputs = None

    def _fail_round(self, slice: Slice, error: BaseException) -> None:
        failure = self._packer.pack_error(
            error.__cause__ or error if isinstance(error, JobError) else error, slice.index
        )
        slice.failures = [failure._replace(cause=Cause.JOB, is_loading=isinstance(error, _LoadError))]
        slice.inputs = None

    @contextlib.contextmanager
    def timing_as_setup(self) -> Iterator[None]:
        """Stop the running grain's clock while it compiles, or loads a kept value. One may call another."""
        if (slice := self.slice) is None or slice.is_compiling:
            yield
            return
        slice.is_compiling, began_ns = True, time.monotonic_ns()
        if deadline_ns := self.progress[DEADLINE_NS]:
            self.progress[DEADLINE_NS] = deadline_ns + _LONGEST_COMPILE_NS
        try:
            yield
        finally:
            took_ns = time.monotonic_ns() - began_ns
            if deadline_ns:
                self.progress[DEADLINE_NS] = deadline_ns + took_ns
            if not slice.is_building:  # all of `init`, compiling included, is already timed separately
                slice.compile_s += took_ns / 1e9
            slice.is_compiling = False

    def report(self, values: dict[str, Any]) -> None:
        """For `gf.report`. `setup` is no grain, so its reports go nowhere."""
        if (slice := self.slice) is not None and self._reports is not None and not forks.is_child:
            self._reports.add(slice, self.progress[INDEX] if slice.batch.job.spec.group else slice.index, values)

    def mark_idle(self) -> None:
        self.progress[JOB] = self.progress[DEADLINE_NS] = 0
        self._running.follow(_no_grain)

    def _run_grains(self, slice: Slice) -> None:
        batch = slice.batch
        job, spec = batch.job, batch.job.spec
        assert job.program is not None
        job.program.definitions.reinstate()
        try:
            items = self._items(slice)
            args, kwargs = _NO_ARGUMENTS if batch.arguments is None else batch.arguments.get(self._load_arguments)
        except Exception as error:
            failures.add_note(error, "It was raised while loading the job's items or the round's arguments.")
            # Carried state is safer where it is than moved to workers that will most likely fail alike.
            raise (JobError if spec.state is State.CARRIED else _LoadError) from error
        slice.inputs = items, args, kwargs
        function = job.program.function
        if type(items) is _Damaged and not job.is_staged:
            function = functools.partial(_call_if_loaded, function, bool(spec.group))
        if job.is_staged:
            function = Stager(slice, self._backend, lambda: self._history(slice), lambda: self._set_deadline(job))
        if job.program.reduce is not None and not batch.round.collect:
            slice.partial = SliceFold(job.program.reduce, spec.reproducible)
        slice.source = iter(items)
        is_tiny = 0 < job.pace_s < _TINY_S and not (batch.message.isolated or spec.timeout_s)
        if spec.group:
            self._run_groups(slice, function, args, kwargs)
        elif is_tiny and (slice.partial is None or job.leaves_are_atoms):
            self._run_untracked(slice, function, args, kwargs)
        else:
            self._run_tracked(slice, function, args, kwargs)

    def _run_untracked(self, slice: Slice, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run tiny grains by count, without timing each. If they turn slow, the background thread ends the slice."""
        job, results, source = slice.batch.job, slice.results, slice.source
        assert source is not None
        try:
            while True:
                items = itertools.islice(source, int(SLICE_S / job.pace_s) + 1) if slice.long_s else source
                if args or kwargs:
                    for item in items:
                        results.append(function(item, *args, **kwargs))
                else:
                    for item in items:
                        results.append(function(item))
                if items is source or slice.index >= slice.stop or not self._may_go_on(slice, time.perf_counter()):
                    return
        finally:
            if slice.partial is not None and slice.results:
                job.leaves_are_atoms = self._fold(slice, slice.partial.add_all, slice.start, slice.results)

    def _run_tracked(self, slice: Slice, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run grains one by one, recording each on the progress page, until the slice's time is up."""
        job, progress, partial, keep = slice.batch.job, self.progress, slice.partial, slice.results.append
        is_strict = bool(job.spec.timeout_s or slice.batch.message.isolated)
        clock = time.perf_counter
        until_s = clock() + (SLICE_S if slice.long_s else 1.5 * SLICE_S)
        progress[COUNT] = 1
        assert slice.source is not None
        for index, item in enumerate(slice.source, slice.start):
            if is_strict:
                self._set_deadline(job)
            progress[INDEX] = index
            result = function(item, *args, **kwargs) if args or kwargs else function(item)
            if forks.is_child:
                forks.stop_child()
            if is_strict:
                self._backend.synchronize()  # a slow or faulty kernel is then blamed on the right grain
            if partial is not None:
                job.leaves_are_atoms = type(result) in (int, float)
                self._fold(slice, partial.add, index, result)
                result = None
            keep(result)
            if (now_s := clock()) > until_s:
                if not self._may_go_on(slice, now_s):
                    break
                until_s = now_s + SLICE_S
        if self._is_gpu and len(slice.results) > 1 and not is_strict:
            progress[INDEX], progress[COUNT] = slice.start, len(slice.results)  # any of their kernels may still fault

    def _may_go_on(self, slice: Slice, now_s: float) -> bool:
        if now_s - slice.began_s >= slice.long_s:
            return False
        slice.checked_s = now_s
        slice.marks.append((len(slice.results), now_s))
        self.progress[DEADLINE_NS] = 0
        # Serving the link may unpickle another job's state, which must not interrupt this one.
        on_interrupt, interruptions.thread.on_interrupt = interruptions.thread.on_interrupt, None
        self.poll_link()
        interruptions.thread.on_interrupt = on_interrupt
        return now_s - slice.began_s < slice.long_s

    def _run_groups(self, slice: Slice, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        job, partial = slice.batch.job, slice.partial
        first, items = self._nearby_items(slice)

        def call(part: Span) -> list[Any]:
            nonlocal items
            start, count = part[0], part[1] - part[0]
            if items is None:
                items = self._nearby_items(slice)[1]
                slice.inputs = items, args, kwargs
            self._set_deadline(job, count)
            self.progress[INDEX], self.progress[COUNT] = start, count
            try:
                returned = function(list(items[start - first : start - first + count]), *args, **kwargs)
                forks.stop_child()
                self._backend.synchronize()
                results = _one_each(returned, count)
                if slice.index in slice.outputs:
                    self.progress[DEADLINE_NS] = 0
                    for error in current.worker_files().deliver(slice, {part: slice.outputs[slice.index]}).values():
                        raise error
            except Exception as error:
                forks.stop_child(error)
                if isinstance(error, Stopped) and partial is None:
                    return [Rejected(error)] * count
                for block in slice.blocks:  # the function may have changed the items, and will get them again
                    items = block[2].value = None
                raise
            finally:
                if slice.index in slice.outputs:
                    current.worker_files().discard(slice.outputs.pop(slice.index))
            return results

        def diagnose(error: Exception) -> Fault:
            return Fault.FATAL if isinstance(error, JobError) else self._backend.diagnose(error)

        common = slice, self._running, call, diagnose, self._packer.make_room
        caller: GroupCaller | TunedCaller
        if job.tuner is None or slice.batch.message.isolated:
            caller = GroupCaller(first + len(items), *common)
        else:
            caller = TunedCaller(job.tuner, self._backend.collect, *common)
        until_s = time.perf_counter() + 1.5 * SLICE_S
        while (results := caller.next_results()) is not None:
            for result in results:
                if partial is not None:
                    self._fold(slice, partial.add, slice.index, result)
                slice.results.append(None if partial is not None else result)
            if time.perf_counter() > until_s:
                break

    def _fold(self, slice: Slice, add: Callable[[int, Any], Any], index: int, leaves: Any) -> Any:
        if self._is_gpu and overlap.device_bytes(leaves) is None:
            self.lane.wait()  # a download into one of the leaf's host arrays may be under way
        try:
            return add(index, leaves)
        except BaseException as error:
            failures.add_note(error, "It was raised by the job's reduce.")
            if slice.batch.job.is_staged or self._backend.diagnose(error) is not Fault.OUT_OF_MEMORY:
                raise JobError from error
            slice.results.clear()  # the partial value is spoiled, so the whole slice runs again where there is room
            raise

    def _set_deadline(self, job: LoadedJob, grains: int = 1) -> None:
        if timeout_s := job.spec.timeout_s:
            allowed_s = timeout_s * grains
            if job.tuner is not None:  # thousands of quick items must not hide one that hangs
                allowed_s = min(allowed_s, timeout_s + _SLOWEST_CALL * job.tuner.expected_s(grains))
            self.progress[DEADLINE_NS] = time.monotonic_ns() + int(min(allowed_s, 1e9) * 1e9)

    def _history(self, slice: Slice) -> History:
        if slice.batch.history is None:
            return []  # the grain is already here, and its `init` has never succeeded
        history = slice.batch.history.get(self._load_history)
        return history if isinstance(history, list) else history.for_grain(slice.index)

    def _items(self, slice: Slice) -> Any:
        first, items = self._nearby_items(slice)
        wanted = items[slice.start - first : slice.stop - first]
        return _Damaged(wanted) if type(items) is _Damaged else wanted

    def _nearby_items(self, slice: Slice) -> tuple[int, Any]:
        """Items that include the slice's and the rest of their groups, and the index of the first."""
        job = slice.batch.job
        assert job.program is not None
        if job.program.items is not None and not slice.batch.round.base:
            return 0, job.program.items
        if slice.block is None or slice.batch.round.base:
            return 0, range(slice.stop)  # grains that are already here, or in a snapshot, hold their items
        if slice.stop <= slice.block[1]:
            return slice.block[0], slice.block[2].get(lambda parts: self._load_items(job, parts))
        loaded = [block.get(lambda parts: self._load_items(job, parts)) for _, _, block in slice.blocks]
        kind = _Damaged if _Damaged in map(type, loaded) else list
        return slice.block[0], kind(itertools.chain.from_iterable(loaded))

    def _load_items(self, job: LoadedJob, parts: Payload) -> Any:
        if job.spec.retries or job.spec.group:  # from a copy, so that another try does not see what the last wrote
            parts = [bytes(part) for part in parts]
        try:
            return self._load(parts)
        except Exception as error:
            if self._backend.diagnose(error) is Fault.FATAL:
                raise
        from grainflow_protocol import partial_loads

        items = _Damaged(partial_loads.load_next(iter(parts), self._backend))
        self._backend.synchronize()
        return items


class _Damaged(list[Any]):
    """Items of which some could not be loaded."""


def _call_if_loaded(function: Any, is_group: bool, item: Any, /, *args: Any, **kwargs: Any) -> Any:
    for each in item if is_group else (item,):
        check_loaded(each)
    return function(item, *args, **kwargs)


def _one_each(returned: Any, count: int) -> list[Any]:
    is_listed = (
        hasattr(returned, "__iter__")
        and not isinstance(returned, dict | set | str)
        and getattr(returned, "ndim", None) != 0
    )
    results = list(returned) if is_listed else None
    if results is None or len(results) != count:
        kind = (
            "single value with no dimensions" if getattr(returned, "ndim", None) == 0 else type(returned).__qualname__
        )
        got = f"a {kind}" if results is None else len(results)
        raise JobError from ValueError(
            f"with vectorize, fn returns a result for each item: it got {count} and returned {got}"
        )
    return results


def _no_grain() -> current.Identity:
    return 0, current.SETUP_ROUND, 0
