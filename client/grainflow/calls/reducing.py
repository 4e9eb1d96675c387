"""The call behind `map_reduce`, and the rounds of a job that reduces."""

from __future__ import annotations

import dataclasses
import functools
import operator
import time
from collections.abc import Callable
from typing import Any

from grainflow import options as checks
from grainflow.calls import results
from grainflow.calls.base import ListCall, RoundCall
from grainflow.calls.prepare import prepare
from grainflow.engine.loader import Loader
from grainflow.ledger.round import Arrival, RoundLedger
from grainflow.round import Round
from grainflow.shipping import pickling
from grainflow_protocol import failures, payloads, program, values
from grainflow_protocol.files import keyed_results
from grainflow_protocol.tree import new_fold
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Results
from grainflow_protocol.wire.spans import Spans

_COMPACT_AT_BYTES = 16 * limits.MIB
_MERGE_AT_COUNT = 512
_MERGE_AT_BYTES = 512 * limits.MIB


class _Unopened:
    """Unpickles as the one result in a dump. Loading that here would move its arrays to the host."""

    def __init__(self, parts: Payload) -> None:
        self._listed = payloads.Frozen(None)
        self._listed.parts = [bytes(parts[0]), *parts[1:]]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._listed, 0)


class ReduceCall(RoundCall):
    """Joins the workers' partial reductions. Those that hold device values are joined by a worker."""

    def __init__(
        self,
        loader: Loader,
        round: RoundLedger | None = None,
        initial: tuple[Any, ...] = (),
    ) -> None:
        assert loader.reduce is not None
        self._reduce = loader.reduce
        self._initial = tuple(map(values.detach, initial))
        self._fold = new_fold(program.in_place(self._reduce), loader.ledger.spec.reproducible)
        self._from_devices: list[Payload] = []
        self._merged_bytes = self._compacted_bytes = 0
        self._merging: list[Payload] = []
        self._taken = Spans()
        self._merge: ListCall | None = None
        self._is_final = False
        self._value: list[Any] = []
        super().__init__(loader, round)

    def _take(self, arrival: Arrival) -> None:
        message = arrival.message
        assert isinstance(message, Results)
        self._credit.append(arrival._replace(payload=()))
        if not self.ledger.spec.reduces:
            self._take_keyed(message, arrival.payload)
        elif message.on_device:
            self._from_devices.append(arrival.payload)
        else:
            for node in results.load(iter(arrival.payload), message, message.spans[0][0], message.spans[-1][1]):
                _reducing(self._fold.add, *node)
        for span in message.spans:
            self._taken.add(*span)

    def _take_keyed(self, message: Results, payload: Payload) -> None:
        """Each result is a leaf of the same tree."""
        for (start, stop), (parts, on_device) in zip(message.spans, keyed_results.split(payload), strict=True):
            if on_device:
                self._from_devices.append(payloads.dump([(start, 1, _Unopened(parts))]))
            else:
                _reducing(self._fold.add, start, 1, *results.load(iter(parts), message, start, stop))

    def _compact_checkpoint(self) -> None:
        """Partial values would pile up in the journal, where their sum takes the room of a few."""
        checkpoint = self.loader.checkpoint
        if checkpoint is None or checkpoint.kept_bytes < _COMPACT_AT_BYTES + 4 * self._compacted_bytes:
            return
        folded = payloads.dump(self._fold.nodes(), snapshot=True)
        self._compacted_bytes = payload_bytes(folded) + sum(map(payload_bytes, self._from_devices))
        with self.connection:
            if not self.round.is_over:
                checkpoint.compact(self.round, list(self._taken), folded, self._from_devices)

    def salvage(self) -> dict[Any, Any]:
        self._take_what_loads()
        nodes = self._fold.nodes()
        nodes += [node for payload in (*self._merging, *self._from_devices) for node in payloads.load(payload)]
        if self.ledger.spec.reproducible:
            return {range(start, start + size): value for start, size, value in sorted(nodes, key=lambda node: node[0])}
        total = [functools.reduce(self._reduce, [values.detach(node[2]) for node in nodes])] if nodes else []
        return {tuple(range(*span) for span in self._taken): value for value in total}

    def is_ready(self) -> bool:
        return super().is_ready() if self._merge is None else self._merge.is_ready()

    def advance(self) -> bool:
        if self._value or self.error is not None:
            return True
        if self._merge is not None:
            if not self._merge.advance():
                return False
            self._end_merge(self._merge)
            return self.advance()
        is_over = super().advance()
        if self.ledger.spec.paced:
            self._give_credit()
        if self.error is not None:
            return True
        self._compact_checkpoint()
        size = sum(map(payload_bytes, self._from_devices))
        is_full = len(self._from_devices) >= _MERGE_AT_COUNT or size > _MERGE_AT_BYTES + 2 * self._merged_bytes
        if self._from_devices and (is_over or is_full):
            self._start_merge(is_over)
            return False
        return is_over

    def _start_merge(self, is_final: bool) -> None:
        partials = [(list(map(bytes, payload)), True) for payload in self._from_devices]
        initial: list[Payload] = []
        self._merging, self._from_devices, self._is_final = self._from_devices, [], is_final
        if is_final:
            try:
                partials.append((list(map(bytes, payloads.dump(self._fold.nodes()))), False))
                initial = [list(map(bytes, payloads.dump(value))) for value in self._initial]
            except Exception as error:
                raise pickling.cannot_send("initial", error) from error
        spec = self.ledger.spec
        merge = program.Merge(self._reduce, spec.reproducible, list(partials), initial, is_final)
        options: checks.Options = {
            "name": spec.name,
            "progress": False,
            "wait": self.loader.options.get("wait"),
        }
        if (needs := self.loader.options.get("needs")) is not None:
            options["needs"] = dataclasses.replace(needs, memory=0)  # the open job still holds that memory
        self._merge = ListCall(Loader(self.connection, prepare("whole", program.Merge.run, [merge], None, options)))

    def _end_merge(self, merge: ListCall) -> None:
        self._merge = None
        if merge.error is not None:
            self.error = merge.error
            self.cancel()
        elif self._is_final:
            self._value = merge.outcome()
            self.round.ended_s = time.monotonic()
        else:
            self._merging = []
            self._from_devices.append(merge.outcome()[0])
            self._merged_bytes = payload_bytes(self._from_devices[-1])

    def cancel(self) -> None:
        if self._merge is not None:
            self._merge.cancel()
        super().cancel()

    def outcome(self) -> Any:
        self.check()
        if not self._value:
            if not len(self._fold) and not self._initial:
                raise ValueError("there are no items to reduce, and no initial value to give instead")
            try:
                self._value = [_reducing(program.finish, self._fold, self._reduce, self._initial)]
            except BaseException as error:
                self.spoil(error)
                raise
        return self._value[0]

    def as_round(self) -> Round:
        return self.summary(None, self.outcome())


def _reducing(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except Exception as error:
        failures.add_note(error, "It was raised by the job's reduce.")
        raise
