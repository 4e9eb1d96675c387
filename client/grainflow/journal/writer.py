"""The thread that owns the journal's file, so that the disk holds up neither the link nor the caller."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from grainflow.journal.database import Database, explain
from grainflow_protocol.errors import CheckpointError

T = TypeVar("T")
Action = Callable[[Database], Any]
_Task = tuple[Action, Future[Any] | None]

COMMIT_S = 0.5


class Writer:
    """Actions run in order. A commit comes between two of them, never inside one."""

    def __init__(self, path: str, before_commit: Action) -> None:
        self.error: CheckpointError | None = None  # once this is set, nothing more is written
        self._path = path
        self._before_commit = before_commit
        # A SimpleQueue, since the garbage collector may close the journal from inside another `put`.
        self._actions: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="grainflow-journal", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # such as Ctrl-C, after which the thread may be running
            self._actions.put(None)
            raise

    def later(self, action: Action) -> None:
        self._actions.put((action, None))

    def now(self, action: Callable[[Database], T]) -> T:
        answer: Future[T] = Future()
        self._actions.put((action, answer))
        while self._thread.is_alive():
            with contextlib.suppress(TimeoutError):
                return answer.result(0.05)
        if answer.done():
            return answer.result()
        raise self.error or CheckpointError(f"the checkpoint {self._path!r} is closed")

    def close(self) -> None:
        """Commit, and let go of the file."""
        self._actions.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        # The file is opened for the first action, since only then is there an owner who will close it.
        if (first := self._actions.get()) is None:
            return
        try:
            with contextlib.closing(Database(self._path)) as database:
                self._serve(database, first)
        except BaseException as error:
            self.error = explain(self._path, error)

    def _serve(self, database: Database, first: _Task) -> None:
        _do(database, *first)
        due_s: float | None = time.monotonic() + COMMIT_S
        while True:
            with contextlib.suppress(queue.Empty):
                timeout_s = None if due_s is None else max(due_s - time.monotonic(), 0)
                if (task := self._actions.get(timeout=timeout_s)) is None:
                    break
                _do(database, *task)
                due_s = due_s or time.monotonic() + COMMIT_S
            if due_s is not None and time.monotonic() >= due_s:
                due_s = None
                self._commit(database)
        self._commit(database)

    def _commit(self, database: Database) -> None:
        self._before_commit(database)
        database.commit()


def _do(database: Database, action: Action, answer: Future[Any] | None) -> None:
    result = action(database)
    if answer is not None:
        answer.set_result(result)
