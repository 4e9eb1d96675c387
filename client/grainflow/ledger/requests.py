"""What a ledger asks for when it needs the user's code or the disk, and the journal as the ledger sees it."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from grainflow.ledger.round import RoundLedger
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Pull, Results, RoundSpec, Want

Block = tuple[int, int, Payload]  # the pickled items from a start to a stop


class ReadItems(NamedTuple):
    """Answered by `Ledger.send_items`."""

    pull: Pull
    serial: int  # of the round, which changes with the link too


class ReadAsset(NamedTuple):
    """Answered by `Ledger.send_asset`."""

    want: Want
    payload: Payload
    epoch: int


class ReadSaved(NamedTuple):
    """What the journal has of a round that is beginning. Answered by `Ledger.restore`."""

    round: RoundLedger
    with_snapshot: bool


class CloseJournal(NamedTuple):
    """It has no answer."""


Request = ReadItems | ReadAsset | ReadSaved | CloseJournal


class Journal(Protocol):
    """The calls of a checkpoint that never wait for the disk."""

    is_recording: bool
    snapshot_number: int

    @property
    def is_behind(self) -> bool: ...

    def keep(self, round: RoundSpec, arguments: str, results: Results, payload: Payload, *, can_join: bool) -> None: ...

    def keep_snapshot(self, number: int, blocks: list[Block]) -> None: ...

    def stop_recording(self) -> None: ...
