"""Gets a job's program, arguments and items from its client to the workers, through a cache bounded in bytes."""

from __future__ import annotations

from collections import OrderedDict

from grainflow_broker.core.jobs import Job, Round, Seat
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Blob, BlobKind, DropBlocks, Pull, State

_BATCH_ITEM_BYTES = 4 * limits.MIB
_ENTRY_BYTES = 200


class Supply:
    def __init__(self, cache_bytes: int = limits.BROKER_CACHE_BYTES) -> None:
        self.cached_bytes = 0
        self.cache_bytes = cache_bytes
        self._sizes: OrderedDict[tuple[Job, BlobKind, int], int] = OrderedDict()  # oldest first

    def store(self, job: Job, blob: Blob, payload: Payload) -> None:
        size = payload_bytes(payload)
        if blob.kind is BlobKind.ITEMS:
            overlaps = [block[:2] for block in job.blocks.touching(blob.start, blob.stop)]
            if blob.start >= blob.stop or overlaps not in ([], [(blob.start, blob.stop)]):
                raise ProtocolError("a block is empty, or overlaps another")
            self._evict(job, blob.kind, blob.start)
            job.blocks.put(blob.start, blob.stop, payload)
            job.item_bytes = size / (blob.stop - blob.start)
            if job.total is None and blob.stop > job.supplied:
                job.supplied = blob.stop
                if job.round is not None:
                    job.round.outlook = None
        else:
            if blob.kind in job.blobs:
                self._evict(job, blob.kind, job.blobs[blob.kind][0])
            job.blobs[blob.kind] = blob.start, payload
        self._sizes[job, blob.kind, blob.start] = size + _ENTRY_BYTES
        self.cached_bytes += size + _ENTRY_BYTES

    def trim(self) -> None:
        """Call after dealing, so that whatever was waited for has been passed on. The newest always stays."""
        while self.cached_bytes > self.cache_bytes and len(self._sizes) > 1:
            self._evict(*next(iter(self._sizes)))

    def forget(self, job: Job) -> None:
        for kind, (start, _) in list(job.blobs.items()):
            self._evict(job, kind, start)
        for start, _, _ in job.blocks:
            self._evict(job, BlobKind.ITEMS, start)

    def rebase(self, job: Job, base: int) -> None:
        """The client has a new snapshot, so every block of the job is out of date."""
        job.base = base
        for start, _, _ in job.blocks:
            self._evict(job, BlobKind.ITEMS, start)
        for seat in job.seats.values():
            _drop_blocks(seat, [start for start, _, _ in seat.blocks])
            seat.passing_blocks = []

    def _evict(self, job: Job, kind: BlobKind, start: int) -> None:
        if (size := self._sizes.pop((job, kind, start), None)) is None:
            return
        self.cached_bytes -= size
        if kind is BlobKind.ITEMS:
            job.blocks.pop(start)
        else:
            del job.blobs[kind]

    def prepare(self, seat: Seat, round: Round, start: int, stop: int) -> int:
        """Send the worker what it lacks for a batch. Returns how far the batch can reach now: perhaps `start`."""
        job, spec = seat.job, round.spec
        seat.load()
        is_resident = False
        if job.is_staged:
            _, stop, home = job.homes.pieces(start, stop)[0]
            is_resident = home is seat
        is_ready = self._send(seat, BlobKind.PROGRAM, 0)
        if spec.has_arguments:
            is_ready &= self._send(seat, BlobKind.ARGUMENTS, spec.serial)
        if job.spec.state is State.CARRIED and spec.number and not is_resident:
            is_ready &= self._send(seat, BlobKind.HISTORY, spec.serial)
        if not is_ready:
            return start
        return stop if is_resident or not job.has_blocks else self._send_blocks(seat, start, stop)

    def _send(self, seat: Seat, kind: BlobKind, start: int) -> bool:
        job = seat.job
        if seat.blobs.get(kind) == start:
            return True
        if (cached := job.blobs.get(kind)) is None or cached[0] != start:
            if (kind, start) not in job.pulls:
                _pull(job, kind, start, 0)
            return False
        self._sizes.move_to_end((job, kind, start))
        seat.worker.send(Blob(job.handle, kind, start), cached[1])
        seat.blobs[kind] = start
        return True

    def _send_blocks(self, seat: Seat, start: int, stop: int) -> int:
        job = seat.job
        if seat.passing_blocks:
            needed = {block[0] for block in seat.blocks.touching(start, stop)}
            _drop_blocks(seat, [first for first in seat.passing_blocks if first not in needed])
            seat.passing_blocks = [first for first in seat.passing_blocks if first in needed]
        reach, sent_bytes = start, 0
        while reach < stop and sent_bytes < _BATCH_ITEM_BYTES:
            if (held := seat.blocks.find(reach)) is not None:
                reach = held[1]
                continue
            if (cached := job.blocks.find(reach)) is None:
                break
            first, reach, payload = cached
            size = payload_bytes(payload)
            sent_bytes += size
            seat.worker.send(Blob(job.handle, BlobKind.ITEMS, first, reach), payload)
            keeps = job.spec.rounds and not job.is_staged and seat.kept_bytes + size <= limits.WORKER_ITEM_BYTES
            seat.blocks.put(first, reach, size if keeps else 0)
            if keeps:
                seat.kept_bytes += size
            else:
                seat.passing_blocks.append(first)
        return min(reach, stop)

    def release(self, job: Job, round: Round, start: int, stop: int) -> None:
        """Drop the blocks around a batch that nobody else will need."""
        if not job.spec.rounds:
            for first, last, _ in job.blocks.touching(start, stop):
                if not round.undealt.within(first, last):
                    self._evict(job, BlobKind.ITEMS, first)


def pull_items(seat: Seat, start: int, stop: int, ahead: int, least: int) -> None:
    """Ask the client for the first items that are missing among the next `ahead`, unless that has been asked."""
    job = seat.job
    if not job.has_blocks or (job.is_staged and job.homes.owner(start) is not None and not _is_rebuilt(seat, start)):
        return
    ahead = max(least, min(ahead, int(limits.PULL_BYTES / (job.item_bytes + limits.STREAM_GRAIN_BYTES))))
    horizon = min(stop, start + ahead)
    while start < horizon and (block := job.blocks.find(start) or seat.blocks.find(start)) is not None:
        start = block[1]
    if start < horizon and not any(
        kind is BlobKind.ITEMS and first <= start < last for (kind, first), last in job.pulls.items()
    ):
        _pull(job, BlobKind.ITEMS, start, min(stop, start + ahead))


def _is_rebuilt(seat: Seat, index: int) -> bool:
    return seat.job.spec.state is State.REBUILT and seat.job.homes.owner(index) is not seat


def _pull(job: Job, kind: BlobKind, start: int, stop: int) -> None:
    job.pulls[kind, start] = stop
    job.client.send(Pull(job.id, kind, start, stop))


def drop_stray_blocks(seat: Seat) -> None:
    """After a round: free the items whose grains have all moved away."""
    homes = seat.job.homes
    stray = [
        start
        for start, stop, size in seat.blocks
        if size and all(home is not seat for _, _, home in homes.pieces(start, stop))
    ]
    _drop_blocks(seat, stray)


def _drop_blocks(seat: Seat, starts: list[int]) -> None:
    if starts:
        seat.kept_bytes -= sum(seat.blocks.pop(start) or 0 for start in starts)
        seat.worker.send(DropBlocks(seat.job.handle, starts))
