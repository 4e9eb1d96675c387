"""Sends the outputs of grains that have succeeded to the client, which says whether each has arrived."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterator

import msgspec

from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_protocol.files import transfers
from grainflow_protocol.files.transfers import Commit, Deliver, Member, Trouble
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.link import Buffer, Payload
from grainflow_protocol.wire.spans import Span

_MOST_PIECES = 1024

_decode_troubles = msgspec.msgpack.Decoder(list[Trouble | None]).decode


class Outputs:
    """What one try of a grain writes. Its folder stands for the client's, so a file beside a named one arrives too."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.names: set[bytes] = set()

    def commit(self, round: int, span: Span, *, is_local: bool) -> tuple[Commit, list[tuple[int, bytes]]]:
        """Also gives the files that must be sent, each with the number of its draft."""
        commit, to_send = Commit(new_id(), round, *span, [], []), []
        top = os.fsencode(self.folder)
        found = list(transfers.walk(top))[1:] if os.path.isdir(top) else []
        # A folder that merely leads to an output is not claimed.
        leading = {b"/".join(name.split(b"/")[:at]) for name in self.names for at in range(1, name.count(b"/") + 1)}
        for name, status in found:
            if not (commit.names and name.startswith(commit.names[-1] + b"/")):
                if name in leading and name not in self.names:
                    continue
                commit.names.append(name)
            path, draft = os.path.join(top, name), None
            if stat.S_ISREG(status.st_mode):
                is_movable = is_local and status.st_nlink == 1 and os.path.realpath(path) == path
                draft = path if is_movable else new_id()
                to_send += [] if isinstance(draft, bytes) else [(draft, path)]
            commit.members.append(Member(name, draft, status.st_size, bool(status.st_mode & stat.S_IXUSR)))
        return commit, to_send


def deliver(
    fetcher: Fetcher, handle: int, round: int, finished: dict[Span, Outputs], *, is_local: bool
) -> dict[Span, OSError]:
    """Returns the errors of those that have not arrived."""
    errors: dict[Span, OSError] = {}
    asked: deque[list[Commit]] = deque()

    def requests() -> Iterator[Payload]:
        request, parts = Deliver([], []), list[Buffer]()
        for span, each in finished.items():
            try:
                commit, to_send = each.commit(round, span, is_local=is_local)
                for draft, offset, data in _pieces(to_send):
                    if len(parts) >= _MOST_PIECES or sum(map(len, parts)) + len(data) > transfers.PIECE_BYTES:
                        asked.append(request.commits)
                        yield [msgspec.msgpack.encode(request), *parts]
                        request, parts = Deliver([], []), []
                    request.pieces.append((draft, offset))
                    parts.append(data)
            except OSError as error:
                errors[span] = error
            else:
                request.commits += [commit] if commit.names else []
        if request.commits:
            asked.append(request.commits)
            yield [msgspec.msgpack.encode(request), *parts]

    with contextlib.closing(fetcher.exchange(handle, requests())) as answers:
        for answer in answers:
            for commit, trouble in zip(asked.popleft(), _decode_troubles(answer[0]), strict=True):
                if trouble is not None:
                    errors[commit.start, commit.stop] = OSError(trouble.errno, trouble.text)
    return errors


def _pieces(to_send: list[tuple[int, bytes]]) -> Iterator[tuple[int, int, bytes]]:
    for draft, path in to_send:
        with open(path, "rb") as file:
            yield draft, 0, file.read(transfers.PIECE_BYTES)
            while data := file.read(transfers.PIECE_BYTES):
                yield draft, file.tell() - len(data), data
