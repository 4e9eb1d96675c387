"""Hosts as people write them: in an argument, a variable or a file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from grainflow_protocol import settings

Hosts = str | os.PathLike[str] | Iterable[str]

_MOST = 1024
_RANGE = re.compile(r"\[(\d+(?:[-:]\d+)?(?:,\d+(?:-\d+)?)*)\]|\{(\d+\.\.\d+)\}")
_SEPARATOR = r"(?![^\[]*\])"  # one inside brackets belongs to a range
# What other tools add to a line: a bullet, GNU parallel's 4/host, MPI's slots=4, or the command itself.
_DECORATION = re.compile(r"^(?:[-*]\s+)?(?:\d+/)?(?:ssh\s+)?|\s+(?:max[-_])?slots\s*=\s*\d+")
_PORT_FLAG = re.compile(r"-p\s*(?P<before>\d+)\s+(?P<last>\S+)|(?P<first>\S+)\s+-p\s*(?P<after>\d+)")
_GROUP = re.compile(r"\[[\w-]+\]")


def parse(hosts: Hosts, setting: str = "hosts") -> list[str]:
    """The distinct hosts, each as `[user@]name[:port]`. A path is read as a file."""
    if isinstance(hosts, os.PathLike):
        return read(hosts)
    texts = list(hosts) if isinstance(hosts, Iterable) and not isinstance(hosts, str | bytes) else [hosts]
    found: list[str] = []
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{setting} must be ssh names such as ['box1', 'me@box2'], not {type(text).__name__}")
        found += _hosts_in(settings.unquoted(text), setting)
    return _distinct(found, setting)


def read(path: str | os.PathLike[str]) -> list[str]:
    """The hosts of a file: one a line, or with commas between."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the hosts file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the hosts file {path} is not UTF-8 text: save it as that") from None
    lines = {number: _bare(line) for number, line in enumerate(text.splitlines(), 1)}
    lines = {number: line for number, line in lines.items() if line}
    found: list[str] = []
    for number, line in lines.items():
        where = f"{path}, line {number}:"
        # A second column is more often a remark or another name for the host, which must not be logged in to.
        if len(lines) > 1 and re.search(r"[^\s,;]\s+[^\s,;]", line):
            raise ValueError(f"{where} {line!r} has several words. Put commas between hosts, and # before a remark")
        found += _hosts_in(line, where)
    return _distinct(found, f"the hosts file {path}")


def from_environment() -> list[str]:
    """The hosts that `GRAINFLOW_HOSTS` and `GRAINFLOW_HOSTS_FILE` name together, perhaps none."""
    text, path = (settings.unquoted(settings.variable(name)) for name in ("GRAINFLOW_HOSTS", "GRAINFLOW_HOSTS_FILE"))
    found = (parse(text, "GRAINFLOW_HOSTS") if text else []) + (read(path) if path else [])
    return list(dict.fromkeys(found))


def _bare(line: str) -> str:
    line = _DECORATION.sub("", settings.trimmed(line.partition("#")[0]))
    if flag := _PORT_FLAG.fullmatch(line):
        return f"{flag['first'] or flag['last']}:{flag['before'] or flag['after']}"
    return "" if _GROUP.fullmatch(line) else line


def _hosts_in(text: str, setting: str) -> Iterator[str]:
    for word in re.split(r"[\s,;]+" + _SEPARATOR, text):
        if word := settings.unquoted(word):
            for name in _expanded(word, setting):
                yield str(settings.parse_ssh_host(name, setting))


def _expanded(word: str, setting: str) -> Iterator[str]:
    """`node[01-03,7]` and `node{1..3}` as the names that they stand for."""
    if (match := _RANGE.search(word)) is None:
        yield word
        return
    for part in (match[1] or match[2]).split(","):
        first, *rest = re.findall(r"\d+", part)
        numbers = range(int(first), int(rest[0] if rest else first) + 1)
        if not numbers or numbers.stop - numbers.start > _MOST:
            raise ValueError(f"{setting} {word!r} needs a rising range of at most {_MOST} numbers")
        for number in numbers:
            yield from _expanded(f"{word[: match.start()]}{number:0{len(first)}}{word[match.end() :]}", setting)


def _distinct(found: list[str], setting: str) -> list[str]:
    hosts = list(dict.fromkeys(found))
    if not 0 < len(hosts) <= _MOST:
        raise ValueError(f"{setting} must name from 1 to {_MOST} hosts, not {len(hosts)}")
    return hosts
