"""The imagined hardware, and how its description reaches other processes."""

import json
import os
import struct
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

FOLDER_VARIABLE = "STANDIN_DEVICE_FOLDER"
NCCL_VARIABLE = "STANDIN_NCCL"
MACHINE_FILE = "machine.json"
USAGE = struct.Struct("qq")  # a process's device bytes and pinned bytes


@dataclass(frozen=True, kw_only=True)
class MigSlice:
    memory: int = 256 << 20
    profile: str = "1g.10gb"
    uuid: str = ""  # made up from its position when empty


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str = "Stand-in GPU"
    uuid: str = ""  # made up from its position when empty
    memory: int = 1 << 30
    compute_capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 4
    mig_slices: Sequence[MigSlice] = ()
    speed: float = 1.0  # divides every kernel's duration
    copy_bytes_per_s: float | None = None  # None makes copies instant

    # Readings that only NVML reports.
    memory_used: int = 0
    utilization: int = 0
    temperature: int = 40
    power_mw: int = 70_000
    power_limit_mw: int = 300_000
    clock_event_reasons: int = 0
    virtualization_mode: int = 0
    # Names from nvml_table.FIELDS that raise NotSupported, or a mapping from name to NVML status.
    refuses: Sequence[str] | Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    cards: Sequence[Card]  # in PCI order, which is NVML's
    cuda_order: Sequence[int]
    seed: int
    broken_cupy: bool

    def save(self, folder: Path) -> None:
        write_atomically(folder / MACHINE_FILE, json.dumps(asdict(self)))

    @classmethod
    def load(cls) -> "Machine":
        fields = json.loads(Path(os.environ[FOLDER_VARIABLE], MACHINE_FILE).read_text())
        cards = [
            Card(**card | {"mig_slices": [MigSlice(**part) for part in card["mig_slices"]]}) for card in fields["cards"]
        ]
        return cls(**fields | {"cards": cards})


def with_uuids(card: Card, position: int) -> Card:
    slices = [
        replace(part, uuid=part.uuid or _made_up_uuid("MIG", f"{position}/{slot}"))
        for slot, part in enumerate(card.mig_slices)
    ]
    return replace(card, uuid=card.uuid or _made_up_uuid("GPU", str(position)), mig_slices=slices)


def usage_file(home: str | Path, pid: int) -> Path:
    return Path(home, f"usage-{pid}")


def write_atomically(path: Path, text: str) -> None:
    """Running processes may be reading the previous version."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def _made_up_uuid(prefix: str, place: str) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, place)}"
