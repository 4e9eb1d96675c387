"""The journal's file. `docs/architecture.md` gives the format."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sqlite3
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from grainflow.journal import lock
from grainflow_protocol.errors import CheckpointError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer
from grainflow_protocol.wire.spans import Span

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"grfl")
SNAPSHOT_STEP = -1

_PIECE_BYTES = 64 * limits.MIB  # SQLite takes no value over 1 GB
_FOREIGN = "is not a grainflow journal, or its first bytes are damaged"
_SCHEMA = (
    f"PRAGMA user_version = {FORMAT}",
    "CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE rounds (step INTEGER PRIMARY KEY, arguments TEXT NOT NULL)",
    "CREATE TABLE records (id INTEGER PRIMARY KEY, step INTEGER NOT NULL, header BLOB NOT NULL, crc INTEGER NOT NULL)",
    "CREATE INDEX records_by_step ON records (step)",
    "CREATE TABLE pieces (record INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX pieces_by_record ON pieces (record)",
)
_SINCE_FORMAT_2 = (
    "CREATE TABLE keys (record INTEGER PRIMARY KEY, key BLOB NOT NULL, step INTEGER NOT NULL, basis BLOB NOT NULL)",
    "CREATE UNIQUE INDEX keys_by_key ON keys (key, step)",
    "CREATE TABLE contents (stamp BLOB PRIMARY KEY, digest BLOB NOT NULL) WITHOUT ROWID",
)


class Record(NamedTuple):
    spans: list[Span]
    on_device: bool
    parts: list[Buffer]


class Header(msgspec.Struct, array_like=True, gc=False):
    spans: list[Span]
    on_device: bool
    sizes: list[int]  # of the parts
    crc: int  # of the parts, end to end


class Basis(msgspec.Struct, array_like=True, gc=False):
    """What a keyed result came from, and what came with it."""

    item: bytes  # a digest
    stamps: list[bytes]  # of the item's files
    outputs: list[bytes]


class Saved(NamedTuple):
    """A keyed result, but for its parts."""

    id: int  # of its record
    header: Header
    basis: Basis


_Digest = Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")]


class _Facts(msgspec.Struct):
    """Those of every format. Their form is all that can be checked in format 1."""

    kind: str
    python: str
    seed: _Digest
    code: dict[str, _Digest]
    items: tuple[int, _Digest] | None
    classes: dict[str, str]
    read: tuple[int, _Digest] = (0, "")
    snapshot: int = 0


_decode_header = msgspec.msgpack.Decoder(Header).decode
_decode_basis = msgspec.msgpack.Decoder(Basis).decode


class Database:
    """Holds the file's lock from opening to closing. Changes last only once they are committed."""

    def __init__(self, path: str, original: str = "") -> None:
        """If the file is a copy, errors name its `original`."""
        self.path, self._name = path, original or path
        self.format = FORMAT
        if os.path.exists(path) and not os.path.isfile(path):
            raise self._refusal("is not a file")
        if not os.path.isdir(os.path.dirname(path)):
            raise CheckpointError(f"the checkpoint {path!r} is in a folder that does not exist")
        with contextlib.ExitStack() as opened:
            if lock.IS_NEEDED:
                opened.callback(lock.FileLock(path).close)
            # With `nolock=1`, SQLite would take our lock for another writer's, and not undo a half-done write.
            name = f"{Path(path).as_uri()}?vfs=unix-none" if lock.IS_NEEDED else path
            self._sql = sqlite3.connect(name, timeout=0, isolation_level=None, uri=lock.IS_NEEDED)
            opened.callback(self._sql.close)
            self._sql.text_factory = bytes.decode  # so that bad text raises an error of its own
            self._open()
            self.close = opened.pop_all().close

    def _open(self) -> None:
        run = self._sql.execute
        run("PRAGMA locking_mode = EXCLUSIVE")
        # The first read also rolls back a write that a crash left half done.
        owner, version, pages, page_bytes = (
            run(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_count", "page_size")
        )
        if size := os.path.getsize(self.path):
            self._check(owner, version, is_short=size < pages * page_bytes)
            self.format = version
        run("BEGIN EXCLUSIVE")
        for statement in () if size else (f"PRAGMA application_id = {APPLICATION_ID}", *_SCHEMA, *_SINCE_FORMAT_2):
            run(statement)

    def _check(self, owner: int, version: int, *, is_short: bool) -> None:
        if owner != APPLICATION_ID:
            raise self._refusal(_FOREIGN)
        if version > FORMAT:
            raise self._refusal(
                f"has format {version}, and this grainflow reads up to {FORMAT}: upgrade it, unless the file is damaged"
            )
        if version < 1 or is_short or self._sql.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
            raise self.damage()
        # The statistics that SQLite's own tools may add are harmless.
        schema = {row[0] for row in self._sql.execute("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'")}
        if schema != {*_SCHEMA[1:], *(_SINCE_FORMAT_2 if version > 1 else ())}:
            raise self.damage()

    def _refusal(self, what: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self._name!r} {what}. It was left as it is")

    def damage(self) -> CheckpointError:
        return self._refusal("is cut short or damaged")

    def commit(self) -> None:
        self._sql.execute("COMMIT")
        self._sql.execute("BEGIN")

    def clear(self) -> None:
        """Make it an empty journal of today's format."""
        for statement in _SINCE_FORMAT_2 if self.format == 1 else ():
            self._sql.execute(statement)
        for table in "facts", "rounds", "records", "pieces", "keys", "contents":
            self._sql.execute(f"DELETE FROM {table}")
        self._sql.execute(_SCHEMA[0])
        self.format = FORMAT

    def _sealed(self, key: object, text: str) -> str:
        """From format 2, a row's text ends in a CRC-32 of its key and itself."""
        return text if self.format == 1 else f"{text} {zlib.crc32(f'{key} {text}'.encode()):08x}"

    def _unsealed(self, key: object, stored: object) -> str:
        if (
            not isinstance(stored, str)
            or self._sealed(key, text := stored if self.format == 1 else stored[:-9]) != stored
        ):
            raise self.damage()
        return text

    def _crc(self, step: int, header: bytes) -> int:
        return zlib.crc32(header, 0 if self.format == 1 else step & 0xFFFFFFFF)

    def facts(self) -> dict[str, Any]:
        rows = self._sql.execute("SELECT name, value FROM facts").fetchall()
        try:
            facts = {name: json.loads(self._unsealed(name, value)) for name, value in rows}
            if facts or self.last_step() >= 0:
                msgspec.convert(facts, _Facts)
        except (ValueError, msgspec.ValidationError):
            raise self.damage() from None
        return facts

    def set_facts(self, facts: dict[str, Any]) -> None:
        rows = [(name, self._sealed(name, json.dumps(value))) for name, value in facts.items()]
        self._sql.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)

    def last_step(self) -> int:
        (step,) = self._sql.execute("SELECT max(step) FROM records").fetchone()
        return -1 if step is None else int(step)

    def has_records(self, step: int) -> bool:
        return self._sql.execute("SELECT 1 FROM records WHERE step = ?", (step,)).fetchone() is not None

    def arguments(self, step: int) -> str:
        """Of a step that has records."""
        row = self._sql.execute("SELECT arguments FROM rounds WHERE step = ?", (step,)).fetchone()
        return self._unsealed(step, row and row[0])

    def set_arguments(self, step: int, digest: str) -> None:
        self._sql.execute("INSERT OR REPLACE INTO rounds VALUES (?, ?)", (step, self._sealed(step, digest)))

    def add(self, step: int, record: Record) -> int | None:
        body = memoryview(b"".join(record.parts))
        header = Header(record.spans, record.on_device, list(map(len, record.parts)), zlib.crc32(body))
        encoded = msgspec.msgpack.encode(header)
        row = step, encoded, self._crc(step, encoded)
        id = self._sql.execute("INSERT INTO records (step, header, crc) VALUES (?, ?, ?)", row).lastrowid
        for start in range(0, len(body), _PIECE_BYTES):
            self._sql.execute("INSERT INTO pieces VALUES (?, ?)", (id, body[start : start + _PIECE_BYTES]))
        return id

    def replace(self, step: int, records: list[Record]) -> None:
        self._sql.execute("DELETE FROM pieces WHERE record IN (SELECT id FROM records WHERE step = ?)", (step,))
        self._sql.execute("DELETE FROM records WHERE step = ?", (step,))
        for record in records:
            self.add(step, record)

    def headers(self, step: int) -> list[tuple[int, Header]]:
        rows = self._sql.execute("SELECT id, header, crc FROM records WHERE step = ? ORDER BY id", (step,)).fetchall()
        if any(not isinstance(header, bytes) or self._crc(step, header) != crc for _, header, crc in rows):
            raise self.damage()
        return [(id, _decode_header(header)) for id, header, _ in rows]

    def read(self, headers: list[tuple[int, Header]]) -> list[Record]:
        records = []
        for id, header in headers:
            rows = self._sql.execute("SELECT data FROM pieces WHERE record = ? ORDER BY rowid", (id,))
            body = b"".join([data for (data,) in rows if isinstance(data, bytes)])
            if zlib.crc32(body) != header.crc:
                raise self.damage()
            edges = itertools.pairwise(itertools.accumulate(header.sizes, initial=0))
            records.append(Record(header.spans, header.on_device, [body[start:stop] for start, stop in edges]))
        return records

    def put(self, key: str, step: int, basis: Basis, record: Record) -> None:
        """It takes the place of that key's earlier result."""
        self.drop(key, step, step)
        id, name = self.add(step, record), _encoded(key)
        row = id, name, step, _with_crc(b"%r %b" % (id, name), msgspec.msgpack.encode(basis))
        self._sql.execute("INSERT INTO keys VALUES (?, ?, ?, ?)", row)

    def drop(self, key: str, first_step: int, last_step: int) -> None:
        query = "SELECT record FROM keys WHERE key = ? AND step BETWEEN ? AND ?"
        for row in self._sql.execute(query, (_encoded(key), first_step, last_step)).fetchall():
            for table, column in ("keys", "record"), ("pieces", "record"), ("records", "id"):
                self._sql.execute(f"DELETE FROM {table} WHERE {column} = ?", row)

    def saved(self, step: int) -> dict[str, Saved]:
        headers, found = dict(self.headers(step)), {}
        query = "SELECT id, key, basis FROM records JOIN keys ON record = id WHERE records.step = ?"
        for id, key, stored in self._sql.execute(query, (step,)):
            basis = self._without_crc(isinstance(key, bytes) and b"%r %b" % (id, key), stored)
            found[key.decode(errors="surrogatepass")] = Saved(id, headers[id], _decode_basis(basis))
        if len(found) != len(headers):
            raise self.damage()
        return found

    def digests(self) -> dict[bytes, bytes]:
        """Of files, by their stamps."""
        rows = self._sql.execute("SELECT stamp, digest FROM contents") if self.format > 1 else ()
        return {stamp: self._without_crc(stamp, stored) for stamp, stored in rows}

    def add_digests(self, digests: dict[bytes, bytes]) -> None:
        rows = [(stamp, _with_crc(stamp, digest)) for stamp, digest in digests.items()]
        self._sql.executemany("INSERT OR REPLACE INTO contents VALUES (?, ?)", rows)

    def _without_crc(self, key: object, stored: object) -> bytes:
        if not isinstance(key, bytes) or not isinstance(stored, bytes) or _with_crc(key, stored[:-4]) != stored:
            raise self.damage()
        return stored[:-4]


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")  # a file's name need not be valid Unicode


def _with_crc(key: bytes, value: bytes) -> bytes:
    return value + zlib.crc32(value, zlib.crc32(key)).to_bytes(4)


def is_journal(content: bytes) -> bool:
    return content.startswith(b"SQLite format 3") and content[68:72] == APPLICATION_ID.to_bytes(4)


def explain(path: str, error: BaseException) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if isinstance(error, BlockingIOError):
        code = sqlite3.SQLITE_BUSY
    elif isinstance(error, UnicodeDecodeError) or code == sqlite3.SQLITE_ERROR:  # every statement here is sound
        code = sqlite3.SQLITE_CORRUPT
    what = {
        sqlite3.SQLITE_BUSY: "is in use by another call or process",
        sqlite3.SQLITE_NOTADB: _FOREIGN,
        sqlite3.SQLITE_CORRUPT: "is cut short or damaged",
        sqlite3.SQLITE_FULL: "cannot grow, since its disk is full",
    }.get(code, f"cannot be used ({error}): check its permissions, and the space and quota on its disk")
    return CheckpointError(f"the checkpoint {path!r} {what}. What it held was left as it is")
