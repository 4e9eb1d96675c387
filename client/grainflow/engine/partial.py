"""`gf.partial`: the results that had arrived when a call ended early. Fingerprints hold this path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

_KEY = "_grainflow_partial"


class _Tag:
    """It stays behind when its exception is pickled or copied."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def tag(error: BaseException, key: str, value: Any) -> None:
    vars(error)[key] = _Tag(value)  # not setattr, which a frozen dataclass refuses


def tagged(error: BaseException, key: str) -> Any:
    """The value that the error, or the nearest of its causes, was tagged with. `None` if there is none."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if (found := vars(link).get(key)) is not None:
            return found.value
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return None


def attach(error: E, gather: Callable[[], dict[Any, Any]]) -> E:
    """The results are gathered only if they are asked for."""
    tag(error, _KEY, gather)
    return error


def partial(error: BaseException) -> dict[Any, Any]:
    """The results that had arrived when `error` ended a call, by index. Empty if it ended none.

    A stream gives those that it had not yet yielded. A reduction gives its partial values, each under the
    `range` of grains that it covers, or with `reproducible=False` one value under a tuple of ranges.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"gf.partial takes the exception that ended a call, not a {type(error).__name__}")
    results: dict[Any, Any] = (tagged(error, _KEY) or dict)()
    return results
