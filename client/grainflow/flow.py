"""Flows: stages over items, fused into one pass. Each item is one grain, whatever the stages make of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from grainflow import flow_stages as stages
from grainflow import options as checks
from grainflow.options import Options
from grainflow_protocol import values
from grainflow_protocol.program import in_place

T = TypeVar("T")
R = TypeVar("R")
K = TypeVar("K", bound=Hashable)


class _Client(Protocol):
    """The two calls that a flow needs of a `Client` or an `AsyncClient`."""

    @property
    def map(self) -> Callable[..., Any]: ...
    @property
    def map_reduce(self) -> Callable[..., Any]: ...


class _Source:
    """Shared by the flows that branch from one another."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items
        self._is_spent = False

    def take(self) -> Iterable[Any]:
        if self._is_spent:
            raise ValueError("this flow's items are an iterator, which an earlier pass has used up: give it a list")
        self._is_spent = isinstance(self._items, Iterator)
        return self._items


class _Pass(NamedTuple):
    grain: stages.Ending
    reduce: Callable[[Any, Any], Any] | None
    finish: Callable[[Any], Any]
    """Takes the list of the grains' results, or their reduction."""
    nothing: Any = None
    """The reduction of no items."""


class _Flow:
    """What the blocking and the async flow share: everything but the waiting."""

    def __init__(self, items: Iterable[Any], options: Options) -> None:
        if options.get("vectorize") is not None:
            raise TypeError("a flow has no option 'vectorize', as its stages take one value: use client.map")
        self._options = checks.checked(options)
        self._source = _Source(items)
        self._stage = stages.Stage()

    def _then(self, kind: type[stages.Applied], fn: Any) -> Self:
        longer = object.__new__(type(self))
        vars(longer).update(vars(self), _stage=kind(self._stage, checks.function("fn", fn)))
        return longer

    def _to_list(self) -> _Pass:
        if self._stage.is_one_to_one:
            return _Pass(stages.Only(self._stage), None, lambda results: results)
        return _Pass(stages.Listed(self._stage), None, _flattened)

    def _count(self) -> _Pass:
        return _Pass(stages.Counted(self._stage), values.add, int, 0)

    def _sum(self) -> _Pass:
        return self._joined(self._stage, values.add_into, lambda total: total[0] if total else 0)

    def _mean(self) -> _Pass:
        def finish(total: tuple[Any, ...]) -> Any:
            if not total:
                raise ValueError("this flow has no values, so it has no mean")
            value, count = total[0]
            return stages.leafwise(lambda leaf: leaf / count, value)

        return self._joined(stages.Weighed(self._stage), values.add_into, finish)

    def _reduce(self, reduce: Any, initial: Any) -> _Pass:
        reduce = in_place(checks.reducer(reduce))
        start = () if initial is ... else (values.detach(initial),)

        def finish(total: tuple[Any, ...]) -> Any:
            if not start and not total:
                raise ValueError("this flow has no values to reduce, and no initial value to give instead")
            return functools.reduce(reduce, start + total)

        return self._joined(self._stage, reduce, finish)

    def _joined(self, stage: stages.Stage, reduce: Any, finish: Callable[[Any], Any]) -> _Pass:
        join = functools.partial(stages.join_optional, reduce)
        return _Pass(stages.Reduced(stage, reduce), join, lambda total: finish(stages.found(total)))

    def _fold_by(self, key: Any, fold: Any, initial: Any, combine: Any) -> _Pass:
        checks.function("key", key)
        if (initial is ...) != (combine is None):
            raise TypeError(
                "fold_by takes initial and combine together: workers fold apart, and combine(left, right) joins "
                "their totals. If fold can join two values as they are, give neither"
            )
        fold = in_place(checks.reducer(fold))
        combine = fold if combine is None else in_place(checks.reducer(combine))
        grain = stages.Keyed(self._stage, key, fold, () if initial is ... else (initial,))
        return _Pass(grain, functools.partial(stages.join_keyed, combine), dict, {})

    def __iter__(self) -> Any:
        raise TypeError("a flow is lazy, and is not iterable: end it with to_list()")

    def __repr__(self) -> str:
        return f"<grainflow.{type(self).__name__} items{self._stage}>"


def _flattened(results: list[Any]) -> list[Any]:
    # With errors="return", an exception stands for all that its item would have given.
    return functools.reduce(operator.iadd, (each if type(each) is list else [each] for each in results), [])


class Flow(_Flow, Generic[T]):
    """A lazy pipeline, whose stages are fused into one job with one grain per item.

    What passes between stages never travels, and need not be picklable. `map`, `filter`, `choose` and `flat_map` each
    give a new flow. The other methods run the whole pipeline, so an iterator of items serves only once. All but
    `to_list` join values on the workers first.
    """

    def __init__(self, client: _Client, items: Iterable[T], options: Options) -> None:
        super().__init__(items, options)
        self._client = client

    def map(self, fn: Callable[[T], R]) -> Flow[R]:
        """`fn(value)` for each value."""
        return self._then(stages.Map, fn)  # type: ignore[return-value]

    def filter(self, fn: Callable[[T], Any]) -> Flow[T]:
        """The values for which `fn` is true."""
        return self._then(stages.Filter, fn)

    def choose(self, fn: Callable[[T], R | None]) -> Flow[R]:
        """`map`, without the results that are `None`."""
        return self._then(stages.Choose, fn)  # type: ignore[return-value]

    def flat_map(self, fn: Callable[[T], Iterable[R]]) -> Flow[R]:
        """Each value of each iterable that `fn` gives."""
        return self._then(stages.FlatMap, fn)  # type: ignore[return-value]

    def to_list(self) -> list[T]:
        """The values, in order. With `errors="return"`, one exception stands for all of its item's values."""
        listed: list[T] = self._run(self._to_list())
        return listed

    def count(self) -> int:
        """The number of values."""
        return int(self._run(self._count()))

    def sum(self) -> Any:
        """Their total by `gf.add`, or 0 if there are none."""
        return self._run(self._sum())

    def mean(self) -> Any:
        """Their mean, or `ValueError` for none. Integer arrays add as `float64`, and half floats as `float32`."""
        return self._run(self._mean())

    def reduce(self, reduce: Callable[[Any, Any], Any], initial: Any = ...) -> Any:
        """The values joined into one, as by `client.map_reduce`."""
        return self._run(self._reduce(reduce, initial))

    def fold_by(
        self,
        key: Callable[[T], K],
        fold: Callable[[Any, T], Any],
        initial: Any = ...,
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> dict[K, Any]:
        """A dict from each `key(value)`, in order of first appearance, to its values joined by the associative `fold`.

        For totals of another type than the values, also give a neutral `initial`, from a copy of which `fold(total,
        value)` starts in every grain, and `combine(left, right)` to join two totals.
        """
        totals: dict[K, Any] = self._run(self._fold_by(key, fold, initial, combine))
        return totals

    def _run(self, plan: _Pass) -> Any:
        client, items = self._client, self._source.take()
        if plan.reduce is None:
            return plan.finish(client.map(plan.grain, items, **self._options))
        return plan.finish(client.map_reduce(plan.grain, items, plan.reduce, plan.nothing, **self._options))


class AsyncFlow(_Flow, Generic[T]):
    """`Flow`, with its endings awaited."""

    def __init__(self, client: _Client, items: Iterable[T], options: Options) -> None:
        super().__init__(items, options)
        self._client = client

    def map(self, fn: Callable[[T], R]) -> AsyncFlow[R]:
        """`fn(value)` for each value."""
        return self._then(stages.Map, fn)  # type: ignore[return-value]

    def filter(self, fn: Callable[[T], Any]) -> AsyncFlow[T]:
        """The values for which `fn` is true."""
        return self._then(stages.Filter, fn)

    def choose(self, fn: Callable[[T], R | None]) -> AsyncFlow[R]:
        """`map`, without the results that are `None`."""
        return self._then(stages.Choose, fn)  # type: ignore[return-value]

    def flat_map(self, fn: Callable[[T], Iterable[R]]) -> AsyncFlow[R]:
        """Each value of each iterable that `fn` gives."""
        return self._then(stages.FlatMap, fn)  # type: ignore[return-value]

    async def to_list(self) -> list[T]:
        """Run the flow, and give its values in the items' order."""
        listed: list[T] = await self._run(self._to_list())
        return listed

    async def count(self) -> int:
        """Run the flow, and give the number of its values."""
        return int(await self._run(self._count()))

    async def sum(self) -> Any:
        """Run the flow, and add its values with `gf.add`. With no values it is 0."""
        return await self._run(self._sum())

    async def mean(self) -> Any:
        """Run the flow, and give the sum of its values over their number."""
        return await self._run(self._mean())

    async def reduce(self, reduce: Callable[[Any, Any], Any], initial: Any = ...) -> Any:
        """Run the flow, and join its values, as in `Flow.reduce`."""
        return await self._run(self._reduce(reduce, initial))

    async def fold_by(
        self,
        key: Callable[[T], K],
        fold: Callable[[Any, T], Any],
        initial: Any = ...,
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> dict[K, Any]:
        """Run the flow, and give a total for each key, as in `Flow.fold_by`."""
        totals: dict[K, Any] = await self._run(self._fold_by(key, fold, initial, combine))
        return totals

    async def _run(self, plan: _Pass) -> Any:
        client, items = self._client, self._source.take()
        if plan.reduce is None:
            return plan.finish(await client.map(plan.grain, items, **self._options))
        return plan.finish(await client.map_reduce(plan.grain, items, plan.reduce, plan.nothing, **self._options))
