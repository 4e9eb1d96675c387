"""What a job asks of a worker, as users write it, and the labels that a worker is given."""

from __future__ import annotations

import dataclasses
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

from grainflow_protocol import settings
from grainflow_protocol.wire import limits

_KEY = re.compile(r"[\w./-]+")
_CAPABILITY = re.compile(r"(\d{1,2})(?:\.(\d))?|sm_(\d{1,2})(\d)")
_IMPLAUSIBLE_MAJOR = 30  # a major version this high is a slip, such as 86 for 8.6


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Needs:
    """What a worker must have to run a job: `client.map(fn, items, needs=gf.Needs(gpu=True, memory="8GiB"))`."""

    gpu: bool
    memory: int
    """Bytes of device memory, which are set aside for the job on each worker that runs it."""
    compute_capability: tuple[int, int] | None
    """The lowest compute capability that will do, as (major, minor)."""
    profile: str | None
    """A glob that the device's whole name must match, ignoring case, such as `"*MIG 1g.*"`."""
    labels: Mapping[str, str] = dataclasses.field(hash=False)
    """Labels that the worker must have, each as given to `grainflow worker --label`."""

    def __init__(
        self,
        *,
        gpu: bool | None = False,
        memory: float | str | None = None,
        compute_capability: float | str | tuple[int, int] | None = None,
        profile: str | None = None,
        labels: Mapping[str, str | int] | None = None,
    ) -> None:
        if gpu not in (None, False, True):
            raise TypeError(f"gpu must be True or False, not {gpu!r}: a job runs on every device that fits")
        if labels is not None and not isinstance(labels, Mapping):
            raise TypeError(f"labels must be a dict such as {{'rack': 'a'}}, not {labels!r}")
        vars(self).update(
            gpu=bool(gpu),
            memory=0 if memory is None else _bytes(memory),
            compute_capability=None if compute_capability is None else _capability(compute_capability),
            profile=None if profile is None else _text("profile", profile),
            labels=_labels((labels or {}).items()),
        )

    def __repr__(self) -> str:
        return f"Needs({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value)})"


def _bytes(value: Any) -> int:
    if isinstance(value, str):
        return settings.parse_size(value, "memory")
    if isinstance(value, bool) or not hasattr(value, "__float__") or getattr(value, "ndim", None):
        raise TypeError(f"memory must be a number of bytes, or text such as '4GiB', not {value!r}")
    if not 0 <= value < 1 << 63 or 0 < value < 1:
        raise ValueError(f"memory must be a number of bytes, or text such as '4GiB', not {value!r}")
    return int(value)


def _capability(value: Any) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = _CAPABILITY.fullmatch(text.strip())
    if match is None or (major := int(match[1] or match[3])) >= _IMPLAUSIBLE_MAJOR:
        raise ValueError(f"compute_capability must be a version such as 8.6, '8.6' or (8, 6), not {value!r}")
    return major, int(match[2] or match[4] or 0)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    if not 0 < len(value) <= limits.NAME_CHARACTERS or not value.isprintable():
        raise ValueError(f"{name} must be 1 to {limits.NAME_CHARACTERS} printable characters, not {value!r}")
    return "".join(value)  # turns a subclass of str, such as NumPy's, into a plain str


def _labels(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for given, value in pairs:
        if not _KEY.fullmatch(key := _text("a label's key", given)):
            raise ValueError(f"a label's key is made of letters, digits and _ . / -, unlike {key!r}")
        if hasattr(value, "__index__") and not isinstance(value, bool):
            value = str(operator.index(value))
        if labels.setdefault(key, _text(f"label {key}", value)) != value:
            raise ValueError(f"label {key} is given as both {labels[key]!r} and {value!r}")
    if len(labels) > limits.LABELS:
        raise ValueError(f"there are {len(labels)} labels, and the limit is {limits.LABELS}")
    return labels


def parse_labels(texts: Iterable[str]) -> dict[str, str]:
    """Parse labels from `KEY=VALUE` texts, each of which may be a comma-separated list."""
    entries = [entry.strip() for text in texts for entry in text.split(",") if entry.strip()]
    for entry in entries:
        if "=" not in entry:
            raise ValueError(f"{entry!r} is not KEY=VALUE, as in rack=a")
    return _labels((key.strip(), value.strip()) for key, _, value in (entry.partition("=") for entry in entries))
