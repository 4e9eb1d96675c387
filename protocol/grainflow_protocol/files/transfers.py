"""What a worker asks of a client about files. A request is the first part of a `Want`, and its answer of the `Asset`.

Every request may be repeated without harm. Paths are bytes, since not every name is valid Unicode.
"""

from __future__ import annotations

import functools
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

PIECE_BYTES = 4 << 20
UPLOADS = b""  # the path in a `Read` of the job's uploads
UPLOAD_CHANGED = (
    "This large upload was edited in place on the client after the job began, so the job's version is gone. "
    "Run the job again. To change such a file during a job, write a new one and rename it"
)

Piece = tuple[bytes, bytes, int, int]  # a path, an entry's name, an offset and a size
Identity = tuple[str, int, int]  # a machine, and a device and an inode there


class Trouble(Struct, array_like=True):
    """Why one file or one grain's outputs failed."""

    errno: int
    text: str


class Describe(Struct, array_like=True, tag=True):
    """Answered by a `Listing` for each path. With each goes what the worker itself has at that path."""

    paths: list[tuple[bytes, Identity | None]]


class Entry(Struct, array_like=True):
    name: bytes  # within the folder, with forward slashes; empty where the path is a file
    digest: str  # SHA-256 of the content; empty for a folder
    size: int = 0
    is_executable: bool = False
    changed_s: int = 0


class Listing(Struct, array_like=True):
    entries: list[Entry] = []
    is_shared: bool = False  # the worker can read the very same file
    is_pending: bool = False  # its content is still being hashed, so ask again
    trouble: Trouble | None = None


class Read(Struct, array_like=True, tag=True):
    """Answered by a part for each piece. One that cannot be read is short."""

    pieces: list[Piece]


class Member(Struct, array_like=True):
    """One file or folder of a grain's outputs."""

    name: bytes  # within the folder of outputs
    draft: int | bytes | None  # the number under which it was sent, or its path on this machine; `None` for a folder
    size: int = 0
    is_executable: bool = False


class Commit(Struct, array_like=True):
    """All the outputs of a grain, or of a vectorized call."""

    attempt: int
    round: int
    start: int
    stop: int
    names: list[bytes]  # what it claims
    members: list[Member]


class Deliver(Struct, array_like=True, tag=True):
    """The further parts are the pieces of drafts. Answered by a `Trouble`, or by nil, for each commit."""

    pieces: list[tuple[int, int]]  # a draft's number, and an offset
    commits: list[Commit]


Request = Describe | Read | Deliver


@functools.cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()


def identity(path: bytes) -> Identity | None:
    """The same in two processes only if both can read one and the same file at this path."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (_machine(), status.st_dev, status.st_ino) if os.access(path, os.R_OK) else None


def walk(
    path: bytes, name: bytes = b"", above: tuple[os.stat_result, ...] = ()
) -> Iterator[tuple[bytes, os.stat_result]]:
    """The files and folders at and below `path`, each folder before what it holds. Links are followed."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not above:
            raise
        return  # a broken link, or a file that has just gone
    if stat.S_ISREG(status.st_mode):
        yield name, status
    elif stat.S_ISDIR(status.st_mode) and not any(os.path.samestat(status, other) for other in above):
        yield name, status
        for inner in sorted(os.listdir(path)):
            yield from walk(os.path.join(path, inner), name + b"/" + inner if name else inner, (*above, status))
