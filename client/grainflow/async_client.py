"""The client for asyncio. It works on any event loop, since the link is served by a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from grainflow import options as checks
from grainflow.calls.base import Call, ListCall
from grainflow.calls.everywhere import EverywhereCall
from grainflow.calls.gangs import GangCall, prepare_gang
from grainflow.calls.prepare import prepare
from grainflow.calls.reducing import ReduceCall
from grainflow.calls.status import CancelCall, RestartCall, StatusCall
from grainflow.calls.streaming import StreamCall
from grainflow.cluster import LocalCluster
from grainflow.engine.connection import Connection
from grainflow.engine.loader import Loader, Submission
from grainflow.flow import AsyncFlow
from grainflow.futures.sessions import remembered
from grainflow.job import BaseHandle, BaseJob
from grainflow.options import GangOptions, Options
from grainflow.round import Round
from grainflow.session import Session
from grainflow.shipping.environment import Env
from grainflow.shipping.pickling import make_broadcast
from grainflow.shipping.variables import Given, Variables
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.records import JobRecord, WorkerRecord

if TYPE_CHECKING:
    from grainflow.futures.executor import Executor
    from grainflow.ssh.cluster import SSHCluster
    from grainflow.ssh.names import Hosts

T = TypeVar("T")
R = TypeVar("R")


async def _drive(call: Call, timeout_s: float | None = None) -> bool:
    """`Call.drive`, awaited. Cancelling the task cancels the call."""
    loop, pump = asyncio.get_running_loop(), call.connection.pump
    until_s = None if timeout_s is None else time.monotonic() + timeout_s
    changed = asyncio.Event()

    def notify() -> None:
        if call.is_ready():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

    with call.connection:
        pump.on_change.append(notify)
    try:
        while not call.advance():
            left_s = call.tick_s if until_s is None else min(call.tick_s, until_s - time.monotonic())
            if left_s <= 0:
                return False
            changed.clear()
            with call.connection:
                notify()
            timer = loop.call_later(left_s, changed.set)
            try:
                await changed.wait()
            finally:
                timer.cancel()
    except BaseException as error:
        call.end_early(error)
        raise
    finally:
        with call.connection:
            pump.on_change.remove(notify)
    return True


class _Awaitable:
    """Lets `x = await make()` and `x = make()` both work, as people expect either."""

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self


class AsyncClient:
    """`Client`, with the same arguments and methods, awaited. It works on any event loop.

    It connects on `async with`, on `await`, or on first use. Cancelling a task cancels its call. Items come from an
    ordinary iterable, which is read on the event loop.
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
        checked = Variables(variables)
        self._open_session: Callable[[], Session] = lambda: Session(
            address,
            token,
            connect_timeout,
            insecure,
            reconnect_timeout,
            hosts=hosts,
            env=env,
            variables=checked,
            is_async=True,
        )
        self._session: Session | None = None
        self._connecting = threading.Lock()
        self._is_closed = False

    def _connect_now(self) -> Session:
        with self._connecting:
            if self._is_closed:
                raise GrainflowError("this client is closed")
            self._session = self._session or remembered(self._open_session())
            return self._session

    async def _connection(self) -> Connection:
        return (self._session or await asyncio.to_thread(self._connect_now)).connection

    @property
    def address(self) -> str:
        """The broker's address."""
        return (self._session or self._connect_now()).connection.address

    async def _load(self, submission: Submission) -> Loader:
        try:
            connection = await self._connection()
        except BaseException:
            if submission.checkpoint is not None:
                submission.checkpoint.close()
            raise
        return Loader(connection, submission)

    @property
    def cluster(self) -> LocalCluster | None:
        """The embedded cluster that this client started or was given."""
        return (self._session or self._connect_now()).cluster

    async def map(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> list[R]:
        """The list of `fn(item)`."""
        submission = prepare("whole", fn, items, None, options, is_async=True)
        call = ListCall(await self._load(submission))
        await _drive(call)
        return call.outcome()

    def imap(self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]) -> AsyncStream[R]:
        """`fn(item)` for each item, in order and in bounded memory, for `async for`."""
        return AsyncStream(self._read(prepare("stream", fn, items, None, options), ordered=True))

    def as_completed(
        self, fn: Callable[[T], R], items: Iterable[T], **options: Unpack[Options]
    ) -> AsyncStream[tuple[int, R]]:
        """`(index, fn(item))` for each item, as they finish, for `async for`."""
        return AsyncStream(self._read(prepare("stream", fn, items, None, options), ordered=False))

    async def _read(self, submission: Submission, *, ordered: bool) -> AsyncGenerator[Any, None]:
        call = StreamCall(await self._load(submission), ordered=ordered)
        try:
            while await _drive(call) and (chunk := call.next_chunk()) is not None:
                for result in chunk[1] if ordered else enumerate(chunk[1], chunk[0]):
                    yield result
                await asyncio.sleep(0)  # a stream that is always ready must not starve other tasks
        finally:
            call.abandon()

    async def map_reduce(
        self,
        fn: Callable[[T], Any],
        items: Iterable[T],
        reduce: Callable[[Any, Any], Any],
        initial: Any = ...,
        **options: Unpack[Options],
    ) -> Any:
        """All the `fn(item)` joined by `reduce`, as in `Client.map_reduce`."""
        submission = prepare("whole", fn, items, checks.function("reduce", reduce), options, is_async=True)
        call = ReduceCall(await self._load(submission), initial=() if initial is ... else (initial,))
        await _drive(call)
        return call.outcome()

    def job(
        self,
        fn: Any,
        items: Iterable[Any],
        reduce: Callable[[Any, Any], Any] | None = None,
        **options: Unpack[Options],
    ) -> AsyncJob:
        """Load a function or a `Grain` class with its items, to run many rounds. Use `async with`, or await it."""
        return AsyncJob(self._session or self._connect_now(), prepare("rounds", fn, items, reduce, options))

    async def gang(self, fn: Callable[..., R], size: int, *args: Any, **options: Unpack[GangOptions]) -> list[R]:
        """The results, by rank, of `fn(comm, *args)` run on `size` devices at once. If one rank fails, all end."""
        submission, round = prepare_gang(fn, size, args, options)
        call = GangCall(await self._load(submission), round, is_embedded=self.cluster is not None)
        await _drive(call)
        return call.outcome()

    def flow(self, items: Iterable[T], **options: Unpack[Options]) -> AsyncFlow[T]:
        """A lazy pipeline over `items`, whose endings are awaited."""
        return AsyncFlow(self, items, options)

    def executor(self, **options: Unpack[Options]) -> Executor:
        """For `loop.run_in_executor`. Its own methods block, as any executor's do."""
        from grainflow.futures.executor import Executor

        return Executor(self._session or self._connect_now(), options)

    async def broadcast(self, value: T) -> Broadcast[T]:
        """A handle to a copy of `value`, which crosses to each host once however many jobs and grains use it."""
        return await asyncio.to_thread(make_broadcast, value)

    async def upload(self, path: str | os.PathLike[str], *, name: str | os.PathLike[str] | None = None) -> str:
        """Let later jobs open a file or folder by its relative name, which this returns. They see later edits too."""
        return await asyncio.to_thread((await self._connection()).asset_store.upload, path, name)

    async def on_each_worker(self, fn: Callable[[], R], **options: Unpack[Options]) -> dict[str, R]:
        """Worker name to `fn()`, for the workers that are there now."""
        call = EverywhereCall(await self._connection(), fn, options)
        await _drive(call)
        return call.outcome()

    async def workers(self) -> list[WorkerRecord]:
        """The workers that are connected now."""
        return await self.wait_for_workers(0)

    async def wait_for_workers(self, n: int, timeout: float | None = None) -> list[WorkerRecord]:
        """Return once `n` workers have joined. Raises `NoWorkers` after `timeout` seconds."""
        call = StatusCall(await self._connection(), n, timeout)
        await _drive(call)
        return call.workers

    async def jobs(self, *, ended: bool = False) -> list[JobRecord]:
        """The cluster's open jobs, other clients' too. With `ended`, the recent ones follow, the latest first."""
        call = StatusCall(await self._connection())
        await _drive(call)
        return call.status.jobs + (call.status.ended if ended else [])

    async def cancel(self, job: str | JobRecord | BaseJob) -> JobRecord:
        """End any client's job, given by its name, its id or the start of that. Its owner's call raises `Cancelled`."""
        call = CancelCall(await self._connection(), job)
        await _drive(call)
        return call.outcome()

    async def restart_workers(
        self, *workers: str | WorkerRecord, force: bool = False, timeout: float | None = 60
    ) -> list[WorkerRecord]:
        """Give workers new processes, which clears whatever grains have left in them, and return their new records.

        With no names, hosts or records, all are restarted. Running grains finish first, or with `force` are stopped and
        run again. Raises `TimeoutError` if a worker is not back after `timeout` seconds.
        """
        call = RestartCall(await self._connection(), workers, force, timeout)
        await _drive(call)
        return call.outcome()

    async def close(self) -> None:
        """Cancel this client's jobs, and stop its embedded cluster if it started one."""
        await asyncio.to_thread(self._close_now)

    def _close_now(self) -> None:
        with self._connecting:
            self._is_closed = True
            if self._session is not None:
                self._session.close()

    async def __aenter__(self) -> Self:
        await self._connection()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __repr__(self) -> str:
        address = self._session.connection.address if self._session else "(not connected)"
        return f"<grainflow.AsyncClient {address}{' (closed)' * self._is_closed}>"

    def _repr_html_(self) -> str:
        from grainflow.display.notebook import client_view

        return client_view("AsyncClient", self._session.connection if self._session else None)

    def __reduce__(self) -> Any:
        raise TypeError("an AsyncClient stays in its own process, so a grain cannot use it")


class AsyncStream(_Awaitable, Generic[R]):
    """Results for `async for`. Closing or dropping it cancels the rest."""

    def __init__(self, results: AsyncGenerator[R, None]) -> None:
        self._results = results

    def __aiter__(self) -> AsyncIterator[R]:
        return self._results

    async def __anext__(self) -> R:
        return await anext(self._results)

    async def aclose(self) -> None:
        """Cancel the grains whose results have not been read."""
        await self._results.aclose()


class AsyncJob(BaseJob, _Awaitable):
    """`Job`, awaited."""

    async def run(self, /, *args: Any, **kwargs: Any) -> Round:
        """Run one round. Each grain is called as `fn(item, *args, **kwargs)`."""
        call = self._start(args, kwargs)
        await _drive(call)
        return call.as_round()

    def start(self, /, *args: Any, **kwargs: Any) -> AsyncRoundHandle:
        """Start a round, and return at once. Rounds run in the order in which they were started."""
        return AsyncRoundHandle(self, self._start(args, kwargs))

    async def grains(self) -> list[Any]:
        """Host copies of a staged job's grains, as they are after the rounds started so far."""
        call = self._collect()
        await _drive(call)
        return call.outcome()

    async def trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline of the rounds so far, with a track per lane, for Perfetto."""
        await asyncio.to_thread(self._trace, path)

    async def close(self) -> None:
        """Cancel any rounds under way, and free the job's state on the workers."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()


class AsyncRoundHandle(BaseHandle, _Awaitable):
    """`RoundHandle`, with `result` and `as_completed` awaited."""

    async def result(self, timeout: float | None = None) -> Round:
        """Wait for the round. After `timeout` seconds it raises `TimeoutError`, and the round goes on."""
        timeout = checks.optional_seconds("timeout", timeout)
        return self._result(await _drive(self._watch(), timeout), timeout)

    def as_completed(self) -> AsyncStream[tuple[int, Any]]:
        """`(index, result)` for each grain, as they finish, for `async for`."""
        self._check_has_results()
        return AsyncStream(self._read())

    async def _read(self) -> AsyncGenerator[tuple[int, Any], None]:
        seen = 0
        while await _drive(self._watch(seen)) and (news := self._since(seen)) is not None:
            pairs, seen = news
            for pair in pairs:
                yield pair
