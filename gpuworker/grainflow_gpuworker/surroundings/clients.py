"""Gives the process the settings, variables and log levels of the running job's client."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from grainflow_gpuworker.surroundings import leftovers
from grainflow_gpuworker.surroundings.keeper import Keeper, Kept, Values, log
from grainflow_protocol import payloads
from grainflow_protocol.imports import after_import
from grainflow_protocol.script import settings
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import JobSpec

_OF_THE_PROCESS = *(each for each in settings.ALL if not each.is_per_thread), *leftovers.OF_THE_PROCESS
_OF_EACH_THREAD = *(each for each in settings.ALL if each.is_per_thread), *leftovers.OF_EACH_THREAD


class Client:
    """What a worker keeps of one client's surroundings."""

    def __init__(self) -> None:
        self.has_left = False
        self.kept: defaultdict[Keeper, Kept] = defaultdict(Kept)
        self.functions: set[str] = set()  # the digests of those that have been loaded
        self.variables: dict[str, bytes | None] = {}  # this and the rest are those of its latest job
        self.log_levels: dict[str, int] = {}
        self.packed = b""
        self.settings: Values = {}


class JobSettings:
    """The values that one job wants. They are known once it has begun to load."""

    def __init__(self, spec: JobSpec, client: Client, lanes: int) -> None:
        self.spec, self.client, self.lanes = spec, client, lanes
        self.of_script: Values | None = None
        self.of_main_thread: Values | None = None  # after `setup`, for the other threads to copy


class _Thread(threading.local):
    keeper: Keeper | None = None
    job: JobSettings | None = None


class Surroundings:
    def __init__(self) -> None:
        """Create it on the main thread, once the worker has made its own settings."""
        self._own_variables = dict(os.environb)
        self._clients: defaultdict[int, Client] = defaultdict(Client)
        libraries = {each.library for each in (*_OF_THE_PROCESS, *_OF_EACH_THREAD, *leftovers.OF_THE_MAIN_THREAD)}
        self._imported = libraries & sys.modules.keys()
        self._process = Keeper(_OF_THE_PROCESS, self._imported)
        self._job: JobSettings | None = None
        self._is_loading = False
        self._thread = _Thread()
        self._thread.keeper = self._main = Keeper((*_OF_EACH_THREAD, *leftovers.OF_THE_MAIN_THREAD), self._imported)
        for library in libraries - self._imported:
            after_import(library, functools.partial(self._note_import, library))

    def for_job(self, spec: JobSpec, lanes: int) -> JobSettings:
        return JobSettings(spec, self._clients[spec.environment.client], lanes)

    def forget(self, client: int | None) -> None:
        """Forget a client that has gone, or with `None` every client."""
        for each in list(self._clients) if client is None else [client]:
            self._clients.pop(each, Client()).has_left = True

    def enter(self, job: JobSettings) -> None:
        """Set what belongs to the whole process. Call it when no other job's code is running."""
        client, environment = job.client, job.spec.environment
        self._job = job
        self._process.switch(client.kept[self._process])
        if (variables := environment.variables) != client.variables:
            dropped = map(os.fsencode, client.variables.keys() - variables.keys())
            leftovers.set_variables({name: self._own_variables.get(name) for name in dropped})
            leftovers.set_variables({os.fsencode(name): value for name, value in variables.items()})
            client.variables = variables
        if (levels := environment.log_levels) != client.log_levels or logging.root.level != levels.get(""):
            for name, level in (dict.fromkeys(client.log_levels, logging.NOTSET) | levels).items():
                logging.getLogger(name).setLevel(level)
            client.log_levels = levels
        if job.of_script is not None:
            self._process.apply(job.of_script)

    def enter_thread(self) -> None:
        """Set what belongs to the calling thread, before it runs code of the job that has been entered."""
        thread, job = self._thread, self._job
        if job is thread.job or job is None:
            return
        keeper = thread.keeper = thread.keeper or Keeper(_OF_EACH_THREAD, self._imported)
        thread.job = job
        keeper.switch(job.client.kept[keeper])
        if (wanted := job.of_script if keeper is self._main else job.of_main_thread) is not None:
            keeper.apply(wanted)

    def is_left_behind(self) -> bool:
        """Whether the process, or the calling thread, still has the surroundings of a client that has gone."""
        job, on_thread = self._job, self._thread.job
        return bool((job and job.client.has_left) or (on_thread and on_thread.client.has_left))

    def reset(self) -> None:
        """Go back to the worker's own. Call it when no job's code is running."""
        self._job = self._thread.job = None
        self._process.switch(Kept())
        if self._thread.keeper is not None:
            self._thread.keeper.switch(Kept())

    def begin_loading(self, job: JobSettings) -> bool:
        """Load and apply the script's settings. Returns whether loading the job's code is likely to import."""
        client, spec = job.client, job.spec
        if len(client.functions) >= limits.REMEMBERED_FUNCTIONS:
            client.functions.clear()
        is_new = spec.function not in client.functions
        client.functions.add(spec.function)
        if spec.settings != client.packed:
            client.settings, client.packed = dict(_unpack(spec.settings)), spec.settings
        job.of_script = client.settings
        self._is_loading = True
        self._process.apply(job.of_script)
        self._main.apply(job.of_script)
        if job.lanes > 1:
            # A thread cannot set another's values, so a lane that imported a library later would leave the rest out.
            for each in _OF_EACH_THREAD:
                if each.name in job.of_script and each.module not in sys.modules:
                    with contextlib.suppress(ImportError), self.importing():
                        importlib.import_module(each.module)
        return is_new

    def end_loading(self) -> None:
        """Call it on the main thread, once the job that was entered has loaded and run its `setup`."""
        self._is_loading = False
        if (job := self._job) is not None:
            job.of_main_thread = self._main.changed() if job.lanes > 1 else job.of_script

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Run imports without the script's settings, but leave alone those that grains on other lanes are using."""
        with contextlib.ExitStack() as stack:
            if (keeper := self._thread.keeper) is not None and self._job is not None:
                stack.enter_context(keeper.importing())
                if self._is_loading or self._job.lanes == 1:
                    stack.enter_context(self._process.importing())
            yield

    def _note_import(self, library: str, _: object) -> None:
        if library in self._imported:  # it has been reloaded
            return
        self._imported.add(library)
        self._process.note_import(library)
        if self._thread.keeper is not None:
            self._thread.keeper.note_import(library)


def _unpack(packed: bytes) -> Iterator[tuple[str, object]]:
    for name, parts in msgspec.msgpack.decode(packed, type=dict[str, list[bytes]]).items() if packed else ():
        try:
            yield name, payloads.load(parts)
        except Exception as error:
            log.warning("grainflow: what the script set with %s cannot be loaded on this worker: %r", name, error)
