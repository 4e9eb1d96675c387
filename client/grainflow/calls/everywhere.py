"""The call behind `on_each_worker`: a job of one grain for each worker, which no other may take."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from grainflow import options as checks
from grainflow.calls.base import Call, ListCall
from grainflow.calls.prepare import prepare
from grainflow.calls.status import BuiltCall, StatusCall
from grainflow.engine.connection import Connection
from grainflow.engine.loader import Loader
from grainflow.options import Options
from grainflow_protocol.errors import NoWorkers
from grainflow_protocol.program import WithoutItem
from grainflow_protocol.wire.dialer import PYTHON
from grainflow_protocol.wire.messages import WaitReason

_AT_ONCE = 256
_COMEBACK_S = 3.0  # a worker that is being restarted keeps its name


class EverywhereCall(Call):
    def __init__(self, connection: Connection, function: Callable[[], Any], options: Options) -> None:
        super().__init__(connection)
        for name in ("checkpoint", "key", "vectorize", "speculate", "isolate"):
            if options.get(name):
                raise TypeError(f"on_each_worker has no option {name!r}, as it makes one call on each worker")
        self._function = WithoutItem(checks.function("fn", function))
        self._options: Options = {"wait": _COMEBACK_S, "progress": False, **checks.checked(options)}
        self._status: StatusCall | None = BuiltCall(connection, on_all=True)
        self._names: deque[str] = deque()
        self._calls: dict[str, ListCall] = {}
        self._results: dict[str, Any] = {}
        self._error: BaseException | None = None

    def is_ready(self) -> bool:
        if self._status is not None:
            return self._status.is_ready()
        return any(call.is_ready() or _is_unfit(call) for call in self._calls.values())

    def advance(self) -> bool:
        if self._status is not None:
            if not self._status.advance():
                return False
            workers, self._status = self._status.workers, None
            self._names += [each.name for each in workers if each.python == PYTHON and each.state != "draining"]
        for name, call in list(self._calls.items()):
            if _is_unfit(call):
                self._calls.pop(name).cancel()
            elif call.advance():
                del self._calls[name]
                if call.error is None:
                    self._results[name] = call.outcome()[0]
                elif not isinstance(call.round.error, NoWorkers):  # otherwise the worker has left
                    self._error = call.error
                    self.cancel()
                    return True
        while self._names and len(self._calls) < _AT_ONCE:
            name = self._names.popleft()
            submission = prepare("whole", self._function, range(1), None, self._options, only=name)
            self._calls[name] = ListCall(Loader(self.connection, submission))
        return not self._calls

    def cancel(self) -> None:
        for call in (self._status, *self._calls.values()):
            if call is not None:
                call.cancel()

    def salvage(self) -> dict[str, Any]:
        return dict(sorted(self._results.items()))

    def outcome(self) -> dict[str, Any]:
        if self._error is not None:
            self.end_early(self._error)
            raise self._error
        return self.salvage()


def _is_unfit(call: ListCall) -> bool:
    """A worker that lacks the job's `needs` is left out at once."""
    return call.ledger.waiting is not None and call.ledger.wait_reason is WaitReason.NEEDS
