"""Gives the running job its own client's modules, files, settings and broadcast values, and hides those of others."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from zmq import ZMQError

from grainflow_gpuworker.host.cache import Cache, FolderLock
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_gpuworker.run.interruptions import HostTrouble, interrupt
from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_gpuworker.run.modules import Finder, Namespace
from grainflow_gpuworker.run.shared import SharedValues
from grainflow_gpuworker.surroundings.clients import JobSettings, Surroundings
from grainflow_gpuworker.surroundings.script import JobScript, Scripts
from grainflow_gpuworker.surroundings.uploads import Uploads, WorkingFolder
from grainflow_protocol import archives, broadcast, payloads
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.program import Program
from grainflow_protocol.wire.messages import MODULE_KEY


class Workspace:
    """What one client's jobs share for as long as its code stays the same."""

    def __init__(self, namespace: Namespace, shared: SharedValues) -> None:
        self.namespace = namespace
        self.shared = shared


class _Place:
    """What one job finds around it."""

    def __init__(self, workspace: Workspace, settings: JobSettings, script: JobScript, folder: str | bytes) -> None:
        self.workspace, self.settings, self.script = workspace, settings, script
        self.folder = folder  # its current one, which its code may change
        self.uploads: WorkingFolder | None = None


class _Acting(threading.local):
    job: LoadedJob | None = None


class Workspaces:
    def __init__(self, fetcher: Fetcher, cache: Cache, device_bytes: int, surroundings: Surroundings) -> None:
        self.job: LoadedJob | None = None
        self._fetcher = fetcher
        self._cache = cache
        self._surroundings = surroundings
        self._scripts = Scripts(self._current_script)
        self._uploads = Uploads(cache)
        self._shared_bytes = min(cache.limit_bytes, device_bytes // 4)
        self._latest: dict[int, Workspace] = {}  # by client
        self._places: dict[LoadedJob, _Place] = {}
        self._all: weakref.WeakSet[Workspace] = weakref.WeakSet()
        self._installed: Workspace | None = None
        self._acting = _Acting()
        self._home = "/"
        with contextlib.suppress(OSError):
            self._home = os.getcwd()
        sys.meta_path.insert(0, Finder(self._namespace_with))
        broadcast.finder = self._shared_value
        payloads.is_set_aside = self._is_set_aside

    def _place_of(self, job: LoadedJob) -> _Place:
        if job not in self._places:
            environment = job.spec.environment
            workspace = self._latest.get(environment.client)
            if workspace is None or not workspace.namespace.admits(environment):
                shared = SharedValues(self._cache, self._shared_bytes)
                workspace = Workspace(Namespace(self._surroundings.importing), shared)
                self._latest[environment.client] = workspace
                self._all.add(workspace)
            workspace.namespace.versions |= environment.versions
            settings = self._surroundings.for_job(job.spec, job.lanes)
            script = self._scripts.for_job(environment.client)
            self._places[job] = _Place(workspace, settings, script, environment.folder or self._home)
        return self._places[job]

    def free(self, job: LoadedJob) -> str:
        """Call once a closed job's last grain has ended. Returns a warning about any files that nobody knows of."""
        if (place := self._places.pop(job, None)) is None or place.uploads is None:
            return ""
        if not place.uploads.is_unchanged():
            return place.uploads.clear()
        if not place.settings.client.has_left:
            self._uploads.give_back(job.spec.environment, place.uploads)
        return ""

    def enter(self, job: LoadedJob) -> None:
        """Install the job's modules and settings, and go to its folder. Call it when no other job's code is running."""
        if job is self.job:
            return
        self._note_folder()
        self.job, place = job, self._place_of(job)
        if place.workspace is not self._installed:
            self._install(None)  # first, so that its folders are not in the `sys.path` that is saved for its client
        self._surroundings.enter(place.settings)
        self._install(place.workspace)
        self._scripts.install(place.script)
        try:
            os.chdir(place.folder)
        except OSError:
            with contextlib.suppress(OSError):
                os.chdir(self._home)

    def load_program(self, job: LoadedJob, load: Callable[[], Program]) -> Program:
        """Give the job its uploads and its script's settings, and call `load`."""
        place = self._place_of(job)
        if job.spec.environment.uploads and place.uploads is None:
            place.uploads = self._uploads.take(job.spec.environment, functools.partial(self._fetch_uploads, job))
            os.chdir(place.uploads.path)
        if not self._surroundings.begin_loading(place.settings):
            return place.script.load_program(load)
        with self._surroundings.importing():
            return place.script.load_program(load)

    def run_setup(self, job: LoadedJob, setup: Callable[[Any], Any], device: Any) -> Any:
        return self._place_of(job).script.run_setup(setup, device)

    def workspace_of(self, job: LoadedJob) -> Workspace:
        return self._place_of(job).workspace

    def module_digest(self, job: LoadedJob, name: str) -> str:
        """Of the job's version of one of its client's modules, which this does not fetch. Empty if it has none."""
        if (known := self.workspace_of(job).namespace.versions.get(name)) or not job.spec.environment.has_module(name):
            return known or ""
        with contextlib.suppress(GrainflowError, OSError, ZMQError):  # importing it will meet the same error
            return self._fetcher.fetch(job.handle, MODULE_KEY + name)[0].digest
        return ""

    def look_for_outputs(self, job: LoadedJob) -> None:
        """Call it when none of the job's code is running, before its results are sent."""
        if (place := self._places.get(job)) is not None and place.uploads is not None:
            place.uploads.look_for_outputs()

    def _install(self, workspace: Workspace | None) -> None:
        if workspace is not self._installed:
            if self._installed is not None:
                self._installed.namespace.uninstall()
            if workspace is not None:
                workspace.namespace.install()
            self._installed = workspace

    def can_load_for(self, job: LoadedJob) -> bool:
        """Whether this job's objects can be unpickled while another's code runs."""
        workspace = self._place_of(job).workspace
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
        for keeper in self._surroundings, self._scripts, self._uploads:
            keeper.forget(client)

    def leave(self) -> None:
        """Uninstall the current workspace. Call it when idle, so that forgotten workspaces can be collected."""
        self._leave_job()
        self._scripts.install(None)
        self._fetcher.hang_up()

    def reset(self) -> None:
        """Undo what a client that has gone did to the process and to the calling thread. Call it when idle."""
        self._leave_job()
        self._surroundings.reset()

    def _leave_job(self) -> None:
        self._note_folder()
        self.job = None
        self._install(None)

    def _note_folder(self) -> None:
        if self.job is not None and (place := self._places.get(self.job)) is not None:
            with contextlib.suppress(OSError):
                place.folder = os.getcwd()

    def make_room(self) -> None:
        for workspace in list(self._all):
            workspace.shared.release()

    def _current_place(self) -> tuple[LoadedJob, _Place] | None:
        """The job that the calling thread is working for, unless it has ended."""
        job = self._acting.job or self.job
        return None if job is None or (place := self._places.get(job)) is None else (job, place)

    def _current_script(self) -> JobScript | None:
        return None if (current := self._current_place()) is None else current[1].script

    def _files(self, job: LoadedJob, digest: str) -> FolderLock:
        return self._cache.get(
            digest, lambda folder: archives.extract(self._fetcher.fetch(job.handle, digest)[1], folder)
        )

    def _fetch_uploads(self, job: LoadedJob, folder: str) -> None:
        if job.spec.environment.lists_uploads:
            from grainflow_gpuworker.files.downloads import Downloads

            Downloads(self._cache, self._fetcher, job.handle).copy_uploads(folder)
            return
        for name, digest in job.spec.environment.uploads.items():  # the client or the broker is of 0.1.0
            with contextlib.closing(self._files(job, digest)) as source:
                shutil.copytree(source.path, os.path.dirname(archives.inside(folder, name)), dirs_exist_ok=True)

    def _namespace_with(self, name: str, may_fetch: bool) -> Namespace | None:
        if (current := self._current_place()) is None:
            return None
        job, namespace = current[0], current[1].workspace.namespace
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
        if (current := self._current_place()) is None:
            raise GrainflowError("a broadcast value was asked for after its job had ended")
        job, place = current
        try:
            return place.workspace.shared.get(digest, functools.partial(self._payload, job.handle, digest))
        except (OSError, ZMQError, ConnectError) as error:
            interrupt(HostTrouble("It was raised while this host fetched a broadcast value."), error)
            raise

    def _payload(self, handle: int, digest: str) -> Any:
        return self._fetcher.fetch(handle, digest)[1]

    def _is_set_aside(self, code: Any) -> bool:
        return any(workspace.namespace.holds(code) for workspace in list(self._all))
