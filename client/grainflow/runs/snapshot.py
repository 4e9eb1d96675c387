"""Packs a script's folder, less what git ignores, as a tar file."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from grainflow_protocol.errors import GrainflowError, LimitExceeded
from grainflow_protocol.wire import limits

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")


def pack(folder: Path, script: str, target: IO[bytes]) -> None:
    """The same files always give the same bytes. `script` is taken even if git ignores it."""
    sizes = {script: (folder / script).stat().st_size}
    for path in _files(folder, ()):
        sizes[path.relative_to(folder).as_posix()] = path.stat().st_size
        if len(sizes) > limits.SHIPPED_FILES:
            counts = Counter(name.split("/")[0] for name in sizes)
            raise _too_much(folder, f"more than {limits.SHIPPED_FILES:,} files", counts)
    if (total := sum(sizes.values())) > limits.RUN_SNAPSHOT_BYTES:
        tops: Counter[str] = Counter()
        for name, size in sizes.items():
            tops[name.split("/")[0]] += size
        raise _too_much(folder, f"{total:,} bytes, and the limit is {limits.RUN_SNAPSHOT_BYTES:,}", tops)
    with tarfile.open(fileobj=target, mode="w") as archive:
        for name in sorted(sizes):
            with open(folder / name, "rb") as file:
                member, status = tarfile.TarInfo(name), os.fstat(file.fileno())
                member.size, member.mode = status.st_size, 0o755 if status.st_mode & stat.S_IXUSR else 0o644
                archive.addfile(member, file)


def _too_much(folder: Path, amount: str, tops: Counter[str]) -> LimitExceeded:
    largest = ", ".join(name for name, _ in tops.most_common(3))
    return LimitExceeded(f"{folder} holds {amount}. Most is in {largest}: add what the run can spare to .gitignore")


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above or (above and _is_clutter(folder)):
        return
    clutter = {folder: False}

    def is_in_clutter(inner: Path) -> bool:
        if inner not in clutter:
            clutter[inner] = is_in_clutter(inner.parent) or _is_clutter(inner)
        return clutter[inner]

    for path in (folder / name for name in _not_ignored(folder)):
        if is_in_clutter(path.parent):
            continue
        if path.is_file():
            yield path
        elif path.is_dir():  # a link, a submodule or another repository
            yield from _files(path, (*above, real))


def _is_clutter(folder: Path) -> bool:
    if folder.name in (".git", "__pycache__") or folder.name.startswith(".grainflow-"):
        return True
    return any((folder / mark).exists() for mark in _ENVIRONMENT_MARKS)


def _not_ignored(folder: Path) -> list[str]:
    if shutil.which("git") is None:
        if ".gitignore" in (names := os.listdir(folder)) or ".git" in names:
            raise GrainflowError(f"git is needed to tell which files of {folder} to leave out: install it")
        return names
    ignored = _git(folder, "check-ignore", "-q", ".")
    if ignored.returncode == 0 or b"not a git repository" in ignored.stderr:
        # No repository has this folder. An empty one lets git apply the folder's own .gitignore files.
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--bare", "--template=")
            listed = _git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    else:
        listed = _git(folder, *_LIST)
    if listed.returncode:
        raise GrainflowError(f"git cannot list {folder}: {listed.stderr.decode(errors='replace').strip()}")
    return [os.fsdecode(name) for name in listed.stdout.split(b"\0") if name]


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A git hook sets these for its own repository.
    variables = {name: os.environ[name] for name in os.environ.keys() - {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}}
    command = ["git", *arguments]
    return subprocess.run(command, cwd=folder, env=variables | {"LC_ALL": "C"}, capture_output=True, check=False)
