"""How grainflow's own processes log. A user's program sets its logging up itself, and may borrow `JsonFormatter`."""

from __future__ import annotations

import logging
import time

import msgspec

from grainflow_protocol import settings

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")

_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """One object a line: `time` (UTC), `level`, `logger`, `pid`, `message`, any `extra` fields, and `exception`."""

    def format(self, record: logging.LogRecord) -> str:
        import json

        entry: dict[str, object] = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        for name, value in extra_fields(record).items():
            entry.setdefault(name, _plain(value))
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            entry["stack"] = record.stack_info
        return json.dumps(entry)


def extra_fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _USUAL_FIELDS}


def _plain(value: object) -> object:
    """Convert any value to one that is valid JSON, which has no NaN. Its `repr` is the last resort."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        return repr(value)


def configure(level: str, format: str, pattern: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    """Log to standard error. `level` applies to grainflow alone: other libraries log only warnings and errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if format == "json" else logging.Formatter(pattern, "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING)
    logging.getLogger("grainflow").setLevel(level.upper())
    logging.captureWarnings(format == "json")


def chosen_by_variables(usual_level: str) -> tuple[str, str]:
    """Read the level and the format from the environment, for an embedded cluster, which has no flags."""
    return _choice("GRAINFLOW_LOG_LEVEL", LEVELS, usual_level), _choice("GRAINFLOW_LOG_FORMAT", FORMATS, "text")


def _choice(name: str, choices: tuple[str, ...], default: str) -> str:
    if (text := settings.variable(name).lower() or default) not in choices:
        raise ValueError(f"{name}={text!r} is not one of {', '.join(choices)}")
    return text
