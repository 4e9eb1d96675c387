"""What discovery hands to the supervisor."""

from __future__ import annotations

import msgspec


class Slot(msgspec.Struct, frozen=True):
    """The place of one worker process on a device."""

    kind: str  # "cuda" or "cpu"
    memory: int
    model: str = ""
    uuid: str = ""
    environment: dict[str, str] = {}  # set before the process starts, on top of what it inherits
    compute_capability: tuple[int, int] | None = None
    form: str = ""
    gang_listen: str = "auto"
    gang_advertise: str | None = None
    index: int | None = None  # the card's number, as in `nvml.Gpu`
    env_name: str = ""  # of the client's environment that its worker runs in; empty: the host's own
    python: str = ""  # that environment's interpreter
