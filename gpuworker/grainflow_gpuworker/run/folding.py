"""Reducing on the worker: within a slice, and then across slices, lanes and batches."""

from __future__ import annotations

import operator
from typing import Any

from grainflow_protocol import payloads, values
from grainflow_protocol.grain import Device
from grainflow_protocol.program import in_place
from grainflow_protocol.tree import Fold, Reduce, new_fold
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.spans import Span, Spans

# A partial value is sent early, so that a fault cannot lose its work, once sending it over a 100 MB/s link would take
# under 1% of the time that the work took.
_BYTES_PER_SECOND_OF_WORK = 1e6
_FREE_BYTES = 32 * limits.KIB
_DEVICE_HOLD_S = 1.0  # device values are held this long, since the client cannot join them itself


class SliceFold:
    """Reduces the results of one slice, which are leaves of the reduction tree."""

    def __init__(self, reduce: Reduce, reproducible: bool) -> None:
        self._reduce = reduce
        self._reproducible = reproducible
        self.fold = new_fold(in_place(reduce), reproducible)

    def add(self, index: int, leaf: Any) -> None:
        # A leaf may be the grain's own state or scratch space, so it is copied unless `add` only reads it at once.
        is_used_up = len(self.fold) and self._reduce is values.add and (index % 2 or not self._reproducible)
        self.fold.add(index, 1, leaf if is_used_up else values.detach(leaf))

    def add_all(self, start: int, leaves: list[Any]) -> bool:
        """Add consecutive leaves. Returns whether all were immutable, in which case they need no copies."""
        kinds = set(map(type, leaves))
        if tuple in kinds or not all(values.is_atom(leaves[list(map(type, leaves)).index(kind)]) for kind in kinds):
            for index, leaf in enumerate(leaves, start):
                self.add(index, leaf)
            return all(map(values.is_atom, leaves))
        is_plain_sum = self._reduce is values.add and kinds <= {int, float, complex, bool}
        self.fold.add_run(start, leaves, operator.add if is_plain_sum else self._reduce)
        return True


class HeldFold:
    """One round's tree nodes that have not been sent. No kernel is still writing them, so any lane may read them."""

    def __init__(self, reduce: Reduce, reproducible: bool, serial: int, on_device: bool) -> None:
        self.serial = serial
        self.on_device = on_device
        self._reduce = in_place(reduce)
        self._reproducible = reproducible
        self._operands: list[Any] = []
        self._reset()

    def _reset(self) -> None:
        self._fold = new_fold(self._reduce_and_keep, self._reproducible)
        self._spans = Spans()
        self._work_s = 0.0

    def _reduce_and_keep(self, left: Any, right: Any) -> Any:
        # The operands are kept until the kernel has run. Otherwise another lane's pool could reuse their memory.
        self._operands += (left, right)
        return self._reduce(left, right)

    def absorb(self, partial: Fold, span: Span, work_s: float, device: Device) -> None:
        try:
            for node in partial.nodes():
                self._fold.add(*node)
        finally:
            if self._operands:
                device.synchronize()
                self._operands.clear()
        self._spans.add(*span)
        self._work_s += work_s

    def __bool__(self) -> bool:
        return bool(self._spans)

    def node_bytes(self) -> int:
        return values.estimate_bytes(self._fold.nodes()[0][2]) if len(self._fold) else 0

    def is_worth_sending(self, node_bytes: int) -> bool:
        size = node_bytes * len(self._fold)
        if size > limits.HELD_VALUE_BYTES and len(self._fold) > 1:
            return True
        if self.on_device and self._work_s < _DEVICE_HOLD_S:
            return False
        return size <= _FREE_BYTES + self._work_s * _BYTES_PER_SECOND_OF_WORK

    def take(self, device: Device) -> tuple[list[Span], payloads.Dump]:
        spans, nodes = list(self._spans), self._fold.nodes()
        self._reset()
        dump = payloads.Dump(nodes, device=device)
        device.synchronize()
        self.on_device = dump.has_device_arrays
        return spans, dump
