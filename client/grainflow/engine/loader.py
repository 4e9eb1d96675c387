"""Does for a ledger what it must not wait for under the client's lock: slicing items, and reading files and journals.

A caller that is waiting for the job serves its requests, which costs no wake-up. When none is, a thread does.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from grainflow.engine.connection import Connection
from grainflow.engine.listener import Listener
from grainflow.ledger.job import Ledger
from grainflow.ledger.requests import Block, ReadAsset, ReadItems, ReadSaved, Request
from grainflow.ledger.round import RoundLedger
from grainflow.options import Options
from grainflow.shipping.assets import JobAssets
from grainflow.shipping.items import Items
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.tree import Reduce
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import FILES_KEY, Asset, JobSpec, Want

if TYPE_CHECKING:
    from grainflow.journal.checkpoint import Checkpoint
    from grainflow.shipping.outputs import OutputFolder

Answer = Callable[[float], object]  # to be called with the lock, and given the time


class Submission(NamedTuple):
    """A call's arguments, checked and pickled. Its spec lacks only the environment, which depends on the client."""

    spec: JobSpec
    program: Payload
    items: Items
    tolerated: int | None  # how many failed grains a round survives; None: any number
    options: Options
    reduce: Reduce | None
    checkpoint: Checkpoint | None = None
    unfinished_blocks: tuple[Block, ...] = ()  # items that were read from an iterator to reach its checkpoint


class Loader:
    """One open job: its ledger, and the items, files and checkpoint that the ledger does not hold."""

    def __init__(self, connection: Connection, submission: Submission, assets: JobAssets | None = None) -> None:
        """Call without the lock, since it reads the user's modules and uploads."""
        self.connection = connection
        self.items, self.checkpoint = submission.items, submission.checkpoint
        self.options, self.reduce = submission.options, submission.reduce
        self._outputs_path = os.fspath(self.options.get("outputs") or _current_folder())
        if self.checkpoint is not None:
            connection.asset_store.checkpoints.add(self.checkpoint.path)
        try:
            self.assets = assets or connection.asset_store.for_job()
            if self.checkpoint is not None:
                self.checkpoint.claim(self.assets, self.outputs)
        except BaseException:
            self.close_checkpoint()
            raise
        spec = replace(submission.spec, environment=self.assets.environment)
        self.ledger = Ledger(
            new_id(), spec, submission.program, self.items.total, submission.tolerated, self.checkpoint
        )
        if self.items.is_iterator:
            self.ledger.keep_items(submission.unfinished_blocks, self.items.count)
        self.ledger.returns_errors = self.options.get("errors") == "return"
        self.ledger.on_request = self._ensure_served
        self.listener: Listener | None = None
        if (on_report := self.options.get("on_report")) is not None:
            self.listener = Listener(connection, self.ledger, on_report)
        self._callers: set[int] = set()  # the threads that are waiting for this job
        self._serving = threading.Lock()

    def open(self) -> None:
        """Call with the lock."""
        self.connection.open(self.ledger, self.options.get("wait"), self.checkpoint)

    def close_checkpoint(self) -> None:
        """Wait until all is written, and let go of the file. Call without the lock."""
        if self.checkpoint is not None:
            self.checkpoint.close()

    def first_block(self) -> Block | None:
        """The items that go with the job's first request, which saves a round trip."""
        if self.items.indices is not None or self.checkpoint is not None or not self.ledger.is_new:
            return None
        with self._serving, self.connection.running_user_code():
            return self.items.block_at(0)

    def attend(self) -> None:
        """The calling thread will serve the requests, until it calls `leave`."""
        self._callers.add(threading.get_ident())

    def leave(self) -> None:
        self._callers.discard(threading.get_ident())
        if self.ledger.requests:
            self._ensure_served()

    def _ensure_served(self) -> None:
        if not self._callers and not self._serving.locked():
            self.connection.start_thread(self._serve_unattended, "grainflow-loader")

    def _serve_unattended(self) -> None:
        try:
            self.serve()
        except BaseException as error:  # such as SystemExit from the user's items, which no caller is here to get
            with self.connection as connection:
                connection.close_job(self.ledger, _failure(error))
            self.close_checkpoint()

    @property
    def has_work(self) -> bool:
        return bool(self.ledger.requests) and not self._serving.locked()

    def serve(self) -> None:
        """Answer the ledger's requests in order, unless another thread is doing so. Call without the lock."""
        requests = self.ledger.requests
        while requests and self._serving.acquire(blocking=False):
            try:
                if requests:
                    answer = self._load(requests[0])  # it stays queued, in case Ctrl-C interrupts this
                    with self.connection as connection:
                        requests.popleft()
                        answer(time.monotonic())
                        connection.pump.announce()
            finally:
                self._serving.release()

    def _load(self, request: Request) -> Answer:
        ledger = self.ledger
        if ledger.is_closed:
            self.close_checkpoint()
            return _no_answer
        try:
            with self.connection.running_user_code():
                match request:
                    case ReadItems(pull):
                        return functools.partial(ledger.send_items, request, self._blocks(pull.start, pull.stop))
                    case ReadAsset(want, payload) if want.key.startswith(FILES_KEY):
                        return functools.partial(ledger.send_asset, request, *self._about_files(want, payload))
                    case ReadAsset(want):
                        return functools.partial(ledger.send_asset, request, *self.assets.answer(want))
                    case ReadSaved(round, with_snapshot):
                        return self._saved(round, with_snapshot)
        except Exception as error:
            return functools.partial(ledger.refuse, request, _failure(error))
        return _no_answer

    @functools.cached_property
    def outputs(self) -> OutputFolder:
        from grainflow.shipping.outputs import OutputFolder

        is_durable, speculates = self.checkpoint is not None, self.options.get("speculate", False)
        return OutputFolder(self._outputs_path, is_durable=is_durable, first_try_wins=speculates)

    def discard_drafts(self) -> None:
        """Remove the parts of outputs that will never be whole. Call without the lock, once a round is over."""
        if "outputs" in self.__dict__ and self.outputs.is_used:
            with self._serving:
                self.outputs.discard_drafts()

    def release_outputs(self) -> None:
        """Call it when every grain so far has ended."""
        if "outputs" in self.__dict__:
            self.outputs.claims.release()

    def _about_files(self, want: Want, payload: Payload) -> tuple[Asset, Payload]:
        from grainflow.shipping import inputs
        from grainflow_protocol.files import transfers

        if not payload:
            return Asset(want.job, want.key, refusal="the broker is too old to pass files on: upgrade it"), ()
        match request := msgspec.msgpack.decode(payload[0], type=transfers.Request):
            case transfers.Read([(transfers.UPLOADS, *_), *_]) if self.assets.sent_uploads is not None:
                return Asset(want.job, want.key), self.assets.sent_uploads.read(request)
            case transfers.Read():
                return Asset(want.job, want.key), inputs.read(request)
            case transfers.Describe():
                answer: object = inputs.describe(request)
            case _:
                if self.checkpoint is not None:
                    self.checkpoint.before_delivery(request.commits)
                answer = self.outputs.deliver(request, payload[1:])
        return Asset(want.job, want.key), [msgspec.msgpack.encode(answer)]

    def _blocks(self, index: int, stop: int) -> list[Block]:
        blocks, size = [], 0
        while index < stop and size < limits.PULL_BYTES and (block := self.items.block_at(index)) is not None:
            blocks.append(block)
            index, size = block[1], size + payload_bytes(block[2])
        return blocks

    def _saved(self, round: RoundLedger, with_snapshot: bool) -> Answer:
        assert self.checkpoint is not None
        spec = self.ledger.spec
        snapshot = self.checkpoint.snapshot() if with_snapshot else None
        saved = self.checkpoint.recall(round.spec, round.arguments_digest, lazily=spec.paced and not spec.reduces)
        return functools.partial(self.ledger.restore, round, snapshot, *saved)


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed, which matters only to a job with outputs
        return "."


def _no_answer(now_s: float) -> None:
    pass


def _failure(error: BaseException) -> GrainflowError:
    if isinstance(error, GrainflowError):
        return error
    failure = GrainflowError(f"the client failed while reading a job's items or files: {error!r}")
    failure.__cause__ = error
    return failure
