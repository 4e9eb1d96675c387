"""The code of a job, as the client sends it and a worker runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from grainflow_protocol import current, payloads, tensors, values
from grainflow_protocol.classes import Definitions
from grainflow_protocol.errors import WorkerLost
from grainflow_protocol.tree import Fold, Reduce, new_fold
from grainflow_protocol.wire.link import Payload


class Program(NamedTuple):
    function: Any  # a callable, or a Grain class
    setup: Callable[[Any], Any] | None
    reduce: Reduce | None
    items: range | None
    definitions: Definitions = Definitions()  # must stay last, since pickling the other fields fills it


class WithoutItem(NamedTuple):
    function: Callable[[], Any]

    def __call__(self, item: Any) -> Any:
        return self.function()


class BrokenHistory(NamedTuple):
    """Sent in place of rounds that cannot be replayed. Only a grain that has never given a result may be rebuilt."""

    seen: list[tuple[int, int]]
    reason: str

    def for_grain(self, index: int) -> list[Any]:
        if any(start <= index < stop for start, stop in self.seen):
            raise WorkerLost(self.reason)
        return []


class InterruptedHistory(NamedTuple):
    """Rounds whose last was cancelled. Only the grains whose results had arrived take that last step again."""

    rounds: list[Any]
    stepped: list[tuple[int, int]]

    def for_grain(self, index: int) -> list[Any]:
        return self.rounds if any(start <= index < stop for start, stop in self.stepped) else self.rounds[:-1]


def in_place(reduce: Reduce) -> Reduce:
    """Return the fastest form of `reduce`, which may change its left operand. The caller must own that operand."""
    return values.add_into if reduce is values.add else reduce


def finish(fold: Fold, reduce: Reduce, initial: tuple[Any, ...]) -> Any:
    """Return the final value of a complete reduction. `initial` holds one value or none."""
    if not len(fold):
        return initial[0]
    return reduce(initial[0], fold.total()) if initial else fold.total()


class Merge(NamedTuple):
    """Partial reductions that hold device values. The client sends this to a worker as a grain, to join them."""

    reduce: Reduce
    reproducible: bool
    partials: list[tuple[Payload, bool]]  # each with whether it came from a device
    initial: list[Payload]
    final: bool

    def run(self) -> Any:
        device = current.device()
        fold = new_fold(in_place(self.reduce), self.reproducible)
        example = None
        for payload, on_device in sorted(self.partials, key=lambda partial: not partial[1]):
            for start, size, value in payloads.load(payload, device, land_all=not on_device):
                if on_device:
                    example = value
                fold.add(start, size, value if on_device else _placed_like(value, example))
        if self.final:
            initial = [payloads.load(payload, device, land_all=True) for payload in self.initial]
            return finish(fold, self.reduce, tuple(_placed_like(value, example) for value in initial))
        dump = payloads.Dump(fold.nodes(), device=device)
        device.synchronize()
        return list(map(bytes, dump.parts))


def _placed_like(value: Any, example: Any) -> Any:
    """Move the arrays in `value` to the side, host or device, on which `example` has its own."""
    if tensors.is_tensor(value) and tensors.is_tensor(example):
        return value.to(example.device)
    if values.is_device_array(value):
        return value.get() if type(example) is sys.modules["numpy"].ndarray else value
    if isinstance(value, dict) and isinstance(example, dict):
        for key in value.keys() & example.keys():
            value[key] = _placed_like(value[key], example[key])
    elif isinstance(value, tuple | list) and type(example) is type(value) and len(value) == len(example):
        return getattr(value, "_make", type(value))(map(_placed_like, value, example))
    return value
