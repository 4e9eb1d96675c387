"""What `grainflow run` prints: each command's output in one piece, and a closing table of failures."""

from __future__ import annotations

import io
import os
import re
import signal
import subprocess
import sys
from typing import Any

from grainflow_protocol import failures
from grainflow_protocol.commands.command import BROKEN_PIPE, FRESH_FOLDER, Command
from grainflow_protocol.commands.placeholders import Values
from grainflow_protocol.errors import GrainTimeout
from grainflow_protocol.wire.messages import plain_text

_MOST_ROWS = 30
_CELL_CHARACTERS = 300
_HINTS = {FRESH_FOLDER: FRESH_FOLDER + " Declare them with --in, as in --in {}.", BROKEN_PIPE: BROKEN_PIPE}


class Report:
    def __init__(self, command: Command, items: list[Values], *, is_tagged: bool) -> None:
        self.failure_count = 0
        self._command, self._items, self._is_tagged = command, items, is_tagged
        self._count = 0
        self._rows: list[tuple[int, str, str, str]] = []
        self._hints: set[str] = set()

    def add(self, index: int, outcome: Any) -> None:
        self._count += 1
        if isinstance(outcome, BaseException):
            self.failure_count += 1
            if len(self._rows) < _MOST_ROWS:
                self._rows.append((index + 1, self._line(index, outcome), *_why(outcome)))
            self._hints.update(_HINTS[note] for note in getattr(outcome, "__notes__", ()) if note in _HINTS)
        for name in "stdout", "stderr":
            if data := getattr(outcome, name, None):
                if self._is_tagged:
                    tag = os.fsencode(plain_text(" ".join(self._items[index].texts), _CELL_CHARACTERS))
                    data = b"".join(b"%s\t%s\n" % (tag, line) for line in data.removesuffix(b"\n").split(b"\n"))
                _write(getattr(sys, name), data)

    def _line(self, index: int, error: BaseException) -> str:
        try:
            return str(getattr(error, "cmd", None) or self._command.plan(self._items[index], index).script.to_show)
        except ValueError:
            return " ".join(self._items[index].texts)

    def close(self) -> None:
        if not self.failure_count:
            return
        from rich.console import Console

        from grainflow.display.tables import table

        left = len(self._items) - self._count
        summary = f"{self.failure_count:,} of {len(self._items):,} commands failed"
        summary += f", and {left:,} did not finish" * bool(left)
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 2000  # so that grep sees whole commands
        rows = [[str(cell)[:_CELL_CHARACTERS] for cell in row] for row in sorted(self._rows)]
        console.print("", table(["#", "command", "status", "last words"], rows, 4), sep="")
        console.print(summary + f". The table has the first {len(rows)}" * (len(rows) < self.failure_count) + ".")
        for hint in sorted(self._hints):
            console.print(hint)


def _why(error: BaseException) -> tuple[str, str]:
    if isinstance(error, subprocess.CalledProcessError):
        names = {-each: each.name for each in signal.Signals}
        last = re.split(rb"[\r\n]", error.stderr[-4000:].rstrip())[-1]
        return names.get(error.returncode, str(error.returncode)), last.decode(errors="replace")
    if isinstance(error, GrainTimeout):
        return "timeout", re.sub(r"^grain \d+ of ", "", str(error))
    if isinstance(error, OSError) and error.strerror:
        return "error", error.strerror + (f": {error.filename}" if error.filename else "")
    return "error", str(error) if isinstance(error, ValueError) else failures.summary(error)


def _write(stream: Any, data: bytes) -> None:
    if isinstance(stream, io.TextIOWrapper):
        # Unbuffered, a write may take only a part.
        view = memoryview(data)
        while view:
            view = view[stream.buffer.write(view) or 0 :]
        stream.buffer.flush()
    elif stream is not None:  # the progress bar has taken the terminal over, and prints whole lines above itself
        stream.write(data.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n") + "\n")
