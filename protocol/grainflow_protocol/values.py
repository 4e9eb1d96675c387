"""Adding, copying and sizing the values that grains return, and protecting those that they share."""

from __future__ import annotations

import copy
import itertools
import sys
from collections import Counter, OrderedDict, defaultdict
from typing import Any, NoReturn

from grainflow_protocol import tensors
from grainflow_protocol.errors import PickleError

_ATOMS = {int, float, complex, bool, str, bytes, type(None), range}
_DICTS = {dict, Counter, OrderedDict, defaultdict}


def is_atom(value: Any) -> bool:
    """Whether nothing can change `value`, so that it needs no copy."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is tuple:
        return all(map(is_atom, value))
    numpy = sys.modules.get("numpy")
    return isinstance(value, (getattr(numpy, "number", ()), getattr(numpy, "bool_", ())))


def is_device_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) or is_device_array(value)


def add(left: Any, right: Any) -> Any:
    """Add numbers, arrays, and tuples or dicts of them. A key that only one dict has keeps its value."""
    return _add(left, right, in_place=False)


def add_into(left: Any, right: Any) -> Any:
    """`add` for a left operand that the caller owns. The result shares no array with `right`."""
    return _add(left, right, in_place=True)


def _add(left: Any, right: Any, in_place: bool) -> Any:
    if isinstance(left, tuple) and isinstance(right, tuple):
        if len(left) != len(right):
            raise ValueError(f"gf.add got tuples of {len(left)} and {len(right)} values")
        return _like(left, [_add(a, b, in_place) for a, b in zip(left, right, strict=True)])
    if isinstance(left, dict) and isinstance(right, dict):
        in_place = in_place and type(left) in _DICTS  # `detach` has copied the contents of these types only
        total = left if in_place else copy.copy(left)
        for key, value in right.items():
            total[key] = _add(total[key], value, in_place) if key in total else detach(value)
        return total
    if _is_boolean(left) and _is_boolean(right):
        return left.astype("int64") + right  # NumPy's `+` would give `left or right`, but a sum should count
    if in_place and _is_array(left) and type(left) is type(right):
        if left.shape == right.shape and left.dtype == right.dtype and left.dtype.kind in "iufc":
            left += right
            return left
    elif in_place and isinstance(right, list):
        right = detach(right)
    elif in_place and tensors.is_tensor(right):
        right = right.detach()  # otherwise the sum would keep every grain's autograd graph
    return left + right


def _is_boolean(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "") == "b"


def _like(original: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    make = getattr(original, "_make", tuple)  # keeps a named tuple's type
    made: tuple[Any, ...] = make(values)
    return made


def detach(value: Any) -> Any:
    """A copy that shares nothing changeable with `value`, which may be a grain's state or scratch space."""
    if is_atom(value):
        return value
    try:
        return _detach(value, {})
    except TypeError as error:
        raise PickleError(f"a value to reduce (a {type(value).__qualname__}) cannot be copied: {error}") from error


def _detach(value: Any, memo: dict[int, Any]) -> Any:
    """Like `deepcopy`, but an array or dict that occurs twice is copied twice, since `add_into` writes to each."""
    if type(value) in _ATOMS:
        return value
    if _is_array(value) and not value.dtype.hasobject:
        return value.copy(order="K")
    if tensors.is_tensor(value):
        return value.detach().clone()  # `deepcopy` copies a view's whole storage, and refuses a tensor in a graph
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return _like(value, [_detach(inner, memo) for inner in value])
    if type(value) not in _DICTS or id(value) in memo:
        return value if is_atom(value) else copy.deepcopy(value, memo)
    made = memo[id(value)] = value.copy()  # memoized only while its contents are copied, to stop cycles
    for key, inner in value.items():
        if type(inner) not in _ATOMS:
            made[key] = _detach(inner, memo)
    del memo[id(value)]
    return made


def estimate_bytes(value: Any, depth: int = 4) -> int:
    """Roughly the size of a value's pickle. Long containers are sampled."""
    size = getattr(value, "nbytes", None)
    if isinstance(size, int):
        return size
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple | set | frozenset):
        inside = getattr(value, "__dict__", None)
        return estimate_bytes(inside, depth - 1) if type(inside) is dict and depth > 0 else 8
    sample = [estimate_bytes(part, depth - 1) for part in itertools.islice(value, 64 if depth > 0 else 0)]
    return 8 + (sum(sample) * len(value) // len(sample) if sample else 8 * len(value))


_WRITERS = {
    list: "append extend insert remove pop clear sort reverse __setitem__ __delitem__ __iadd__ __imul__",
    dict: "update setdefault pop popitem clear __setitem__ __delitem__ __ior__",
    set: "add discard remove pop clear update difference_update intersection_update symmetric_difference_update "
    "__ior__ __iand__ __isub__ __ixor__",
}


def _read_only_kind(kind: Any) -> Any:
    def refuse(self: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"this {kind.__name__} is read-only")

    def reduce(self: Any, protocol: int) -> Any:
        return kind, (kind(self),)  # so that copies and pickles of it are ordinary

    methods = dict.fromkeys(_WRITERS[kind].split(), refuse)
    return type(kind.__name__, (kind,), {**methods, "__reduce_ex__": reduce, "__slots__": ()})


_List, _Dict, _Set = map(_read_only_kind, (list, dict, set))
_CONTAINERS = {tuple, list, dict, set}


def read_only(value: Any, depth: int = 8) -> Any:
    """`value` with lists, dicts and sets that refuse writes, since grains share arguments and broadcast values."""
    kind = type(value)
    if not depth or not _is_container(kind):
        return value
    if kind is set:
        return _Set(value)
    if kind is dict:
        return _Dict({key: read_only(inner, depth - 1) for key, inner in value.items()})
    if not any(map(_is_container, set(map(type, value)))):
        return _List(value) if kind is list else value
    return getattr(kind, "_make", _List if kind is list else tuple)([read_only(inner, depth - 1) for inner in value])


def _is_container(kind: type) -> bool:
    return kind in _CONTAINERS or (issubclass(kind, tuple) and hasattr(kind, "_make"))
