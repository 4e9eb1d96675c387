"""Lets the functions that arrive after `setup`, such as an executor's calls, see the variables that it has changed.

Each pickle brings its own copy of the script's globals, as they are on the client, and each function its own copy of
the variables of the functions around it.
"""

from __future__ import annotations

import functools
import pickle
import zlib
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

Scope = dict[str, Any]

_Cached = functools._lru_cache_wrapper
_ABSENT = object()
_MOST_BYTES = 16 << 20  # a larger value would take too long to compare, so it counts as changed


class SetupGlobals:
    """Of one job. Make it just before `setup` runs."""

    def __init__(self, setup: Any) -> None:
        self._setup = setup
        self._scopes: dict[int, tuple[Scope, Scope]] = {}  # each with a copy from before
        self._checksums: list[tuple[Scope, str, _Checksum]] = []
        self._latest: dict[str, tuple[Scope, Scope]] = {}  # by module: who had the changed values last, and those
        self._used_cells: list[tuple[str, CellType, Any, _Checksum]] = []
        self._cells: dict[str, CellType] = {}  # for each changed variable, the cell that had it last
        self._find_used(setup)

    def _find_used(self, setup: Any) -> None:
        """Note the variables that `setup` can reach, and what they hold, since it may change one in place."""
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
                for name, cell in _cells_of(code):
                    todo += (checksum := _Checksum(value := _contents(cell))).code
                    if self._is_beside_setup(code):
                        self._used_cells.append((name, cell, value, checksum))
                for name in _names_in(code.__code__):
                    if name in scope and (id(scope), name) not in seen:
                        seen.add((id(scope), name))
                        self._checksums.append((scope, name, checksum := _Checksum(scope[name])))
                        todo += checksum.code

    def find_changes(self, program: list[FunctionType]) -> None:
        """Call it once `setup` has returned, with the functions that came with it."""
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
        for name, cell, value, was in self._used_cells:
            if (now := _contents(cell)) is not value:
                self._cells[name] = cell
            elif not was.matches(now):
                self._cells.setdefault(name, cell)
        self._scopes, self._checksums, self._used_cells = {}, [], []
        for function in program:
            self._fill_cells(function)

    def give_to(self, function: FunctionType) -> None:
        """Call it as a function is loaded. What it then assigns to these variables reaches the next one in turn."""
        scope = function.__globals__
        if (module := scope.get("__name__", "")) in self._latest:
            holder, values = self._latest[module]
            if holder is not scope:  # otherwise it is another function of the same pickle, with the client's values
                values = {name: holder.get(name, value) for name, value in values.items()}
            scope.update(values)
            self._latest[module] = scope, values
        self._fill_cells(function)

    def _fill_cells(self, function: FunctionType) -> None:
        for name, cell in _cells_of(function) if self._cells and self._is_beside_setup(function) else ():
            if name in self._cells and (value := _contents(self._cells[name])) is not _ABSENT:
                cell.cell_contents, self._cells[name] = value, cell

    def _is_beside_setup(self, function: FunctionType) -> bool:
        """Whether one function defines both. Two that one `def` has made, as in a decorator, share no variables."""
        if type(self._setup) is not FunctionType:
            return False
        ours, theirs = self._setup.__code__, function.__code__
        is_other_def = (ours.co_firstlineno, ours.co_name) != (theirs.co_firstlineno, theirs.co_name)
        return function is self._setup or (is_other_def and _enclosing(ours) == _enclosing(theirs))


def _enclosing(body: CodeType) -> tuple[str, str]:
    return body.co_filename, body.co_qualname.rpartition(".<locals>")[0]


def _cells_of(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _ABSENT


def _names_in(body: CodeType) -> Iterator[str]:
    yield from body.co_names
    for constant in body.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class _Checksum:
    """Of a value's pickle, in which code counts by identity. It stops past `most_bytes`, so a new model is not read."""

    def __init__(self, value: Any, most_bytes: int = _MOST_BYTES) -> None:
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
        return self._size >= 0 and (self._size, self._crc) == (other._size, other._crc)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, 5, checksum.skip_if_read_only)
        self._code = checksum.code

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or not isinstance(value, FunctionType | type | ModuleType | _Cached):
            return NotImplemented
        self._code.append(value)
        return tuple, ((id(value), value.cache_info().currsize if isinstance(value, _Cached) else 0),)
