"""A run's folder, which is all that is kept of it. `docs/detached.md` gives the layout."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import runs
from grainflow_protocol.wire.messages import plain_text

FORMAT = 1
_ABANDONED_S = 3600.0
_COMMAND_CHARACTERS = 2000


class Facts(msgspec.Struct, kw_only=True):
    format: int
    upload: int
    host: str
    command: list[bytes]
    marks: list[str]
    keep_s: float
    attempts: int
    started_s: float
    state: str = runs.DIED  # it stays so unless the run's keeper lives to say otherwise
    exit_status: int | None = None
    note: str = "its host, its supervisor or its keeper was killed"


class _Format(msgspec.Struct):
    format: int


def root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "grainflow", "runs").absolute()


def upload_path(upload: int) -> Path:
    return root() / f"upload-{upload:x}"


def write_whole(path: Path, value: object) -> None:
    with open(draft := path.with_suffix(".new"), "wb") as file:
        file.write(msgspec.json.encode(value))
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"
        self.snapshot = path / "snapshot.tar"
        self.environment = path / "env.spec"  # it may hold an index's password, so it goes when the run ends
        self.cancel_request = path / "cancel"
        self.lock = path / "lock"  # held for as long as the run lives; its time is when the run was last alive
        self.facts_path = path / "run.json"

    def facts(self) -> Facts:
        try:
            text = self.facts_path.read_bytes()
            if (format := msgspec.json.decode(text, type=_Format).format) != FORMAT:
                raise GrainflowError(f"{self.path} has format {format}, which needs a newer grainflow")
            return msgspec.json.decode(text, type=Facts)
        except FileNotFoundError:
            raise GrainflowError(f"there is no run {self.path.name}; it may have expired") from None
        except msgspec.DecodeError as error:
            raise GrainflowError(f"{self.facts_path} is damaged: {error}") from None

    def take_lock(self) -> int:
        """Return the descriptor that holds it. Raises `BlockingIOError` while the run lives."""
        descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def record(self) -> runs.RunRecord:
        self.facts()  # names the cause if the run has gone
        with open(self.lock, "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                ended_s = os.fstat(lock.fileno()).st_mtime
            except BlockingIOError:
                ended_s = None
            facts, now_s = self.facts(), time.time()
        command = list(map(os.fsdecode, facts.command))
        living = runs.RunRecord(
            id=self.path.name,
            name=plain_text(command[0]),
            command=plain_text(shlex.join(command), _COMMAND_CHARACTERS),
            host=facts.host,
            state=runs.RUNNING,
            attempts=facts.attempts,
            seconds=max((ended_s or now_s) - facts.started_s, 0.0),
        )
        if ended_s is None:
            return living
        return msgspec.structs.replace(
            living,
            state=facts.state,
            exit_status=facts.exit_status,
            note=facts.note,
            ended_seconds_ago=max(now_s - ended_s, 0.0),
            expires_in_seconds=ended_s + facts.keep_s - now_s,
        )


def unexpired() -> Iterator[tuple[RunFolder, runs.RunRecord]]:
    """The host's runs. On the way it removes those that have expired, and uploads that were given up."""
    for path in sorted(root().glob("*")):
        # A folder that this version cannot read is left alone.
        with contextlib.suppress(OSError, GrainflowError):
            folder = RunFolder(path)
            if path.name.startswith("upload-"):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()
            elif path.name.startswith("expired-"):
                _remove(path)
            elif (left_s := (record := folder.record()).expires_in_seconds) is None or left_s > 0:
                yield folder, record
            else:
                lock = folder.take_lock()  # so that another supervisor does not resume it meanwhile
                try:
                    path = path.rename(path.with_name(f"expired-{path.name}"))
                finally:
                    os.close(lock)
                _remove(path)


def _remove(path: Path) -> None:
    for folder, inners, _ in os.walk(path):  # a script may have made folders that cannot be written
        for inner in (os.path.join(folder, name) for name in inners):
            if not os.path.islink(inner):
                os.chmod(inner, 0o700)
    shutil.rmtree(path)
