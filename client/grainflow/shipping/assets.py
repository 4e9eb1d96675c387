"""What a client can give its workers on request, and each job's own view of it."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from grainflow.shipping import files
from grainflow.shipping.assignments import Watch
from grainflow.shipping.files import Archive
from grainflow.shipping.modules import Catalogue
from grainflow.shipping.variables import Variables
from grainflow.shipping.versions import KeptVersions
from grainflow_protocol import broadcast
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import MODULE_KEY, Asset, JobEnvironment, Want, plain_text


class AssetStore:
    def __init__(self, client: int, variables: Variables, *, is_local: bool) -> None:
        """`is_local`: the workers share this machine's files."""
        self._client = client
        self._variables = variables
        self._is_local = is_local
        self._lock = threading.Lock()
        self._catalogue = Catalogue()
        self._modules: defaultdict[str, files.Reader] = defaultdict(files.Reader)  # those that workers have asked for
        self._watches: defaultdict[str, Watch] = defaultdict(Watch)
        self._uploads: dict[str, tuple[str, files.Reader]] = {}  # by relative name, with the path

    def upload(self, path: str | os.PathLike[str], name: str | os.PathLike[str] | None) -> str:
        path = os.path.abspath(os.path.expanduser(path))
        relative = _relative_name(path) if name is None else PurePath(os.path.normpath(name))
        if relative.is_absolute() or not relative.parts or ".." in relative.parts:
            raise ValueError(f"an upload needs a relative name such as 'data', not {str(relative)!r}: pass name=")
        reader = files.Reader()
        _read_upload(relative.name, path, reader)
        with self._lock:
            for other, (other_path, _) in list(self._uploads.items()):
                if PurePath(other).is_relative_to(relative):
                    del self._uploads[other]
                elif relative.is_relative_to(other):
                    if PurePath(other_path, relative.relative_to(other)) == PurePath(path):
                        return relative.as_posix()  # it is already there
                    raise ValueError(f"{str(relative)!r} would be inside the upload {other!r}: pass another name=")
            self._uploads[relative.as_posix()] = path, reader
        return relative.as_posix()

    def module(self, name: str, kept: KeptVersions | None) -> Archive | None:
        with self._lock:
            return self._module(name, kept)

    def _module(self, name: str, kept: KeptVersions | None) -> Archive | None:
        if (found := self._catalogue.files_of(name)) is None:
            self._modules.pop(name, None)
        archive = found and self._modules[name].read(*found)
        if kept is not None:
            archive = kept.choose(name, archive)
        if archive is not None:
            self._watches[name].check(archive)
        return archive

    def changed_constants(self) -> dict[tuple[str, str], Any]:
        """By module and name, the values that the script has set on its modules, which workers do not see."""
        with self._lock:
            return {key: value for watch in self._watches.values() for key, value in watch.changed_constants().items()}

    def own_files(self, name: str) -> Archive | None:
        """The client's copy of a module of the user's that does not travel, since it has compiled parts."""
        with self._lock:
            found = self._catalogue.files_of(name, with_compiled=True)
        return found and files.Reader().read(*found)

    def uploads(self) -> dict[str, Archive]:
        """As they are now, whether or not they have to travel."""
        with self._lock:
            return {name: _read_upload(PurePath(name).name, *source) for name, source in self._uploads.items()}

    def for_job(self, kept: KeptVersions | None = None) -> JobAssets:
        """As things are now. Only modules that workers have used are looked at, so most jobs pay next to nothing."""
        with self._lock:
            modules: dict[str, Archive] = {}
            for name in list(self._modules) if kept is None else {*self._modules, *kept.names()}:
                with contextlib.suppress(OSError, GrainflowError):  # a worker that wants it will be told why not
                    if (archive := self._module(name, kept)) is not None:
                        modules[name] = archive
            folder, uploads = b"", self._uploads
            if self._is_local:
                with contextlib.suppress(OSError):
                    folder = os.getcwdb()
                if all(os.path.abspath(name) == path and os.path.exists(path) for name, (path, _) in uploads.items()):
                    uploads = {}  # the files are already where grains will look
            uploaded = {name: _read_upload(PurePath(name).name, *source) for name, source in uploads.items()}
            environment = JobEnvironment(
                self._client,
                self._catalogue.text(),
                {name: archive.digest for name, archive in modules.items()},
                {name: archive.digest for name, archive in uploaded.items()},
                folder,
                _log_levels(),
                self._variables.current(),
            )
        return JobAssets(self, environment, modules, uploaded, kept)


def _log_levels() -> dict[str, int]:
    named = list(logging.root.manager.loggerDict.items())
    return {
        name: level
        for name, each in [("", logging.root), *named]
        if (level := getattr(each, "level", 0)) > 0 or not name
    }


def _relative_name(path: str) -> PurePath:
    here = PurePath(os.getcwd())
    is_below = PurePath(path).is_relative_to(here) and PurePath(path) != here
    return PurePath(path).relative_to(here) if is_below else PurePath(os.path.basename(path))


def _read_upload(name: str, path: str, reader: files.Reader) -> Archive:
    try:
        return reader.read(files.walk(name, path, {".git", "__pycache__"}.__contains__), [])
    except FileNotFoundError:
        if reader.last is None:
            raise
        return reader.last  # it was a temporary file


class JobAssets:
    """One job's versions. They never change, so a worker that joins late gets the same as the others."""

    def __init__(
        self,
        store: AssetStore,
        environment: JobEnvironment,
        modules: dict[str, Archive],
        uploads: dict[str, Archive],
        kept: KeptVersions | None,
    ) -> None:
        self.environment = environment
        self.store = store
        self.on_import: Callable[[str], None] | None = None  # told of each module that a worker asks for by name
        self._modules = modules
        self._uploads = uploads
        self._kept = kept

    def uploads(self) -> dict[str, Archive]:
        """By relative name, also where grains read the client's own files."""
        return self._uploads or self.store.uploads()

    def module(self, name: str) -> Archive | None:
        """The job's version of a top-level module, which is fixed from now on. `None` if workers use their own."""
        is_new = name not in self._modules and self.environment.has_module(name)
        if is_new and (archive := self.store.module(name, self._kept)) is not None:
            self._modules.setdefault(name, archive)
        return self._modules.get(name)

    def announce_modules(self) -> None:
        """Name in the environment every version that has been fixed so far. Call it before the job is opened."""
        digests = {name: archive.digest for name, archive in self._modules.items()}
        self.environment = replace(self.environment, versions=digests)

    def answer(self, want: Want) -> tuple[Asset, Payload]:
        key = want.key
        if key.startswith(MODULE_KEY):
            name = key.removeprefix(MODULE_KEY)
            try:
                archive = self.module(name)
            except (OSError, GrainflowError) as error:
                return Asset(want.job, key, refusal=plain_text(str(error), 2000)), NO_PAYLOAD
            if archive is not None and self.on_import is not None:
                self.on_import(name)
            return Asset(want.job, key, archive.digest if archive else ""), NO_PAYLOAD
        for archive in (*self._modules.values(), *self._uploads.values()):
            if archive.digest == key:
                return Asset(want.job, key), archive.payload
        if (handle := broadcast.made.get(key)) is not None:
            return Asset(want.job, key), handle.payload
        return Asset(want.job, key, refusal=broadcast.GONE), NO_PAYLOAD
