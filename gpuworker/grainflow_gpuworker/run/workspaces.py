"""Gives the running job its own client's modules, files and broadcast values, and hides those of other clients."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from zmq import ZMQError

from grainflow_gpuworker.host.cache import Cache, FolderLock
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_gpuworker.run.interruptions import HostTrouble, interrupt
from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_gpuworker.run.modules import Finder, Namespace
from grainflow_gpuworker.run.shared import SharedValues
from grainflow_protocol import archives, broadcast, payloads
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.wire.messages import MODULE_KEY


class Workspace:
    """What one client's jobs share for as long as its code stays the same."""

    def __init__(self, shared: SharedValues) -> None:
        self.namespace = Namespace()
        self.shared = shared


class _Acting(threading.local):
    job: LoadedJob | None = None


class Workspaces:
    def __init__(self, fetcher: Fetcher, cache: Cache, device_bytes: int) -> None:
        self.job: LoadedJob | None = None
        self._fetcher = fetcher
        self._cache = cache
        self._shared_bytes = min(cache.limit_bytes, device_bytes // 4)
        self._latest: dict[int, Workspace] = {}  # by client
        self._by_job: dict[LoadedJob, Workspace] = {}
        self._upload_folders: dict[LoadedJob, FolderLock] = {}
        self._all: weakref.WeakSet[Workspace] = weakref.WeakSet()
        self._installed: Workspace | None = None
        self._acting = _Acting()
        self._home = "/"
        with contextlib.suppress(OSError):
            self._home = os.getcwd()
        sys.meta_path.insert(0, Finder(self._namespace_with))
        broadcast.finder = self._shared_value
        payloads.is_set_aside = self._is_set_aside

    def of(self, job: LoadedJob) -> Workspace:
        if job not in self._by_job:
            environment = job.spec.environment
            workspace = self._latest.get(environment.client)
            if workspace is None or not workspace.namespace.admits(environment):
                workspace = self._latest[environment.client] = Workspace(SharedValues(self._cache, self._shared_bytes))
                self._all.add(workspace)
            workspace.namespace.versions |= environment.versions
            self._by_job[job] = workspace
        return self._by_job[job]

    def free(self, job: LoadedJob) -> None:
        """Call once a closed job's last grain has ended."""
        self._by_job.pop(job, None)
        self._upload_folders.pop(job, None)

    def enter(self, job: LoadedJob) -> None:
        """Install the job's modules and go to its folder. Call it when no other job's code is running."""
        if job is not self.job:
            self.job = job
            self._install(self.of(job))
            uploads = self._upload_folders.get(job)
            with contextlib.suppress(OSError):
                os.chdir(uploads.path if uploads else job.spec.environment.folder or self._home)

    def _install(self, workspace: Workspace | None) -> None:
        if workspace is not self._installed:
            if self._installed is not None:
                self._installed.namespace.uninstall()
            if workspace is not None:
                workspace.namespace.install()
            self._installed = workspace

    def can_load_for(self, job: LoadedJob) -> bool:
        """Whether this job's objects can be unpickled while another's code runs."""
        workspace = self.of(job)
        return workspace is self._installed or not workspace.namespace.versions

    @contextlib.contextmanager
    def acting_for(self, job: LoadedJob) -> Iterator[None]:
        self._acting.job = job
        try:
            yield
        finally:
            self._acting.job = None

    def forget(self, client: int | None = None) -> None:
        """Forget the workspace of a client that has gone, or with `None` of every client."""
        for each in list(self._latest) if client is None else [client]:
            self._latest.pop(each, None)

    def leave(self) -> None:
        """Uninstall the current workspace. Call it when idle, so that forgotten workspaces can be collected."""
        self.job = None
        self._install(None)
        self._fetcher.hang_up()

    def make_room(self) -> None:
        for workspace in list(self._all):
            workspace.shared.release()

    def copy_uploads(self, job: LoadedJob) -> None:
        """Make a working folder of the job's uploads, and go there. Writes to these copies reach no other client."""
        if not (uploads := job.spec.environment.uploads) or job in self._upload_folders:
            return

        def copy(folder: str) -> None:
            for name, digest in uploads.items():
                with contextlib.closing(self._files(job, digest)) as source:
                    shutil.copytree(source.path, os.path.dirname(archives.inside(folder, name)), dirs_exist_ok=True)

        key = repr((job.spec.environment.client, uploads)).encode()
        folder = self._upload_folders[job] = self._cache.get(broadcast.digest_of([key]), copy)
        os.chdir(folder.path)

    def _files(self, job: LoadedJob, digest: str) -> FolderLock:
        return self._cache.get(
            digest, lambda folder: archives.extract(self._fetcher.fetch(job.handle, digest)[1], folder)
        )

    def _namespace_with(self, name: str, may_fetch: bool) -> Namespace | None:
        job = self._acting.job or self.job
        if job is None or (workspace := self._by_job.get(job)) is None:
            return None
        namespace = workspace.namespace
        if name not in namespace.folders:
            if not may_fetch or not job.spec.environment.has_module(name):
                return None
            try:
                digest = namespace.versions.get(name) or self._fetcher.fetch(job.handle, MODULE_KEY + name)[0].digest
                if not digest:
                    return None
                namespace.add(name, self._files(job, digest))
            except (GrainflowError, OSError, ZMQError) as error:
                if isinstance(error, OSError | ZMQError | ConnectError):
                    interrupt(HostTrouble(f"It was raised while this host fetched the module {name}."), error)
                raise ImportError(f"{name} could not be brought from the client: {error}", name=name) from None
            namespace.versions[name] = digest
        return namespace

    def _shared_value(self, digest: str) -> broadcast.Broadcast[Any]:
        if (job := self._acting.job or self.job) is None or (workspace := self._by_job.get(job)) is None:
            raise GrainflowError("a broadcast value was asked for after its job had ended")
        try:
            return workspace.shared.get(digest, functools.partial(self._payload, job.handle, digest))
        except (OSError, ZMQError, ConnectError) as error:
            interrupt(HostTrouble("It was raised while this host fetched a broadcast value."), error)
            raise

    def _payload(self, handle: int, digest: str) -> Any:
        return self._fetcher.fetch(handle, digest)[1]

    def _is_set_aside(self, code: Any) -> bool:
        return any(workspace.namespace.holds(code) for workspace in list(self._all))
