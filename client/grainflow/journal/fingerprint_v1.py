"""The fingerprints in journals of format 1, which only those journals use. No digest or phrase here may change."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import marshal
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from grainflow.shipping.modules import OUR_PACKAGES, is_installed
from grainflow.shipping.pickling import captured, names_in
from grainflow_protocol import tensors
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.wire import limits

_SCALARS = {int, float, complex, bool, str, bytes, type(None)}
_BOOKKEEPING = {
    "__annotations__",
    "__dict__",
    "__weakref__",
    "__doc__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
}
_CODE = (types.FunctionType, type)


def _hash(*parts: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.digest()


def _plain(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # the last version that does not record sharing


@functools.cache
def _is_users(module_name: str | None) -> bool:
    """Whether the module's code can change between two runs of a script, other than by an upgrade."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    path = getattr(module, "__file__", None)
    return bool(path) and module.__name__.partition(".")[0] not in OUR_PACKAGES and not is_installed(str(path))


class Fingerprinter:
    def __init__(self) -> None:
        self.classes: dict[str, type] = {}  # the user's classes that have been seen, by name
        self._known: dict[int, tuple[bytes, Any]] = {}  # by id, with the object so that its id is not reused
        self._code: dict[int, tuple[bytes, Any]] = {}

    def of(self, value: Any) -> bytes:
        try:
            return self._of(value)
        except RecursionError:
            return _plain(f"a deep {type(value).__qualname__}")
        finally:
            self._known.clear()

    of_item = of

    @property
    def has_news(self) -> bool:
        return bool(self.classes)

    def parts_of(self, role: str, code: Any) -> dict[str, str]:
        """A digest for the code, and one for each name that it uses, so that a difference can be named."""
        parts: dict[str, Any] = {f"the code of {role}": code}
        if isinstance(code, types.FunctionType) and _is_users(code.__module__):
            parts = {f"the code of {role}": (code.__code__, code.__defaults__, code.__kwdefaults__)}
            parts |= {f"{name!r}, which {role} uses": value for name, value in _inputs(code)}
        elif isinstance(code, type) and _is_users(code.__module__):
            self.classes[f"{code.__module__}.{code.__qualname__}"] = code
            parts = {f"the bases of {role}": code.__bases__}
            parts |= {f"{role}'s {name!r}": value for name, value in _members(code)}
        return {name: self.of(value).hex() for name, value in parts.items()}

    def _of(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
            return _plain(value)
        memo = self._code if isinstance(value, _CODE) else self._known
        if (known := memo.get(id(value))) is None:
            memo[id(value)] = b"itself", value
            known = memo[id(value)] = self._of_object(value), value
        return known[0]

    def _of_all(self, label: str, values: Iterable[Any]) -> bytes:
        return _hash(_plain(label), b"".join(map(self._of, values)))

    def _of_object(self, value: Any) -> bytes:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind is list or kind is tuple:
            if _SCALARS.issuperset(map(type, value)):
                return _hash(_plain(value))
            return self._of_all(kind.__name__, value)
        if kind is dict:
            return self._of_all("dict", (list(value), list(value.values())))
        if isinstance(value, set | frozenset):
            return _hash(b"set", *sorted(map(self._of, value)))
        if numpy is not None and kind in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject:
            return _of_array(value)
        if tensors.is_tensor(value) and (reduced := tensors.reduce_tensor(value, tuple)) is not NotImplemented:
            raw, dtype, shape, strides, *_ = reduced[1]  # its own pickle holds an address
            return _hash(_plain((dtype, shape, strides)), raw)
        if kind is types.CodeType:
            return self._of_all("code", (value.co_code, value.co_consts, value.co_names, value.co_argcount))
        if isinstance(value, types.ModuleType):
            return _plain(value.__name__)
        if isinstance(value, _CODE):
            return self._of_code(value)
        if isinstance(value, enum.Enum):
            return self._of_all("enum", (kind, value.name, value.value))
        if kind in (staticmethod, classmethod, functools._lru_cache_wrapper):
            return self._of(value.__wrapped__)
        if isinstance(value, Broadcast):  # its own digest is of a pickle, which is not stable
            return self._of_all("broadcast", [value.value])
        if kind is property:
            return self._of_all("property", (value.fget, value.fset))
        return self._of_reduced(value)

    def _of_code(self, code: Any) -> bytes:
        name = f"{code.__module__}.{code.__qualname__}"
        is_users = _is_users(code.__module__)
        if isinstance(code, type):
            if is_users:
                self.classes[name] = code
            return self._of_all(name, (code.__bases__, _members(code)) if is_users else ())
        if not is_users:  # such as a library's decorator, around the user's function
            return self._of_all(name, [code.__wrapped__] if hasattr(code, "__wrapped__") else _enclosed(code))
        return self._of_all(name, (code.__code__, code.__defaults__, code.__kwdefaults__, _inputs(code)))

    def _of_reduced(self, value: Any) -> bytes:
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # it cannot travel, which pickling will report if it matters
            return self._of(type(value))
        if isinstance(reduced, str):
            return _plain(reduced)
        return self._of_all("object", (*reduced[:3], *(list(rest or ()) for rest in reduced[3:5])))


def _inputs(function: types.FunctionType) -> list[tuple[str, Any]]:
    """What it has captured. An imported module's containers are left out: workers have their own."""
    uses = dict(captured(function))
    modules, names = list(uses.items()), dict.fromkeys(names_in(function.__code__))
    attributes = list(_attributes(modules, names, set()))
    is_imported = function.__module__ != "__main__" and function.__module__ in sys.modules
    return attributes + [
        (name, value)
        for name, value in uses.items()
        if not is_imported
        or name in function.__code__.co_freevars
        or type(value) in (*_SCALARS, tuple)
        or isinstance(value, _CODE)
    ]


def _enclosed(function: types.FunctionType) -> list[Any]:
    """What a library's closure was made from. Its containers are left out, since they may be caches or counters."""
    free = (value for name, value in captured(function) if name in function.__code__.co_freevars)
    return [value for value in free if _is_constant_or_code(value) or hasattr(value, "dtype")]


def _is_constant_or_code(value: Any) -> bool:
    return type(value) in (*_SCALARS, tuple) or callable(value)


def _attributes(values: Iterable[tuple[str, Any]], names: Iterable[str], seen: set[str]) -> Iterator[tuple[str, Any]]:
    """What code that mentions these names may take from the user's modules among `values`."""
    for owner, module in values:
        if isinstance(module, types.ModuleType) and module.__name__ not in seen and _is_users(module.__name__):
            seen.add(module.__name__)
            inside = [(f"{owner}.{name}", vars(module)[name]) for name in names if name in vars(module)]
            yield from (pair for pair in inside if _is_constant_or_code(pair[1]))
            yield from _attributes(inside, names, seen)


def _members(cls: type) -> list[tuple[str, Any]]:
    return sorted(
        ((name, value) for name, value in vars(cls).items() if name not in _BOOKKEEPING), key=lambda pair: pair[0]
    )


def _of_array(array: Any) -> bytes:
    digest = hashlib.blake2b(_plain((str(array.dtype), array.shape)), digest_size=16)
    rows = array.reshape(1) if not array.ndim else array
    # A few rows at a time, since it may be a file larger than memory.
    step = max(1, 16 * limits.MIB * len(rows) // (array.nbytes or 1))
    for start in range(0, len(rows) if array.nbytes else 0, step):
        digest.update(rows[start : start + step].tobytes())
    return digest.digest()
