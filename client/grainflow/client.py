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
    """Runs jobs on a cluster. It is thread-safe.

    With `hosts` it starts an `SSHCluster` on them. With neither those nor an address it uses `GRAINFLOW_ADDRESS`, then
    `GRAINFLOW_HOSTS`, and failing that starts a `LocalCluster` of its own.

    `connect_timeout` also bounds how long a call waits for a broker that has gone away. Where the network
    to it has gone instead, as when a laptop loses its Wi-Fi, the bound is `reconnect_timeout`.

    `variables` are the environment variables that its grains get: a list of names, whose values are read as each job
    starts, or a dict. No others travel.

    `env` is the Python environment that its grains run in, which each host builds: "mine", a list of requirements, or
    the path of a requirements.txt, a pyproject.toml or a script with inline metadata. "workers" is the workers' own.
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
        """The embedded cluster that this client started or was given."""
        return self._session.cluster

    def map(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> list[R]:
        """The list of `fn(item)`."""
        call = ListCall(Loader(self._connection, prepare("whole", fn, items, None, options)))
        call.drive()
        return call.outcome()

    def imap(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> Generator[R, None, None]:
        """`fn(item)` for each item, in order and in bounded memory. Closing or dropping it cancels the rest."""
        return self._stream(fn, items, options, ordered=True)

    def as_completed(
        self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]
    ) -> Generator[tuple[int, R], None, None]:
        """`(index, fn(item))` for each item, as they finish."""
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
        """All the `fn(item)` joined by `reduce`, which must be associative and may change its left operand.

        The value is the same, bit for bit, for any number and speed of workers. `initial` is applied once.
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
        """Load a function or a `Grain` class with its items, to run many rounds."""
        return Job(self._session, prepare("rounds", fn, items, reduce, options))

    def gang(self, fn: Callable[..., R], size: int, *args: Any, **options: Unpack[GangOptions]) -> list[R]:
        """The results, by rank, of `fn(comm, *args)` run on `size` devices at once. If one rank fails, all end."""
        submission, round = prepare_gang(fn, size, args, options)
        call = GangCall(Loader(self._connection, submission), round, is_embedded=self.cluster is not None)
        call.drive()
        return call.outcome()

    def flow(self, items: Iterable[T], **options: Unpack[Options]) -> Flow[T]:
        """A lazy pipeline over `items`, whose stages run as one pass on the workers."""
        return Flow(self, items, options)

    def executor(self, **options: Unpack[Options]) -> Executor:
        """A `concurrent.futures.Executor`, which also serves `loop.run_in_executor` and Dask's `scheduler=`."""
        from grainflow.futures.executor import Executor

        return Executor(self._session, options)

    def broadcast(self, value: T) -> Broadcast[T]:
        """A handle to a copy of `value`, which crosses to each host once however many jobs and grains use it."""
        return make_broadcast(value)

    def upload(self, path: str | os.PathLike[str], *, name: str | os.PathLike[str] | None = None) -> str:
        """Let later jobs open a file or folder by its relative name, which this returns. They see later edits too.

        `upload(".")` lets them open all that is in the current folder. Only files that a host lacks are sent to it.
        """
        return self._connection.asset_store.upload(path, name)

    def on_each_worker(self, fn: Callable[[], R], **options: Unpack[Options]) -> dict[str, R]:
        """Worker name to `fn()`, for the workers that are there now."""
        call = EverywhereCall(self._connection, fn, options)
        call.drive()
        return call.outcome()

    def workers(self) -> list[WorkerRecord]:
        """The workers that are connected now, in this client's environment."""
        return self.wait_for_workers(0)

    def wait_for_workers(self, n: int, timeout: float | None = None) -> list[WorkerRecord]:
        """Return once `n` workers have joined. Raises `NoWorkers` after `timeout` seconds."""
        call = StatusCall(self._connection, n, timeout)
        call.drive()
        return call.workers

    def jobs(self, *, ended: bool = False) -> list[JobRecord]:
        """The cluster's open jobs, other clients' too. With `ended`, the recent ones follow, the latest first."""
        call = StatusCall(self._connection)
        call.drive()
        return call.status.jobs + (call.status.ended if ended else [])

    def cancel(self, job: str | JobRecord | BaseJob) -> JobRecord:
        """End any client's job, given by its name, its id or the start of that. Its owner's call raises `Cancelled`."""
        call = CancelCall(self._connection, job)
        call.drive()
        return call.outcome()

    def restart_workers(
        self, *workers: str | WorkerRecord, force: bool = False, timeout: float | None = 60
    ) -> list[WorkerRecord]:
        """Give workers new processes, which clears whatever grains have left in them, and return their new records.

        With no names, hosts or records, all are restarted. Running grains finish first, or with `force` are stopped and
        run again. Raises `TimeoutError` if a worker is not back after `timeout` seconds.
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
