"""The items of `grainflow run`: from `:::` lists, files of lines and tables."""

from __future__ import annotations

import csv
import io
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from grainflow_protocol.commands.placeholders import Names

log = logging.getLogger("grainflow")

SEPARATORS = ":::", ":::+", "::::", "::::+"
_DELIMITERS = ",;\t|"
_ROWS_TO_HEADER = 20


class Source(NamedTuple):
    names: Names
    rows: list[tuple[str, ...]]


def _name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _read(path: str) -> bytes:
    if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("there are no items: put them after :::, name a file after :::: or --csv, or pipe them in")
    return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()


def _decoded(path: str, errors: str) -> str:
    data = _read(path)
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{_name_of(path)} is not UTF-8 text, at line {line}: save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{_name_of(path)} has null characters: for a list that they separate, pass --null")
    return os.fsdecode(text.encode(errors="surrogateescape"))  # commands get UTF-8, whatever the locale here


def lines(path: str, *, is_null_separated: bool) -> Source:
    """Bytes that are not UTF-8 are kept, since the name of a file may have them."""
    if is_null_separated:
        return Source(("",), [(os.fsdecode(part),) for part in _read(path).split(b"\0") if part])
    parts = re.split(r"[\r\n]", _decoded(path, "surrogateescape"))
    return Source(("",), [(part.strip(" \t"),) for part in parts if part.strip()])


def _rows(text: str, delimiter: str, most: int | None = None) -> list[tuple[int, list[str]]]:
    """Those that are not empty, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return list(itertools.islice((row for row in rows if any(row[1])), most))


def table(path: str, wanted: Collection[str]) -> Source:
    """The header is the first row with the most of the `wanted` names, so a title above it does no harm."""
    text, name, delimiters = _decoded(path, "strict"), _name_of(path), _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?(?=[\r\n])', text):  # Excel's way to name the delimiter
        text, delimiters = text[declared.end() :], declared[1]
    spellings = {each.casefold(): each for each in wanted}
    csv.field_size_limit(max(len(text), csv.field_size_limit()))

    def fitness(delimiter: str) -> tuple[int, bool, int, int]:
        top = [row for _, row in _rows(text, delimiter, _ROWS_TO_HEADER)]
        if not top:
            raise ValueError(f"{name} is empty")
        # Of equals the first is taken, and a title fills fewer cells than the header.
        is_wide = sum(map(bool, top[-1])) > 1
        matches, _, at = max(
            (sum(cell.casefold() in spellings for cell in set(row)), is_wide and sum(map(bool, row)) > 1, -at)
            for at, row in enumerate(top)
        )
        return matches, len(top[-at]) > 1 and len({len(row) for row in top[-at:]}) == 1, len(top[-at]), at

    delimiter = max(delimiters, key=fitness)
    (first, header), *body = _rows(text, delimiter)[-fitness(delimiter)[-1] :]
    body = [(line, row) for line, row in body if row != header]
    header = [
        each if each in wanted or spellings.get(each.casefold()) in header else spellings.get(each.casefold(), each)
        for each in header
    ]
    if not (any(each in header for each in wanted)):
        log.warning("grainflow: line %d of %s is taken as its header: %r", first, name, header)
    if twice := [each for each in wanted if header.count(each) > 1]:
        raise ValueError(f"{name} has two columns called {twice[0]!r}")
    width = max(at for at, heading in enumerate(header, 1) if heading)
    for line, row in body:
        if len(row) < width or any(row[len(header) :]):
            raise ValueError(f"line {line} of {name} has {len(row)} of {width} cells: {delimiter.join(row)[:200]!r}")
        if any(cell.count("\n") and text.count('"') % 2 for cell in row):
            raise ValueError(f"{name} has a quote that is never closed, before line {line}")
    body = [(line, row + [""] * len(header)) for line, row in body]
    kept = [at for at, heading in enumerate(header) if heading or any(row[at] for _, row in body)]
    for line, cell in ((line, row[at]) for line, row in body for at in kept if header[at] in wanted):
        if re.fullmatch(r"[-+]?[\d.]+,\d+([eE][-+]?\d+)?", cell):
            log.warning(
                "grainflow: %r on line %d of %s may be a number, and is passed with its comma", cell, line, name
            )
            break
    return Source(tuple(header[at] for at in kept), [tuple(row[at] for at in kept) for _, row in body])


def combined(words: Sequence[str], first: Source | None, *, is_null_separated: bool) -> Source:
    """Every combination of the sources. `words` begin with a separator, and one with `+` pairs its source off."""
    sources = [] if first is None else [first]
    starts = [at for at, word in enumerate(words) if word in SEPARATORS]
    for start, stop in itertools.pairwise([*starts, len(words)]):
        separator, *listed = words[start:stop]
        if not listed:
            raise ValueError(f"nothing follows {separator}")
        if separator.startswith("::::"):
            given = [lines(path, is_null_separated=is_null_separated) for path in listed]
        else:
            given = [Source(("",), [(word,) for word in listed])]
        for source in given:
            sources.append(_paired(sources.pop(), source) if separator.endswith("+") and sources else source)
    sources = sources or [lines("-", is_null_separated=is_null_separated)]
    rows = [sum(parts, ()) for parts in itertools.product(*(source.rows for source in sources))]
    return Source(sum((source.names for source in sources), ()), rows)


def _paired(left: Source, right: Source) -> Source:
    if len(left.rows) != len(right.rows):
        raise ValueError(f"+ pairs two lists off, but they have {len(left.rows)} and {len(right.rows)} items")
    return Source(left.names + right.names, [one + other for one, other in zip(left.rows, right.rows, strict=True)])
