"""What a worker does with each message about a job. No I/O and no clock; the worker's lock is held."""

from __future__ import annotations

from collections.abc import Callable

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.run import stages
from grainflow_gpuworker.run.fair_share import FairShare
from grainflow_gpuworker.run.jobs import ActiveBatch, LoadedJob, Packed
from grainflow_gpuworker.run.reporting import Reporter
from grainflow_protocol import current
from grainflow_protocol.files import notes
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload


class Inbox:
    def __init__(
        self,
        backend: Backend,
        fair_share: FairShare,
        reporter: Reporter,
        send: Callable[[m.Message, Payload], None],
        hardware: m.Hardware,
        on_freed: Callable[[LoadedJob], None],
    ) -> None:
        self.jobs: dict[int, LoadedJob] = {}
        self.closing: list[LoadedJob] = []  # jobs that are closed, but still have a grain running
        self.is_draining = False
        self._backend = backend
        self._fair_share = fair_share
        self._reporter = reporter
        self._send = send
        self._hardware = hardware
        self._on_freed = on_freed

    def receive(self, message: m.JobMessage, payload: Payload, now_s: float) -> None:
        if (job := self.jobs.get(message.job)) is None:
            if isinstance(message, m.Open):
                self.jobs[message.job] = LoadedJob(message.job, message.spec, self._hardware.lanes_for(message.spec))
            elif isinstance(message, m.Close) and message.wants_answer:
                self._send(message, NO_PAYLOAD)
            return
        match message:
            case m.Batch():
                self._fair_share.wake(job, now_s)
                job.batches.append(batch := ActiveBatch(job, message, now_s))
                if self.is_draining or not batch.is_wanted or (batch.blocks and batch.lacks_items):
                    self._reporter.give_back(job, now_s, everything=False, batch=batch)
                    return
                if message.most_group and job.tuner is not None:
                    job.tuner.keep_within(message.most_group)
                for _, _, block in batch.blocks:
                    if block.notes is not None and block.notes.files:
                        current.worker_files().prefetch(batch)
                        break
                if job.program is None:
                    self._fair_share.request_loading(job, now_s)
            case m.Prepare():
                job.is_awaited = True
                if job.program is not None:
                    self._reporter.finish_loading(job, None, now_s)
                elif not self.is_draining:
                    self._fair_share.request_loading(job, now_s)
            case m.Blob(kind=m.BlobKind.ITEMS):
                job.blocks.put(message.start, message.stop, Packed(payload, notes.of(payload)))
            case m.Blob():
                job.blobs[message.kind] = Packed(payload)
            case m.Close():
                job.confirms_close = message.wants_answer
                self._close(job)
            case m.DropBlocks():
                for start in message.starts:
                    job.blocks.pop(start)
            case m.DropGrains():
                stages.drop(job, message.start, message.stop)
            case m.Recall():
                self._reporter.give_back(job, now_s)
            case m.Flush():
                self._reporter.flush(job, now_s)
            case m.Stop():
                self._reporter.stop_round(job, message.serial, now_s)
            case m.StopGrain():
                job.stopped_grains.add((message.serial, message.index))
            case m.Withdraw():
                self._reporter.withdraw(job, message, now_s)
            case m.Export():
                self._export(job, message)
            case m.Adopt():
                self._adopt(job, message, payload)

    def drain(self, now_s: float) -> None:
        """Take no more grains, and give back those that have not started."""
        if not self.is_draining:
            self.is_draining = True
            self._send(m.Drain(), NO_PAYLOAD)
            for job in self.jobs.values():
                self._reporter.give_back(job, now_s)

    def close_all(self) -> None:
        for job in list(self.jobs.values()):
            self._close(job)

    def confirm_closed(self) -> None:
        """Free the closed jobs whose last grain has ended, and tell the broker."""
        fair_share = self._fair_share
        busy_with = fair_share.loading or (fair_share.running[0].batch.job if fair_share.running else None)
        for job in [job for job in self.closing if job is not busy_with]:
            self.closing.remove(job)
            if job.confirms_close:
                self._send(m.Close(job.handle), NO_PAYLOAD)
            job.free()
            self._on_freed(job)
        if busy_with is None:
            self._backend.state = None

    def _close(self, job: LoadedJob) -> None:
        job.is_closed = True
        del self.jobs[job.handle]
        self._fair_share.forget(job)
        for slice in self._fair_share.running:
            if slice.batch.job is job:
                slice.cut_short()
        self.closing.append(job)
        self.confirm_closed()

    def _export(self, job: LoadedJob, message: m.Export) -> None:
        try:
            parts = stages.export(job, message.start, message.stop, self._backend)
        except Exception as error:
            if self._backend.diagnose(error) is Fault.FATAL:
                raise  # another lane's grain broke the device, and only a new process recovers
            refusal = m.plain_text(f"{type(error).__name__}: {error}", 500)
            self._send(m.Exported(job.handle, message.start, message.stop, refusal), NO_PAYLOAD)
        else:
            self._send(m.Exported(job.handle, message.start, message.stop), parts)

    def _adopt(self, job: LoadedJob, message: m.Adopt, payload: Payload) -> None:
        landed = True
        try:
            stages.adopt(job, payload, self._backend)
        except Exception:
            landed = False  # the grains will be rebuilt, and if the cause remains the user sees the error then
        self._send(m.Adopted(job.handle, message.start, message.stop, landed), NO_PAYLOAD)
