"""Which of a job's program, arguments and blocks of items the broker has, and which each worker has."""

from __future__ import annotations

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Blob, BlobKind
from grainflow_protocol.wire.spans import Blocks, Spans


class JobBlobs:
    """What the broker has cached for a job, and has asked its client for."""

    def __init__(self) -> None:
        self.latest: dict[BlobKind, tuple[int, Payload]] = {}  # of each kind but items, with its `start`
        self.blocks: Blocks[Payload] = Blocks()
        self.pulls: dict[tuple[BlobKind, int], int] = {}  # (kind, start) to stop
        self.relayed = Spans()  # the items that a worker could not fetch by reference
        self.base = 0  # if not 0, the blocks hold the grains as they were after this many rounds
        self.item_bytes = 0.0  # of one grain
        self.supplied = 0  # the end of the last block that has come, while a stream's total is unknown

    def store(self, blob: Blob, payload: Payload, *, is_open_ended: bool) -> None:
        if blob.kind is not BlobKind.ITEMS:
            self.latest[blob.kind] = blob.start, payload
            return
        self.blocks.put(blob.start, blob.stop, payload)
        self.item_bytes = payload_bytes(payload) / (blob.stop - blob.start)
        if is_open_ended:
            self.supplied = max(self.supplied, blob.stop)

    def evict(self, kind: BlobKind, start: int) -> None:
        if kind is BlobKind.ITEMS:
            self.blocks.pop(start)
        else:
            del self.latest[kind]

    def insist_on_relay(self, start: int, stop: int) -> None:
        self.relayed.add(start, stop)

    def rebase(self, base: int) -> None:
        self.base = base

    def requested(self, kind: BlobKind, start: int, stop: int) -> None:
        self.pulls[kind, start] = stop

    def answered(self, kind: BlobKind, start: int) -> None:
        self.pulls.pop((kind, start), None)

    def forget_requests(self) -> None:
        self.pulls.clear()

    def is_item_requested(self, index: int) -> bool:
        return any(kind is BlobKind.ITEMS and start <= index < stop for (kind, start), stop in self.pulls.items())


class WorkerBlobs:
    """What one worker has been sent for a job."""

    def __init__(self) -> None:
        self.latest: dict[BlobKind, int] = {}  # the `start` of each kind but items
        self.blocks: Blocks[int] = Blocks()  # the size of each that it keeps between rounds, else 0
        self.passing: list[int] = []  # the starts of the blocks that it does not keep
        self.kept_bytes = 0

    def sent(self, kind: BlobKind, start: int) -> None:
        self.latest[kind] = start

    def sent_block(self, start: int, stop: int, size: int, *, is_needed_again: bool) -> None:
        is_kept = is_needed_again and self.kept_bytes + size <= limits.WORKER_ITEM_BYTES
        self.blocks.put(start, stop, size if is_kept else 0)
        if is_kept:
            self.kept_bytes += size
        else:
            self.passing.append(start)

    def drop_blocks(self, starts: list[int]) -> None:
        self.kept_bytes -= sum(self.blocks.pop(start) or 0 for start in starts)
        self.passing = [start for start in self.passing if self.blocks.find(start)]
