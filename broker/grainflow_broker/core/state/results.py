"""A job's results on their way to its client: the credit that bounds them, and those kept for a client that is away."""

from __future__ import annotations

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import JobSpec, Results
from grainflow_protocol.wire.spans import Span, Spans

_ENTRY_BYTES = 256


class LastStep:
    """For a job with carried state: which grains have been through the latest round, and some of their results.

    A client that submits this round again must get those results, since a grain cannot take the same step twice.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self._stepped = Spans()
        self._results: list[tuple[Results, Payload]] = []
        self._size = 0

    def note_ran(self, start: int, stop: int) -> None:
        self._stepped.add(start, stop)

    def keep(self, results: Results, payload: Payload) -> None:
        self._size += payload_bytes(payload) + _ENTRY_BYTES
        if self._size <= limits.RESULT_WINDOW_BYTES:
            self._results.append((results, payload))

    def replay(self, missing: list[Span]) -> tuple[list[tuple[Results, Payload]], list[Span], list[Span]]:
        """Returns the kept results among `missing`, the rest of it, and the part of that rest that has stepped."""
        rest, found = Spans(missing), []
        for results, payload in self._results:
            if rest.take(results.spans) is not None:
                found.append((results, payload))
        stepped = [piece for span in rest for piece in self._stepped.within(*span)]
        for span in stepped:
            self._stepped.remove(*span)
        return found, list(rest), stepped


class ResultWindow:
    def __init__(self, spec: JobSpec) -> None:
        self.unread_bytes = 0  # that the client has not given credit for
        self.wanted = limits.GRAINS  # the grain that the client is waiting for, which needs no credit
        self.result_bytes = 0.0  # of one grain
        self.value_bytes = 0  # of one node of a reduction
        self.may_hold = True  # whether workers may keep partial reductions until the round's end
        self.last_step: LastStep | None = None
        self.unread_report_bytes = 0
        self.is_dropping_reports = False
        self._spec = spec

    def charge_reports(self, size: int, *, is_dropping: bool) -> None:
        self.unread_report_bytes += size
        self.is_dropping_reports = is_dropping

    def credit_reports(self, size: int) -> None:
        self.unread_report_bytes = max(self.unread_report_bytes - size, 0)

    def charge(self, size: int, grains: int, *, is_typical: bool = False) -> None:
        """Results of this size have been sent. Typical ones also update the estimate for one grain."""
        cost = self._spec.credit_cost(size, grains)
        self.unread_bytes += cost
        if is_typical and grains:
            self.result_bytes = max(cost / grains, 0.75 * self.result_bytes)

    def credit(self, size: int, wanted: int) -> None:
        self.unread_bytes -= size
        self.wanted = wanted

    def reset(self) -> None:
        """The client has a new link, and gives no credit for what went down the old one."""
        self.unread_bytes = self.unread_report_bytes = 0

    def note_value(self, size: int) -> None:
        self.value_bytes = size

    def stop_holding(self) -> None:
        """A partial reduction was lost. Stop holding them, so that short-lived workers still deliver."""
        self.may_hold = False

    def begin_step(self, number: int) -> None:
        self.last_step = LastStep(number)
