"""Lets the functions that arrive after `setup`, such as an executor's calls, see the globals that it has changed.

Each function that travels by value brings its own copy of the script's globals, as they are on the client.
"""

from __future__ import annotations

import contextlib
import functools
import math
import pickle
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

Scope = dict[str, Any]

_Cached = functools._lru_cache_wrapper
_ABSENT = object()


class SetupGlobals:
    """Of one job. Make it just before `setup` runs."""

    def __init__(self, setup: Any) -> None:
        self._scopes: dict[int, tuple[Scope, Scope]] = {}  # each with a copy from before
        self._checksums: list[tuple[Scope, str, _Checksum]] = []
        self._latest: dict[str, tuple[Scope, Scope]] = {}  # by module: who had the changed values last, and those
        self._find_used(setup)

    def _find_used(self, setup: Any) -> None:
        """Note the globals that `setup` can reach, and what they hold, since it may change one in place."""
        todo, seen = _Checksum(setup).code, set[object]()
        while todo:
            if id(code := todo.pop()) in seen:
                continue
            seen.add(id(code))
            if isinstance(code, _Cached):
                todo.append(code.__wrapped__)
            elif isinstance(code, type) and code in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS:
                todo += (*code.__bases__, *(getattr(each, "__func__", each) for each in vars(code).values()))
            elif isinstance(code, FunctionType) and "__spec__" not in (scope := code.__globals__):
                self._scopes.setdefault(id(scope), (scope, scope.copy()))
                with contextlib.suppress(ValueError):  # a variable that has no value yet
                    todo += _Checksum([cell.cell_contents for cell in code.__closure__ or ()]).code
                for name in _names_in(code.__code__):
                    if name in scope and (id(scope), name) not in seen:
                        seen.add((id(scope), name))
                        self._checksums.append((scope, name, checksum := _Checksum(scope[name])))
                        todo += checksum.code

    def find_changes(self) -> None:
        """Call it once `setup` has returned."""
        changed = [
            (scope, name)
            for scope, before in self._scopes.values()
            for name, value in scope.items()
            if value is not before.get(name, _ABSENT) and not name.startswith("__")
        ]
        changed += [(scope, name) for scope, name, was in self._checksums if not was.matches(scope.get(name))]
        for scope, name in changed:
            if name in scope:
                self._latest.setdefault(scope.get("__name__", ""), (scope, {}))[1][name] = scope[name]
        self._scopes, self._checksums = {}, []

    def give_to(self, function: FunctionType) -> None:
        """Call it as a function is loaded. What it then assigns to these globals reaches the next one in turn."""
        scope = function.__globals__
        if (module := scope.get("__name__", "")) in self._latest:
            holder, values = self._latest[module]
            if holder is not scope:  # otherwise it is another function of the same pickle, with the client's values
                values = {name: holder.get(name, value) for name, value in values.items()}
            scope.update(values)
            self._latest[module] = scope, values


def _names_in(body: CodeType) -> Iterator[str]:
    yield from body.co_names
    for constant in body.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _Checksum:
    """Of a value's pickle, in which code counts by identity. It stops past `most_bytes`, so a new model is not read."""

    def __init__(self, value: Any, most_bytes: float = math.inf) -> None:
        self.code: list[Any] = []
        self._most_bytes = most_bytes
        self._size = self._crc = 0
        try:
            _Pickler(self).dump(value)
        except Exception:
            self._size = -1

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > self._most_bytes:
            raise OverflowError
        self._crc = zlib.crc32(data, self._crc)

    def skip_if_read_only(self, buffer: pickle.PickleBuffer) -> None:
        if not (raw := buffer.raw()).readonly:
            self.write(raw)

    def matches(self, value: Any) -> bool:
        other = _Checksum(value, self._size)
        return (self._size, self._crc) == (other._size, other._crc)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, 5, checksum.skip_if_read_only)
        self._code = checksum.code

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or not isinstance(value, FunctionType | type | ModuleType | _Cached):
            return NotImplemented
        self._code.append(value)
        return tuple, ((id(value), value.cache_info().currsize if isinstance(value, _Cached) else 0),)
