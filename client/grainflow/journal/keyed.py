"""The journal of a job with `key=`. It keeps each result with what that came from, and gives back those that hold."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from grainflow.journal.checkpoint import Checkpoint, step_of
from grainflow.journal.contents import stamp_of
from grainflow.journal.database import Basis, Database, Header, Record, Saved
from grainflow.journal.identity import refusal
from grainflow.ledger.round import Recalled
from grainflow.shipping.assets import JobAssets
from grainflow.shipping.outputs import OutputFolder
from grainflow_protocol.errors import CheckpointError
from grainflow_protocol.files import keyed_results
from grainflow_protocol.files.inputs import File
from grainflow_protocol.files.transfers import Commit
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Results, RoundSpec
from grainflow_protocol.wire.spans import Spans

_READ_AT_ONCE = 1024
_READ_AT_ONCE_BYTES = 4 * limits.MIB


class _Item(NamedTuple):
    key: str
    digest: bytes  # in which a file counts by its name
    files: list[File]


class _Start(NamedTuple):
    """How things stood when a round began."""

    step: int
    stamps: dict[File, bytes]
    valid: dict[int, Saved]  # by index
    outdated: set[str]  # the saved keys that were not given back, and have not been saved anew
    owners: dict[bytes, list[str]]  # those keys, by their outputs


class KeyedCheckpoint(Checkpoint):
    """A result is saved with the stamps that its files had before it ran, so one that changed meanwhile never fits."""

    _outputs: OutputFolder
    _start: _Start

    def note_items(self, items: Any, keys: list[str], *, is_vectorized: bool) -> None:
        self._items = [
            _Item(key, *self.identity.digest_keyed_item(item, index))
            for index, (key, item) in enumerate(zip(keys, items, strict=True))
        ]
        self._is_vectorized = is_vectorized

    def claim(self, assets: JobAssets, outputs: OutputFolder) -> None:
        super().claim(assets, outputs)
        self._outputs = outputs
        self._start = self._look(step_of(RoundSpec()))  # here, since Ctrl-C cannot interrupt `recall`

    def _look(self, step: int) -> _Start:
        rows = {} if step > self._last_step else self._writer.now(lambda database: database.saved(step))
        stamps = {file: stamp_of(file) for file in dict.fromkeys(file for item in self._items for file in item.files)}
        start = _Start(step, stamps, {}, set(), {})
        for index, item in enumerate(self._items):
            if (saved := rows.get(item.key)) is not None and self._holds(saved.basis, item, stamps):
                start.valid[index] = rows.pop(item.key)
        for key, saved in rows.items():
            start.outdated.add(key)
            for name in saved.basis.outputs:
                start.owners.setdefault(name, []).append(key)
        return start

    def _holds(self, basis: Basis, item: _Item, stamps: dict[File, bytes]) -> bool:
        return (
            (basis.item, len(basis.stamps)) == (item.digest, len(item.files))
            and all(os.path.exists(f"{self._outputs.path}/{os.fsdecode(name)}") for name in basis.outputs)
            and all(
                self._contents.is_unchanged(file, stamps[file], earlier)
                for file, earlier in zip(item.files, basis.stamps, strict=True)
            )
        )

    def recall(self, round: RoundSpec, arguments: str, *, lazily: bool) -> tuple[Spans, deque[Recalled]]:
        step = step_of(round)
        if step <= self._last_step and self._writer.now(
            lambda database: database.has_records(step) and database.arguments(step) != arguments
        ):
            raise refusal(self.path, f"has round {round.number} with other arguments")
        if arguments:  # only a `job` has them, and its files may have changed since it was made
            self._start = self._look(step)
        stamps, valid = self._start.stamps, self._start.valid
        for index, saved in valid.items():
            if saved.basis.outputs:
                self._outputs.restore(round.number, index, list(map(os.fsdecode, saved.basis.outputs)))
            for file in self._items[index].files:
                self._contents.learn_later(file, stamps[file])

        def read(chosen: dict[int, tuple[int, Header]]) -> list[tuple[Results, Payload]]:
            records = self._writer.now(lambda database: database.read(list(chosen.values())))
            results = Results(0, round.serial, "the checkpoint", [(index, index + 1) for index in chosen])
            return [(results, [part for record in records for part in record.parts])]

        recalled: deque[Recalled] = deque()
        for chosen in _in_lots(valid):
            later: Callable[[], list[tuple[Results, Payload]]] = functools.partial(read, chosen)
            recalled.append(Recalled(min(chosen), later if lazily else later().copy))
        done = Spans((index, index + 1) for index in valid)
        valid.clear()
        return done, recalled

    def before_delivery(self, commits: list[Commit]) -> None:
        """Drop the results whose outputs are about to be written over. They might otherwise seem to hold again."""
        if commits and self._is_vectorized:
            raise CheckpointError(
                "the outputs of a vectorized call belong to no one key, so a checkpoint cannot keep them by key: "
                "leave out vectorize, or key"
            )
        step, _, _, outdated, owners = self._start
        keys = [key for commit in commits for name in commit.names for key in owners.pop(name, ())]
        later = [self._items[commit.start].key for commit in commits if step < self._last_step]

        def drop(database: Database) -> None:
            for key in keys:
                if key in outdated:
                    database.drop(key, step, step)
            for key in later:
                database.drop(key, step + 1, self._last_step)
            database.commit()

        if keys or later:
            self._writer.now(drop)

    def keep(self, round: RoundSpec, arguments: str, results: Results, payload: Payload, *, can_join: bool) -> None:
        parts = list(map(bytes, payload))  # copied now, since the user's arrays will share these buffers
        step, stamps, size = step_of(round), self._start.stamps, payload_bytes(parts)
        outputs = [self._outputs.names_of(round.number, index) for index, _ in results.spans]
        is_new, self._noted_step = step != self._noted_step, step

        def write(database: Database) -> None:
            self._written_bytes += size
            if is_new:
                database.set_arguments(step, arguments)
            for span, names, (own, on_device) in zip(results.spans, outputs, keyed_results.split(parts), strict=True):
                key, digest, files = self._items[span[0]]
                # A grain that wrote over its own input must not run again on what it wrote.
                written = {os.path.normpath(f"{self._outputs.path}/{name}") for name in names}
                versions = [stamp_of(file) if file.origin in written else stamps[file] for file in files]
                basis = Basis(digest, versions, list(map(os.fsencode, names)))
                database.put(key, step, basis, Record([span], on_device, list(own)))

        self._queued_bytes += size
        for index, _ in results.spans:
            self._start.outdated.discard(self._items[index].key)
            for file in self._items[index].files:
                self._contents.learn_later(file, stamps[file])
        self._writer.later(write)
        if self.error is not None:
            raise self.error


def _in_lots(valid: dict[int, Saved]) -> Iterator[dict[int, tuple[int, Header]]]:
    lot, size = {}, 0
    for index, saved in valid.items():
        lot[index] = saved.id, saved.header
        size += sum(saved.header.sizes)
        if len(lot) >= _READ_AT_ONCE or size >= _READ_AT_ONCE_BYTES:
            yield lot
            lot, size = {}, 0
    if lot:
        yield lot
