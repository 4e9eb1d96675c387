"""Feeds an executor's calls into one open-ended stream, and settles their futures, on a thread of its own.

One job serves many calls, since a job costs as much as a hundred of them, and `setup` runs once per job.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from grainflow.calls import replay
from grainflow.calls.base import TICK_S
from grainflow.calls.prepare import lanes_of, prepare
from grainflow.calls.results import Withdrawn
from grainflow.calls.status import StatusCall
from grainflow.calls.streaming import StreamCall
from grainflow.engine.loader import Loader, Submission
from grainflow.engine.warnings import log
from grainflow.futures import packing
from grainflow.futures.future import CallFuture
from grainflow.futures.window import Window
from grainflow.options import Options
from grainflow.reports import Report
from grainflow.session import Session
from grainflow.shipping import script_settings
from grainflow.shipping.items import Block, IteratorItems
from grainflow.shipping.versions import KeptVersions
from grainflow_protocol import payloads
from grainflow_protocol.errors import Cancelled
from grainflow_protocol.records import WorkerRecord
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import MODULE_KEY, Want

_LINGER_S = 1.0
_RECOUNT_S = 0.5
_WITHDRAWAL_S = 5.0  # a worker cannot answer while a grain holds the GIL, or while a link is down


class Call(NamedTuple):
    future: CallFuture[Any]
    number: int  # counts the calls of `submit`
    name: str
    item: packing.Item
    size: int
    referenced: list[Any]
    """The files and broadcast values that it mentions, which must live until the workers have fetched them."""


def count_lanes(workers: list[WorkerRecord], options: Options) -> int:
    fixed = lanes_of(options)
    return sum(fixed or worker.function_lanes for worker in workers)


def prepare_stream(options: Options, **fields: Any) -> Submission:
    given: Options = {"name": "executor", "progress": False, **options, "errors": "return"}
    # Each job gets a new name for its function, since speeds remembered from other calls would mislead the broker.
    return prepare("stream", packing.run, iter(()), None, given, function=os.urandom(12).hex(), **fields)


class CallQueue:
    """Its thread and its job come with the first call, and go when there have been none for a while."""

    def __init__(self, session: Session, options: Options, most_calls: int | None) -> None:
        self.packer = packing.Packer()
        self.versions = KeptVersions()
        self._settings = b""  # the script's, when it last submitted a call to an idle queue
        self.is_shut = False
        self.was_idle = False  # when the script submitted a call that has not been sent yet
        self._session = session  # keeps an embedded cluster alive for as long as there are calls
        self._connection = session.connection
        self._options = options
        # A new job would run `setup` again, and start the random streams afresh.
        self._keeps_job = "setup" in options or "seed" in options
        self._window = Window(most_calls)
        self._lock = threading.Lock()
        self._waiting: deque[Call] = deque()
        self._out: dict[int, Call] = {}  # by grain
        self._thread: threading.Thread | None = None
        self._has_stopped = threading.Event()
        self._has_stopped.set()
        self._is_listening = False
        self._is_aborted = False
        self._job_count = 0
        self._stream: _Stream | None = None
        self._census: StatusCall | None = None
        self._counted_s = 0.0

    def check_open(self) -> None:
        if self.is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._connection.check_open()

    def put(self, call: Call) -> None:
        # Some settings belong to a thread, so they are read on the script's. A callback runs on this queue's own.
        if self._is_idle() and threading.current_thread() is not self._thread:
            self._settings, self.was_idle = script_settings.pack(), True
        with self._lock:
            self.check_open()
            if self._thread is None:
                # Not a daemon: a program does not exit before its futures are done.
                thread = threading.Thread(target=self._run, name="grainflow-executor", daemon=False)
                thread.start()
                self._thread = thread
                self._has_stopped.clear()
            self._waiting.append(call)
        if self._is_listening:
            self._wake()

    def shut(self, *, cancel: bool = False, abort: bool = False) -> None:
        """With `cancel` the calls that wait are dropped, and with `abort` the running ones too."""
        dropped: list[Call] = []
        with self._lock:
            self.is_shut = True
            self._is_aborted |= abort
            if cancel or abort:
                dropped, self._waiting = list(self._waiting), deque()
        for call in dropped:
            call.future.cancel()
            call.future.set_running_or_notify_cancel()
        if cancel and not abort and (stream := self._stream) is not None:
            stream.withdraw(list(self._out))
        if self._thread is not None:
            self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # a callback may shut its own executor down
            self._has_stopped.wait()

    def _wake(self) -> None:
        self._is_listening = False
        with self._connection as connection:
            connection.pump.announce()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    self._has_stopped.set()
                    return
            try:
                self._run_job()
            except BaseException as error:
                # Closing the client may break off any step, and each has its own error for that.
                self._fail_all(Cancelled("the client was closed") if self._connection.is_closed else error)
            self._rest()

    def _run_job(self) -> None:
        stream = self._stream = _Stream(self, self._prepare())
        self._counted_s = 0.0
        try:
            self._serve(stream)
            stream.finish()
        finally:
            self._stream = None
            stream.cancel()
            if self._census is not None:
                self._census.cancel()
                self._census = None

    def _prepare(self) -> Submission:
        options = self._options.copy()
        if (seed := options.get("seed")) is not None:
            options["seed"] = seed + (self._job_count << 64)  # a later job must not repeat the first one's draws
        self._job_count += 1
        if (on_report := options.get("on_report")) is not None:
            options["on_report"] = functools.partial(self._pass_report, on_report)
        with self._lock:
            referenced = self._waiting[0].referenced if self._waiting else []
        submission = prepare_stream(options, settings=self._settings, referenced=referenced)
        return submission._replace(items=_Feed(self._take_blocks))

    def _pass_report(self, on_report: Callable[[Report], object], report: Report) -> None:
        if (call := self._out.get(report.index)) is not None:
            on_report(dataclasses.replace(report, index=call.number))

    def _serve(self, stream: _Stream) -> None:
        busy_s = time.monotonic()
        while not self._is_aborted:
            self._count_lanes()
            if stream.advance():
                chunk = stream.next_chunk()
                assert chunk is not None  # its items never end
                self._settle(*chunk)
                busy_s, chunk = time.monotonic(), None
                continue
            if stream.is_outdated:
                return
            if self._is_idle():
                self._rest()
                if self.is_shut or not threading.main_thread().is_alive():
                    return
                if time.monotonic() - busy_s > _LINGER_S and not self._keeps_job:
                    return
            with self._connection as connection:
                connection.wait(lambda: self._is_ready(stream), TICK_S)
        raise Cancelled("the executor was interrupted")

    def _rest(self) -> None:
        self._window.forget()
        self.packer.forget()

    def _is_idle(self) -> bool:
        return not (self._out or self._waiting)

    def _is_ready(self, stream: _Stream) -> bool:
        if not self._waiting:
            self._is_listening = True  # this comes before the queue is read again, so that no call is missed
        is_ending = self._is_aborted or (self.is_shut and self._is_idle())
        return is_ending or stream.is_ready() or (self._census is not None and self._census.is_ready())

    def _count_lanes(self) -> None:
        """Workers come and go, which matters only while calls are held back."""
        if self._census is None and self._waiting and time.monotonic() - self._counted_s > _RECOUNT_S:
            self._census = StatusCall(self._connection)
        if self._census is not None and self._census.advance():
            self._window.lanes = count_lanes(self._census.workers, self._options)
            self._census, self._counted_s = None, time.monotonic()

    def has_new_settings(self, of_job: bytes) -> bool:
        # Libraries add warning filters as they are imported, which is no reason to load a model again.
        return script_settings.differ(of_job, self._settings, but_for_filters=self._keeps_job)

    def has_call_to_send(self) -> bool:
        try:
            return len(self._out) < self._window.size(self._waiting[0].name)
        except IndexError:
            return False

    def _take_blocks(self, start: int, most: int) -> list[Block]:
        blocks: list[Block] = []
        stop = start + most
        while len(blocks) * limits.BLOCK_BYTES < limits.PULL_BYTES:
            items, size = self._take_items(start, stop)
            if items:
                blocks.append((start, start + len(items), self._dump(start, items)))
                start += len(items)
            if not limits.BLOCK_BYTES <= size < limits.PULL_BYTES:
                break
        return blocks

    def _dump(self, start: int, items: list[packing.Item]) -> Payload:
        mentioned = [self._out[index].referenced for index in range(start, start + len(items))]
        if not any(mentioned):
            return payloads.dump(items)
        from grainflow.shipping import inputs

        return inputs.with_notes(payloads.dump(items), mentioned, [])

    def _take_items(self, index: int, stop: int) -> tuple[list[packing.Item], int]:
        items: list[packing.Item] = []
        size, name, room = 0, None, 0
        with self._lock:
            waiting, out = self._waiting, self._out
            while waiting and index < stop and size < limits.BLOCK_BYTES:
                call = waiting[0]
                if call.name != name:
                    name, room = call.name, self._window.size(call.name)
                if len(out) >= room:
                    break
                call.future.withdraw = functools.partial(self._withdraw, call.future, index)
                if waiting.popleft().future.set_running_or_notify_cancel():
                    out[index] = call
                    items.append(call.item)
                    index, size = index + 1, size + call.size
        return items, size

    def _withdraw(self, future: CallFuture[Any], index: int) -> bool:
        with self._lock:
            stream, call = self._stream, self._out.get(index)
        return stream is not None and call is not None and call.future is future and stream.withdraw([index])

    def _settle(self, start: int, replies: list[Any]) -> None:
        for index, reply in enumerate(replies, start):
            future, number, name, item, *_ = self._out.pop(index)
            future.withdraw = None
            if type(reply) is Withdrawn:
                _tell(CallFuture.mark_withdrawn, future)
                continue
            if isinstance(reply, BaseException):
                if (origin := replay.origin_of(reply)) is not None:
                    get_item = functools.partial(packing.unpack_call, item)
                    replay.set_origin(
                        reply, dataclasses.replace(origin, function=packing.apply, index=number, get_item=get_item)
                    )
                _tell(future.set_exception, reply)
                continue
            self._window.note(name, reply[0])
            try:
                result = packing.unpack(reply[1], name)
            except BaseException as error:
                _tell(future.set_exception, error)
            else:
                _tell(future.set_result, result)

    def _fail_all(self, error: BaseException) -> None:
        """The job has failed as a whole. A later call starts another."""
        with self._lock:
            waiting, self._waiting = self._waiting, deque()
        futures = [call.future for call in self._out.values()]
        futures += [call.future for call in waiting if call.future.set_running_or_notify_cancel()]
        self._out = {}
        for future in futures:
            future.withdraw = None
            if not future.cancelled():
                _tell(future.set_exception, error)


def _tell(setter: Callable[[Any], None], outcome: Any) -> None:
    try:
        setter(outcome)
    except BaseException:  # a future catches only its callbacks' ordinary exceptions, and not `sys.exit`
        log.exception("grainflow: a future's callback failed")


class _Feed(IteratorItems):
    """Items that never end, though there may be none for now."""

    def __init__(self, take: Callable[[int, int], list[Block]]) -> None:
        super().__init__(())
        self._take = take

    def read(self, most: int) -> tuple[list[Block], bool]:
        if blocks := self._take(self.count, most):
            self.count = blocks[-1][1]
        return blocks, False


class _Stream(StreamCall):
    """Leaves the broker's request for items unanswered until there is a call to send."""

    def __init__(self, queue: CallQueue, submission: Submission) -> None:
        self.is_outdated = False
        self._has_new_settings = queue.has_new_settings
        self._queue = queue
        self._has_items = queue.has_call_to_send
        self._versions = queue.versions
        assets = queue._connection.asset_store.for_job(queue.versions)
        super().__init__(Loader(queue._connection, submission, assets), ordered=False)

    def is_ready(self) -> bool:
        round = self.round
        can_send = self.ledger.wanted_items and self._has_items()
        return bool(round.arrivals or round.is_over or self.ledger.output or self.ledger.reports or can_send)

    def _read(self, most: int) -> None:
        if self.is_outdated or not self._has_items():
            return
        if self._queue.was_idle:  # as a new job would, which begins after a longer pause
            self._queue.was_idle = False
            self.loader.release_outputs()
        self.is_outdated = self._is_drained() and (
            self._has_new_settings(self.ledger.spec.settings) or self._has_old_files()
        )
        if not self.is_outdated:
            super()._read(most)

    def _is_drained(self) -> bool:
        return 0 < self.loader.items.count == self.round.delivered

    def _has_old_files(self) -> bool:
        """A job keeps the modules and uploads that it began with, so a reload or an upload needs a new one."""
        assets, now = self.loader.assets, self.connection.asset_store.for_job(self._versions).environment
        if now == assets.environment:
            return False
        if msgspec.structs.replace(now, versions=assets.environment.versions) != assets.environment:
            return True
        # Modules that this job was the first to fetch are not among those that it began with.
        used = {name: assets.answer(Want(self.ledger.id, MODULE_KEY + name))[0].digest for name in now.versions}
        return used != now.versions

    def withdraw(self, indices: list[int]) -> bool:
        """Cancel those of these grains that have not started. Returns whether that was all of them."""
        round, answers = self.round, self.round.withdrawals
        if not self.connection.broker_has(features.EXPERIMENTS):
            return False
        waiting = indices.copy()

        def is_answered() -> bool:
            while waiting and (answers.get(waiting[-1], False) is not None or waiting[-1] not in round.missing):
                waiting.pop()
            return round.is_over or not waiting

        until_s = time.monotonic() + _WITHDRAWAL_S
        with self.connection:
            for index in reversed(indices):  # the last first, so that none starts in the place of an earlier one
                self.ledger.withdraw(round, index)
        while (left_s := until_s - time.monotonic()) > 0:
            with self.connection as connection:
                connection.wait(is_answered, left_s)
                if is_answered():
                    break
        with self.connection:
            return all([answers.pop(index, False) for index in indices])  # noqa: C419  (each must be popped)

    def finish(self) -> None:
        with self.connection:
            self.ledger.supply([], True, time.monotonic())
