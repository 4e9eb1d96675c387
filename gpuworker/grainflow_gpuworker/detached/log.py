"""A run's output, in a few files that are each named for the offset of their first byte. The oldest are dropped."""

from __future__ import annotations

import contextlib
from pathlib import Path

from grainflow_protocol.wire import limits

_FILES = 4


def _starts(folder: Path) -> list[int]:
    return sorted(int(path.suffix[1:]) for path in folder.glob("log.*") if path.suffix[1:].isdigit())


class LogWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start = max(_starts(folder), default=0)

    def write(self, data: bytes) -> None:
        """On a full disk the data is dropped, so that the script can go on."""
        with contextlib.suppress(OSError):
            with open(self._folder / f"log.{self._start}", "ab") as file:
                file.write(data)
                size = file.tell()
            if size >= limits.RUN_LOG_BYTES // _FILES:
                self._start += size
                for start in _starts(self._folder)[: 1 - _FILES]:
                    (self._folder / f"log.{start}").unlink()


def read(folder: Path, offset: int) -> tuple[int, bytes]:
    """The next piece that is still kept, and where it begins."""
    for start in _starts(folder):
        with contextlib.suppress(FileNotFoundError), open(folder / f"log.{start}", "rb") as file:
            file.seek(max(offset - start, 0))
            if data := file.read(limits.RUN_PIECE_BYTES):
                return max(offset, start), data
    return offset, b""
