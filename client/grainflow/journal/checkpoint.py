"""One job's journal: gives back what it holds, and keeps what arrives."""

from __future__ import annotations

import functools
import hashlib
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from grainflow.journal.contents import Contents
from grainflow.journal.database import FORMAT, SNAPSHOT_STEP, Database, Header, Record
from grainflow.journal.identity import Identity, refusal
from grainflow.journal.writer import Writer
from grainflow.ledger.round import Recalled, RoundLedger
from grainflow.shipping.assets import JobAssets
from grainflow.shipping.items import Block, IteratorItems
from grainflow.shipping.outputs import OutputFolder, remove_abandoned
from grainflow_protocol.errors import CheckpointError
from grainflow_protocol.files.transfers import Commit
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Results, RoundSpec
from grainflow_protocol.wire.spans import Span, Spans

_BACKLOG_BYTES = 256 * limits.MIB
_JOINED_BYTES = 4 * limits.MIB
_LAST_DIGESTS_S = 2.0  # how long the end of a job waits for its files to be hashed


def step_of(round: RoundSpec) -> int:
    return 2 * round.number + (not round.collect)


class _Pending:
    """Joins small arrivals, so that resuming reads few rows. Only the writer's thread uses it."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self._step, self._size = 0, 0
        self._record = Record([], False, [])

    def add(self, database: Database, step: int, record: Record, can_join: bool) -> None:
        if step != self._step or self._size > _JOINED_BYTES or not can_join:
            self.flush(database)
        if not can_join:
            database.add(step, record)
            return
        self._step, self._size = step, self._size + payload_bytes(record.parts)
        self._record.spans.extend(record.spans)
        self._record.parts.extend(record.parts)

    def flush(self, database: Database) -> None:
        if self._record.spans:
            database.add(self._step, self._record)
            self._record, self._size = Record([], False, []), 0
        if self.facts:
            database.set_facts(self.facts)
            self.facts = {}


class Checkpoint:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.is_recording = True
        self.kept_bytes = 0  # since the round's records were last replaced
        self._queued_bytes = self._written_bytes = 0  # only the writer's thread changes the second of these
        self._read: tuple[int, bytes] | None = None  # how many items an iterator has given, and their digest
        self._noted_step = -1
        self._matches = False
        self._pending = _Pending()
        self._contents = Contents()
        self._writer = Writer(self.path, self._pending.flush)
        weakref.finalize(self, self._contents.close)
        weakref.finalize(self, self._writer.close)
        try:
            format, facts, self._last_step = self._writer.now(lambda it: (it.format, it.facts(), it.last_step()))
            if self._last_step < 0:
                format, facts = FORMAT, {}  # the journal holds no work yet, so any job may take it
            self._contents.digests |= self._writer.now(Database.digests) if facts else {}
            self.identity = Identity(self.path, format, facts, self._contents)
        except BaseException:
            self.close()
            raise
        self.snapshot_number: int = facts.get("snapshot", 0)
        self._read_earlier = facts.get("read", (0, ""))

    @property
    def error(self) -> CheckpointError | None:
        return self._writer.error

    @property
    def is_behind(self) -> bool:
        """Whether so much is waiting for the disk that no more results should be asked for."""
        return self._queued_bytes - self._written_bytes > _BACKLOG_BYTES

    def stop_recording(self) -> None:
        self.is_recording = False

    def close(self) -> None:
        try:
            self._contents.close(_LAST_DIGESTS_S)
        finally:
            self._writer.close()

    def check_written(self) -> None:
        """Raise a failure to write, unless a call already has."""
        if self.error is not None and self.error.__traceback__ is None:
            raise self.error

    def claim(self, assets: JobAssets, outputs: OutputFolder) -> None:
        """The last check, and then the first write."""
        self.identity.check_assets(assets)
        facts, is_empty = dict(self.identity.facts), self._last_step < 0

        def write(database: Database) -> None:
            if is_empty:
                database.clear()
            if database.facts() != facts:
                database.set_facts(facts)
                database.commit()

        writer = self._writer  # and not `self`, which must be free to be collected
        writer.now(write)
        self.identity.save = lambda facts: writer.later(lambda database: database.set_facts(facts))
        self._contents.save_with(lambda digests: writer.later(lambda database: database.add_digests(digests)))
        remove_abandoned(outputs.path)  # even if no grain is left to run

    def before_delivery(self, commits: list[Commit]) -> None:
        """These outputs are about to be put in place. Call without the lock."""

    def watched(self, items: Iterable[Any]) -> Iterator[Any]:
        digest, digest_item, (earlier_count, earlier_digest) = b"", self.identity.digest_item, self._read_earlier
        for count, item in enumerate(items, 1):
            digest = hashlib.blake2b(digest + digest_item(item, count - 1), digest_size=16).digest()
            self._read = count, digest
            if count == earlier_count:
                self._matches = digest.hex() == earlier_digest
            yield item

    def fast_forward(self, items: IteratorItems) -> list[Block]:
        """Read a `watched` iterator as far as the journal's run did. Returns the blocks that still lack a result."""
        count, _ = self._read_earlier
        missing = Spans([(0, limits.GRAINS)])
        for span in without_repeats(self._headers(step_of(RoundSpec())))[0]:
            missing.remove(*span)
        unfinished: list[Block] = []
        while items.count < count and items.total is None:
            unfinished += [block for block in items.read(count - items.count)[0] if missing.within(*block[:2])]
        if items.count < count:
            raise items.error or refusal(
                self.path, f"is of other items: it had {count:,} or more, and these are {items.count:,}"
            )
        if count and not self._matches:
            raise refusal(self.path, f"is of other items: the first {count:,} are not all the same")
        return unfinished

    def _headers(self, step: int) -> list[tuple[int, Header]]:
        return [] if step > self._last_step else self._writer.now(lambda database: database.headers(step))

    def recall(self, round: RoundSpec, arguments: str, *, lazily: bool) -> tuple[Spans, deque[Recalled]]:
        """The grains of this round that are done, and their results by lowest index."""
        step = step_of(round)
        done, headers = without_repeats(self._headers(step))
        if headers and self._writer.now(lambda database: database.arguments(step)) != arguments:
            raise refusal(self.path, f"has round {round.number} with other arguments")

        def read(chosen: list[tuple[int, Header]]) -> list[tuple[Results, Payload]]:
            records = self._writer.now(lambda database: database.read(chosen)) if chosen else []
            return [
                (Results(0, round.serial, "the checkpoint", each.spans, each.on_device), each.parts) for each in records
            ]

        if not lazily:
            results = read(headers)
            return done, deque([Recalled(0, lambda: results)])
        firsts = sorted((min(header.spans)[0], id, header) for id, header in headers)
        return done, deque(Recalled(first, functools.partial(read, [(id, header)])) for first, id, header in firsts)

    def keep(self, round: RoundSpec, arguments: str, results: Results, payload: Payload, *, can_join: bool) -> None:
        # Copied now, since the user's arrays will share these buffers.
        record = Record(results.spans, results.on_device, list(map(bytes, payload)))
        step, pending, read = step_of(round), self._pending, self._read
        is_new, self._noted_step = step != self._noted_step, step
        if is_new:
            self.kept_bytes = 0
        size = payload_bytes(record.parts)

        def write(database: Database) -> None:
            self._written_bytes += size
            if is_new:
                database.set_arguments(step, arguments)
            if read is not None:
                pending.facts["read"] = read[0], read[1].hex()
            pending.add(database, step, record, can_join)

        self.kept_bytes += size
        self._queued_bytes += size
        self._writer.later(write)
        if self.error is not None:
            raise self.error

    def compact(self, round: RoundLedger, taken: list[Span], folded: Payload, from_devices: list[Payload]) -> None:
        """Replace a reduction's records by what its call has made of them, and the arrivals that it has yet to take."""
        if not self.is_recording:
            return
        records = [
            Record(taken, False, list(folded)),
            *(Record([], True, list(map(bytes, each))) for each in from_devices),
        ]
        for message, payload, *_ in round.arrivals:
            if isinstance(message, Results):
                records.append(Record(message.spans, message.on_device, list(map(bytes, payload))))
        step = step_of(round.spec)
        self._writer.later(lambda database: database.replace(step, records))
        self.kept_bytes = 0

    def keep_snapshot(self, number: int, blocks: list[Block]) -> None:
        records = [Record([(start, stop)], False, list(payload)) for start, stop, payload in blocks]
        pending = self._pending

        def write(database: Database) -> None:
            database.replace(SNAPSHOT_STEP, records)
            pending.facts["snapshot"] = number

        self._writer.later(write)

    def snapshot(self) -> list[Block]:
        records = self._writer.now(lambda database: database.read(database.headers(SNAPSHOT_STEP)))
        return [(*record.spans[0], record.parts) for record in records]


def without_repeats(headers: list[tuple[int, Header]]) -> tuple[Spans, list[tuple[int, Header]]]:
    """The grains that these records cover, and the records less those that repeat another."""
    spans = sorted(span for _, header in headers for span in header.spans)
    done = Spans(spans)
    if done.count == sum(stop - start for start, stop in spans):
        return done, headers
    done, kept = Spans(), []
    for id, header in headers:
        if not any(done.within(*span) for span in header.spans):
            kept.append((id, header))
            for span in header.spans:
                done.add(*span)
    return done, kept
