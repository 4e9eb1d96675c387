"""The part of a flow that runs on the workers: a chain of stages, and the ending that makes a grain of it.

Checkpoints hold fingerprints of these objects, so this module's path, its names and their attributes must stay.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from grainflow.shipping import pickling
from grainflow_protocol import values

_DROPPED = object()


class Stage:
    """The start of a chain, which gives the item itself."""

    is_one_to_one = True
    may_give_many = False

    def outputs(self, item: Any) -> Iterable[Any]:
        return (item,)

    def only_output(self, item: Any) -> Any:
        """Quicker, for a chain with no `flat_map`. It may be `_DROPPED`."""
        return item

    def functions(self) -> list[Any]:
        return []

    def __str__(self) -> str:
        return ""


class Applied(Stage):
    """Its `outputs` are generators: the built-in `map` would take a function's StopIteration for the end."""

    method = ""

    def __init__(self, before: Stage, function: Callable[[Any], Any]) -> None:
        self.before = before
        self.function = function
        self.is_one_to_one = type(self).is_one_to_one and before.is_one_to_one
        self.may_give_many = type(self).may_give_many or before.may_give_many

    def functions(self) -> list[Any]:
        return [*self.before.functions(), self.function]

    def __str__(self) -> str:
        return f"{self.before}.{self.method}({pickling.name_of(self.function)})"


class Map(Applied):
    method = "map"

    def outputs(self, item: Any) -> Iterator[Any]:
        for value in self.before.outputs(item):
            yield self.function(value)

    def only_output(self, item: Any) -> Any:
        value = self.before.only_output(item)
        return value if value is _DROPPED else self.function(value)


class Filter(Applied):
    method = "filter"
    is_one_to_one = False

    def outputs(self, item: Any) -> Iterator[Any]:
        for value in self.before.outputs(item):
            if self.function(value):
                yield value

    def only_output(self, item: Any) -> Any:
        value = self.before.only_output(item)
        return value if value is _DROPPED or self.function(value) else _DROPPED


class Choose(Applied):
    method = "choose"
    is_one_to_one = False

    def outputs(self, item: Any) -> Iterator[Any]:
        for value in self.before.outputs(item):
            if (chosen := self.function(value)) is not None:
                yield chosen

    def only_output(self, item: Any) -> Any:
        value = self.before.only_output(item)
        return _DROPPED if value is _DROPPED or (chosen := self.function(value)) is None else chosen


class FlatMap(Applied):
    method = "flat_map"
    is_one_to_one = False
    may_give_many = True

    def outputs(self, item: Any) -> Iterator[Any]:
        for value in self.before.outputs(item):
            many = self.function(value)
            if not hasattr(many, "__iter__") and not hasattr(many, "__getitem__"):
                name, kind = pickling.name_of(self.function), type(many).__name__
                raise TypeError(f"flat_map needs an iterable from {name}, which returned a {kind}")
            yield from many


class Weighed(Map):
    """For a mean: each value with a count of one. It is not shown as a stage."""

    def __init__(self, before: Stage) -> None:
        super().__init__(before, _weighed)

    def functions(self) -> list[Any]:
        return self.before.functions()


def _weighed(value: Any) -> tuple[Any, int]:
    return value if type(value) in (int, float) else leafwise(_widened, value), 1


def _widened(leaf: Any) -> Any:
    """As `numpy.mean` does, since a sum of bytes or of half floats soon overflows."""
    kind = getattr(getattr(leaf, "dtype", None), "kind", "")
    if kind in ("b", "i", "u"):
        return leaf.astype("float64")
    return leaf.astype("float32") if kind == "f" and leaf.dtype.itemsize < 4 else leaf


def leafwise(change: Callable[[Any], Any], value: Any) -> Any:
    """Goes into tuples and dicts, as `gf.add` does."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(leafwise(change, inner) for inner in value)
    if isinstance(value, dict):
        changed = copy.copy(value)  # a Counter stays one
        for key, inner in value.items():
            changed[key] = leafwise(change, inner)
        return changed
    return change(value)


class Ending:
    """A job's function."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        functions = stage.functions()
        # The job is displayed under its name, and its speeds are remembered under its digest.
        self.__name__ = " | ".join(["flow", *map(pickling.name_of, functions)])
        self.__qualname__ = " ".join([type(self).__name__, *map(pickling.digest, functions)])

    def __call__(self, item: Any) -> Any:
        raise NotImplementedError


class Only(Ending):
    def __call__(self, item: Any) -> Any:
        return self.stage.only_output(item)


class Listed(Ending):
    def __call__(self, item: Any) -> list[Any]:
        if self.stage.may_give_many:
            return list(self.stage.outputs(item))
        return [] if (value := self.stage.only_output(item)) is _DROPPED else [value]


class Counted(Ending):
    def __call__(self, item: Any) -> int:
        if self.stage.may_give_many:
            return sum(1 for _ in self.stage.outputs(item))
        return int(self.stage.only_output(item) is not _DROPPED)


class _ValueNone:
    """Stands for a value that is `None`, where `None` itself says that there is no value."""


class Reduced(Ending):
    """Gives the item's values joined, or `None` if it had none. Workers fold bare numbers far quicker than wrapped."""

    def __init__(self, stage: Stage, reduce: Callable[[Any, Any], Any]) -> None:
        super().__init__(stage)
        self.reduce = reduce

    def __call__(self, item: Any) -> Any:
        total = _DROPPED
        if self.stage.may_give_many:
            for value in self.stage.outputs(item):
                total = values.detach(value) if total is _DROPPED else _joined(self.reduce, total, value)
        else:
            total = self.stage.only_output(item)
        return None if total is _DROPPED else _ValueNone if total is None else total


class Keyed(Ending):
    def __init__(
        self, stage: Stage, key: Callable[[Any], Any], fold: Callable[[Any, Any], Any], initial: tuple[Any, ...]
    ) -> None:
        super().__init__(stage)
        self.key = key
        self.fold = fold
        self.initial = initial

    def __call__(self, item: Any) -> dict[Any, Any]:
        totals: dict[Any, Any] = {}
        for value in self.stage.outputs(item):
            key = self.key(value)
            if values.is_device_array(key) and not key.ndim:
                key = key.item()  # where NumPy gives a scalar, CuPy gives an array, which has no hash
            if key in totals:
                totals[key] = _joined(self.fold, totals[key], value)
            elif self.initial:
                totals[key] = _joined(self.fold, values.detach(self.initial[0]), value)
            else:
                totals[key] = values.detach(value)
        return totals


def _joined(reduce: Callable[[Any, Any], Any], total: Any, value: Any) -> Any:
    # The value may be a stage's own state or scratch space, which `reduce` might keep and later change.
    return reduce(total, value if reduce is values.add_into else values.detach(value))


def join_optional(reduce: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    total = reduce(None if left is _ValueNone else left, None if right is _ValueNone else right)
    return _ValueNone if total is None else total


def found(total: Any) -> tuple[Any, ...]:
    """What `Reduced` and `join_optional` gave, as a tuple of one value or none."""
    return () if total is None else (None if total is _ValueNone else total,)


def join_keyed(combine: Callable[[Any, Any], Any], left: dict[Any, Any], right: dict[Any, Any]) -> dict[Any, Any]:
    for key, total in right.items():
        left[key] = combine(left[key], total) if key in left else total
    return left
