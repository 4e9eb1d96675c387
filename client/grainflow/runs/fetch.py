"""`grainflow fetch`: copies the files that a run has written. Each arrives whole, or not at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from grainflow.runs.hosts import Hosts
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import limits, runs
from grainflow_protocol.wire.messages import Host

_FILES_AT_ONCE = 1000
_TRIES = 3
_SQLITE = b"SQLite format 3\0"

_Piece = tuple[runs.File, int, int]  # with an offset and a size


def fetch(hosts: Hosts, host: Host, id: str, target: Path) -> tuple[runs.RunRecord, list[runs.File], list[str]]:
    """Returns the run, the files that are now here, and the names of those that could not be read whole."""
    arrived: dict[bytes, runs.File] = {}
    for _ in range(_TRIES):
        answer = hosts.ask(host, runs.ListFiles(id), run=id)[0]
        listed = {file.name: file for file in answer.files if file is not None}
        files = [file for name, file in listed.items() if name not in arrived]
        arrived |= {file.name: file for file in files if _is_here(file, target)}
        if files := [file for file in files if file.name not in arrived]:
            arrived |= {file.name: file for file in _copy(hosts, host, id, files, target)}
        if not (missed := [os.fsdecode(file.name) for file in files if file.name not in arrived]):
            break
        # A checkpoint and its undo log are of use only if both are from one moment.
        for name in (os.fsencode(name.removesuffix(runs.UNDO_LOG)) for name in missed):
            arrived.pop(name, None)
            arrived.pop(name + runs.UNDO_LOG.encode(), None)
    for file in arrived.values():
        if file.name + runs.UNDO_LOG.encode() not in listed:
            _remove_undo_log(target / os.fsdecode(file.name))
    return answer.runs[0], list(arrived.values()), missed


def _remove_undo_log(path: Path) -> None:
    """One that an earlier fetch has left would be applied to the newer checkpoint, and damage it."""
    if os.path.exists(undo_log := f"{path}{runs.UNDO_LOG}"):
        with open(path, "rb") as file:
            if file.read(len(_SQLITE)) == _SQLITE:
                os.unlink(undo_log)


def _place(file: runs.File, target: Path) -> Path:
    path = target / (name := os.fsdecode(file.name))
    if path.name in ("", "..") or not path.parent.resolve().is_relative_to(target.resolve()):
        raise GrainflowError(f"{name!r} would be written outside {target}: give another folder with --to")
    return path


def _is_here(file: runs.File, target: Path) -> bool:
    with contextlib.suppress(OSError):
        status = os.stat(os.path.join(target, os.fsdecode(file.name)))
        return (status.st_size, status.st_mtime_ns) == (file.size, file.changed_ns)
    return False


def _batches(files: list[runs.File]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    room = limits.RUN_PIECE_BYTES
    for file in files:
        for offset in range(0, file.size or 1, limits.RUN_PIECE_BYTES):
            size = min(file.size - offset, limits.RUN_PIECE_BYTES)
            if size > room or len(batch) == _FILES_AT_ONCE:
                yield batch
                batch, room = [], limits.RUN_PIECE_BYTES
            batch.append((file, offset, size))
            room -= size
    yield batch


def _copy(hosts: Hosts, host: Host, id: str, files: list[runs.File], target: Path) -> Iterator[runs.File]:
    """Yields each file that stayed the same while it was read."""
    target.mkdir(parents=True, exist_ok=True)
    changed: set[runs.File] = set()
    with tempfile.TemporaryDirectory(prefix=".grainflow-fetch-", dir=target) as hidden:
        draft = Path(hidden, "file")
        for batch in _batches(files):
            if not (batch := [piece for piece in batch if piece[0] not in changed]):
                continue
            request = runs.ReadFiles(id, [(file.name, offset, size) for file, offset, size in batch])
            answer, parts = hosts.ask(host, request, run=id)
            for (file, offset, size), now, data in zip(batch, answer.files, parts, strict=True):
                if now != file or len(data) != size:
                    changed.add(file)
                    continue
                with open(draft, "ab" if offset else "wb") as written:
                    written.write(data)
                if offset + size == file.size:
                    _move_in(draft, file, _place(file, target))
                    yield file


def _move_in(draft: Path, file: runs.File, path: Path) -> None:
    if file.is_executable:
        draft.chmod((mode := draft.stat().st_mode) | (mode & 0o444) >> 2)
    os.utime(draft, ns=(file.changed_ns, file.changed_ns))
    path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(draft, path)
