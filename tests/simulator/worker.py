"""A worker process: the real inbox, turns and reports, around lanes that take virtual time."""

from grainflow_gpuworker.backends.cpu import CpuBackend
from grainflow_gpuworker.run.fair_share import FairShare
from grainflow_gpuworker.run.inbox import Inbox
from grainflow_gpuworker.run.packing import ResultPacker
from grainflow_gpuworker.run.reporting import Reporter
from grainflow_protocol import payloads
from grainflow_protocol.transfer.worker_end import WorkerEnd
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.pump import BACKGROUND_TICK_S
from simulator.direct import Links
from simulator.lanes import Lane
from simulator.network import Dialer
from simulator.ranks import Rank
from simulator.work import HostFault

_ORPHAN_S = 1.0
_SLOW_SETUP_S = 0.5


def _ignore(job):
    pass


class Worker:
    def __init__(self, host):
        self.host = host
        self.world = world = host.world
        self.id = world.new_id()
        self.compiled = set()
        self.backend = CpuBackend(host.name, host.memory)
        self.packer = ResultPacker(self.backend, None)
        hello = m.Hello("worker", self.id, "3", name=host.name, host=host.site, supervisor=host.id)
        hello.hardware = m.Hardware(host.kind, "", host.uuid, host.memory, host.lanes, labels={"name": host.name})
        self.dialer = Dialer(world, hello, self, host.latency_s, host.bytes_per_s)
        self.links = Links(self, self.id, host)
        self.transfers = WorkerEnd(self.links, self.dialer.send, self._on_job_message, self._spec_of, world.new_id)
        self.links.listener, send = self.transfers, self.transfers.send
        self._fair_share = FairShare()
        self._reporter = Reporter(self._fair_share, self.backend, self.packer, send)
        self._lanes = {}
        self._inbox = Inbox(self.backend, self._fair_share, self._reporter, send, hello.hardware, _ignore)
        self.jobs = self._inbox.jobs
        self._is_alive, self._is_ticking, self._is_frozen = True, False, False
        self._wakes_at_s = None

    def after(self, seconds, action, *arguments):
        self.world.after(seconds, self._if_alive, action, arguments)

    def _if_alive(self, action, arguments):
        if self._is_alive:
            action(*arguments)

    def stop(self, noticed_s):
        self._is_alive = False
        self.dialer.close(noticed_s)
        self.links.close(noticed_s)

    def suspects(self):
        loading = self._fair_share.loading
        return [m.Suspect(loading.handle, 0, 0)] if loading else [lane.suspect() for lane in self._lanes.values()]

    def leave(self):
        if not self.dialer.is_up or self._is_frozen:
            self.host.vanish()
        else:
            self._inbox.drain(self.world.now_s)
            self.dialer.flush()

    def on_served(self):
        now_s = self.world.now_s
        self._inbox.confirm_closed()
        if self._is_alive and (job := self._fair_share.begin_loading(0, now_s)) is not None:
            self._load(job)
        for number in range(self.host.lanes):
            if self._is_alive and number not in self._lanes and (batch := self._fair_share.next_batch(number, now_s)):
                kind = Lane if batch.job.spec.gang is None else Rank
                self._lanes[number] = kind(self, self._fair_share.begin(batch, now_s))
        if (throttle_ends_s := self._fair_share.throttle_ends_s) not in (None, self._wakes_at_s):
            self._wakes_at_s = throttle_ends_s
            self.after(throttle_ends_s - now_s + 1e-6, self.on_served)
        if (self._lanes or self.transfers.transfers) and not self._is_ticking:
            self._is_ticking = True
            self.after(BACKGROUND_TICK_S, self._tick)
        self.dialer.flush()

    def _load(self, job):
        program = payloads.load(job.blobs[m.BlobKind.PROGRAM].payload)
        work = self.world.works[program.function]
        outcome = work.setup_on.get(self.host.name, work.setup_s)
        self._is_frozen = outcome == "holds the GIL"
        if outcome == "crashes":
            self.after(1e-3, self.host.kill_worker, "was killed by SIGSEGV")
        elif outcome == "raises":
            failure = self.packer.pack_error(HostFault(self.host.name))._replace(cause=m.Cause.JOB, is_loading=True)
            self.after(1e-3, self._loaded, job, None, failure)
        elif not isinstance(outcome, str):
            self.after(outcome, self._loaded, job, program, None)
        if outcome == "hangs" or (not isinstance(outcome, str) and outcome > _SLOW_SETUP_S):
            self.after(_SLOW_SETUP_S, self._say_still_loading, job)

    def _say_still_loading(self, job):
        self._reporter.say_still_loading(job)
        self.dialer.flush()

    def _loaded(self, job, program, failure):
        job.program, self._fair_share.loading = program, None
        if not job.is_closed:
            self._reporter.finish_loading(job, failure, self.world.now_s)
        self.on_served()

    def finish(self, lane):
        self._lanes = {number: other for number, other in self._lanes.items() if other is not lane}
        self._reporter.finish(lane.slice, lambda: self.world.now_s)
        self.on_served()

    def _tick(self):
        self._is_ticking = False
        self.transfers.tick(BACKGROUND_TICK_S)
        self._reporter.watch(self.world.now_s)
        self.on_served()

    def on_welcome(self, welcome):
        pass

    def on_lost(self):
        if self._inbox.is_draining:
            self.host.vanish()
            return
        self._inbox.close_all()
        self._forget(None)
        for rank in self._ranks():
            rank.go_on()
        if self._inbox.closing:
            self.after(_ORPHAN_S, self._quit_if_running, self._inbox.closing[0])

    def _forget(self, client):
        self.transfers.forget(client)
        self.links.drop(client)

    def _spec_of(self, handle):
        return self.jobs[handle].spec if handle in self.jobs else None

    def _quit_if_running(self, job):
        if job in self._inbox.closing:
            self.host.kill_worker("restarted itself", [], is_deliberate=True)

    def on_message(self, message, payload):
        if self._is_frozen:
            return
        if isinstance(message, m.Batch) and self._is_fatal(message):
            self.host.kill_worker("was killed by SIGKILL")
        elif isinstance(message, m.Dismiss):
            self.host.vanish()
        elif isinstance(message, m.ClientLeft):
            self._forget(message.client)
        elif isinstance(message, m.JobMessage):
            self.transfers.receive(message, payload)

    def _on_job_message(self, message, payload):
        self._inbox.receive(message, payload, self.world.now_s)
        for rank in self._ranks():
            rank.receive(message, payload)

    def _is_fatal(self, batch):
        if (job := self.jobs.get(batch.job)) is None:
            return False
        work = self.world.works[job.blobs[m.BlobKind.PROGRAM].get(payloads.load).function]
        return any(batch.start <= index < batch.stop for index in work.kills_receiver)

    def _ranks(self):
        return [lane for lane in self._lanes.values() if isinstance(lane, Rank)]
