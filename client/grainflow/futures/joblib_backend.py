"""joblib's back end `grainflow`, and so scikit-learn's."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, ThreadingBackend

from grainflow.async_client import AsyncClient
from grainflow.client import Client
from grainflow.futures.executor import Executor
from grainflow.futures.joblib_arrays import SharedArrays
from grainflow.futures.sessions import newest_session
from grainflow.session import Session
from grainflow_protocol import current

# `Parallel` passes these to every back end, and has acted on them itself.
_OF_PARALLEL = {"context", "prefer", "verbose"}
_REFUSED = {
    "initializer": "pass setup=, a function of the device",
    "initargs": "pass setup=, a function of the device",
    "idle_worker_timeout": "the cluster's workers stay until they are stopped",
    "maxtasksperchild": "the cluster's workers stay until they are stopped",
    "temp_folder": "each host keeps shared arrays in its own TMPDIR",
    "require": "its calls run in other processes, and share no memory",
}


@functools.cache
def _own_client() -> Client:
    return Client()


class GrainflowBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`joblib.parallel_config(backend="grainflow", client=None, **options)`.

    With no client it uses the newest one that is open, and failing that a `Client()` of its own. In a grain it runs
    on threads instead, as joblib's own back ends do when they are nested.
    """

    supports_retrieve_callback = True

    def __init__(
        self, client: Client | AsyncClient | None = None, nesting_level: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if not isinstance(client, Client | AsyncClient | None):
            raise TypeError(f"client must be a grainflow.Client, not {client!r}")
        for name, remedy in _REFUSED.items():
            if options.pop(name, None) is not None:
                raise TypeError(f"the back end grainflow takes no {name}: {remedy}")
        self._is_inner = client is None and current.is_worker()
        if self._is_inner and options:
            raise TypeError(f"in a grain, Parallel runs on the worker's threads, and takes no {', '.join(options)}")
        self.default_n_jobs = 1 if self._is_inner else -1
        self.parallel: Any = None  # the one `Parallel` that it serves
        self._client = client
        self._options = options
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._arrays = SharedArrays(None)
        self._most_calls: int | None = None

    def _new_executor(self) -> Executor:
        options: Any = {"name": "joblib", **self._options}
        return Executor(self._session(), options, most_calls=self._most_calls)

    def _session(self) -> Session:
        if self._client is None:
            return newest_session() or _own_client()._session
        return self._client._session if isinstance(self._client, Client) else self._client._connect_now()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if self._is_inner:
            return int(ThreadingBackend().effective_n_jobs(n_jobs))
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning: -1 uses the whole cluster")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        lanes = self._new_executor().lanes
        return max(lanes + 1 + (n_jobs or -1), 2)  # with a count of one, joblib would run everything in this process

    def configure(
        self,
        n_jobs: int | None = 1,
        parallel: Any = None,
        max_nbytes: int | None = None,
        mmap_mode: str | None = None,
        **given: Any,
    ) -> int:
        if self.parallel is not parallel:
            raise FallbackToBackend(self._serving(parallel, given))
        if mmap_mode not in ("r", "c", None):
            raise ValueError(f"the back end grainflow takes no mmap_mode={mmap_mode!r}: calls share no writable memory")
        # In the mode "c" each call may write to its array, so each gets a copy.
        self._arrays = SharedArrays(max_nbytes if mmap_mode == "r" else None)
        effective = self.effective_n_jobs(n_jobs)
        self._most_calls = None if n_jobs in (None, -1) else effective
        return effective

    def _serving(self, parallel: Any, given: dict[str, Any]) -> Any:
        """A back end for one `Parallel`. Those of one `with` block differ in their arguments, and may overlap."""
        options = {name: value for name, value in given.items() if name not in _OF_PARALLEL}
        if current.is_worker() and options.get("client", self._client) is None:
            options.pop("require", None)  # threads do share memory
        own = GrainflowBackend(**{"client": self._client, **self._options, **options}, nesting_level=self.nesting_level)
        own.parallel = parallel
        return ThreadingBackend(nesting_level=self.nesting_level) if own._is_inner else own

    def start_call(self) -> None:
        self.stop_call()  # the caller may have changed its arrays since the last call

    def stop_call(self) -> None:
        with self._lock:
            self._arrays.clear()

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], Any] | None = None) -> Future[Any]:
        try:
            with self._lock:
                self._executor = executor = self._executor or self._new_executor()
                batch = self._arrays.shared_in(func)
            future = executor.submit(batch)
        except Exception as error:  # joblib submits from callbacks too, where nobody would see it
            future = Future()
            future.set_exception(error)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """It is always ready again, since the next call makes a new executor."""
        if (executor := self._release()) is not None:
            executor.terminate()

    def terminate(self) -> None:
        if (executor := self._release()) is not None:
            executor.shutdown()
            self.reset_batch_stats()

    def _release(self) -> Executor | None:
        with self._lock:
            executor, self._executor = self._executor, None
            return executor
