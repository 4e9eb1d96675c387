"""Digests of values that are the same in every process, and differ when workers would receive something else.

Each value is taken apart by the pickler that sends it. Its pickle itself would not do: that holds the order of sets,
which objects are shared, line numbers and random class ids. What travels by name is noted in `uses`, for `sources.py`.
"""

from __future__ import annotations

import enum
import hashlib
import inspect
import marshal
import pickle
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from grainflow.journal.contents import Contents
from grainflow.journal.uses import Reads, Uses, reads_of
from grainflow_protocol import payloads
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.files.inputs import File
from grainflow_protocol.reducers import loaders
from grainflow_protocol.wire import limits

_SCALARS = {int, float, complex, bool, str, bytes, type(None)}
# What Python keeps in a class for itself. A dataclass's `__doc__` may hold addresses.
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__static_attributes__", "__annotate_func__", "_value2member_map_"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_NAMED_TYPES = (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType)  # pickled with a random id
_NAMED_TYPE_FIELDS = ("name", "bound", "constraints", "supertype")
# By module. Each process seeds these afresh, and values such as `scipy.stats.norm` hold one without drawing from it.
_GLOBAL_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_DEEPEST = 100_000  # far more than can be pickled, but an object may make new parts without end
_SET = b"set"
_COMMANDS = "grainflow_protocol.commands.command"  # which only a job that has one imports

Opened = tuple[bytes, Iterable[Any]]  # a value's own bytes, and the values inside it
_Known = dict[int, tuple[bytes | int, Any]]  # by id: a digest, or the depth of one under way; and the value itself


def digest_of(*parts: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.digest()


def _plain(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # the last version that does not record sharing


def _name_of(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


class Fingerprinter:
    """Its public fields collect what it has met."""

    def __init__(self, contents: Contents | None = None) -> None:
        self.uses = Uses()
        self.has_new_uses = False
        self.classes: dict[str, type] = {}  # those that travel by value, by name
        self.broadcasts: dict[str, Broadcast[Any]] = {}  # by fingerprint
        self.unknown: set[str] = set()  # what could not be taken apart
        self._pickler = payloads.Dump(None)
        self._contents = contents or Contents()
        self._function: Any = None  # the job's own
        self._noted: set[object] = set()
        self._met_classes: dict[int, type] = {}  # by id
        self._item_classes: _Known = {}
        self._shared: dict[str, bytes] = {}  # fingerprints of broadcast values, by their digests

    @property
    def has_news(self) -> bool:
        return bool(self.has_new_uses or self.classes or self.broadcasts or self.unknown)

    def of(self, value: Any) -> bytes:
        self._pickler = payloads.Dump(None)  # it remembers some of what it has seen
        return self._walk(value, {})

    def of_item(self, item: Any, files: dict[File, int] | None = None) -> bytes:
        """For one of many items. Their classes are taken apart only once.

        Given `files`, it numbers the item's own files there, and leaves their content out.
        """
        if type(item) in _SCALARS:
            return _plain(item)
        return self._walk(item, {}, self._item_classes, files)

    def parts_of(self, role: str, code: Any) -> dict[str, str]:
        """A digest for the code, and one for each name that it uses, so that a difference can be named."""
        parts: dict[str, Any] = {f"the code of {role}": code}
        if role == "the function":
            self._function = code
        if isinstance(code, types.FunctionType | type) and self._is_copied(code):
            if isinstance(code, type):
                self._note_class(code)
                parts = {f"the bases of {role}": (type(code), code.__bases__)}
                parts |= {f"{role}'s {name!r}": value for name, value in _members(code).items()}
            else:
                parts = {f"the code of {role}": _own_parts(code)}
                parts |= {f"{name!r}, which {role} uses": value for name, value in self._inputs(code).items()}
        known: _Known = {}
        return {name: self._walk(value, known).hex() for name, value in parts.items()}

    def _walk(
        self, root: Any, known: _Known, classes: _Known | None = None, files: dict[File, int] | None = None
    ) -> bytes:
        """It keeps a stack of its own, since recursion would give up on values that can still be pickled."""
        stack: list[tuple[Any, list[bytes], Iterator[Any]]] = []
        parts, inner = [b""], iter([root])
        while len(stack) < _DEEPEST:
            for value in inner:
                if type(value) in _SCALARS:
                    parts.append(_plain(value))
                elif File in type(value).__mro__:
                    # A class is taken apart once for all items, so its files belong to none of them.
                    if files is None or any(isinstance(outer, type) for outer, _, _ in stack):
                        parts.append(_plain(("file", value.name, self._contents.digest(value))))
                    else:
                        parts.append(_plain(("file", value.name, files.setdefault(value, len(files)))))
                elif met := known.get(id(value)) or (classes and classes.get(id(value))):
                    parts.append(_plain(("cycle", len(stack) - met[0])) if isinstance(met[0], int) else met[0])
                else:
                    known[id(value)] = len(stack), value
                    stack.append((value, parts, inner))
                    own, values = self._open(value)
                    parts, inner = [_SET if own is _SET else len(own).to_bytes(8) + own], iter(values)
                    break
            else:
                digest = b"#" + digest_of(b"".join([_SET, *sorted(parts[1:])] if parts[0] is _SET else parts))
                if not stack:
                    return digest[1:]
                value, parts, inner = stack.pop()
                known[id(value)] = digest, value
                if classes is not None and isinstance(value, type):
                    classes[id(value)] = digest, value
                parts.append(digest)
        known.clear()
        self.unknown.add(f"a {type(root).__qualname__}, which is nested too deeply")
        return b""

    def _open(self, value: Any) -> Opened:
        kind = type(value)
        if kind is list or kind is tuple:
            return (_plain(value), ()) if _SCALARS.issuperset(map(type, value)) else (kind.__name__.encode(), value)
        if kind is dict:
            return b"dict", (list(value), list(value.values()))
        if kind is set or kind is frozenset:
            # The order of visits decides where a cycle is cut, so it must not follow the hashes.
            return _SET, [
                kind.__name__,
                *(value if _SCALARS.issuperset(map(type, value)) else sorted(value, key=_roughly)),
            ]
        try:
            return self._open_object(value)
        except Exception as error:
            self.unknown.add(f"a {kind.__qualname__} ({error})")
            return b"unknown", (_name_of(kind),)

    def _open_object(self, value: Any) -> Opened:
        kind, numpy = type(value), sys.modules.get("numpy")
        if numpy is not None and kind in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
            return _of_array(value), ()
        if kind is pickle.PickleBuffer:
            return digest_of(value.raw()), ()
        if kind is types.CodeType:
            return _open_code(value)
        if (name := _GLOBAL_GENERATORS.get(kind.__module__)) and value is getattr(sys.modules[kind.__module__], name):
            return b"global generator", (name,)
        if kind in _NAMED_TYPES:
            return b"named type", (kind, *(getattr(value, f"__{field}__", None) for field in _NAMED_TYPE_FIELDS))
        if kind is types.FunctionType and value.__module__ == loaders.__name__:  # they travel by value, but are ours
            return b"loader", (value.__name__,)
        if issubclass(kind, Broadcast):
            return self._of_broadcast(value), ()
        if issubclass(kind, enum.Enum):
            own = vars(value) if self._is_copied(kind) else {}
            extra = {name: each for name, each in own.items() if not (name.startswith("_") and name.endswith("_"))}
            return b"enum", (kind, value._name_, value._value_, extra)
        if kind.__module__ == _COMMANDS and kind.__name__ == "Command":
            if value.definition.inputs and value is not self._function:
                self.unknown.add("the inputs of a command that is not itself the job's function")
            return b"command", value.definition._replace(folder="")  # so that a project may move
        if issubclass(kind, types.ModuleType):
            return self._open_module(value, None)
        if (kind is types.FunctionType or issubclass(kind, type)) and self._is_copied(value):
            if kind is types.FunctionType:
                return b"function", (value.__name__, _own_parts(value), self._inputs(value))
            self._note_class(value)
            return b"class", (value.__name__, kind, value.__bases__, _members(value))
        return self._open_reduced(value)

    def _is_copied(self, code: Any) -> bool:
        """Whether this function or class travels by value, in cloudpickle's usual way."""
        try:
            reduced = self._pickler.reducer_override(code)
        except Exception:  # `_open_reduced` meets this again, and reports it
            return False
        if reduced is NotImplemented:
            return False
        return len(reduced) == 6 if isinstance(code, type) else any(each is code.__code__ for each in reduced[1])

    def _open_reduced(self, value: Any) -> Opened:
        """The steps are those of `pickle`."""
        reduced = self._pickler.reducer_override(value)
        if reduced is NotImplemented:
            if isinstance(value, types.FunctionType | type):
                reduced = value.__qualname__
            elif (reducer := self._pickler.dispatch_table.get(type(value))) is not None:
                reduced = reducer(value)
            else:
                reduced = value.__reduce_ex__(5)
        if isinstance(reduced, str):
            module = pickle.whichmodule(value, reduced)  # type: ignore[attr-defined]
            if self._is_new((module, reduced)):
                self.uses.modules.add(module)
                self.uses.names.update(reduced.split("."))
            return _plain((module, reduced)), ()
        padded: Any = (*reduced, None, None, None, None)
        maker, arguments, state, listed, keyed, setter = padded[:6]
        if isinstance(value, set | frozenset) and arguments == (list(value),):
            arguments = (set(value),)
        elif isinstance(value, getattr(sys.modules.get("scipy.spatial"), "cKDTree", ())):
            state = state[1:]  # its nodes hold addresses, and follow from the rest
        return b"object", (maker, state, listed and list(listed), keyed and list(keyed), setter, *arguments)

    def _open_module(self, module: types.ModuleType, alias: str | None) -> Opened:
        """With an `alias`, the code that uses the module shows which of its names matter."""
        _, (name, *copied) = self._pickler.dispatch_table[types.ModuleType](module)
        if copied:
            return b"module", (name, {key: value for key, value in copied[0].items() if not key.startswith("__")})
        if self._is_new((name, alias, "module")):
            self.uses.modules.add(name)
            if alias is None:
                self.uses.whole_modules.add(name)
            else:
                self.uses.aliases.add((alias, name))
        return b"module", (name,)

    def _inputs(self, function: types.FunctionType) -> dict[str, Any]:
        """What a function has captured."""
        scope = function.__globals__
        reads = reads_of(function.__code__, scope.get("__package__") or "")
        if self._is_new(reads):
            self.uses.add(reads.uses)
        values = [(name, scope[name]) for name in reads.globals if name in scope]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                values.append((name, cell.cell_contents))
            except ValueError:  # it has no value yet
                continue
        if scope.get("__name__") == "functools":  # `singledispatch` keeps a count that depends on what was imported
            values = [(name, value) for name, value in values if name != "cache_token"]
        return {name: self._as_read(name, value, reads) for name, value in values}

    def _as_read(self, name: str, value: Any, reads: Reads) -> Any:
        if type(value) is types.ModuleType:
            return self._open_module(value, name)
        if _name_of(type(value)) in _NAMESPACES and name not in reads.uses.passed and not reads.uses.reflects:
            # A script's parsed options, most of which never reach the grain.
            read = sorted(reads.attributes.get(name, ()))
            if not any(hasattr(type(value), attribute) for attribute in read):
                return b"namespace", {each: vars(value)[each] for each in read if each in vars(value)}
        return value

    def _of_broadcast(self, handle: Broadcast[Any]) -> bytes:
        if handle.digest not in self._shared:
            self._shared[handle.digest] = self._walk(payloads.load(handle.payload), {})
        self.broadcasts[self._shared[handle.digest].hex()] = handle
        return self._shared[handle.digest]

    def _note_class(self, cls: type) -> None:
        """Classes of one name, such as a factory makes, are numbered in the order in which they are met."""
        if id(cls) not in self._met_classes:
            name = _name_of(cls)
            count = sum(_name_of(other) == name for other in self._met_classes.values())
            self._met_classes[id(cls)] = cls
            self.classes[f"{name} {count + 1}" if count else name] = cls

    def _is_new(self, use: object) -> bool:
        if use in self._noted:
            return False
        self._noted.add(use)
        self.has_new_uses = True
        return True


def _own_parts(function: types.FunctionType) -> tuple[Any, ...]:
    return function.__code__, function.__defaults__, function.__kwdefaults__, function.__dict__


def _open_code(code: types.CodeType) -> Opened:
    """The names of its parameters count, since a caller may use them. Those of other local variables do not."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _CALLING_FLAGS
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return _plain((code.co_code, code.co_exceptiontable, code.co_names, parameters, counts)), code.co_consts


def _members(cls: type) -> dict[str, Any]:
    return {name: vars(cls)[name] for name in sorted(vars(cls).keys() - _BOOKKEEPING)}


def _roughly(value: Any) -> bytes:
    """A key that follows from a value's own plain fields."""
    fields = value if type(value) is tuple else getattr(value, "__dict__", {"": value}).values()
    return _plain([type(value).__name__, *(each for each in fields if type(each) in _SCALARS)])


def _of_array(array: Any) -> bytes:
    digest = hashlib.blake2b(_plain((str(array.dtype), array.shape, array.flags.fnc)), digest_size=16)
    rows = array.reshape(1) if not array.ndim else array
    # A few rows at a time, since it may be a file larger than memory.
    step = max(1, 16 * limits.MIB * len(rows) // (array.nbytes or 1))
    for start in range(0, len(rows) if array.nbytes else 0, step):
        for field in _fields(rows[start : start + step]):
            digest.update(field.tobytes())
    return digest.digest()


def _fields(array: Any) -> Iterator[Any]:
    """The gaps between the fields of a record hold whatever was in memory."""
    if array.dtype.names is None:
        yield array
    for name in array.dtype.names or ():
        yield from _fields(array[name])
