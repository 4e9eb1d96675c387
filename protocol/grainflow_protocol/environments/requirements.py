"""Reads requirements as pip's files and users' lists give them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from grainflow_protocol.environments.spec import EnvSpec, without_secrets

_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_HASH = re.compile(r"\s+--hash[=\s]\s*(\S+)")
_LOCAL = re.compile(r"([\w.\[\],-]+\s*@\s*)?(file:|[./\\~]|[A-Za-z]:[/\\])|[^:@]*\.(whl|zip|tar\.gz)$")
_URL = re.compile(r"[a-z+]+://")
_LONG = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_PASSED_ON = ("--index-url", "--extra-index-url", "--find-links", "--only-binary", "--no-binary", "--no-index")
_IGNORED = ("--pre", "--prefer-binary", "--require-hashes", "--trusted-host", "--use-feature")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it again in that encoding") from None


class Listing:
    """Collects the lines of one environment."""

    def __init__(self) -> None:
        self.projects: list[Path] = []  # local folders, whose code travels by itself but whose dependencies do not
        self._requirements: set[str] = set()
        self._constraints: set[str] = set()
        self._options: dict[str, None] = {}
        self._seen: set[tuple[Path, bool]] = set()

    def spec(self, python: str) -> EnvSpec:
        lines = tuple(sorted(self._requirements)), tuple(sorted(self._constraints))
        return EnvSpec(python, *lines, tuple(self._options))

    def add_file(self, path: Path, *, constrains: bool = False) -> None:
        if (key := (path.resolve(), constrains)) not in self._seen:
            self._seen.add(key)
            self.add(read_text(path).splitlines(), path.parent, f"{path}, line", constrains=constrains)

    def add(self, lines: Iterable[str], folder: Path, place: str, *, constrains: bool = False) -> None:
        """An error names `place` and the line's number. Paths are relative to `folder`."""
        joined = ""
        for number, line in enumerate([*lines, ""], 1):
            joined += re.sub(r"(^|\s)#.*", "", line).rstrip()
            if joined.endswith("\\"):
                joined = joined[:-1]
                continue
            try:
                self._add_line(joined.strip(), folder, constrains)
            except (ValueError, OSError) as error:
                raise ValueError(without_secrets(f"{place} {number}: {error}")) from None
            joined = ""

    def _add_line(self, line: str, folder: Path, constrains: bool) -> None:
        if option := _OPTION.fullmatch(line):
            self._add_option(_LONG.get(option[1], option[1]), option[2].strip("\"'"), folder, constrains)
        elif _LOCAL.match(line):
            project = folder / re.sub(r"^.*?(file:(//)?|@\s*(?=[./]))|\[.*\]$", "", line) / "pyproject.toml"
            if not project.is_file():
                raise ValueError(
                    f"{line!r} is a path on this machine, which hosts cannot see. Name the package, and give a "
                    "--find-links folder or an index that they can reach"
                )
            self.projects.append(project)
        elif line:
            (self._constraints if constrains else self._requirements).add(_checked(line))

    def _add_option(self, name: str, value: str, folder: Path, constrains: bool) -> None:
        if name in ("--requirement", "--constraint"):
            self.add_file(folder / value, constrains=constrains or name == "--constraint")
        elif name == "--editable":
            self._add_line(value, folder, constrains)
        elif name in _PASSED_ON:
            if not value and name != "--no-index":
                raise ValueError(f"{name} needs a value")
            if name == "--find-links" and not _URL.match(value) and not value.startswith(("/", "$")):
                value = (folder / value).resolve().as_uri()
            self._options[f"{name} {value}".strip()] = None
        elif name not in _IGNORED:
            raise ValueError(f"{name} is not an option of a requirements file")


def _checked(line: str) -> str:
    hashes = "".join(f" --hash={each}" for each in _HASH.findall(line))
    line = _HASH.sub("", line)
    if _URL.match(line):
        return line + hashes
    try:
        return str(Requirement(line)) + hashes
    except InvalidRequirement as error:
        raise ValueError(f"{line!r} is not a requirement such as 'scipy>=1.14': {str(error).splitlines()[0]}") from None
