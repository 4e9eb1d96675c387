"""The options that every call takes, and their checks."""

from __future__ import annotations

import inspect
import math
import operator
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, TypedDict, cast, get_args

from grainflow.reports import Report
from grainflow_protocol import values
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.needs import Needs
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Route


class Options(TypedDict, total=False):
    """The keyword options of `map`, `job` and the other calls. Each is off or unlimited unless it says otherwise."""

    name: str | None
    """What progress bars, `status` and errors call the job. By default it is the function's name."""
    seed: int | None
    """Fixes `gf.rng()` and `gf.seed()`. By default it is random."""
    setup: Callable[[Any], Any] | None
    """`setup(device)` runs once per job on each worker. Grains find its result in `gf.device().state`."""
    lanes: int | None
    """How many grains run at once on a worker: by default 1, or 4 for a `Grain` class on a GPU."""
    reproducible: bool
    """On by default: values are joined in a fixed order. With `False`, each worker keeps one running total, so fewer
    large values travel, but `reduce` must be commutative and float sums may vary.
    """
    progress: bool | None
    """Whether to show a bar. By default one appears after 0.5 s, in a terminal or a notebook."""
    errors: Literal["raise", "return"]
    """`"return"` puts each exception in its grain's place, where `"raise"` ends the call. Not with `reduce`."""
    max_errors: int | None
    """With `errors="return"`, the next error after this many is raised."""
    retries: int
    """Further tries for a grain that raises or times out, on another worker if there is one."""
    timeout: float | None
    """Seconds for one grain, after which its worker is restarted."""
    wait: float | None
    """Seconds to wait for a fitting worker, its memory or a first turn on it, before raising `NoWorkers`."""
    speculate: bool
    """Run a slow worker's last grains on a second worker too. Not with a `Grain` class."""
    checkpoint: str | os.PathLike[str] | None
    """The path of a file that keeps results, so that a second run does only what is missing."""
    mended: bool
    """Accept that checkpoint although the function has changed."""
    key: Callable[[Any], str] | None
    """`key(item)` gives a text that is unique to the item. The checkpoint and the random streams then go by that and
    not by position, so the list may change between runs. Not with a `Grain` class.
    """
    outputs: str | os.PathLike[str] | None
    """The folder in which `gf.output` files arrive. By default it is the current one."""
    vectorize: int | Literal["auto"] | None
    """Call `fn` with a list of up to this many items. It must return as many results. With `"auto"` each worker finds
    the fastest size that fits its memory, so the lists are not the same from run to run.
    """
    on_report: Callable[[Report], object] | None
    """It is called here with a `Report` for each `gf.report` of a grain. What it raises ends the call."""
    cancel_grace: float | None
    """Seconds that cancelled grains get to stop, before their workers are restarted: 10 if any has reported, else 1."""
    needs: Needs | None
    """The `Needs` that a worker must meet."""
    weight: float | None
    """The job's claim on each device's time, against the default of 1: from 0.001 to 1000."""
    limit: float | None
    """The largest fraction of each device's time that it takes, even of an idle one: from 0.001 to 1."""
    exclusive: bool
    """Have each device alone, taking turns with any jobs that wait."""
    isolate: bool
    """Run in new worker processes that end with the job, for code that leaks or changes global state."""


class GangOptions(TypedDict, total=False):
    """The keyword options of `gang`. Those that are not explained here are as in `Options`."""

    name: str | None
    seed: int | None
    setup: Callable[[Any], Any] | None
    """No rank begins until it has ended on every worker."""
    progress: bool | None
    """Show a bar that counts finished ranks. It is off by default."""
    timeout: float | None
    """Seconds for each rank, from when its `fn` begins."""
    wait: float | None
    needs: Needs | None
    outputs: str | os.PathLike[str] | None
    on_report: Callable[[Report], object] | None
    cancel_grace: float | None
    route: Route | None
    """How data travel between ranks: `"staged"` (the default), `"relay"` or `"nccl"`."""
    oversubscribe: bool
    """Let ranks share a card, each in one of its `--procs`, so that a gang can be tried on one GPU."""
    isolate: bool


_NOT_FOR_GANGS = {
    name: reason
    for names, reason in (
        ("errors max_errors", "the first rank that fails ends them all"),
        ("retries speculate", "a rank cannot run again without the others, so call gang again instead"),
        ("checkpoint mended key", "its ranks finish together, so there is no part to keep"),
        ("weight limit exclusive", "it always has its devices to itself"),
        ("lanes vectorize reproducible", "each rank is one call, on one lane"),
    )
    for name in names.split()
}


def checked_for_gang(options: GangOptions) -> tuple[Options, Route, bool]:
    """The options that a gang has in common with other jobs, its route, and whether ranks may share a card."""
    known = GangOptions.__annotations__
    for name in options:
        if name in _NOT_FOR_GANGS:
            raise TypeError(f"a gang takes no {name}: {_NOT_FOR_GANGS[name]}")
        if name not in known:
            hint = f"fn's own arguments go by position, after the size, and the options are {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}: {hint}")
    given: Any = {name: value for name, value in options.items() if value is not None}
    route, oversubscribe = given.pop("route", "staged"), switch("oversubscribe", given.pop("oversubscribe", False))
    if (route := _text("route", route)) not in get_args(Route):
        raise ValueError(f"route must be 'staged', 'relay' or 'nccl', not {route!r}")
    if route == "nccl" and oversubscribe:
        raise ValueError("route='nccl' needs a GPU for each rank, so it cannot be used with oversubscribe")
    return given, cast(Route, route), oversubscribe


def checked(options: Options) -> Options:
    """The options that were given a value, with NumPy's numbers turned into Python's."""
    given: Any = {}
    for name, value in options.items():
        if name not in _CHECKS:
            import difflib

            close = difflib.get_close_matches(name, _CHECKS, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_CHECKS)}"
            if "chunk" in name or "batch" in name:
                hint = "batches size themselves; to give fn a list of items, pass vectorize"
            elif name in ("variables", "env", "environment"):
                hint = "environment variables belong to the client, as in gf.Client(variables=['NAME'])"
                hint += ", and so do packages, as in gf.Client(env=['scipy'])"
            raise TypeError(f"unknown option {name!r}: {hint}")
        if value is not None:
            given[name] = _CHECKS[name](name, value)
    for name, most in ("lanes", limits.LANES), ("vectorize", limits.VECTORIZE):
        if given.get(name, 1) != "auto" and given.get(name, 1) > most:
            raise LimitExceeded(f"{name} is {given[name]}, and the limit is {most}")
    result: Options = given
    return result


def _whole(least: int | None) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", None):
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        if least is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
        return operator.index(value) if least is None else min(operator.index(value), 1 << 62)

    return check


def seconds(name: str, value: Any) -> float:
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or getattr(value, "ndim", None):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} must be 0 seconds or more, not {value}")
    return min(float(value), 1e9)


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else seconds(name, value)


def _timeout(name: str, value: Any) -> float:
    if not (limit := seconds(name, value)):
        raise ValueError("timeout must be more than 0 seconds; None means no limit")
    return limit


def _between(least: float, most: float, meaning: str) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool | str) or not hasattr(value, "__float__") or getattr(value, "ndim", None):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if not least <= value <= most:
            raise ValueError(f"{name} is {meaning}, so it must be from {least:g} to {most:g}, not {value}")
        return float(value)

    return check


def _needs(name: str, value: Any) -> Needs:
    if not isinstance(value, Needs):
        raise TypeError(f"{name} must be a gf.Needs, as in gf.Needs(gpu=True, memory='8GiB'), not {value!r}")
    return value


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    return "".join(value)  # a plain str, which a subclass such as NumPy's is not


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a path, not {value!r}")
    return os.path.expanduser(os.fsdecode(value))


def _folder(name: str, value: Any) -> str:
    path = os.path.abspath(_path(name, value))
    if os.path.exists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"{name} must be a folder, and {path!r} is a file")
    return path


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | getattr(sys.modules.get("numpy"), "bool_", bool)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _errors(name: str, value: Any) -> str:
    if value not in ("raise", "return"):
        raise ValueError(f"errors must be 'raise' or 'return', not {value!r}")
    return str(value)


def _vectorize(name: str, value: Any) -> int | str:
    if not isinstance(value, str | bool):
        return positive(name, value)
    if value != "auto":
        raise TypeError(f"{name} must be a whole number or 'auto', not {value!r}")
    return "auto"


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, and this is a {type(value).__name__}")
    if inspect.iscoroutinefunction(value):
        raise TypeError(f"{getattr(value, '__name__', name)} is async, and {name} must be an ordinary function")
    return value


def _called_with(name: str, value: Any, *parameters: str) -> Any:
    function(name, value)
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in functions have none
        return value
    try:
        signature.bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{name} is called as {name}({', '.join(parameters)}), which fails: {error}") from None
    return value


def reducer(value: Any) -> Any:
    if value is values.add:
        return value
    if value is sum or (value is not None and value is getattr(sys.modules.get("numpy"), "sum", None)):
        raise TypeError("reduce is called as reduce(left, right), and sum takes a whole list: use gf.add")
    return _called_with("reduce", value, "left", "right")


whole, positive = _whole(0), _whole(1)
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "name": _text,
    "seed": _whole(None),
    "setup": lambda name, value: _called_with(name, value, "device"),
    "lanes": _whole(1),
    "reproducible": switch,
    "progress": switch,
    "errors": _errors,
    "max_errors": whole,
    "retries": whole,
    "timeout": _timeout,
    "wait": seconds,
    "speculate": switch,
    "checkpoint": _path,
    "mended": switch,
    "key": lambda name, value: _called_with(name, value, "item"),
    "outputs": _folder,
    "vectorize": _vectorize,
    "on_report": lambda name, value: _called_with(name, value, "report"),
    "cancel_grace": seconds,
    "needs": _needs,
    "weight": _between(limits.LEAST_WEIGHT, limits.MOST_WEIGHT, "a job's claim on time beside the usual 1"),
    "limit": _between(limits.LEAST_LIMIT, 1, "a fraction of each device's time"),
    "exclusive": switch,
    "isolate": switch,
}
