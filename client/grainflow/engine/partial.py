"""`gf.partial`: the results that had arrived when a call ended early. Fingerprints hold this path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

_KEY = "_grainflow_partial"


class _Salvage:
    """Gathers the results only if asked. It stays behind when its exception is pickled or copied."""

    def __init__(self, gather: Callable[[], dict[Any, Any]]) -> None:
        self.gather = gather

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def attach(error: E, gather: Callable[[], dict[Any, Any]]) -> E:
    vars(error)[_KEY] = _Salvage(gather)  # not setattr, which a frozen dataclass refuses
    return error


def partial(error: BaseException) -> dict[Any, Any]:
    """The results that had arrived when `error` ended a call, by index. Empty if it ended none.

    A stream gives those that it had not yet yielded. A reduction gives its partial values, each under the
    `range` of grains that it covers, or with `reproducible=False` one value under a tuple of ranges.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"gf.partial takes the exception that ended a call, not a {type(error).__name__}")
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if (salvage := vars(link).get(_KEY)) is not None:
            results: dict[Any, Any] = salvage.gather()
            return results
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return {}
