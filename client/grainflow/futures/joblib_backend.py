"""joblib's back end `grainflow`, and so scikit-learn's."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from grainflow.async_client import AsyncClient
from grainflow.client import Client
from grainflow.futures.executor import Executor
from grainflow.futures.joblib_arrays import SharedArrays
from grainflow.futures.sessions import newest_session
from grainflow.options import Options
from grainflow.session import Session


@functools.cache
def _own_client() -> Client:
    return Client()


class GrainflowBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`joblib.parallel_config(backend="grainflow", client=None, **options)`.

    With no client it uses the newest one that is open, and failing that a `Client()` of its own.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, client: Client | AsyncClient | None = None, nesting_level: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if not isinstance(client, Client | AsyncClient | None):
            raise TypeError(f"client must be a grainflow.Client, not {client!r}")
        self._client = client
        self._options: Options = {"name": "joblib", **options}  # type: ignore[typeddict-item]
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._arrays = SharedArrays()
        self._most_calls: int | None = None
        self._call_count = 0  # the `Parallel` objects of a `with` block share this, and may overlap as generators

    def _session(self) -> Session:
        if self._client is None:
            return newest_session() or _own_client()._session
        return self._client._session if isinstance(self._client, Client) else self._client._connect_now()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning: -1 uses the whole cluster")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        lanes = Executor(self._session(), self._options).lanes
        return max(lanes + 1 + (n_jobs or -1), 2)  # with a count of one, joblib would run everything in this process

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        effective = self.effective_n_jobs(n_jobs)
        self._most_calls = None if n_jobs in (None, -1) else effective
        return effective

    def start_call(self) -> None:
        with self._lock:
            self._call_count += 1
            self._arrays = SharedArrays()  # the caller may have changed them since the last call

    def stop_call(self) -> None:
        with self._lock:
            self._call_count -= 1
            self._arrays = SharedArrays()

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], Any] | None = None) -> Future[Any]:
        try:
            with self._lock:
                self._executor = executor = self._executor or Executor(
                    self._session(), self._options, most_calls=self._most_calls
                )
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
        if (executor := self._release(own_calls=1)) is not None:
            executor.terminate()

    def terminate(self) -> None:
        if (executor := self._release(own_calls=0)) is not None:
            executor.shutdown()
            self.reset_batch_stats()

    def _release(self, own_calls: int) -> Executor | None:
        """The executor, unless another call is still using it."""
        with self._lock:
            if self._call_count > own_calls:
                return None
            executor, self._executor = self._executor, None
            return executor
