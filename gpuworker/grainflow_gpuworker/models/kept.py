"""The values of `gf.keep` functions, which outlast jobs and clients."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.memory import host
from grainflow_gpuworker.run import forks
from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_gpuworker.run.workspaces import Workspaces
from grainflow_protocol import classes, current
from grainflow_protocol.script.keeping import Request, surroundings_of
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import KeptValue, plain_text

_CHECK_MEMORY_S = 1.0


class _Grain(NamedTuple):
    handle: int
    number: int | None  # None: the job's `setup`


class _Entry:
    def __init__(self, request: Request, value: Any, load_s: float, modules: dict[str, str], code: object) -> None:
        self.request, self.value, self.load_s = request, value, load_s
        self.modules = modules  # the digests of the client's modules that it depends on
        self.code = code  # keeps those modules, so that their objects can still be pickled by name
        self.jobs: set[int] = set()  # the open jobs that have used it
        self.setups: set[int] = set()  # those of them whose `setup` has, and so hold on to it
        self.grain: _Grain | None = None  # the latest to use it
        self.functions: dict[str, None] = {}
        self.idle_s = request.idle_s
        self.used_s = 0.0


class KeptValues:
    """Any thread may call `get`. A value is in use from then until that job ends."""

    def __init__(self, workspaces: Workspaces, backend: Backend) -> None:
        self.has_changed = False
        self._workspaces, self._backend = workspaces, backend
        self._entries: dict[Hashable, _Entry] = {}
        self._loading: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()  # a lock for each
        self._surroundings: dict[tuple[int, bool], Hashable] = {}  # of each open job, with and without `sys.argv`
        self._check_memory_at_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, request: Request, load: Callable[[], Any]) -> Any:
        if (job := self._workspaces.job) is None or job.is_closed:
            return load()
        if (place := (job.handle, request.reads_arguments)) not in self._surroundings:
            self._surroundings[place] = surroundings_of(job.spec, with_arguments=request.reads_arguments)
        key, runner = (request.key, self._surroundings[place]), current.runner()
        if (entry := self._entries.get(key)) is None or job.handle not in entry.jobs:
            if forks.is_child:  # it must not use the worker's links
                return load()
            timing = contextlib.nullcontext() if runner is None else runner.timing_as_setup()
            with timing, self._loading.setdefault(key, threading.RLock()):
                entry = self._check(key, request, job) or self._load(key, request, load)
                entry.jobs.add(job.handle)
                if job.spec.function not in entry.functions:
                    entry.functions = dict.fromkeys([job.spec.function, *entry.functions][: limits.KEPT_LISTED])
                entry.idle_s, self.has_changed = request.idle_s, True
        entry.grain, entry.used_s = _running_grain(job), time.monotonic()
        if job.program is None:
            entry.setups.add(job.handle)
        return entry.value

    def _check(self, key: Hashable, request: Request, job: LoadedJob) -> _Entry | None:
        """The entry, if the job's modules are those that it was loaded with."""
        if (entry := self._entries.get(key)) is None:
            return None
        if any(self._workspaces.module_digest(job, name) != digest for name, digest in entry.modules.items()):
            self._drop([key])
            return None
        for name, earlier in entry.request.classes.items():
            if name in request.classes:
                classes.send_as(earlier, request.classes[name])
        return entry

    def _load(self, key: Hashable, request: Request, load: Callable[[], Any]) -> _Entry:
        # An edited function will not be asked for its old values again.
        self._drop([at for at, old in self._entries.copy().items() if request.replaces(old.request) and not old.jobs])
        while host.is_short() and self.make_room():
            pass
        began_s = time.perf_counter()
        with self._workspaces.watching_imports(request.modules) as (modules, code):
            value = self._call(load)
        entry = self._entries[key] = _Entry(request, value, time.perf_counter() - began_s, modules, code)
        return entry

    def _call(self, load: Callable[[], Any]) -> Any:
        while True:
            try:
                # Its own random stream, since a grain's draws must not depend on whether its worker was warm.
                with current.acting_as((0, current.SETUP_ROUND, 0)):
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
        spare = {
            at: (bool(entry.jobs), entry.used_s)
            for at, entry in self._entries.copy().items()
            if not (entry.setups or (entry.jobs and entry.grain == grain))
        }
        return self._drop([min(spare, key=spare.__getitem__)] if spare else [])

    def drop_idle(self, but_for: LoadedJob | None = None) -> None:
        """Drop every value that no open job has used, except those that the job `but_for` is likely to want."""
        names, function = (but_for.spec.keeps, but_for.spec.function) if but_for else ((), "")
        self._drop(
            at
            for at, entry in self._entries.copy().items()
            if not (entry.jobs or entry.request.name in names or function in entry.functions)
        )

    def clear(self, name: str) -> None:
        self._drop(at for at, entry in self._entries.copy().items() if entry.request.name == name)

    def _drop(self, keys: Iterable[Hashable]) -> bool:
        if has_dropped := bool([self._entries.pop(key, None) is None for key in list(keys)]):
            self.has_changed = True
            self._backend.collect()
        return has_dropped

    def release(self, job: LoadedJob) -> None:
        """A job has ended, so the values that it used may begin to be idle."""
        for reads_arguments in (False, True) if self._surroundings else ():
            self._surroundings.pop((job.handle, reads_arguments), None)
        for entry in self._entries.copy().values():
            if job.handle in entry.jobs:
                entry.jobs.discard(job.handle)
                entry.setups.discard(job.handle)
                entry.used_s, self.has_changed = time.monotonic(), True

    def expire(self) -> None:
        """Drop what has been idle for long enough, or while the host is short of memory. No grain may be running."""
        now_s = time.monotonic()
        idle = {at: entry.used_s for at, entry in self._entries.items() if not entry.jobs}
        due = [at for at, used_s in idle.items() if now_s - used_s >= self._entries[at].idle_s]
        if idle and not due and now_s >= self._check_memory_at_s:
            self._check_memory_at_s = now_s + _CHECK_MEMORY_S
            due = [min(idle, key=idle.__getitem__)] if host.is_short() else []
        self._drop(due)

    def listed(self) -> list[KeptValue]:
        """For the broker. It counts as telling it."""
        self.has_changed, now_s = False, time.monotonic()
        return [
            KeptValue(
                entry.request.name,
                plain_text(entry.request.label),
                entry.load_s,
                None if entry.jobs or entry.idle_s == math.inf else max(entry.used_s + entry.idle_s - now_s, 0.0),
                tuple(entry.functions),
            )
            for entry in list(self._entries.values())[-limits.KEPT_LISTED :]
        ]


def _running_grain(job: LoadedJob) -> _Grain:
    runner = current.runner()
    return _Grain(job.handle, None if runner is None or runner.slice is None else runner.slice.index)
