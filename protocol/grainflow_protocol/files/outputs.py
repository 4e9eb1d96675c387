"""`gf.output`, and the rule for the names of outputs, which both ends check."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from grainflow_protocol import current, payloads
from grainflow_protocol.files.inputs import File, StrPath

MARK = "grainflow-outputs-"  # begins the name of the folder on a worker that stands for the client's `outputs`
_TOO_LATE = "This path is of an earlier grain or round, whose outputs have been sent. Call gf.output() again"
_local = ContextVar("outputs", default=Path())  # where outputs go outside a cluster

if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())


class _OutputPath(_Path, payloads.Referenced):
    """A path in a grain's own folder. It returns to the client as its name, which is what a plain loop gives."""

    def _depth(self) -> int:
        """How many of its parts are that folder's."""
        return next((count for count, part in enumerate(self.parts, 1) if part.startswith(MARK)), 0)

    def __fspath__(self) -> str:
        if (depth := self._depth()) and not os.path.isdir(os.path.join(*self.parts[:depth])):
            raise FileNotFoundError(errno.ENOENT, _TOO_LATE, "/".join(self.parts[depth:]))
        return str(self)

    def __reduce_for_link__(self) -> Any:
        return Path, self.parts[self._depth() :]


def checked_name(name: StrPath) -> str:
    """The name in its plainest form. Raises `ValueError` unless it stays inside the folder of outputs."""
    if isinstance(name, File):
        raise TypeError(f"an output needs a name, not {name!r}: use its .name, or its .source")
    text = os.fsdecode(name)
    path = PurePosixPath(text.replace(os.sep, "/"))
    if not path.parts or "\0" in text or path.is_absolute() or ".." in path.parts or os.path.splitdrive(text)[0]:
        raise ValueError(f"an output needs a name inside the folder of outputs, such as 'out/a.txt', not {text!r}")
    return str(path)


@contextlib.contextmanager
def going_to(folder: str) -> Iterator[None]:
    """Outside a cluster, put the calling thread's outputs in this folder meanwhile."""
    token = _local.set(Path(folder))
    try:
        yield
    finally:
        _local.reset(token)


def output(name: StrPath) -> Path:
    """A path at which to write a file or a folder. When the grain succeeds, that arrives under the job's `outputs`.

    The folders above it exist. Outside a cluster it is simply `name`, in the current folder.
    """
    name = checked_name(name)
    path = _OutputPath(current.worker_files().output_folder(name), name) if current.is_worker() else _local.get() / name
    if "/" in name:
        path.parent.mkdir(parents=True, exist_ok=True)
    return path
