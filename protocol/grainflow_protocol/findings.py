"""What the device check-up tells `grainflow doctor`, as a line of JSON each."""

from __future__ import annotations

from typing import Literal

import msgspec


class Finding(msgspec.Struct, tag=True):
    verdict: Literal["ok", "warn", "FAIL", "skip"]
    check: str
    text: str


class Starting(msgspec.Struct, tag=True):
    """A check is starting. If the process now dies or hangs, this check is reported as the cause."""

    check: str


class Trial(msgspec.Struct, tag=True):
    """Asks for another check-up process, to try a kernel on one device."""

    device: str
    arguments: list[str]
    environment: dict[str, str]


Report = Finding | Starting | Trial
