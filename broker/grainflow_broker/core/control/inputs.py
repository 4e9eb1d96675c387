"""Gets a job's program, arguments and items from its client to the workers, through a cache bounded in bytes."""

from __future__ import annotations

from collections import OrderedDict

from grainflow_broker.core.state.model import Assignment, Job, Round
from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire.link import Payload, Reference, payload_bytes
from grainflow_protocol.wire.messages import Blob, BlobKind, DropBlocks, Pull, State, Unfetched

_BATCH_ITEM_BYTES = 4 * limits.MIB
_ENTRY_BYTES = 200


class InputCache:
    def __init__(self, cache_bytes: int = limits.BROKER_CACHE_BYTES) -> None:
        self.cached_bytes = 0
        self.cache_bytes = cache_bytes
        self._sizes: OrderedDict[tuple[Job, BlobKind, int], int] = OrderedDict()  # oldest first

    def store(self, job: Job, blob: Blob, payload: Payload) -> None:
        if blob.kind is BlobKind.ITEMS:
            overlaps = [block[:2] for block in job.blobs.blocks.touching(blob.start, blob.stop)]
            if blob.start >= blob.stop or overlaps not in ([], [(blob.start, blob.stop)]):
                raise ProtocolError("a block is empty, or overlaps another")
            self._evict(job, blob.kind, blob.start)
        elif blob.kind in job.blobs.latest:
            self._evict(job, blob.kind, job.blobs.latest[blob.kind][0])
        job.blobs.store(blob, payload, is_open_ended=job.total is None)
        self._sizes[job, blob.kind, blob.start] = size = payload_bytes(payload) + _ENTRY_BYTES
        self.cached_bytes += size

    def trim(self) -> None:
        """Call after dispatching, so that whatever was waited for has been passed on. The newest always stays."""
        while self.cached_bytes > self.cache_bytes and len(self._sizes) > 1:
            self._evict(*next(iter(self._sizes)))

    def forget(self, job: Job) -> None:
        for kind, (start, _) in list(job.blobs.latest.items()):
            self._evict(job, kind, start)
        self._evict_blocks(job)

    def rebase(self, job: Job, base: int) -> None:
        """The client has a new snapshot, so every block of the job is out of date."""
        job.blobs.rebase(base)
        self._evict_blocks(job)
        for assignment in job.assignments.values():
            _drop_blocks(assignment, [start for start, _, _ in assignment.blobs.blocks])

    def _evict_blocks(self, job: Job) -> None:
        for start, _, _ in job.blobs.blocks:
            self._evict(job, BlobKind.ITEMS, start)

    def _evict(self, job: Job, kind: BlobKind, start: int) -> None:
        if (size := self._sizes.pop((job, kind, start), None)) is not None:
            self.cached_bytes -= size
            job.blobs.evict(kind, start)

    def send_program(self, assignment: Assignment) -> bool:
        """Returns whether the worker has it now."""
        assignment.load()
        return self._send(assignment, BlobKind.PROGRAM, 0)

    def prepare(self, assignment: Assignment, round: Round, start: int, stop: int) -> int:
        """Send the worker what it lacks for a batch. Returns how far the batch can reach now: perhaps `start`."""
        job, spec = assignment.job, round.spec
        is_resident = False
        if job.is_staged:
            _, stop, home = job.homes.pieces(start, stop)[0]
            is_resident = home is assignment
        is_ready = self.send_program(assignment)
        if spec.has_arguments:
            is_ready &= self._send(assignment, BlobKind.ARGUMENTS, spec.serial)
        if job.spec.state is State.CARRIED and spec.number and not is_resident:
            is_ready &= self._send(assignment, BlobKind.HISTORY, spec.serial)
        if not is_ready:
            return start
        return stop if is_resident or not job.has_blocks else self._send_blocks(assignment, start, stop)

    def _send(self, assignment: Assignment, kind: BlobKind, start: int) -> bool:
        """Returns whether the worker has the blob now. If the broker lacks it too, the client is asked."""
        job = assignment.job
        if assignment.blobs.latest.get(kind) == start:
            return True
        if (cached := job.blobs.latest.get(kind)) is None or cached[0] != start:
            if (kind, start) not in job.blobs.pulls:
                _pull(job, kind, start, 0)
            return False
        self._sizes.move_to_end((job, kind, start))
        assignment.worker.send(Blob(job.handle, kind, start), cached[1])
        assignment.blobs.sent(kind, start)
        return True

    def release(self, job: Job, start: int, stop: int) -> None:
        """Drop the blocks around a sent batch that no other worker will need."""
        if not job.spec.rounds:
            for first, last, _ in job.blobs.blocks.touching(start, stop):
                if not job.grains.unsent.within(first, last):
                    self._evict(job, BlobKind.ITEMS, first)

    def _send_blocks(self, assignment: Assignment, start: int, stop: int) -> int:
        """Returns how far the worker's blocks then reach."""
        job, theirs = assignment.job, assignment.blobs
        if theirs.passing:
            needed = {block[0] for block in theirs.blocks.touching(start, stop)}
            _drop_blocks(assignment, [first for first in theirs.passing if first not in needed])
        reach, sent_bytes = start, 0
        most_bytes = limits.TUNED_GROUP_BYTES if job.spec.tunes_group else _BATCH_ITEM_BYTES
        while reach < stop and sent_bytes < most_bytes:
            if (held := theirs.blocks.find(reach)) is not None:
                reach = held[1]
                continue
            if (cached := job.blobs.blocks.find(reach)) is None:
                break
            first, last, payload = cached
            if payload and type(payload[0]) is Reference:
                self._evict(job, BlobKind.ITEMS, first)  # the client keeps the block for only one fetch
                if not _can_fetch(assignment):
                    job.blobs.insist_on_relay(first, last)
                    break
            reach = last
            sent_bytes += (size := payload_bytes(payload))
            assignment.worker.send(Blob(job.handle, BlobKind.ITEMS, first, reach), payload)
            theirs.sent_block(first, reach, size, is_needed_again=job.spec.rounds and not job.is_staged)
        return min(reach, stop)


def _can_fetch(assignment: Assignment) -> bool:
    """Whether the worker can be sent a reference in place of a block."""
    job, worker = assignment.job, assignment.worker
    is_able = bool(job.spec.id) and features.DIRECT in worker.hello.features
    return is_able and job.client.hello.id not in worker.connection.relayed_clients


def note_unfetched(assignment: Assignment, block: Unfetched) -> None:
    """The block will be pulled again, and this time pass through the broker."""
    assignment.job.blobs.insist_on_relay(block.start, block.stop)
    _drop_blocks(assignment, [start for start, _, _ in assignment.blobs.blocks.touching(block.start, block.stop)])


def pull_items(assignment: Assignment, start: int, stop: int, ahead: int, least: int) -> bool:
    """Ask the client for the first items that are missing among the next `ahead`. Returns whether any are."""
    job, cached = assignment.job, assignment.job.blobs
    if not job.has_blocks or (job.is_staged and not _will_be_built(assignment, start)):
        return False
    ahead = max(least, min(ahead, int(limits.PULL_BYTES / (cached.item_bytes + limits.STREAM_GRAIN_BYTES))))
    horizon = min(stop, start + ahead)
    while start < horizon and (block := cached.blocks.find(start) or assignment.blobs.blocks.find(start)) is not None:
        start = block[1]
    if start < horizon and not cached.is_item_requested(start):
        by_reference = _can_fetch(assignment) and start not in cached.relayed
        _pull(job, BlobKind.ITEMS, start, min(stop, start + ahead), by_reference)
    return start < horizon


def _will_be_built(assignment: Assignment, index: int) -> bool:
    """Whether a staged grain needs its item in order to run on this worker."""
    home = assignment.job.homes.of(index)
    return home is None or (assignment.job.spec.state is State.REBUILT and home is not assignment)


def _pull(job: Job, kind: BlobKind, start: int, stop: int, by_reference: bool = False) -> None:
    job.blobs.requested(kind, start, stop)
    job.client.send(Pull(job.id, kind, start, stop, by_reference))


def drop_stray_blocks(assignment: Assignment) -> None:
    """After a round, free the items whose grains have all moved away."""
    homes = assignment.job.homes
    stray = [
        start
        for start, stop, size in assignment.blobs.blocks
        if size and all(home is not assignment for _, _, home in homes.pieces(start, stop))
    ]
    _drop_blocks(assignment, stray)


def _drop_blocks(assignment: Assignment, starts: list[int]) -> None:
    if starts:
        assignment.blobs.drop_blocks(starts)
        assignment.worker.send(DropBlocks(assignment.job.handle, starts))
