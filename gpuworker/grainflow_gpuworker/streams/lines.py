"""Turns what is written to a stream into the lines that a terminal would be left with. No I/O and no clock.

A progress bar draws one line again and again, and nested bars also move the cursor down and up. So a line that has
been redrawn is held for a moment after the cursor leaves it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from grainflow_protocol.wire import limits

# Each branch starts with a plain character, which lets `re` skip quickly over other text.
_CONTROL = re.compile(r"(\n|\r|\x08\x08*|\x1b\[\d{0,3}[AK])")
_HOLD_S = 0.5
_SHOW_BAR_EVERY_S = 10.0
_MOST_HELD = 64
_MOST_AT_ONCE = 2 * limits.OUTPUT_LINES_AT_ONCE


@dataclass(slots=True)
class _Row:
    text: str = ""
    is_redrawn: bool = False
    is_shown: bool = False
    left_s: float = 0.0


class Lines:
    """Each method returns the lines that are now to be shown."""

    def __init__(self, now_s: float) -> None:
        self._rows = [_Row()]
        self._cursor = 0
        self._is_at_start = False  # after a carriage return, the next text replaces the row
        self._shown_s = now_s

    @property
    def is_empty(self) -> bool:
        return len(self._rows) == 1 and not self._rows[0].text and not self._is_at_start

    def write(self, text: str, now_s: float) -> list[str]:
        done: list[str] = []
        if len(text) > _MOST_AT_ONCE and text.count("\n") > _MOST_AT_ONCE:  # the rest would be dropped as a flood
            text = "\n".join([*text.split("\n", _MOST_AT_ONCE)[:-1], text.rpartition("\n")[2]])
        for piece in filter(None, _CONTROL.split(text)):
            row = self._rows[self._cursor]
            if piece == "\n":
                done += self._next_row(row, now_s)
            elif piece == "\r":
                self._is_at_start = True
            elif piece[0] == "\b":
                row.text, row.is_redrawn = row.text[: -len(piece)], True
            elif not _CONTROL.fullmatch(piece):
                if self._is_at_start:
                    row.text, row.is_redrawn, self._is_at_start = "", True, False
                row.text, row.is_shown = (row.text + piece)[: limits.OUTPUT_LINE_CHARACTERS + 1], False
            elif piece[-1] == "A":
                self._cursor = max(self._cursor - int(piece[2:-1] or 1), 0)
            elif self._is_at_start or piece == "\x1b[2K":
                row.text, row.is_redrawn = "", True
        return done

    def _next_row(self, row: _Row, now_s: float) -> list[str]:
        row.left_s, self._is_at_start = now_s, False
        self._cursor += 1
        if self._cursor == len(self._rows):
            self._rows.append(_Row())
        return self._take(self._cursor if row.text and not row.is_redrawn else self._cursor - _MOST_HELD)

    def due(self, now_s: float) -> list[str]:
        """The lines that the cursor has not come back to, and now and then the bars that are still running."""
        settled = (at for at, row in enumerate(self._rows[: self._cursor]) if now_s - row.left_s < _HOLD_S)
        done = self._take(next(settled, self._cursor))
        if now_s - self._shown_s >= _SHOW_BAR_EVERY_S:
            self._shown_s = now_s
            for row in self._rows:
                if row.is_redrawn:
                    done += _shown(row)
        return done

    def above_cursor(self) -> list[str]:
        return self._take(self._cursor)

    def end(self) -> list[str]:
        """Everything that is left. Nothing may be written afterwards."""
        return self.above_cursor() + [line for row in self._rows if row.text for line in _shown(row)]

    def _take(self, count: int) -> list[str]:
        if count <= 0:
            return []
        taken, self._rows[:count] = self._rows[:count], []
        self._cursor -= count
        return [line for row in taken for line in _shown(row)]


def _shown(row: _Row) -> list[str]:
    """The row's text, unless it has been shown already or is a bar that has been erased."""
    was_shown, row.is_shown = row.is_shown, True
    text = row.text.rstrip() if row.is_redrawn else row.text
    return [] if was_shown or (row.is_redrawn and not text) else [text]
