"""The settings of the interpreter and of common libraries that follow a job from its script to its grains."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from grainflow_protocol.script import warning_filters

AS_FOUND = object()  # the default of a setting that starts with whatever value its process gives it


class Setting(NamedTuple):
    """`get` and `set` take the imported module. Values compare with `==`, and are never changed in place."""

    name: str  # it goes over the wire, so it must not change
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    default: Any = AS_FOUND
    is_per_thread: bool = False

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    def read(self) -> Any:
        """The value on this thread. It is the default until the module has been imported."""
        try:
            return self.get(sys.modules[self.module])
        except Exception:  # the module is still being imported, or this version lacks the setting
            return self.default

    def write(self, value: Any) -> None:
        self.set(sys.modules[self.module], value)


def functions(
    module: str, getter: str, setter: str, default: Any = AS_FOUND, *, is_per_thread: bool = False
) -> Setting:
    """A setting that has a function to get it and one to set it."""
    get = operator.methodcaller(getter)
    return Setting(
        f"{module}.{setter}", module, get, lambda it, value: getattr(it, setter)(value), default, is_per_thread
    )


def attribute(module: str, name: str, default: Any = AS_FOUND) -> Setting:
    """A setting that is an attribute of its module."""
    return Setting(
        f"{module}.{name}", module, operator.attrgetter(name), lambda it, value: setattr(it, name, value), default
    )


def _keywords(module: str, getter: str, setter: str, **defaults: Any) -> Setting:
    """A setting of each thread, which is read as a dict and set by keywords. Only the named keys count."""
    pick = operator.itemgetter(*defaults)
    return Setting(
        f"{module}.{setter}",
        module,
        lambda it: pick(getattr(it, getter)()),
        lambda it, values: getattr(it, setter)(**dict(zip(defaults, values, strict=True))),
        tuple(defaults.values()),
        is_per_thread=True,
    )


def _get_decimal_context(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    traps = [name for name in _DECIMAL_SIGNALS if context.traps[getattr(decimal, name)]]
    return context.prec, context.rounding, context.Emin, context.Emax, context.capitals, context.clamp, traps


def _set_decimal_context(decimal: Any, value: tuple[Any, ...]) -> None:
    decimal.setcontext(decimal.Context(*value[:-1], traps=[getattr(decimal, name) for name in value[-1]]))


def _locale(category: str) -> Setting:
    return Setting(
        f"locale.{category}",
        "_locale",
        lambda locale: locale.setlocale(getattr(locale, category)),
        lambda locale, name: locale.setlocale(getattr(locale, category), name),
        "C",
    )


_USUAL_TRAPS = ["DivisionByZero", "InvalidOperation", "Overflow"]
_DECIMAL_SIGNALS = *_USUAL_TRAPS, "Clamped", "FloatOperation", "Inexact", "Rounded", "Subnormal", "Underflow"
_USUAL_RECURSION_LIMIT = 1000

ARGV = Setting("sys.argv", "sys", lambda _: tuple(sys.argv), lambda _, words: setattr(sys, "argv", list(words)))
WARNING_FILTERS = Setting("warnings.filters", "warnings", lambda it: tuple(it.filters), warning_filters.replace_all)

ALL = (
    ARGV,
    WARNING_FILTERS,
    # The worker's own code needs the usual depth, so a lower limit is not applied.
    Setting(
        "sys.setrecursionlimit",
        "sys",
        operator.methodcaller("getrecursionlimit"),
        lambda _, limit: sys.setrecursionlimit(max(limit, _USUAL_RECURSION_LIMIT)),
        _USUAL_RECURSION_LIMIT,
    ),
    functions("sys", "get_int_max_str_digits", "set_int_max_str_digits", sys.int_info.default_max_str_digits),
    functions("_csv", "field_size_limit", "field_size_limit", 1 << 17),
    functions("socket", "getdefaulttimeout", "setdefaulttimeout", None),
    Setting(
        "logging.disable",
        "logging",
        operator.attrgetter("root.manager.disable"),
        lambda it, level: it.disable(level),
        0,
    ),
    *map(_locale, ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")),
    Setting(
        "decimal.setcontext",
        "decimal",
        _get_decimal_context,
        _set_decimal_context,
        (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0, _USUAL_TRAPS),
        is_per_thread=True,
    ),
    _keywords("numpy", "geterr", "seterr", divide="warn", over="warn", under="ignore", invalid="warn"),
    functions("numpy", "geterrcall", "seterrcall", None, is_per_thread=True),
    _keywords(
        "numpy",
        "get_printoptions",
        "set_printoptions",
        precision=8,
        threshold=1000,
        edgeitems=3,
        linewidth=75,
        suppress=False,
        nanstr="nan",
        infstr="inf",
        formatter=None,
        sign="-",
        floatmode="maxprec",
        legacy=False,
    ),
    _keywords(
        "sklearn",
        "get_config",
        "set_config",
        assume_finite=False,
        working_memory=1024,
        print_changed_only=True,
        array_api_dispatch=False,
        transform_output="default",
        enable_metadata_routing=False,
        skip_parameter_validation=False,
    ),
    functions("torch", "is_grad_enabled", "set_grad_enabled", True, is_per_thread=True),
    functions("torch", "is_anomaly_enabled", "set_anomaly_enabled", False),
    functions("torch", "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
    functions("torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode", 0),
    Setting(
        "torch.set_default_dtype",
        "torch",
        lambda torch: str(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name.removeprefix("torch."))),
        "torch.float32",
    ),
    attribute("torch.backends.cudnn", "enabled", True),
    attribute("torch.backends.cudnn", "benchmark", False),
    attribute("torch.backends.cudnn", "deterministic", False),
    attribute("torch.backends.cudnn", "allow_tf32", True),
)


def changed() -> dict[str, Any]:
    """By name, the settings that do not have their default on this thread."""
    modules = sys.modules
    return {each.name: value for each in ALL if each.module in modules and (value := each.read()) != each.default}


# For telling whether a stored value still holds. The command line has rules of its own, and every import may add a
# warning filter.
UNCOUNTED = {ARGV.name, WARNING_FILTERS.name, "logging.disable"}
# These decide whether a grain fails, or what it prints, and are often changed between two runs for that reason.
MINOR = {"sys.setrecursionlimit", "sys.set_int_max_str_digits", "_csv.field_size_limit", "socket.setdefaulttimeout"}
MINOR |= {"torch.set_anomaly_enabled", "numpy.seterr", "numpy.seterrcall", "numpy.set_printoptions"}
# Code that has one of these names may depend on the command line.
READ_ARGUMENTS = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args", "parse_known_intermixed_args"}
