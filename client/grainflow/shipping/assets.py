"""What a client can give its workers on request, and each job's own view of it."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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
from grainflow_protocol.wire.messages import MODULE_KEY, UPLOADS_KEY, Asset, JobEnvironment, Want, plain_text

if TYPE_CHECKING:
    from grainflow.shipping.uploads import Snapshot, Uploads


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
        self._uploads: Uploads | None = None
        self.checkpoints: set[str] = set()  # the paths that this client's jobs write, which uploads leave out

    def upload(self, path: str | os.PathLike[str], name: str | os.PathLike[str] | None) -> str:
        from grainflow.shipping.uploads import Uploads

        with self._lock:
            uploads = self._uploads = self._uploads or Uploads(self.checkpoints)
        return uploads.add(path, name, is_local=self._is_local)

    def close(self) -> None:
        if self._uploads is not None:
            self._uploads.close()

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

    def uploads(self) -> Snapshot | None:
        """As they are now, whether or not they have to travel."""
        return None if self._uploads is None else self._uploads.snapshot()

    def for_job(self, kept: KeptVersions | None = None) -> JobAssets:
        """As things are now. Only modules that workers have used are looked at, so most jobs pay next to nothing."""
        folder = b""
        if self._is_local:
            with contextlib.suppress(OSError):
                folder = os.getcwdb()
        is_in_place = self._uploads is None or (self._is_local and self._uploads.are_in_place())
        uploaded = None if is_in_place else self.uploads()
        with self._lock:
            modules: dict[str, Archive] = {}
            for name in list(self._modules) if kept is None else {*self._modules, *kept.names()}:
                with contextlib.suppress(OSError, GrainflowError):  # a worker that wants it will be told why not
                    if (archive := self._module(name, kept)) is not None:
                        modules[name] = archive
            environment = JobEnvironment(
                self._client,
                self._catalogue.text(),
                {name: archive.digest for name, archive in modules.items()},
                {} if uploaded is None else {"all": uploaded.digest},
                folder,
                _log_levels(),
                self._variables.current(),
                lists_uploads=uploaded is not None,
            )
        return JobAssets(self, environment, modules, uploaded, kept)


def _log_levels() -> dict[str, int]:
    named = list(logging.root.manager.loggerDict.items())
    return {
        name: level
        for name, each in [("", logging.root), *named]
        if (level := getattr(each, "level", 0)) > 0 or not name
    }


class JobAssets:
    """One job's versions. They never change, so a worker that joins late gets the same as the others."""

    def __init__(
        self,
        store: AssetStore,
        environment: JobEnvironment,
        modules: dict[str, Archive],
        uploads: Snapshot | None,
        kept: KeptVersions | None,
    ) -> None:
        self.environment = environment
        self.store = store
        self.on_import: Callable[[str], None] | None = None  # told of each module that a worker asks for by name
        self._modules = modules
        self.sent_uploads = uploads  # `None` if there are none, or if grains read the client's own files
        self._kept = kept

    def uploads(self) -> Snapshot | None:
        """Whether or not they are sent."""
        return self.sent_uploads or self.store.uploads()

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
        if self.sent_uploads is not None and key == UPLOADS_KEY:
            return Asset(want.job, key), [self.sent_uploads.listing]
        if self.sent_uploads is not None and key == self.sent_uploads.digest:
            try:
                return Asset(want.job, key), self.sent_uploads.archive()
            except (OSError, GrainflowError) as error:
                return Asset(want.job, key, refusal=plain_text(str(error), 2000)), NO_PAYLOAD
        for archive in self._modules.values():
            if archive.digest == key:
                return Asset(want.job, key), archive.payload
        if (handle := broadcast.made.get(key)) is not None:
            return Asset(want.job, key), handle.payload
        return Asset(want.job, key, refusal=broadcast.GONE), NO_PAYLOAD
