"""The values of `gf.keep` functions, which outlast jobs and clients.

A value holds the classes that it was built from, so it serves only a job whose own classes are those very objects. For
that, a later run of a script takes over the modules that the value depends on, if they are unchanged.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.memory import host
from grainflow_gpuworker.run import forks
from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_gpuworker.run.workspaces import Workspace, Workspaces
from grainflow_gpuworker.surroundings import leftovers
from grainflow_protocol import current
from grainflow_protocol.script import settings
from grainflow_protocol.script.keeping import Request, surroundings_of
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import KeptValue, plain_text

_CHECK_MEMORY_S = 1.0


class _Grain(NamedTuple):
    handle: int
    number: int | None  # None: the job's `setup`


class _Entry:
    def __init__(self, request: Request, value: Any, load_s: float, job: LoadedJob, workspace: Workspace) -> None:
        self.request, self.value, self.load_s, self.workspace = request, value, load_s, workspace
        namespace = workspace.namespace
        self.modules = namespace.reached_from(namespace.folders if request.imports_by_name else request.modules)
        self._reads_arguments = request.reads_arguments or namespace.mentions(self.modules, settings.READ_ARGUMENTS)
        self._surroundings = surroundings_of(job.spec, with_arguments=self._reads_arguments)
        self.jobs: set[int] = set()  # the open jobs that have used it
        self.setups: set[int] = set()  # those of them whose `setup` has, and so hold on to it
        self.clients: set[int] = set()  # that have used it, and are still there
        self.grain: _Grain | None = None  # the latest to use it
        self.functions: dict[str, None] = {}
        self.used_s = 0.0

    def suits(self, job: LoadedJob) -> bool:
        return self._surroundings == surroundings_of(job.spec, with_arguments=self._reads_arguments)

    def is_part_of(self, workspace: Workspace) -> bool:
        return all(workspace.namespace.folders.get(name) is folder for name, folder in self.modules.items())


class KeptValues:
    """Any thread may call `get`. A value is in use from then until that job ends."""

    def __init__(self, workspaces: Workspaces, backend: Backend) -> None:
        self.has_changed = False
        self._workspaces, self._backend = workspaces, backend
        self._entries: list[_Entry] = []  # replaced and never changed, so that any thread can read it
        self._changing = threading.Lock()
        self._in_use: dict[int, dict[Hashable, weakref.ref[_Entry]]] = {}  # by job, and by the key of the request
        self._loading: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()  # a lock for each
        self._check_memory_at_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def prepare_for(self, job: LoadedJob) -> None:
        """Give a job the modules of the values that it may use. Call before any of its code is loaded."""
        if job.spec.gang is not None and self._backend.kind != "cpu":  # a rank has no second try if memory runs out
            self.drop_idle(but_for=job)
        workspace = self._workspaces.workspace_of(job)
        ours = workspace.namespace
        for entry in reversed(self._entries):
            theirs = entry.workspace.namespace
            missing = {name for name, folder in entry.modules.items() if ours.folders.get(name) is not folder}
            if not missing or not missing.isdisjoint(ours.folders) or not entry.suits(job):
                continue
            if all(self._workspaces.module_digest(job, name) == theirs.versions[name] for name in missing):
                ours.adopt(theirs, missing)

    def get(self, request: Request, load: Callable[[], Any], label: Callable[[Iterable[bytes | None]], str]) -> Any:
        """What `load` has returned, now or earlier. `None` if the caller must keep that by itself."""
        if (job := self._workspaces.job) is None or job.is_closed:
            return None
        in_use = self._in_use.setdefault(job.handle, {})
        if (known := in_use.get(key := request.key)) is None or (entry := known()) is None:
            if forks.is_child:
                return None if (entry := self._find(request, job)) is None else entry.value
            request = request._replace(label=label(job.spec.environment.variables.values()))
            runner = current.runner()
            timing = contextlib.nullcontext() if runner is None else runner.timing_as_setup()
            with timing, self._loading.setdefault(key, threading.RLock()):
                entry = self._find(request, job) or self._load(request, load, job)
                entry.jobs.add(job.handle)
            entry.clients.add(job.spec.environment.client)
            entry.functions = dict.fromkeys([job.spec.function, *entry.functions][: limits.KEPT_LISTED])
            entry.request, entry.workspace = request, self._workspaces.workspace_of(job)
            in_use[key], self.has_changed = weakref.ref(entry), True
        entry.grain, entry.used_s = _running_grain(job), time.monotonic()
        if job.program is None:
            entry.setups.add(job.handle)
        return entry.value

    def _find(self, request: Request, job: LoadedJob) -> _Entry | None:
        workspace, key = self._workspaces.workspace_of(job), request.key
        alike = (entry for entry in self._entries if entry.request.key == key)
        return next((entry for entry in alike if entry.is_part_of(workspace) and entry.suits(job)), None)

    def _load(self, request: Request, load: Callable[[], Any], job: LoadedJob) -> _Entry:
        # An edited function will not be asked for its old values again, unless another client still has it.
        ours = {job.spec.environment.client}
        self._drop(it for it in self._entries if request.replaces(it.request) and it.clients <= ours and not it.jobs)
        while (len(self._entries) >= limits.KEPT_VALUES or host.is_short()) and self.make_room():
            pass
        workspace, began_s = self._workspaces.workspace_of(job), time.perf_counter()
        before = set(workspace.namespace.folders)
        # A grain's draws must not depend on whether its worker was warm.
        with current.acting_as((0, current.SETUP_ROUND, 0)), _sparing_generators(job):
            value = self._call(load)
        request = request._replace(modules=request.modules | (workspace.namespace.folders.keys() - before))
        entry = _Entry(request, value, time.perf_counter() - began_s, job, workspace)
        with self._changing:
            self._entries = [*self._entries, entry]
        return entry

    def _call(self, load: Callable[[], Any]) -> Any:
        while True:
            try:
                value = load()
                forks.stop_child()
                self._backend.synchronize()  # other lanes will read it
                return value
            except Exception as error:
                if not (self._backend.diagnose(error) is Fault.OUT_OF_MEMORY or host.is_shortage(error)):
                    raise
                if not self.make_room():
                    raise
            self._backend.collect()  # again, since the traceback held what the failed try had built

    def make_room(self) -> bool:
        """Drop the value that is least likely to be missed, but never the running grain's. False if there is none."""
        job = self._workspaces.job
        grain = job and _running_grain(job)
        spare = (it for it in self._entries if not (it.setups or (it.jobs and it.grain == grain)))
        return self._drop(_first(spare, lambda it: (bool(it.jobs), it.used_s)))

    def drop_idle(self, but_for: LoadedJob | None = None) -> None:
        """Drop every value that no open job has used, except those that the job `but_for` is likely to want."""
        names, function = (but_for.spec.keeps, but_for.spec.function) if but_for else ((), "")
        self._drop(it for it in self._entries if not (it.jobs or it.request.name in names or function in it.functions))

    def clear(self, name: str) -> None:
        self._drop(entry for entry in self._entries if entry.request.name == name)

    def _drop(self, entries: Iterable[_Entry]) -> bool:
        """Pass a generator, so that the caller holds none of them when their memory is collected."""
        if not (dropped := set(map(id, entries))):
            return False
        with self._changing:
            self._entries = [entry for entry in self._entries if id(entry) not in dropped]
        self.has_changed = True
        self._backend.collect()
        return True

    def release(self, job: LoadedJob) -> None:
        """A job has ended, so the values that it used may begin to be idle."""
        for entry in self._entries if self._in_use.pop(job.handle, None) is not None else ():
            if job.handle in entry.jobs:
                entry.jobs.discard(job.handle)
                entry.setups.discard(job.handle)
                entry.used_s, self.has_changed = time.monotonic(), True

    def forget(self, client: int | None) -> None:
        """A client has left or, with `None`, every client."""
        for entry in self._entries:
            entry.clients = set() if client is None else entry.clients - {client}

    def expire(self) -> None:
        """Drop what has been idle for long enough, or while the host is short of memory. No grain may be running."""
        now_s = time.monotonic()
        self._drop(it for it in self._entries if not it.jobs and now_s - it.used_s >= it.request.idle_s)
        if now_s >= self._check_memory_at_s:
            self._check_memory_at_s = now_s + _CHECK_MEMORY_S
            if host.is_short():
                self._drop(_first((it for it in self._entries if not it.jobs), lambda it: it.used_s))

    def listed(self) -> list[KeptValue]:
        """For the broker. It counts as telling it."""
        self.has_changed, now_s = False, time.monotonic()
        return [
            KeptValue(
                entry.request.name,
                plain_text(entry.request.label),
                entry.load_s,
                None if entry.jobs or idle_s == math.inf else max(entry.used_s + idle_s - now_s, 0.0),
                tuple(entry.functions),
            )
            for entry in self._entries[-limits.KEPT_LISTED :]
            for idle_s in [entry.request.idle_s]
        ]


def _first(entries: Iterable[_Entry], key: Callable[[_Entry], Any]) -> Iterator[_Entry]:
    yield from sorted(entries, key=key)[:1]


def _running_grain(job: LoadedJob) -> _Grain:
    runner = current.runner()
    return _Grain(job.handle, None if runner is None or runner.slice is None else runner.slice.index)


@contextlib.contextmanager
def _sparing_generators(job: LoadedJob) -> Iterator[None]:
    """Leave the libraries' global generators as they were, unless other lanes may be drawing from them."""
    loaded = [(it, sys.modules[it.module]) for it in leftovers.GENERATORS if it.module in sys.modules]
    states = [(it, module, it.get(module)) for it, module in loaded if job.lanes == 1]
    yield
    for generator, module, state in states:
        generator.set(module, state)
