"""Warning filters in a form that a worker can load without importing the libraries whose warnings they name."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

Filter = tuple[str, Any, type[Warning], Any, int]  # an entry of `warnings.filters`


class _ByName(type):
    """Makes a class count as the base of each class whose real base has the same module and name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(base.__name__ == cls.__name__ and base.__module__ == cls.__module__ for base in other.__mro__)


@functools.lru_cache(256)
def _category(module: str, name: str) -> type:
    return _ByName(name, (Warning,), {"__module__": module})


class _Reference:
    def __init__(self, category: type) -> None:
        self._names = category.__module__, category.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return _category, self._names


def portable(filters: Iterable[Filter]) -> tuple[Any, ...]:
    """The filters, ready to be pickled."""
    return tuple(
        (action, message, kind if kind.__module__ == "builtins" else _Reference(kind), module, line)
        for action, message, kind, module, line in filters
    )


def replace_all(warnings: Any, filters: Iterable[Filter]) -> None:
    warnings.resetwarnings()  # it also forgets which warnings have been shown
    warnings.filters.extend(filters)
