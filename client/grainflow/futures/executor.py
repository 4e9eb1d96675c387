"""`client.executor()`."""

from __future__ import annotations

import concurrent.futures
import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from grainflow import options as checks
from grainflow.calls.status import BuiltCall
from grainflow.futures.call_queue import Call, CallQueue, count_lanes, prepare_stream
from grainflow.futures.future import CallFuture
from grainflow.options import Options
from grainflow.session import Session
from grainflow.shipping import pickling
from grainflow_protocol.errors import GrainflowError

P = ParamSpec("P")
R = TypeVar("R")

_REFUSED = {
    "errors": "each future holds its own exception",
    "max_errors": "each future holds its own exception",
    "vectorize": "each call has its own function",
    "checkpoint": "it has no fixed list of items",
    "key": "it has no fixed list of items",
    "max_workers": "it uses every worker of the cluster",
}


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` on the cluster. `client.executor()` makes one.

    Its `map` ignores `chunksize`, since batches size themselves. A program does not exit before its futures are done.
    """

    def __init__(self, session: Session, options: Options, *, most_calls: int | None = None) -> None:
        """`most_calls` is how many may be out on the cluster at once."""
        for name, reason in _REFUSED.items():
            if options.get(name) is not None:
                raise TypeError(f"an executor has no option {name!r}, as {reason}")
        self._options = checks.checked(options)
        self._connection = session.connection
        self._connection.check_open()
        prepare_stream(self._options)  # so that a bad `setup` is this call's error
        self._numbers = itertools.count()
        self._queue = CallQueue(session, self._options, most_calls)
        # It takes no lock, since the garbage collector may call it at any point.
        weakref.finalize(self, setattr, self._queue, "is_shut", True).atexit = False

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedule a call. The function, what it captured and the arguments are copied now."""
        queue = self._queue
        queue.check_open()
        future: CallFuture[R] = CallFuture()
        number = next(self._numbers)
        try:
            packed = queue.packer.pack(fn, args, kwargs)
        except GrainflowError as error:
            future.set_exception(error)
        else:
            queue.put(Call(future, number, pickling.name_of(fn), *packed))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. Ctrl-C during the wait calls `terminate`."""
        self._queue.shut(cancel=cancel_futures)
        try:
            if wait:
                self._queue.join()
        except KeyboardInterrupt:
            self.terminate()
            raise

    def terminate(self) -> None:
        """Shut down at once. Waiting calls are cancelled, and running ones fail with `Cancelled`."""
        self._queue.shut(abort=True)
        self._queue.join()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.terminate()
        else:
            self.shutdown()

    @property
    def lanes(self) -> int:
        """How many calls the cluster can run at once, as it is now."""
        call = BuiltCall(self._connection, on_all=False)
        call.drive()
        return count_lanes(call.workers, self._options)

    @property
    def _max_workers(self) -> int:
        """Dask keeps this many tasks submitted. The second of each lane hides the round trip."""
        return 2 * max(self.lanes, 1)

    def __reduce__(self) -> Any:
        raise TypeError("an executor stays in its own process, so a grain cannot use it")
