"""`gf.File` and `gf.files`. A file travels as its path, and its content follows when a worker asks for it.

Checkpoints hold the names of `File` and `load`, so neither may move.
"""

from __future__ import annotations

import errno
import functools
import glob
import os
import weakref
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, NoReturn

from grainflow_protocol import current, payloads

StrPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Offer(payloads.Referenced):
    """Lets workers read a path of the client, for as long as this is kept."""

    digests: Any = None  # what the client has worked out about its content


offers: weakref.WeakValueDictionary[str, Offer] = weakref.WeakValueDictionary()  # by absolute path
ANY_PATH = ""  # the offer of a command, whose inputs are named only once it runs


def offer(path: str) -> Offer:
    return offers.get(path) or offers.setdefault(path, Offer())


@functools.total_ordering
class File(payloads.Referenced, os.PathLike[str]):
    """A file or folder of the client, for use anywhere in an item, an argument or a function.

    In a grain, `str()` and `os.fspath()` give a read-only local copy with the same name, until that grain ends.
    """

    def __init__(self, path: StrPath) -> None:
        self.source: str
        """The path as it was given, on a worker too."""
        self.origin: str
        """Its absolute path on the client."""
        self._is_clients = False  # this is a worker's view of the client's file
        self._copies: Any = None  # on a worker, by job: a broadcast value outlives a job, and the file may change
        if isinstance(path, File):
            self.__dict__ |= path.__dict__
            return
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            raise TypeError(f"a File is made from a path, not from {path!r}")
        self.source = os.fsdecode(path)
        # `..` after a link is not where it seems to be, so only the system may resolve it.
        path = os.path.expanduser(self.source) if not os.path.lexists(self.source) else self.source
        self.origin = os.path.realpath(path) if ".." in PurePath(path).parts else os.path.abspath(path)
        self._offer = offer(self.origin)

    @property
    def name(self) -> str:
        """The last part of its path."""
        if (name := os.path.basename(self.source)) not in ("", ".", ".."):
            return name  # far quicker than a `PurePath`
        return name if (name := PurePath(self.source).name) not in ("", "..") else PurePath(self.origin).name

    @property
    def stem(self) -> str:
        """Its name without the suffix."""
        return PurePath(self.name).stem

    @property
    def suffix(self) -> str:
        """The extension of its name, with the dot."""
        return PurePath(self.name).suffix

    def resolve(self, strict: bool = False) -> Path:
        """The absolute path at which it can be read. NumPy's `memmap` expects this of whatever is a path."""
        return Path(self).resolve(strict)

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        """Open it for reading. The options are those of the built-in `open`."""
        if not set(mode) <= set("rbt"):
            raise ValueError(f"a File is an input, so it cannot be opened with {mode!r}: write to gf.output(name)")
        return open(self, mode, **options)

    def read_bytes(self) -> bytes:
        """All of its content."""
        with self.open("rb") as file:
            return bytes(file.read())

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        """All of its content, decoded."""
        with self.open(encoding=encoding, errors=errors) as file:
            return str(file.read())

    def __truediv__(self, name: str | os.PathLike[str]) -> File | Path:
        """Something inside this folder."""
        return Path(self, name) if self._is_clients else File(os.path.join(self.source, name))

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            # `parent` and `with_suffix` would lead to files that only the client's machine has.
            is_paths = not name.startswith("_") and hasattr(Path, name)
            hint = f": Path(file).{name} is that of its copy, beside which no other file is sent" if is_paths else ""
            raise AttributeError(f"a gf.File has no attribute {name!r}{hint}")

    def __fspath__(self) -> str:
        if not self._is_clients:
            return self.origin
        return str(current.worker_files().path_of(self.origin, self.name, self._copies))

    def __str__(self) -> str:
        return self.source if not self._is_clients and not self.source.startswith("~") else self.__fspath__()

    def __repr__(self) -> str:
        return f"File({self.source!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.origin == other.origin

    def __lt__(self, other: File) -> bool:
        return self.origin < other.origin if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.origin)

    def __reduce__(self) -> tuple[Any, ...]:
        """For the standard `pickle`, as when a grain hands the file to a child process."""
        return File, (os.fspath(self),)

    def __copy__(self) -> File:
        return self

    def __deepcopy__(self, memo: Any) -> File:
        return self

    def __reduce_for_link__(self) -> Any:
        """How grainflow pickles it."""
        if current.is_worker() and not self._is_clients:
            raise TypeError(f"{self!r} is on this worker's disk. To send a file back, write it to gf.output(name)")
        return load, (self.source, self.origin)


def load(source: str, origin: str) -> File:
    """The client's file: on a worker, that worker's view of it."""
    file = File.__new__(File)
    file.source, file.origin, file._copies, file._is_clients = source, origin, None, current.is_worker()
    if file._is_clients:
        file._copies = weakref.WeakKeyDictionary()
    else:
        file._offer = offer(origin)
    return file


def files(pattern: StrPath) -> list[File]:
    """The files that match a pattern, sorted. `**` spans folders, and a folder's name stands for all that is in it.

    As in a shell, wildcards skip names that begin with a dot, and a `/` after the last gives folders instead. No match
    is a `FileNotFoundError`.
    """
    given = os.fsdecode(pattern)
    text = given if os.path.lexists(given) else os.path.expanduser(given)
    if os.path.isdir(text):
        text = os.path.join(glob.escape(text), "**", "*")
    elif os.path.lexists(text):
        text = glob.escape(text)
    wants_folders = text.endswith(("/", os.sep))
    matches = sorted(set(glob.glob(text, recursive=True)))
    if found := [File(path) for path in matches if wants_folders or os.path.isfile(path)]:
        return found
    hint = ": only folders do, which a / at its end would give" if any(map(os.path.isdir, matches)) else ""
    where = "" if os.path.isabs(text) else f" in {os.getcwd()}"
    raise FileNotFoundError(errno.ENOENT, f"no file matches {given!r}{where}{hint}")
