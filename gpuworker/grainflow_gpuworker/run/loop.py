"""The worker's main loop. Lanes serve the link between slices, and the background thread does while they are busy."""

from __future__ import annotations

import functools
import gc
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.host import launch
from grainflow_gpuworker.host.cache import Cache
from grainflow_gpuworker.host.nvml import UNNAMED
from grainflow_gpuworker.host.progress import JOB, RESULT_THREAD, ProgressPage
from grainflow_gpuworker.models.kept import KeptValues
from grainflow_gpuworker.models.reports import Reports
from grainflow_gpuworker.run import compiling, forks
from grainflow_gpuworker.run.fair_share import FairShare
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_gpuworker.run.inbox import Inbox
from grainflow_gpuworker.run.jobs import ActiveBatch, LoadedJob, Slice
from grainflow_gpuworker.run.lanes import Runner
from grainflow_gpuworker.run.output import Output
from grainflow_gpuworker.run.overlap import ResultThread, StallMeter
from grainflow_gpuworker.run.packing import ResultPacker
from grainflow_gpuworker.run.reporting import Reporter
from grainflow_gpuworker.run.workspaces import Workspaces
from grainflow_gpuworker.surroundings.clients import Surroundings
from grainflow_gpuworker.surroundings.packages import LoadedPackages
from grainflow_gpuworker.surroundings.variable_reads import VariableReads
from grainflow_protocol import current
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.settings import direct_mode
from grainflow_protocol.transfer import addresses
from grainflow_protocol.transfer.links import DirectLinks
from grainflow_protocol.transfer.worker_end import WorkerEnd
from grainflow_protocol.wire import features, heap, trace
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id, numpy_version
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.pump import BACKGROUND_TICK_S, Pump

if TYPE_CHECKING:
    from grainflow_gpuworker.run.rank import Rank

_ORPHAN_S = 1.0  # how long a grain may go on after its link has gone
_TIDY_AFTER_S = 1.0
_SLOW_SETUP_S = 0.5
_LONGEST_TICK_S = 0.3
_BRIEF_GRAIN_S = 0.002

clock = time.perf_counter


class Worker:
    def __init__(self, settings: launch.Launch, backend: Backend, write_status: Callable[[str], None]) -> None:
        self._settings = settings
        self._backend = backend
        self._write_status = write_status
        self._page = ProgressPage(settings.page)
        self._lane_count = 1
        self._is_gpu = backend.kind != "cpu"
        self._fair_share = FairShare(is_gpu=self._is_gpu)
        self._result_thread: ResultThread | None = None
        self._stall_meter = StallMeter() if self._is_gpu else None
        self._wants_to_leave = False
        self._leave_by_s = settings.leave_by_s
        self._orphans: dict[LoadedJob, float] = {}  # jobs still in a grain, and when their link was lost
        self._report_loading_at_s = math.inf
        self._tidy_at_s: float | None = None
        self._rank: Rank | None = None
        self._takes_experiments = False  # whether the broker does

        current.install(backend)
        compiling.install()
        hardware = _hardware(settings, backend)
        self._dialer = Dialer(settings.address, settings.keys, _hello(settings, hardware), self)
        self._pump = Pump(self._dialer, self._tick, self._crash)
        new_links = _link_maker(settings)
        self._links = new_links(self._dialer)
        self._transfers = WorkerEnd(self._links, self._dialer.send, self._on_job_message, self._spec_of, new_id)
        self._links.listener = self._transfers
        self._ticked_s = clock()
        cache = Cache(settings.cache, settings.cache_bytes)
        # An embedded worker shares its client's terminal, so echoing would print each line twice.
        self._output = Output(lambda: workspaces.job, settings.pipes, echoes=not settings.address.startswith("ipc://"))
        signal.signal(signal.SIGTERM, self._ask_to_leave)
        self._surroundings = Surroundings()
        fetcher = Fetcher(settings.address, settings.keys, new_links, self._spec_of)
        self._workspaces = workspaces = Workspaces(fetcher, cache, backend.memory, self._surroundings)
        current.worker_files = functools.cache(lambda: _file_service(cache, fetcher, workspaces))
        self._kept = current.kept_values = KeptValues(workspaces, backend)
        self._reports = Reports(backend, lambda: self._takes_experiments)
        self._variable_reads = VariableReads(lambda: workspaces.job, by_design=set(settings.slot.environment))
        # An embedded worker has its client's packages, and so has one in the environment that a client named.
        has_clients = settings.address.startswith("ipc://") or settings.slot.env_name.partition("/")[0]
        self._packages = None if has_clients else LoadedPackages(self._dialer.send)
        self._packer = ResultPacker(backend, self._quit, workspaces)
        self._reporter = Reporter(self._fair_share, backend, self._packer, self._transfers.send)
        self._postponed: list[tuple[m.Adopt, Payload]] = []
        forks.watch(self._cut_slices_short)
        self._inbox = Inbox(backend, self._fair_share, self._reporter, self._transfers.send, hardware, self._on_freed)

    def run(self) -> NoReturn:
        gc.freeze()  # the collector need not scan imported modules again
        self._write_status(launch.STARTED)
        self._pump.start()
        self._guarded_lane(0)

    def _ask_to_leave(self, *_: object) -> None:
        self._wants_to_leave = True
        self._pump.interrupt()

    def _cut_slices_short(self) -> None:
        """Runs in a forked child. Tiny grains do not check for a fork, so the child must find no more to run."""
        for slice in self._fair_share.running:
            slice.cut_short()

    def _quit(self, cause: str) -> NoReturn:
        self._write_status(launch.QUIT + cause)
        os._exit(70)

    def _guarded_lane(self, number: int) -> NoReturn:
        try:
            self._run_lane(number)
        except BaseException as error:
            self._crash(error)

    def _crash(self, error: BaseException) -> NoReturn:
        """End the process on an internal error. A thread that died quietly would leave its grains waiting for ever."""
        self._output.restore()
        sys.excepthook(type(error), error, error.__traceback__)
        self._quit(f"failed with {type(error).__name__}: {error}")

    def _run_lane(self, number: int) -> NoReturn:
        pump, fair_share = self._pump, self._fair_share
        runner = Runner(self._backend, self._page.lane(number), self._packer, self._workspaces, self._reports)
        runner.poll_link = self._poll_link
        pump.lock.acquire()
        while True:
            if self._wants_to_leave:
                self._leave()
            if self._postponed and not (fair_share.running or fair_share.loading):
                self._adopt_postponed()
            if fair_share.to_load and (job := fair_share.begin_loading(number, clock())) is not None:
                self._enter(job)
                self._load(job, runner)
                job, has_run = None, False
            elif (batch := fair_share.next_batch(number, clock())) is None:
                if self._surroundings.is_left_behind() and not (fair_share.running or fair_share.loading):
                    self._workspaces.reset()
                if fair_share.throttle_ends_s is None:
                    pump.wait()
                else:
                    pump.wait(max(fair_share.throttle_ends_s - clock(), 0.0))
                continue
            elif self._leave_by_s is not None and time.monotonic() + batch.grain_s() > self._leave_by_s:
                self._wants_to_leave, self._leave_by_s = True, None
                self._write_status(launch.OUT_OF_TIME)
                continue
            else:
                self._enter(batch.job)
                self._run_slice(batch, runner, number)
                batch, has_run = None, True  # an idle lane must not keep a closed job alive
            if self._inbox.closing:
                self._inbox.confirm_closed()
            if self._lane_count > 1:
                pump.announce()
            if has_run or not self._dialer.is_flushed:
                pump.serve(skip_monitor=True)

    def _enter(self, job: LoadedJob) -> None:
        """Make the process the job's, before any of its code runs."""
        self._pump.wake_background()
        if not self._fair_share.running:
            self._backend.state = job.state
        if job is not self._workspaces.job:
            self._switch_to(job)
        self._surroundings.enter_thread()

    def _switch_to(self, job: LoadedJob) -> None:
        self._output.reset_streams()
        self._workspaces.enter(job)
        self._output.restore_handler()

    def _poll_link(self) -> None:
        if self._pump.has_input():
            with self._pump.lock:
                self._pump.serve()

    def _load(self, job: LoadedJob, runner: Runner) -> None:
        began_s = clock()
        self._report_loading_at_s = began_s + _SLOW_SETUP_S
        self._pump.lock.release()
        failure = runner.load(job)
        self._surroundings.end_loading()
        self._pump.lock.acquire()
        if job.spec.has_setup:
            self._workspaces.look_for_outputs(job)
        self._send_output(job)
        if job.spec.rounds:
            job.trace = trace.pack(0, 0, trace.LOADING, began_s, clock(), 0.0, 0.0, 0.0)
        self._fair_share.loading = None
        if not job.is_closed:
            self._reporter.finish_loading(job, failure, clock())
        if failure is None and job.spec.gang is not None and not job.is_closed:
            self._join_gang(job, runner)
        while failure is None and self._lane_count < job.lanes:
            self._backend.prepare_for_lanes()
            name = f"grainflow-lane-{self._lane_count}"
            threading.Thread(target=self._guarded_lane, args=(self._lane_count,), name=name, daemon=True).start()
            self._lane_count += 1

    def _join_gang(self, job: LoadedJob, runner: Runner) -> None:
        from grainflow_gpuworker.run.rank import Rank

        assert job.program is not None
        self._leave_gang()
        self._rank = Rank(job, self._settings, self._backend, self._pump, self._dialer, runner.progress)
        job.program = job.program._replace(function=self._rank)

    def _leave_gang(self) -> None:
        if self._rank is not None:
            self._rank.end()
            self._rank = None

    def _run_slice(self, batch: ActiveBatch, runner: Runner, lane: int) -> None:
        slice = self._fair_share.begin(batch, clock(), may_be_long=not self._is_gpu or batch.job.waits_for_device)
        slice.lane = runner.lane
        if self._transfers.transfers and not 0 < batch.job.pace_s < _BRIEF_GRAIN_S:
            self._pump.hand_over()  # or a report would wait for a tick, and its link would seem slow
        self._pump.lock.release()
        runner.run(slice)
        if self._result_thread is not None:
            self._result_thread.wait_until_free()  # keeps the lane at most one slice ahead, and reports in order
        self._pump.lock.acquire()
        batch.job.state = self._backend.state  # a grain may have set it
        if len(self._fair_share.running) == 1:
            self._workspaces.look_for_outputs(batch.job)
        self._send_output(batch.job)  # output goes before the results, since they may end the job
        if slice.await_device is None:
            self._report_slice(slice, runner, lane)
        else:
            # The slice's kernels may still fault, so its grains stay on the progress page as suspects.
            progress = self._page.lane(RESULT_THREAD)
            progress[JOB + 1 :] = runner.progress[JOB + 1 :]
            progress[JOB] = batch.job.handle
            self._result_thread = self._result_thread or ResultThread(self._finish_slices)
            self._result_thread.give(slice)
        runner.mark_idle()

    def _report_slice(self, slice: Slice, runner: Runner, lane: int) -> None:
        if slice.batch.job.spec.rounds:
            self._fair_share.charge(now_s := clock())
            began_s = now_s - slice.busy_s if slice.may_overlap else slice.began_s
            times = began_s, now_s, slice.device_s, slice.transfer_s, slice.init_s
            slice.batch.trace += trace.pack(lane, slice.start, len(slice.results), *times)
        slice.batch.times.swapped_bytes += runner.swapped_bytes
        runner.swapped_bytes = 0
        self._reporter.finish(slice, clock)

    def _finish_slices(self, thread: ResultThread) -> NoReturn:
        """The result thread's body."""
        try:
            progress = self._page.lane(RESULT_THREAD)
            runner = Runner(self._backend, progress, self._packer, self._workspaces, None)
            while True:
                runner.finish(slice := thread.take())
                with self._pump.lock:
                    self._surroundings.enter_thread()  # the job's `reduce` may run here
                    self._report_slice(slice, runner, 0)
                    runner.mark_idle()
                    del slice
                    self._inbox.confirm_closed()
                    self._pump.serve(skip_monitor=True)
                    self._pump.announce()
                    thread.release()
        except BaseException as error:
            self._crash(error)

    def _send_output(self, job: LoadedJob) -> None:
        if self._packages is not None:
            self._packages.report(job)
        self._output.end_lines()
        if self._output.pending:
            self._output.send_pending(self._dialer.send)
        if self._variable_reads.pending:
            self._variable_reads.send_pending(self._dialer.send)
        if self._reports.is_pending:
            self._reports.send_pending(self._dialer.send)
        if self._kept.has_changed:
            self._tell_kept()

    def _tell_kept(self) -> None:
        values = self._kept.listed()
        if self._takes_experiments:
            self._dialer.send(m.Kept(values))

    def _tick(self) -> bool:
        """The background thread's periodic work. Returns whether the worker is busy."""
        now_s = clock()
        self._output.collect()
        self._output.send_pending(self._dialer.send)
        self._variable_reads.send_pending(self._dialer.send)
        self._reports.send_pending(self._dialer.send)
        self._page.heartbeat += 1
        # Time for which a grain held the GIL is not held against a client.
        elapsed_s, self._ticked_s = min(now_s - self._ticked_s, _LONGEST_TICK_S), now_s
        if self._links.is_active:
            self._links.tick(elapsed_s, {held.client for held in self._transfers.transfers.values()})
            self._transfers.tick(min(elapsed_s, 3 * BACKGROUND_TICK_S))
        if self._wants_to_leave:
            self._leave()
        is_busy = bool(self._fair_share.running or self._fair_share.loading)
        # Tick less often while a lane polls the link itself, since each tick takes the GIL from a grain.
        is_polling = any(
            slice.marks and now_s - slice.checked_s < BACKGROUND_TICK_S for slice in self._fair_share.running
        )
        self._pump.background_tick_s = 3 * BACKGROUND_TICK_S if is_polling else BACKGROUND_TICK_S
        if self._fair_share.loading is not None and now_s > self._report_loading_at_s:
            self._report_loading_at_s = math.inf
            self._reporter.say_still_loading(self._fair_share.loading)
        if self._fair_share.running:
            self._backend.lane()  # without a lane, this thread's CUDA calls could break a grain's graph capture
            if self._stall_meter is not None and self._fair_share.running[-1].batch.job.lanes == 1:
                self._stall_meter.sample(self._fair_share.running[-1], now_s)
            self._reporter.watch(now_s)
            if self._lane_count > 1:
                self._pump.announce()
        for job, since_s in list(self._orphans.items()):
            if job not in self._inbox.closing:
                del self._orphans[job]
            elif now_s - since_s > _ORPHAN_S:
                self._quit("was stopped, since the broker of its grain had gone")
        if self._kept and not is_busy:
            self._kept.expire()
        if self._kept.has_changed:
            self._tell_kept()
        if self._tidy_at_s is not None and now_s > self._tidy_at_s and not is_busy:
            self._tidy_at_s = None
            self._workspaces.leave()
            gc.collect()
            self._output.reset_streams()
            self._backend.release_memory()
            heap.release()
        return is_busy or bool(self._transfers.transfers)

    def _on_freed(self, job: LoadedJob) -> None:
        self._reports.forget(job)
        self._kept.release(job)
        if warning := self._workspaces.free(job):
            self._output.tell_host(warning)
        self._tidy_at_s = clock() + _TIDY_AFTER_S

    def _leave(self) -> None:
        if not self._dialer.is_up:
            self._dismiss()
        self._inbox.drain(clock())

    def _dismiss(self) -> NoReturn:
        self._write_status(launch.DISMISSED)
        os._exit(0)

    def on_welcome(self, welcome: m.Welcome) -> None:
        self._backend.name = welcome.name
        self._takes_experiments = features.EXPERIMENTS in welcome.features
        if self._kept:
            self._tell_kept()
        self._write_status(launch.JOINED)

    def on_lost(self) -> None:
        if self._wants_to_leave:
            self._dismiss()
        self._leave_gang()
        self._inbox.close_all()
        self._forget(None)
        self._tidy_at_s = clock() + _TIDY_AFTER_S
        for job in self._inbox.closing:
            self._orphans.setdefault(job, clock())

    def _forget(self, client: int | None) -> None:
        self._transfers.forget(client)
        self._links.drop(client)
        self._workspaces.forget(client)
        self._kept.forget(client)
        if self._packages is not None:
            self._packages.forget(client)

    def on_refused(self, error: GrainflowError) -> None:
        """Do nothing: the supervisor is refused too, and logs it once for the whole host."""

    def on_message(self, message: m.Message, payload: Payload) -> None:
        if isinstance(message, m.JobMessage):
            if not (payload or self._transfers.transfers):
                self._on_job_message(message, payload)
                return
            self._transfers.receive(message, payload)
            if self._transfers.transfers:
                self._pump.wake_background()
        elif isinstance(message, m.Introduce):
            self._links.introduced(message)
        elif isinstance(message, m.ClientLeft):
            self._forget(message.client)
            self._tidy_at_s = clock() + _TIDY_AFTER_S
        elif isinstance(message, m.Evict):
            self._kept.drop_idle()
            self._tell_kept()
        elif isinstance(message, m.Dismiss):
            self._dismiss()

    def _on_job_message(self, message: m.JobMessage, payload: Payload) -> None:
        if type(message) is m.Adopt:
            self._adopt(message, payload)
            return
        if self._rank is not None and self._rank.handle == message.job:
            self._rank.receive(message, payload)
            if isinstance(message, m.Close):
                self._leave_gang()
        self._inbox.receive(message, payload, clock())

    def _spec_of(self, handle: int) -> m.JobSpec | None:
        return None if (job := self._inbox.jobs.get(handle)) is None else job.spec

    def _adopt(self, message: m.Adopt, payload: Payload) -> None:
        """Take over moved grains. Unpickling may import their modules, so it waits while another client's job runs."""
        if (job := self._inbox.jobs.get(message.job)) is None:
            return
        if not (self._fair_share.running or self._fair_share.loading):
            self._switch_to(job)
        elif not self._workspaces.can_load_for(job):
            self._postponed.append((message, payload))
            self._fair_share.is_paused = True
            return
        with self._workspaces.acting_for(job):
            self._inbox.receive(message, payload, clock())

    def _adopt_postponed(self) -> None:
        postponed, self._postponed, self._fair_share.is_paused = self._postponed, [], False
        for message, payload in postponed:
            self._adopt(message, payload)
        self._pump.announce()


def _link_maker(settings: launch.Launch) -> Callable[[Dialer], DirectLinks]:
    """Direct links listen on the same address as gangs do, but leave the ports that are named to gangs."""
    if (listen := settings.slot.gang_listen) != addresses.OFF:
        is_auto = listen == addresses.AUTO or settings.address.startswith("ipc://")
        listen = addresses.AUTO if is_auto else addresses.without_ports(listen)
    return functools.partial(DirectLinks, mode=direct_mode(), listen=listen, is_client=False)


def _file_service(cache: Cache, fetcher: Fetcher, workspaces: Workspaces) -> object:
    from grainflow_gpuworker.files.service import FileService

    return FileService(cache, fetcher, lambda: workspaces.job)


def _hardware(settings: launch.Launch, backend: Backend) -> m.Hardware:
    slot = settings.slot
    # NVML's name comes first, since it is what `nvidia-smi -L` shows for a MIG or vGPU profile.
    model = m.plain_text(backend.model if slot.model in ("", UNNAMED) else slot.model)
    return m.Hardware(
        backend.kind,
        model,
        m.plain_text(slot.uuid),
        backend.memory,
        settings.lanes or backend.default_lanes,
        slot.compute_capability,
        slot.form,
        settings.labels,
        settings.lanes or 1,
    )


def _hello(settings: launch.Launch, hardware: m.Hardware) -> m.Hello:
    name, host = m.plain_text(settings.name), m.plain_text(socket.gethostname())
    place = name, host, os.getpid(), settings.supervisor, hardware
    return m.Hello("worker", settings.id, PYTHON, numpy_version(), *place, environment=settings.slot.env_name)
