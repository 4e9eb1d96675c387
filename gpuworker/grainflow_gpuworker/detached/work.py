"""A run's working folder: which of its files came in the snapshot, and which the script wrote."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from grainflow_gpuworker.detached.folder import RunFolder, write_whole
from grainflow_protocol import archives
from grainflow_protocol.wire.runs import UNDO_LOG, File

_SUBMITTED = "submitted.json"


def describe(name: bytes, status: os.stat_result) -> File:
    return File(name, status.st_size, status.st_mtime_ns, bool(status.st_mode & stat.S_IXUSR))


def _files(top: Path) -> Iterator[File]:
    for folder, inners, names in os.walk(top):
        inners[:] = [name for name in inners if name != "__pycache__" and not name.startswith(".grainflow-")]
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):  # a broken link, or a file that has just gone
                if stat.S_ISREG((status := path.stat()).st_mode):
                    yield describe(os.fsencode(path.relative_to(top)), status)


def _submitted(folder: RunFolder) -> set[File]:
    try:
        return msgspec.json.decode((folder.path / _SUBMITTED).read_bytes(), type=set[File])
    except FileNotFoundError:
        return set()


def written(folder: RunFolder) -> list[File]:
    files = set(_files(folder.work))
    return sorted(files - _submitted(folder), key=lambda file: file.name)


def unpack(folder: RunFolder) -> list[str]:
    """Replace the last snapshot's files by the new one's. What the script wrote stays; this names any that clash.

    Each file is recorded before it is moved in, so after a kill none is taken for the script's own.
    """
    import tarfile

    shutil.rmtree(staged := folder.path / "staged", ignore_errors=True)
    past_s = time.time() - 2  # so that a write shows, however coarse the clock of the file system is
    with tarfile.open(folder.snapshot) as archive:
        for member in archive:
            if (content := archive.extractfile(member)) is not None:
                path = Path(archives.inside(str(staged), member.name))
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if member.mode & stat.S_IXUSR else 0o644)
                os.utime(path, (past_s, past_s))
    folder.snapshot.unlink()
    for old in _submitted(folder) & set(_files(folder.work)):
        (path := folder.work / os.fsdecode(old.name)).unlink()
        with contextlib.suppress(OSError):
            os.removedirs(path.parent)
    write_whole(folder.path / _SUBMITTED, files := list(_files(staged)))
    clashes: list[str] = []
    for name in sorted(os.fsdecode(file.name) for file in files):
        if os.path.lexists(path := folder.work / name) or name.removesuffix(UNDO_LOG) in clashes:
            clashes.append(name)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            (staged / name).rename(path)
    shutil.rmtree(staged)
    return clashes
