"""What grains commonly change in a process, besides the settings that a script sends. Each client has its own."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from typing import Any

from grainflow_protocol.script.settings import Setting, attribute, functions

_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("HUP", "INT", "QUIT", "TERM", "ALRM", "USR1", "USR2", "CHLD", "PIPE", "VTALRM", "PROF")
]


def _get_variables(_: Any) -> dict[bytes, bytes]:
    return dict(vars(os.environ)["_data"])  # twenty times as fast as `os.environ.copy`


def _set_variables(_: Any, wanted: dict[bytes, bytes]) -> None:
    now = _get_variables(os)
    set_variables({name: wanted.get(name) for name, _ in now.items() ^ wanted.items()})


def set_variables(values: dict[bytes, bytes | None]) -> None:
    """Set environment variables. `None` removes one."""
    for name, value in values.items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    if b"TZ" in values:
        time.tzset()


def _set_path(_: Any, wanted: list[str]) -> None:
    # A library that has added a folder of its own stays imported, and may need it later.
    sys.path[:] = wanted + [entry for entry in sys.path if entry not in wanted and "-packages" in str(entry)]


def _get_umask(_: Any) -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _set_handlers(_: Any, handlers: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, handlers, strict=True):
        if handler is not None:  # one that native code installed cannot be put back
            signal.signal(number, handler)


def _get_loggers(logging: Any) -> dict[str, tuple[int, bool]]:
    loggers = [each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)]
    return {each.name: (each.level, each.disabled) for each in (logging.root, *loggers) if each.level or each.disabled}


def _set_loggers(logging: Any, wanted: dict[str, tuple[int, bool]]) -> None:
    for name in {name for name, _ in _get_loggers(logging).items() ^ wanted.items()}:
        logger = logging.getLogger(name)
        level, logger.disabled = wanted.get(name, (logging.NOTSET, False))
        logger.setLevel(level)


def _set_warning_display(warnings: Any, pair: tuple[Any, Any]) -> None:
    # `logging.captureWarnings` does nothing while it remembers an earlier call, so that is kept as well.
    warnings.showwarning, vars(sys.modules["logging"])["_warnings_showwarning"] = pair


def _random_state(module: str, get: Any, set: Any, seed: Any) -> Setting:
    """A global generator. A new client's is seeded afresh, or it would repeat the draws of an earlier one."""
    return Setting(
        f"{module} state", module, get, lambda it, state: seed(it) if state is None else set(it, state), None
    )


GENERATORS = (
    _random_state("random", lambda it: it.getstate(), lambda it, state: it.setstate(state), lambda it: it.seed()),
    _random_state(
        "numpy.random",
        lambda it: pickle.dumps(it.get_state(legacy=False)),
        lambda it, state: it.set_state(pickle.loads(state)),
        lambda it: it.seed(),
    ),
    _random_state(
        "torch",
        lambda it: pickle.dumps(it.get_rng_state().numpy()),
        lambda it, state: it.set_rng_state(it.from_numpy(pickle.loads(state))),
        lambda it: it.default_generator.seed(),
    ),
)

OF_THE_PROCESS = (
    Setting("os.environ", "os", _get_variables, _set_variables),
    Setting("os.umask", "os", _get_umask, lambda _, mask: os.umask(mask)),
    Setting("sys.path", "sys", lambda _: list(sys.path), _set_path),
    attribute("sys", "stdin"),
    attribute("sys", "excepthook"),
    attribute("builtins", "print"),
    functions("sys", "getswitchinterval", "setswitchinterval"),
    Setting("gc.enable", "gc", lambda gc: gc.isenabled(), lambda gc, is_on: gc.enable() if is_on else gc.disable()),
    Setting("gc.set_threshold", "gc", lambda gc: gc.get_threshold(), lambda gc, counts: gc.set_threshold(*counts)),
    Setting("loggers", "logging", _get_loggers, _set_loggers),
    Setting(
        "logging.root.handlers",
        "logging",
        lambda logging: list(logging.root.handlers),
        lambda logging, handlers: setattr(logging.root, "handlers", list(handlers)),
    ),
    Setting(
        "warnings.showwarning",
        "warnings",
        lambda warnings: (warnings.showwarning, vars(sys.modules["logging"]).get("_warnings_showwarning")),
        _set_warning_display,
    ),
    attribute("tempfile", "tempdir"),
    Setting(
        "multiprocessing.set_start_method",
        "multiprocessing",
        lambda it: it.get_start_method(allow_none=True),
        lambda it, method: it.set_start_method(method, force=True),
    ),
    functions("torch", "get_num_threads", "set_num_threads"),
    *GENERATORS,
)

OF_EACH_THREAD = (
    Setting(
        "torch.set_default_device",
        "torch",
        lambda torch: None if (device := str(torch.get_default_device())) == "cpu" else device,
        lambda torch, device: torch.set_default_device(device),
        None,
    ),
)

# The timer comes first, so that it cannot ring once its handler has gone.
OF_THE_MAIN_THREAD = (
    Setting(
        "signal.alarm",
        "signal",
        lambda _: signal.getitimer(signal.ITIMER_REAL),
        lambda _, times: signal.setitimer(signal.ITIMER_REAL, *times),
    ),
    Setting("signal.signal", "signal", lambda _: list(map(signal.getsignal, _SIGNALS)), _set_handlers),
)
