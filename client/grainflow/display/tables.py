"""Tables for the command line. Names come from users, so they are always shown as plain text."""

from __future__ import annotations

from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from grainflow_protocol.wire.messages import plain_text


def table(headings: list[str], rows: Iterable[list[str]], text_columns: int) -> Table:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, heading in enumerate(headings):
        made.add_column(
            Text(plain_text(heading)), justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        made.add_row(*(Text(plain_text(cell, 2000)) for cell in row))
    return made
