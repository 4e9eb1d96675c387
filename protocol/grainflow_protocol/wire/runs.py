"""What a client asks a supervisor about detached runs. The broker relays these as payloads, and does not read them.

A payload's first part is the request or the `Answer`, and any further parts are data. A request may be sent twice.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from grainflow_protocol.wire.messages import Count

RunId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}\Z")]

RUNNING, DONE, FAILED, CANCELLED, STOPPED, DIED = "running", "done", "failed", "cancelled", "stopped", "died"
UNDO_LOG = "-journal"  # ends the name of a file that belongs with the checkpoint beside it


class RunRecord(Struct, frozen=True, kw_only=True):
    """One run, as `grainflow status` reports it."""

    id: RunId
    name: str
    command: str
    host: str
    state: str
    exit_status: int | None = None
    note: str = ""
    attempts: int = 1
    seconds: float = 0.0
    ended_seconds_ago: float | None = None
    expires_in_seconds: float | None = None


class Request(Struct, tag=True):
    pass


class List(Request):
    """Answered with `runs`. Those that have one of these marks are also named in `matches`."""

    marks: list[str] = []


class Put(Request):
    """The data is a piece of a snapshot, which is a tar file."""

    upload: Count
    offset: Count


class Start(Request):
    """Start a run from an uploaded snapshot or, if the id is known, resume that run. Answered with `runs`."""

    id: RunId
    upload: Count
    host: str
    command: list[bytes]  # the script's name in the snapshot, and its arguments
    marks: list[str]  # digests by which a later submission is known to be the same
    keep_s: float
    variables: dict[str, bytes | None] = {}  # they are never written to the disk
    environment: bytes = b""  # an `EnvSpec`; empty: the host's own


class Cancel(Request):
    id: RunId


class ReadLog(Request):
    """Answered with `runs`, `offset` and the data. The offset is a later one if that part has been dropped."""

    id: RunId
    offset: Count


class File(Struct, array_like=True, frozen=True):
    name: bytes
    size: int
    changed_ns: int
    is_executable: bool


class ListFiles(Request):
    """Answered with `runs`, and the `files` that the run has made or changed."""

    id: RunId


class ReadFiles(Request):
    """Answered with data for each piece, and with `files` as they were after the read: `None` if one is unreadable."""

    id: RunId
    pieces: list[tuple[bytes, Count, Count]]  # a name, an offset and a size


AnyRequest = List | Put | Start | Cancel | ReadLog | ListFiles | ReadFiles


class Answer(Struct, omit_defaults=True):
    refusal: str = ""
    runs: list[RunRecord] = []
    matches: list[str] = []
    has_lifetime: bool = False
    offset: int = 0
    files: list[File | None] = []
