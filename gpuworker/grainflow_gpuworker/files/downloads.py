"""Fetches the client's files into the host's cache, in pieces, and links them where they are wanted."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from grainflow_gpuworker.files import contents
from grainflow_gpuworker.files.contents import Draft
from grainflow_gpuworker.host.cache import Cache
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_protocol import archives
from grainflow_protocol.files import transfers
from grainflow_protocol.files.transfers import Describe, Entry, Listing, Piece, Read
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import UPLOADS_KEY

_DRAFTS_AT_ONCE = 64
_TRIES = 3

_decode_listings = msgspec.msgpack.Decoder(list[Listing]).decode


class Need(NamedTuple):
    path: bytes  # on the client
    entry: Entry
    target: str | None  # where to link it, if anywhere


class Downloads:
    """Works for one job, on one fetcher. `check` is called between pieces, and may raise to give up."""

    def __init__(self, cache: Cache, fetcher: Fetcher, handle: int, check: Callable[[], None] = lambda: None) -> None:
        self._cache, self._fetcher, self._handle, self._check = cache, fetcher, handle, check

    def describe(self, paths: list[bytes]) -> list[Listing]:
        is_forced = bool(os.environ.get("GRAINFLOW_COPY_FILES"))
        request = Describe([(path, None if is_forced else transfers.identity(path)) for path in paths])
        (answer,) = self._fetcher.exchange(self._handle, [[msgspec.msgpack.encode(request)]])
        return _decode_listings(answer[0])

    def copy(self, path: bytes, target: str, listing: Listing | None = None) -> str:
        """Make `target` a copy of the client's file or folder. Returns where it can be read, which may be `path`."""
        for _ in range(_TRIES):
            while listing is None or listing.is_pending:
                (listing,) = self.describe([path])
            if listing.is_shared:
                return os.fsdecode(path)
            if listing.trouble is not None:
                raise OSError(listing.trouble.errno, f"{listing.trouble.text} (on the client)", os.fsdecode(path))
            if self._build(path, listing.entries, target):
                return target
            listing = None
        raise OSError(errno.EBUSY, "It keeps changing while it is read (on the client)", os.fsdecode(path))

    def copy_uploads(self, folder: str) -> None:
        """Fill an empty folder with the job's uploads, as they were when it began."""
        entries = msgspec.msgpack.decode(self._fetcher.fetch(self._handle, UPLOADS_KEY)[1][0], type=list[Entry])
        folders = [Entry(name, "") for name in {os.path.dirname(entry.name) for entry in entries}]
        if not self._build(transfers.UPLOADS, folders + entries, folder):
            names = (os.fsdecode(entry.name) for entry in entries)
            missing = next(name for name in names if not os.path.exists(os.path.join(folder, name)))
            raise OSError(errno.EBUSY, transfers.UPLOAD_CHANGED, missing)

    def _build(self, path: bytes, entries: list[Entry], target: str) -> bool:
        needs = []
        for entry in entries:
            inner = archives.inside(target, os.fsdecode(entry.name)) if entry.name else target
            if entry.digest:
                needs.append(Need(path, entry, inner))
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(inner)  # of an earlier try
            else:
                os.makedirs(inner, exist_ok=True)
        try:
            return self.fetch(needs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        self._cache.trim(0)
        try:
            return self.fetch([need for need in needs if not os.path.exists(need.target or "")])
        except OSError as error:
            where = f"{error.strerror} (in this worker's cache, {self._cache.parent})"
            raise OSError(error.errno, where, os.fsdecode(path) or "the uploads") from None

    def fetch(self, needs: list[Need]) -> bool:
        """Returns whether each was still as described."""
        waiting, is_whole = deque(needs), True
        while waiting:
            with contextlib.ExitStack() as stack:
                drafts: dict[str, tuple[Draft, list[Need]]] = {}
                for need in [waiting.popleft() for _ in range(min(len(waiting), _DRAFTS_AT_ONCE))]:
                    if (key := contents.key_of(need.entry)) in drafts:
                        drafts[key][1].append(need)
                    elif not contents.take(self._cache, need.entry, need.target):
                        # It waits for another worker only while it holds nothing that they could be waiting for.
                        if (draft := Draft.begin(self._cache, need.entry, wait=not drafts)) is None:
                            waiting.append(need)
                        else:
                            stack.callback(draft.close)
                            drafts[key] = draft, [need]
                self._download([(draft, wanting[0].path) for draft, wanting in drafts.values()])
                for draft, wanting in drafts.values():
                    is_whole &= draft.keep([need.target for need in wanting if need.target is not None])
                if drafts:
                    self._cache.note_added(sum(draft.entry.size + 4096 for draft, _ in drafts.values()))
        return is_whole

    def _download(self, drafts: list[tuple[Draft, bytes]]) -> None:
        asked: deque[list[Draft]] = deque()

        def requests() -> Iterator[Payload]:
            for pieces in _grouped(drafts):
                asked.append([draft for draft, _ in pieces])
                yield [msgspec.msgpack.encode(Read([piece for _, piece in pieces]))]

        size = sum(draft.entry.size for draft, _ in drafts)
        with contextlib.closing(self._fetcher.exchange(self._handle, requests(), size)) as answers:
            for parts in answers:
                self._check()
                for draft, data in zip(asked.popleft(), parts, strict=True):
                    draft.write(data)


def _grouped(drafts: list[tuple[Draft, bytes]]) -> Iterator[list[tuple[Draft, Piece]]]:
    """Small files share a request, and a large one takes many."""
    pieces: list[tuple[Draft, Piece]] = []
    room = transfers.PIECE_BYTES
    for draft, path in drafts:
        for offset in range(0, draft.entry.size, transfers.PIECE_BYTES):
            size = min(draft.entry.size - offset, transfers.PIECE_BYTES)
            if size > room:
                yield pieces
                pieces, room = [], transfers.PIECE_BYTES
            pieces.append((draft, (path, draft.entry.name, offset, size)))
            room -= size
    if pieces:
        yield pieces
