"""Describes the client's files to workers, and reads their pieces. Nothing is read before a worker asks."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import threading
from collections.abc import Iterable
from typing import Any

from grainflow.shipping.files import stamp, version_of
from grainflow_protocol import payloads
from grainflow_protocol.files import inputs, notes, transfers
from grainflow_protocol.files.transfers import Describe, Entry, Listing, Read, Trouble
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer

_HASHED_AT_ONCE_BYTES = 64 * limits.MIB  # so that one large file holds up no results
_MOST_RESTARTS = 3


class _Digest:
    """The digest of one file, which may take several steps to work out."""

    def __init__(self) -> None:
        self._version: object = None
        self._stamp: object = None
        self._hash: Any = None
        self._offset = self._restarts = 0
        self.text = ""
        self.lock = threading.Lock()  # a checkpoint hashes on a thread of its own

    def advance(self, path: bytes, status: os.stat_result, budget: int) -> int:
        """Hash up to `budget` more bytes, and return how many. Afterwards `text` is set if it is complete."""
        version = version_of(status)
        if version != self._version or (self.text and stamp(status) != self._stamp):
            self._restarts = self._restarts + 1 if self._version and not self.text else 0
            self._version, self._stamp, self._hash, self._offset, self.text = version, stamp(status), None, 0, ""
            if self._restarts > _MOST_RESTARTS:
                self._version = None
                raise OSError(errno.EBUSY, "It keeps changing while it is read")
        if self.text or budget <= 0:
            return 0
        began, self._hash = self._offset, self._hash or hashlib.sha256()
        with open(path, "rb", buffering=0) as file:
            file.seek(self._offset)
            while self._offset < began + budget and (data := file.read(min(status.st_size - self._offset, limits.MIB))):
                self._hash.update(data)
                self._offset += len(data)
        if self._offset < began + budget or self._offset == status.st_size:
            self.text, self._hash = self._hash.hexdigest(), None
        return self._offset - began


class _Lister:
    """Lists paths until it has hashed its share."""

    def __init__(self) -> None:
        self._budget = _HASHED_AT_ONCE_BYTES

    def list(self, path: bytes, offer: inputs.Offer) -> Listing:
        digests: dict[tuple[bytes, bytes], _Digest] = offer.digests or {}
        offer.digests, entries = digests, list[Entry]()
        for name, status in transfers.walk(path):
            if len(entries) > limits.SHIPPED_FILES:
                raise OSError(errno.E2BIG, f"It holds more than {limits.SHIPPED_FILES:,} files")
            if stat.S_ISDIR(status.st_mode):
                entries.append(Entry(name, ""))
                continue
            digest = digests.get((path, name)) or digests.setdefault((path, name), _Digest())
            with digest.lock:
                self._budget -= digest.advance(_joined(path, name), status, self._budget)
                text = digest.text
            if not text:
                return Listing(is_pending=True)
            is_executable = bool(status.st_mode & stat.S_IXUSR)
            entries.append(Entry(name, text, status.st_size, is_executable, int(status.st_mtime)))
        if not entries:
            raise OSError(errno.EINVAL, "It is neither a file nor a folder")
        return Listing(entries)


def _joined(path: bytes, name: bytes) -> bytes:
    return os.path.join(path, name) if name else path


def _offer_of(path: bytes) -> inputs.Offer:
    if (offer := inputs.offers.get(os.fsdecode(path)) or inputs.offers.get(inputs.ANY_PATH)) is None:
        raise PermissionError(errno.EACCES, "The client no longer has a gf.File for it")
    return offer


def describe(request: Describe) -> list[Listing]:
    lister, listings = _Lister(), []
    for path, theirs in request.paths:
        try:
            is_shared = theirs is not None and theirs == transfers.identity(path)
            listings.append(Listing(is_shared=True) if is_shared else lister.list(path, _offer_of(path)))
        except (OSError, ValueError) as error:
            number = getattr(error, "errno", 0) or errno.EINVAL
            listings.append(Listing(trouble=Trouble(number, getattr(error, "strerror", None) or str(error))))
    return listings


def read(request: Read) -> list[Buffer]:
    parts: list[Buffer] = [b""] * len(request.pieces)
    for at, (path, name, offset, size) in enumerate(request.pieces):
        with contextlib.suppress(OSError, ValueError):  # the worker then asks for a new description, which says why
            _offer_of(path)
            if b".." not in name.split(b"/") and not os.path.isabs(name):
                with open(_joined(path, name), "rb") as file:
                    file.seek(offset)
                    parts[at] = file.read(min(size, transfers.PIECE_BYTES))
    return parts


def list_content(file: inputs.File) -> Listing:
    """The digests of all that is in it now. Ask again while that is pending. Raises `OSError` if it cannot be read."""
    return _Lister().list(os.fsencode(file.origin), inputs.offer(file.origin))


def paths_in(referenced: Iterable[Any]) -> list[bytes]:
    """Of the files among what a payload mentions."""
    return list(dict.fromkeys(os.fsencode(each.origin) for each in referenced if isinstance(each, inputs.File)))


def with_notes(block: list[Buffer], files: list[list[Any]], keys: list[int]) -> list[Buffer]:
    """`files` has what each item mentions."""
    paths = list(map(paths_in, files))
    if not (any(paths) or keys):
        return block
    referenced = payloads.referenced_by(block) + [each for mentioned in files for each in mentioned]
    return payloads.keeping([*block, notes.pack(notes.Notes(paths if any(paths) else [], keys))], referenced)
