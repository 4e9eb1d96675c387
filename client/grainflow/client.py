"""The blocking client."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from grainflow import options as checks
from grainflow.calls.base import ListCall
from grainflow.calls.everywhere import EverywhereCall
from grainflow.calls.gangs import GangCall, prepare_gang
from grainflow.calls.prepare import prepare
from grainflow.calls.reducing import ReduceCall
from grainflow.calls.status import CancelCall, RestartCall, StatusCall
from grainflow.calls.streaming import StreamCall
from grainflow.cluster import LocalCluster
from grainflow.engine.loader import Loader
from grainflow.flow import Flow
from grainflow.futures.sessions import remembered
from grainflow.job import BaseJob, Job
from grainflow.options import GangOptions, Options
from grainflow.session import Session
from grainflow.shipping.environment import Env
from grainflow.shipping.pickling import make_broadcast
from grainflow.shipping.variables import Given, Variables
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.records import JobRecord, WorkerRecord

if TYPE_CHECKING:
    from grainflow.futures.executor import Executor
    from grainflow.ssh.cluster import SSHCluster
    from grainflow.ssh.names import Hosts

T = TypeVar("T")
R = TypeVar("R")


class Client:
    """Runs jobs on the cluster at `address`, or on one that it starts on the ssh names `hosts`.

    With neither it uses `GRAINFLOW_ADDRESS`, then `GRAINFLOW_HOSTS`, and failing that starts a `LocalCluster`. Calls
    wait `connect_timeout` seconds for a broker that is down, and `reconnect_timeout` for a network that has gone.
    `variables` names the environment variables that grains get, and `env` their Python packages.

    Threads may share a client, but a forked process needs its own. A signal handler may use or close it. After a close,
    the call that was interrupted raises `Cancelled`.
    """

    def __init__(
        self,
        address: str | LocalCluster | SSHCluster | None = None,
        *,
        hosts: Hosts | None = None,
        token: str | None = None,
        connect_timeout: float = 10,
        reconnect_timeout: float = 600,
        insecure: bool | None = None,
        variables: Given = None,
        env: Env = None,
    ) -> None:
        session = Session(
            address,
            token,
            connect_timeout,
            insecure,
            reconnect_timeout,
            hosts=hosts,
            env=env,
            variables=Variables(variables),
        )
        self._session = remembered(session)
        self._connection = self._session.connection

    @property
    def address(self) -> str:
        """The broker's address."""
        return self._connection.address

    @property
    def cluster(self) -> LocalCluster | None:
        """The `LocalCluster` that this client started or was given, if any."""
        return self._session.cluster

    def map(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> list[R]:
        """The list of `fn(item)`, for any iterable of items."""
        call = ListCall(Loader(self._connection, prepare("whole", fn, items, None, options)))
        call.drive()
        return call.outcome()

    def imap(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> Generator[R, None, None]:
        """An iterator of `fn(item)`, in order and in bounded memory.

        It raises a grain's error on reaching that grain. Closing or dropping it cancels the rest.
        """
        return self._stream(fn, items, options, ordered=True)

    def as_completed(
        self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]
    ) -> Generator[tuple[int, R], None, None]:
        """An iterator like that of `imap`, of `(index, result)` as grains finish."""
        return self._stream(fn, items, options, ordered=False)

    def _stream(self, fn: Any, items: Any, options: Options, *, ordered: bool) -> Generator[Any, None, None]:
        loader = Loader(self._connection, prepare("stream", fn, items, None, options))
        stream = self._read(StreamCall(loader, ordered=ordered))
        next(stream)  # enters the generator's `try`, so that an unread stream still cancels its job
        return stream

    def _read(self, call: StreamCall) -> Generator[Any, None, None]:
        try:
            yield None
            while call.drive() and (chunk := call.next_chunk()) is not None:
                yield from chunk[1] if call.is_ordered else enumerate(chunk[1], chunk[0])
        except KeyboardInterrupt as error:
            call.end_early(error)
            raise
        finally:
            call.abandon()

    def map_reduce(
        self,
        fn: Callable[[T], Any],
        items: Iterable[T],
        reduce: Callable[[Any, Any], Any],
        initial: Any = ...,
        **options: Unpack[Options],
    ) -> Any:
        """All the `fn(item)`, joined by `reduce(left, right)`, which must be associative and may change `left`.

        `initial` is applied once, on the left. With no items and no `initial` it raises `ValueError`.
        """
        submission = prepare("whole", fn, items, checks.function("reduce", reduce), options)
        call = ReduceCall(Loader(self._connection, submission), initial=() if initial is ... else (initial,))
        call.drive()
        return call.outcome()

    def job(
        self,
        fn: Any,
        items: Iterable[Any],
        reduce: Callable[[Any, Any], Any] | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Load a function or a `Grain` class with its items, as a `Job`."""
        return Job(self._session, prepare("rounds", fn, items, reduce, options))

    def gang(self, fn: Callable[..., R], size: int, *args: Any, **options: Unpack[GangOptions]) -> list[R]:
        """The results, by rank, of `fn(comm, *args)` on `size` devices at once."""
        submission, round = prepare_gang(fn, size, args, options)
        call = GangCall(Loader(self._connection, submission), round, is_embedded=self.cluster is not None)
        call.drive()
        return call.outcome()

    def flow(self, items: Iterable[T], **options: Unpack[Options]) -> Flow[T]:
        """A `Flow` over `items`. It takes every option but `vectorize`."""
        return Flow(self, items, options)

    def executor(self, **options: Unpack[Options]) -> Executor:
        """An `Executor`. It refuses `errors`, `max_errors`, `checkpoint`, `key` and `vectorize`."""
        from grainflow.futures.executor import Executor

        return Executor(self._session, options)

    def broadcast(self, value: T) -> Broadcast[T]:
        """A `Broadcast` handle to a copy of `value`, which is sent to each host only once."""
        return make_broadcast(value)

    def upload(self, path: str | os.PathLike[str], *, name: str | os.PathLike[str] | None = None) -> str:
        """Let later jobs open a file or folder by a relative name, which this returns.

        That is `name`, or the path if it is below the current folder, or else its last part. Under the name "." a
        folder's files keep their own relative names, and other uploads hide what it has at their names. To have the
        current folder under its own name, as 0.1.0 put it, give its absolute path.
        """
        return self._connection.asset_store.upload(path, name)

    def on_each_worker(self, fn: Callable[[], R], **options: Unpack[Options]) -> dict[str, R]:
        """A dict from worker name to `fn()`, for the workers that are there now and meet `needs`.

        It waits for running grains, and refuses `checkpoint`, `key`, `vectorize` and `speculate`.
        """
        call = EverywhereCall(self._connection, fn, options)
        call.drive()
        return call.outcome()

    def workers(self) -> list[WorkerRecord]:
        """A `WorkerRecord` for each connected worker in this client's environment."""
        return self.wait_for_workers(0)

    def wait_for_workers(self, n: int, timeout: float | None = None) -> list[WorkerRecord]:
        """`workers()`, once `n` have joined. Raises `NoWorkers` after `timeout`."""
        call = StatusCall(self._connection, n, timeout)
        call.drive()
        return call.workers

    def jobs(self, *, ended: bool = False) -> list[JobRecord]:
        """A `JobRecord` for every client's open jobs, and with `ended` for recent ones too."""
        call = StatusCall(self._connection)
        call.drive()
        return call.status.jobs + (call.status.ended if ended else [])

    def cancel(self, job: str | JobRecord | BaseJob) -> JobRecord:
        """Close any client's job, whose owner then gets `Cancelled`.

        Give the job, its record, its name, or four or more first digits of its id. If several match, none is cancelled.
        """
        call = CancelCall(self._connection, job)
        call.drive()
        return call.outcome()

    def restart_workers(
        self, *workers: str | WorkerRecord, force: bool = False, timeout: float | None = 60
    ) -> list[WorkerRecord]:
        """Give workers new processes, and return their new records.

        Give names, hosts or records, or nothing for all. Running grains and gangs finish first, and open jobs go on.
        With `force`, grains are stopped and run again, and a gang fails. If a worker is not back after `timeout`
        seconds this raises `TimeoutError`, and its restart stays pending.
        """
        call = RestartCall(self._connection, workers, force, timeout)
        call.drive()
        return call.outcome()

    def close(self) -> None:
        """Cancel this client's jobs, and stop its cluster if it started one."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<grainflow.Client {self.address}{' (closed)' * self._connection.is_closed}>"

    def _repr_html_(self) -> str:
        from grainflow.display.notebook import client_view

        return client_view("Client", self._connection)

    def __reduce__(self) -> Any:
        raise TypeError("a Client stays in its own process, so a grain cannot use it")
