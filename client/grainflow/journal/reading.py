"""`gf.read_checkpoint`. It reads a copy, since a journal may be in use, or may hold a write that must be undone."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import Any

from grainflow.journal.checkpoint import step_of, without_repeats
from grainflow.journal.database import Database, explain
from grainflow.shipping.files import stamp
from grainflow_protocol import payloads
from grainflow_protocol.errors import CheckpointError, PickleError
from grainflow_protocol.wire.messages import RoundSpec

_TRYING_S = 5.0
_UNDO_LOG = "-journal"
_UNDO_HEADER_BYTES = 28  # these differ for each write


def read_checkpoint(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """The results in the checkpoint of a `map`, by key, or by index if it had no `key`. Its job may still be running.

    It needs no cluster, and leaves the file as it is. A checkpoint holds pickles, so this runs its author's code.
    """
    path = os.path.abspath(os.fsdecode(path))
    if not os.path.isfile(path):
        raise CheckpointError(
            f"the checkpoint {path!r} {'is not a file' if os.path.exists(path) else 'does not exist'}"
        )
    with tempfile.TemporaryDirectory(prefix="grainflow-") as folder:
        try:
            _copy(os.path.realpath(path), copy := os.path.join(folder, "copy"))
        except OSError as error:
            raise CheckpointError(f"the checkpoint {path!r} cannot be copied to {folder!r}: {error}") from error
        try:
            with contextlib.closing(Database(copy, path)) as database:
                return _results(database, path)
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            raise explain(path, error) from None


def _copy(path: str, copy: str) -> None:
    """Copy the file with its undo log, between two of its job's writes."""
    until_s = time.monotonic() + _TRYING_S
    while True:
        before = _version(path)
        shutil.copyfile(path, copy)
        try:
            shutil.copyfile(path + _UNDO_LOG, copy + _UNDO_LOG)
        except FileNotFoundError:
            Path(copy + _UNDO_LOG).unlink(missing_ok=True)
        if _version(path) == before:
            return
        if time.monotonic() > until_s:
            raise CheckpointError(
                f"the checkpoint {path!r} is being written faster than it can be read: try again when its job has ended"
            )
        time.sleep(0.02)


def _version(path: str) -> object:
    header = b""
    with contextlib.suppress(FileNotFoundError), open(path + _UNDO_LOG, "rb") as log:
        header = log.read(_UNDO_HEADER_BYTES)
    return header, stamp(os.stat(path))


def _results(database: Database, path: str) -> dict[Any, Any]:
    step, kind = step_of(RoundSpec()), database.facts().get("kind", "a map")
    found: dict[Any, Any] = {}
    if kind == "a map with key=":
        for key, saved in database.saved(step).items():
            (record,) = database.read([(saved.id, saved.header)])
            (found[key],) = _load(iter(record.parts), f"the result for {key!r}", path)
    elif kind == "a map":
        for header in without_repeats(database.headers(step))[1]:
            (record,) = database.read([header])
            parts = iter(record.parts)
            for start, stop in record.spans:
                found.update(enumerate(_load(parts, f"one of the results {start} to {stop - 1}", path), start))
    else:
        raise CheckpointError(
            f"the checkpoint {path!r} is of {kind}, which has no single result for each item: "
            "run its script again to get its answer"
        )
    return {key: found[key] for key in sorted(found)}


def _load(parts: Any, what: str, path: str) -> Any:
    try:
        return payloads.load_next(parts)
    except Exception as error:
        raise PickleError(f"{what} in the checkpoint {path!r} cannot be loaded here: {error!r}") from error
