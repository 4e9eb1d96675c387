"""Answers a client's requests from the runs' folders. It may wait for the disk."""

from __future__ import annotations

import os
import time

import msgspec

from grainflow_gpuworker.detached import folder as folders
from grainflow_gpuworker.detached import log, work
from grainflow_gpuworker.detached.folder import RunFolder
from grainflow_gpuworker.detached.process import RunProcess, refusal
from grainflow_gpuworker.host.launch import WorkerSettings
from grainflow_protocol import archives
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import limits, runs
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.runs import Answer

_encode = msgspec.msgpack.encode


def sweep() -> None:
    for _ in folders.unexpired():
        pass


def answer(payload: Payload, settings: WorkerSettings) -> tuple[Payload, RunProcess | None]:
    """Also returns the process that the supervisor must start before it sends the answer."""
    try:
        request = msgspec.msgpack.decode(payload[0], type=runs.AnyRequest)
        if isinstance(request, runs.Start):
            folder = RunFolder(folders.root() / request.id)
            process = _prepare(folder, request, settings)
            return [_encode(Answer(runs=[folder.record()]))], process
        reply, data = _answer(request, payload, settings)
        return [_encode(reply), *data], None
    except Exception as error:  # the client waits for an answer, and this thread serves every other client too
        return refusal(error), None


def _answer(request: runs.AnyRequest, payload: Payload, settings: WorkerSettings) -> tuple[Answer, list[bytes]]:
    if isinstance(request, runs.List):
        found = list(folders.unexpired())
        matches = [record.id for each, record in found if request.marks and {*request.marks} & {*each.facts().marks}]
        records = [record for _, record in found]
        return Answer(runs=records, matches=matches, has_lifetime=settings.leave_by_s is not None), []
    if isinstance(request, runs.Put):
        _put(request, payload[1])
        return Answer(), []
    folder = RunFolder(folders.root() / request.id)
    record = folder.record()  # read first, so that the log and the files of a run that has ended are complete
    match request:
        case runs.ReadLog():
            offset, data = log.read(folder.path, request.offset)
            return Answer(runs=[record], offset=offset), [data]
        case runs.ListFiles():
            return Answer(runs=[record], files=list(work.written(folder))), []
        case runs.ReadFiles():
            pieces = [_read(folder, *piece) for piece in request.pieces]
            return Answer(files=[file for file, _ in pieces]), [data for _, data in pieces]
        case runs.Cancel() if record.state == runs.RUNNING:
            folder.cancel_request.touch()  # unlike a signal, this also works from a host that shares the home folder
    return Answer(runs=[record]), []


def _put(request: runs.Put, data: bytes) -> None:
    folders.root().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folders.upload_path(request.upload)
    try:
        with open(path, "r+b" if request.offset else "wb") as file:
            file.seek(request.offset)
            file.write(data)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _prepare(folder: RunFolder, request: runs.Start, settings: WorkerSettings) -> RunProcess | None:
    earlier = folder.facts() if folder.facts_path.exists() else None
    if earlier is not None and earlier.upload == request.upload:
        return None  # the first answer was lost
    folder.path.mkdir(exist_ok=True)
    try:
        lock = folder.take_lock()
    except BlockingIOError:
        raise GrainflowError(f"run {request.id} is still running") from None
    try:
        facts = folders.Facts(
            format=folders.FORMAT,
            upload=request.upload,
            host=request.host,
            command=request.command,
            marks=request.marks,
            keep_s=request.keep_s,
            attempts=earlier.attempts + 1 if earlier else 1,
            started_s=time.time(),
        )
        os.utime(lock)
        folders.write_whole(folder.facts_path, facts)
        folder.cancel_request.unlink(missing_ok=True)
        folders.upload_path(request.upload).rename(folder.snapshot)
    except OSError:
        os.close(lock)
        raise
    return RunProcess(folder, lock, request, settings)


def _read(folder: RunFolder, name: bytes, offset: int, size: int) -> tuple[runs.File | None, bytes]:
    try:
        with open(archives.inside(str(folder.work), os.fsdecode(name)), "rb") as file:
            file.seek(offset)
            data = file.read(min(size, limits.RUN_PIECE_BYTES))
            return work.describe(name, os.fstat(file.fileno())), data
    except OSError:
        return None, b""
