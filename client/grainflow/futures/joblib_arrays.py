"""Broadcasts the large arrays that joblib's calls share. A grid search would send its data with every fit."""

from __future__ import annotations

import copy
import operator
import sys
import weakref
from typing import Any

from grainflow.shipping.pickling import make_broadcast
from grainflow_protocol.broadcast import Broadcast


class _StandIn:
    """Loads as the array itself."""

    def __init__(self, handle: Broadcast[Any]) -> None:
        self._handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter("value"), (self._handle,)


class SharedArrays:
    """For one `Parallel`. It knows arrays by identity, as joblib's own back end does."""

    def __init__(self, most_unshared_bytes: int | None) -> None:
        """With None, no array is shared."""
        self._most_unshared_bytes = most_unshared_bytes
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stand_ins: dict[int, _StandIn] = {}

    def clear(self) -> None:
        self._seen.clear()
        self._stand_ins.clear()

    def shared_in(self, batch: Any) -> Any:
        """A copy of joblib's batch of calls, with stand-ins among its arguments."""
        for gone in self._stand_ins.keys() - self._seen.keys():
            del self._stand_ins[gone]
        shared = copy.copy(batch)
        shared.items = [
            (function, tuple(map(self._shared, args)), {name: self._shared(value) for name, value in kwargs.items()})
            for function, args, kwargs in batch.items
        ]
        return shared

    def _shared(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap):
            return value
        if self._most_unshared_bytes is None or value.nbytes <= self._most_unshared_bytes or value.dtype.hasobject:
            return value
        key = id(value)
        if self._seen.get(key) is not value:  # a value that only one call uses is not worth caching on the hosts
            self._seen[key] = value
            self._stand_ins.pop(key, None)
            return value
        if key not in self._stand_ins:
            self._stand_ins[key] = _StandIn(make_broadcast(value))
        return self._stand_ins[key]
