"""Receives a job's output files. Each is gathered in a hidden folder, and renamed into place once it is whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import socket
import weakref
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from grainflow_protocol.files.outputs import checked_name
from grainflow_protocol.files.transfers import Commit, Deliver, Member, Trouble
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.spans import Span

_DRAFTS = f".grainflow-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"  # and then a process id
_SYNCS_AT_ONCE = 16


class _Clash(Exception):
    pass


class Claims:
    """Which grains of one round own which names."""

    def __init__(self) -> None:
        self.attempts: dict[Span, tuple[int, list[str]]] = {}  # the latest that arrived, with its names
        self._owners: dict[str, Span] = {}
        self._inside: dict[str, tuple[str, Span]] = {}  # by folder: a name below it

    def check(self, name: str, span: Span) -> None:
        rivals = [(other, self._owners.get(other)) for other in (name, *_folders_above(name))]
        for other, owner in [*rivals, self._inside.get(name, ("", None))]:
            if owner is not None and not (owner[0] < span[1] and span[0] < owner[1]):
                what = f"the output {name!r}" if other == name else f"the outputs {other!r} and {name!r}"
                raise _Clash(f"grains {owner[0]} and {span[0]} both claim {what}: give each its own name")

    def release(self) -> None:
        """Let later grains write over the names so far."""
        self._owners, self._inside = {}, {}

    def add(self, span: Span, attempt: int, names: list[str]) -> None:
        self.attempts[span] = attempt, names
        for name in names:
            self._owners[name] = span
            for folder in _folders_above(name):
                self._inside.setdefault(folder, (name, span))


def _folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


class OutputFolder:
    """One thread uses it at a time."""

    def __init__(self, path: str, *, is_durable: bool, first_try_wins: bool) -> None:
        """If it `is_durable`, outputs are on the disk before their grains hear that they have arrived."""
        self.path = Path(path)
        self.claims = Claims()
        self._round = 0
        self._is_durable, self._first_try_wins = is_durable, first_try_wins
        self._drafts = self.path / f"{_DRAFTS}{os.getpid()}-{os.urandom(4).hex()}"
        self._troubles: dict[int, OSError] = {}  # by draft
        self._synced: set[tuple[int, int] | None] = set()
        self._strays: list[Path] = []  # drafts of the commit under way, which are left if it fails
        self.is_used = False
        weakref.finalize(self, _remove_if_ours, self._drafts, os.getpid())

    def discard_drafts(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)

    def _claims_of(self, round: int) -> Claims:
        if round > self._round:
            self._round, self.claims = round, Claims()  # a round may write over the last one's files
        return self.claims

    def restore(self, round: int, index: int, names: list[str]) -> None:
        """These outputs are there from an earlier run, so no other grain may claim them."""
        self._claims_of(round).add((index, index + 1), 0, names)

    def names_of(self, round: int, index: int) -> list[str]:
        """The outputs that a grain has delivered. Any thread may ask."""
        return self.claims.attempts.get((index, index + 1), (0, []))[1] if round == self._round else []

    def deliver(self, request: Deliver, parts: Payload) -> list[Trouble | None]:
        for (draft, offset), data in zip(request.pieces, parts, strict=True):
            self._write(draft, offset, data)
        self._synced = self._sync_together(request.commits) if self._is_durable else set()
        folders: set[Path] = set()
        troubles = [self._try_to_commit(commit, folders) for commit in request.commits]
        with contextlib.suppress(OSError):  # it stays while other drafts are in it
            self._drafts.rmdir()
        for folder in folders if self._is_durable and os.name == "posix" else ():
            with contextlib.suppress(OSError):  # some file systems cannot sync a folder
                _sync(folder)
        return troubles

    def _sync_together(self, commits: list[Commit]) -> set[tuple[int, int] | None]:
        """A file system joins syncs that overlap into one write. Returns the device and inode of each that worked."""

        def sync(draft: int | bytes) -> tuple[int, int] | None:
            with contextlib.suppress(OSError):  # its commit tries again, and reports this
                _sync(path := self._drafts / str(draft) if isinstance(draft, int) else Path(os.fsdecode(draft)))
                return (status := path.stat()).st_dev, status.st_ino
            return None

        drafts = [member.draft for commit in commits for member in commit.members if member.draft is not None]
        if len(drafts) < 3:
            return set()
        with ThreadPoolExecutor(_SYNCS_AT_ONCE, "grainflow-sync") as pool:
            return set(pool.map(sync, drafts))

    def _open_drafts(self) -> Path:
        if not self._drafts.is_dir():
            self._drafts.mkdir(parents=True)
        if not self.is_used:
            self.is_used = True
            remove_abandoned(self.path)
        return self._drafts

    def _write(self, draft: int, offset: int, data: bytes) -> None:
        path = self._drafts / str(draft)
        try:
            if draft not in self._troubles:
                if not offset:
                    self._open_drafts()
                # A piece that was sent by two routes may come again after later ones, so the first must not truncate.
                with path.open("r+b" if offset or path.exists() else "wb") as file:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            self._troubles[draft] = error
            with contextlib.suppress(OSError):
                path.unlink()  # at once, so that other grains have the room

    def _try_to_commit(self, commit: Commit, folders: set[Path]) -> Trouble | None:
        try:
            self._commit(commit, folders)
        except _Clash as error:
            return Trouble(errno.EEXIST, str(error))
        except (OSError, ValueError) as error:
            names = ", ".join(repr(os.fsdecode(name)) for name in commit.names[:3])
            reason = getattr(error, "strerror", None) or str(error)
            text = f"{reason}: the client could not put the output {names} in {str(self.path)!r}"
            return Trouble(getattr(error, "errno", None) or errno.EINVAL, text)
        finally:
            for draft in [member.draft for member in commit.members if isinstance(member.draft, int)]:
                self._troubles.pop(draft, None)
                self._strays.append(self._drafts / str(draft))
            while self._strays:
                with contextlib.suppress(OSError):
                    self._strays.pop().unlink()
            if any(member.draft is None for member in commit.members):
                shutil.rmtree(self._drafts / f"tree-{commit.attempt}", ignore_errors=True)
        return None

    def _commit(self, commit: Commit, folders: set[Path]) -> None:
        if commit.round < self._round:
            raise ValueError("Its round has ended")
        span, names = (commit.start, commit.stop), list(map(checked_name, commit.names))
        attempt, earlier = self._claims_of(commit.round).attempts.get(span, (None, []))
        if attempt == commit.attempt or (attempt is not None and self._first_try_wins):
            return
        for name in names:
            self.claims.check(name, span)
        if any(member.draft is None for member in commit.members):
            tree = self._open_drafts() / f"tree-{commit.attempt}"
            for member in commit.members:
                self._gather(member, tree / checked_name(member.name))
            sources = [tree / name for name in names]
        else:
            sources = [self._gather(member, None) for member in commit.members]
        moves = [
            move for each, name in zip(sources, names, strict=True) for move in self._moves(each, self.path / name)
        ]
        for source, target in moves:
            if target.parent not in folders:
                target.parent.mkdir(parents=True, exist_ok=True)
                folders.update(each for each in target.parents if each.is_relative_to(self.path.parent))
            _move(source, target)
        for name in set(earlier) - set(names):  # of a try whose result was lost
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
        self.claims.add(span, commit.attempt, names)

    def _gather(self, member: Member, path: Path | None) -> Path:
        """Put it at `path`, or anywhere among the drafts, as it is to be in the end."""
        if path is not None:
            (path if member.draft is None else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(member.draft, bytes):
            path = path or self._open_drafts() / os.urandom(8).hex()
            self._strays.append(path)
            shutil.move(os.fsdecode(member.draft), path, shutil.copyfile)
        elif member.draft in self._troubles:
            raise self._troubles[member.draft]
        elif member.draft is not None:
            draft = self._drafts / str(member.draft)
            path = draft if path is None else draft.rename(path)
        assert path is not None
        if member.draft is None:
            return path
        if (status := path.stat()).st_size != member.size:
            raise ValueError("It changed while it was sent")
        if member.is_executable:
            path.chmod(status.st_mode | (status.st_mode & 0o444) >> 2)
        if self._is_durable and (status.st_dev, status.st_ino) not in self._synced:
            _sync(path)
        return path

    def _moves(self, source: Path, target: Path) -> Iterable[tuple[Path, Path]]:
        """A folder that exists already is written into, as a plain loop would, so that nothing else in it is lost."""
        is_merge = source.is_dir() and target.is_dir()
        folder = target if is_merge else target.parent
        if folder != self.path and not folder.resolve().is_relative_to(self.path.resolve()):
            raise PermissionError(errno.EACCES, "A link leads out of the folder of outputs")
        if is_merge:
            return [move for inner in source.iterdir() for move in self._moves(inner, target / inner.name)]
        if target.exists() and target.is_dir() != source.is_dir():
            raise OSError(errno.EEXIST, f"A {'folder' if target.is_dir() else 'file'} has that name already")
        return [(source, target)]


def _move(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        beside = target.with_name(f"{_DRAFTS}{os.getpid()}-moving")  # another disk is mounted there
        try:
            Path(shutil.move(source, beside)).replace(target)
        finally:
            shutil.rmtree(beside, ignore_errors=True) if beside.is_dir() else beside.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_if_ours(drafts: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(drafts, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the drafts of this machine's clients that were killed."""
    for drafts in folder.glob(f"{_DRAFTS}*-*"):
        pid = drafts.name.removeprefix(_DRAFTS).partition("-")[0]
        if pid.isdecimal() and int(pid) != os.getpid():
            import psutil

            if not psutil.pid_exists(int(pid)):
                shutil.rmtree(drafts, ignore_errors=True)
