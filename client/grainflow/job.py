"""Jobs that stay loaded and run many rounds."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

from grainflow import options as checks
from grainflow.calls.base import Call, ListCall
from grainflow.calls.prepare import freeze_arguments
from grainflow.calls.reducing import ReduceCall
from grainflow.engine import partial
from grainflow.engine.loader import Loader, Submission
from grainflow.ledger.round import RoundLedger
from grainflow.round import Round
from grainflow.session import Session
from grainflow_protocol.errors import Cancelled
from grainflow_protocol.wire.messages import State


class BaseJob:
    """What `Job` and `AsyncJob` share."""

    def __init__(self, session: Session, submission: Submission) -> None:
        self._session = session
        self._loader = Loader(session.connection, submission)
        self._ledger = self._loader.ledger
        try:
            with session.connection as connection:
                self._loader.open()
        except BaseException:
            session.connection.abandon(self._ledger)
            self._loader.close_checkpoint()
            raise
        weakref.finalize(self, connection.abandon, self._ledger).atexit = False

    @property
    def name(self) -> str:
        """The `name` option, or else the function's name."""
        return self._ledger.spec.name

    @property
    def id(self) -> str:
        """As `client.jobs()` gives it, and `grainflow cancel` takes it."""
        return f"{self._ledger.id:016x}"

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ListCall | ReduceCall:
        kind = ListCall if self._loader.reduce is None else ReduceCall
        checkpoint = self._loader.checkpoint
        digest = "" if checkpoint is None else checkpoint.identity.digest_arguments((args, kwargs))
        round = RoundLedger(freeze_arguments(args, kwargs))
        round.arguments_digest = digest
        return kind(self._loader, round)

    def _collect(self) -> ListCall:
        if self._ledger.spec.state is State.NONE:
            raise TypeError(f"{self.name} is a function, and only a Grain class has grains with state")
        return ListCall(self._loader, RoundLedger(collect=True))

    def _trace(self, path: str | os.PathLike[str]) -> None:
        from grainflow.display import trace

        timelines = self._ledger.timelines
        assert timelines is not None
        trace.write(path, self.name, list(timelines.entries.copy()), timelines.is_whole)

    def _close(self) -> None:
        with self._session.connection as connection:
            connection.close_job(self._ledger, Cancelled(f"the job {self.name} was closed"))
        if (checkpoint := self._loader.checkpoint) is not None:
            checkpoint.close()
            checkpoint.check_written()

    def __reduce__(self) -> Any:
        raise TypeError("a job stays in its client's process, so a grain cannot use it")

    def __repr__(self) -> str:
        closed = " (closed)" * self._ledger.is_closed
        return f"<grainflow.{type(self).__name__} {self.name!r}, {self._ledger.total} grains{closed}>"


class Job(BaseJob):
    """A function or `Grain` class that stays loaded with its items. `client.job` makes one."""

    def run(self, /, *args: Any, **kwargs: Any) -> Round:
        """Run one round, and return its `Round`. Each grain is `fn(item, *args, **kwargs)`."""
        call = self._start(args, kwargs)
        call.drive()
        return call.as_round()

    def start(self, /, *args: Any, **kwargs: Any) -> RoundHandle:
        """Start a round, and return a `RoundHandle` at once. Rounds run in order, while you keep it or the job."""
        return RoundHandle(self, self._start(args, kwargs))

    def grains(self) -> list[Any]:
        """Host copies of a `Grain` job's grains, as they are after the rounds started so far."""
        call = self._collect()
        call.drive()
        return call.outcome()

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline of the rounds so far, for Perfetto. The job may be closed."""
        self._trace(path)

    def close(self) -> None:
        """Cancel any rounds under way, and free the job's state on the workers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BaseHandle:
    def __init__(self, job: BaseJob, call: ListCall | ReduceCall) -> None:
        self._job = job  # this reference keeps it open
        self._call = call
        self._lock = threading.Lock()
        self._round: Round | None = None

    @property
    def done_count(self) -> int:
        """How many grains have finished."""
        return self._call.done_count

    def done(self) -> bool:
        """Whether the round has ended, in any way."""
        return self._call.round.is_over

    def cancel(self) -> bool:
        """Stop the round, and keep its job open. Returns `False` if the round had ended."""
        was_running = not self.done()
        self._call.cancel()
        return was_running

    def _check_has_results(self) -> None:
        if not isinstance(self._call, ListCall):
            raise TypeError("a job that reduces has one value, and no results to go through")

    def _watch(self, seen: int | None = None) -> _Watch:
        return _Watch(self._call, self._lock, seen)

    def _result(self, is_over: bool, timeout: float | None) -> Round:
        if not is_over:
            self._call.hide_progress()
            raise partial.attach(TimeoutError(f"the round is still running after {timeout:g} s"), self._watch().salvage)
        with self._lock:
            self._round = self._round or self._call.as_round()
            return self._round

    def _since(self, seen: int) -> tuple[list[tuple[int, Any]], int] | None:
        """The results after the first `seen` chunks, and the new count. `None` when there will be no more."""
        assert isinstance(self._call, ListCall)
        if not (chunks := self._call.chunks[seen:]):
            self._call.check()
            return None
        return [pair for start, chunk in chunks for pair in enumerate(chunk, start)], seen + len(chunks)


class RoundHandle(BaseHandle):
    """A round that `job.start` began."""

    def result(self, timeout: float | None = None) -> Round:
        """Wait for the `Round`. After `timeout` it raises `TimeoutError`, and the round goes on."""
        timeout = checks.optional_seconds("timeout", timeout)
        return self._result(self._watch().drive(timeout), timeout)

    def as_completed(self) -> Iterator[tuple[int, Any]]:
        """`(index, result)` for each grain, as they finish."""
        self._check_has_results()
        return self._read()

    def _read(self) -> Iterator[tuple[int, Any]]:
        seen = 0
        while self._watch(seen).drive() and (news := self._since(seen)) is not None:
            pairs, seen = news
            yield from pairs


class _Watch(Call):
    """One waiter's view of a round that others may be waiting for too."""

    def __init__(self, call: ListCall | ReduceCall, lock: threading.Lock, seen: int | None) -> None:
        super().__init__(call.connection)
        self.loader = call.loader
        self._call, self._lock, self._seen = call, lock, seen

    def _has_news(self) -> bool:
        return self._seen is not None and isinstance(self._call, ListCall) and len(self._call.chunks) > self._seen

    def is_ready(self) -> bool:
        return self._call.is_ready() or self._has_news()

    def advance(self) -> bool:
        with self._lock:
            try:
                return self._call.advance() or self._has_news()
            except BaseException as error:
                self._call.spoil(error)
                raise

    def cancel(self) -> None:
        self._call.cancel()

    def salvage(self) -> dict[Any, Any]:
        with self._lock:
            return self._call.salvage()
