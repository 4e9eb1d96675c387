"""The fresh folder in which a command runs: inputs are copied in, and outputs moved out."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from grainflow_protocol import current
from grainflow_protocol.files import transfers
from grainflow_protocol.files.inputs import File
from grainflow_protocol.files.outputs import output

_FICLONE = 0x40049409


def _new_folder() -> str:
    if current.is_worker():
        return str(current.worker_files().new_folder())
    return os.path.realpath(tempfile.mkdtemp(prefix="grainflow-command-"))


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        try:
            os.rmdir(folder)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each name is empty or begins with a slash, so that it can be added to a path."""
    return (("/" * bool(name) + os.fsdecode(name), status) for name, status in transfers.walk(os.fsencode(top)))


def _copy(source: str, target: str, status: os.stat_result) -> None:
    """Make a copy that can be written to. Where the file system can, the two share their blocks until then."""
    import fcntl

    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    with open(source, "rb", 0) as original, open(target, "xb", 0) as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfile(source, target)
    os.chmod(target, status.st_mode & 0o777 | stat.S_IWUSR)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


class CommonInputs:
    """One worker's copies of the inputs that all of a job's commands have. Each lasts until a command changes it."""

    def __init__(self) -> None:
        self._folder = ""
        self._sources: dict[str, Any] = {}
        self._copies: dict[str, str] = {}

    def path_of(self, file: File) -> str:
        if file.origin not in self._sources:
            self._sources[file.origin] = current.worker_files().local_copy(file.origin, file.name)[0]
        return str(self._sources[file.origin].path)

    def link(self, source: str, target: str, status: os.stat_result) -> None:
        if not self._folder or not os.path.isdir(self._folder):
            self._folder = _new_folder()
            weakref.finalize(self, _remove, self._folder, os.getpid())
        copy = self._copies.setdefault(source, os.path.join(self._folder, str(len(self._copies))))
        wanted = status.st_size, status.st_mtime_ns, status.st_mode & 0o777 | stat.S_IWUSR, 1
        now = os.stat(copy) if os.path.exists(copy) else None
        if now is None or (now.st_size, now.st_mtime_ns, now.st_mode & 0o777, now.st_nlink) != wanted:
            _copy(source, copy, status)
        try:
            os.link(copy, target)
        except OSError:  # the file system has no hard links
            _copy(copy, target, status)


class Folder:
    def __init__(self) -> None:
        self.path = _new_folder()
        self._inputs: dict[str, int] = {}  # each one's time of change, by path

    def close(self) -> None:
        _remove(self.path, os.getpid())

    def add_input(self, name: str, file: File, common: CommonInputs | None) -> None:
        """The command gets a copy, since it could write through a link to the client's file or to the cache."""
        source = os.fspath(file) if common is None else common.path_of(file)
        top = os.path.normpath(os.path.join(self.path, name))
        try:
            entries = list(_walk(source))
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} (an input of the command)", file.source) from None
        os.makedirs(os.path.dirname(top), exist_ok=True)
        for inner, status in entries:
            if stat.S_ISDIR(status.st_mode):
                os.makedirs(top + inner, exist_ok=True)
            elif top + inner not in self._inputs:
                (_copy if common is None else common.link)(source + inner, top + inner, status)
                self._inputs[top + inner] = os.stat(top + inner).st_mtime_ns

    def make_room_for(self, name: str) -> None:
        os.makedirs(os.path.dirname(os.path.join(self.path, name)), exist_ok=True)

    def has(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.path, name))

    def written_files(self) -> list[str]:
        paths = [os.path.join(folder, name) for folder, _, names in os.walk(self.path) for name in names]
        written = [path for path in paths if os.lstat(path).st_mtime_ns != self._inputs.get(path)]
        return [path[len(self.path) + 1 :] for path in written if "__pycache__" not in path]

    def move_out(self, names: Iterable[str]) -> None:
        files: dict[str, tuple[str, os.stat_result]] = {}  # by target
        for name in names:
            source, target = os.path.normpath(os.path.join(self.path, name)), os.fspath(output(name))
            for inner, status in _walk(source):
                if stat.S_ISDIR(status.st_mode):
                    os.makedirs(target + inner, exist_ok=True)
                else:
                    files[target + inner] = source + inner, status
        # Links are copied first, while what they lead to is still there.
        for target, (source, status) in list(files.items()):
            if status.st_nlink > 1 or os.path.realpath(source) != source:
                _copy(source, target, files.pop(target)[1])
        for target, (source, status) in files.items():
            try:
                os.replace(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                _copy(source, target, status)
