"""What `{}`, `{1/.}`, `{name}` and the other placeholders stand for."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

BRACES = re.compile(r"\{([^{}\n]*)\}")
_SUFFIX = re.compile(r"\.[^/.]*\Z")
_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    "//": lambda path: posixpath.dirname(path.rstrip("/") or path) or ".",
    "/.": lambda path: _SUFFIX.sub("", posixpath.basename(path)),
    "/": posixpath.basename,
    ".": lambda path: _SUFFIX.sub("", path),
}

Names = tuple[str, ...]  # one for each of an item's values, and empty where that has none


class Values(NamedTuple):
    """An item, as a command sees it."""

    texts: tuple[str, ...]
    names: Names
    number: int = 0
    slot: int = 1
    files: frozenset[int] = frozenset()  # the positions of those that name inputs


class Placeholder(NamedTuple):
    positions: tuple[int, ...]
    modifier: str

    def words(self, values: Values, *, starts_word: bool = False) -> list[str]:
        """A file whose name could be taken for an option gets `./` before it."""
        if self.modifier in ("#", "%"):
            return [str(values.number if self.modifier == "#" else values.slot)]
        words = [(at, _MODIFIERS[self.modifier](values.texts[at])) for at in self.positions]
        return ["./" * (starts_word and at in values.files and word[:1] == "-") + word for at, word in words]


def parse(body: str, names: Names, *, is_quoted: bool = False) -> Placeholder | None:
    """`None` for braces that mean something else, as awk's do. Raises `ValueError` for those that must be a slip."""
    if body in ("#", "%"):
        return Placeholder((), body)
    for modifier in filter(body.endswith, _MODIFIERS):
        if not (name := body.removesuffix(modifier)):
            return Placeholder(tuple(range(len(names))), modifier)
        if name in names:
            return Placeholder((names.index(name),), modifier)
        if re.fullmatch(r"-?[1-9][0-9]*", name):
            if abs(number := int(name)) <= len(names):
                return Placeholder((number - 1 if number > 0 else len(names) + number,), modifier)
            if not is_quoted:
                raise ValueError(f"the command has {{{body}}}, but the item has only {len(names)} of the values")
    if len(body) > 1 and body[0] == body[-1] == "=":
        raise ValueError(
            f"{{{body}}} is Perl, which grainflow does not run: use the shell's own, as in x={{}}; ${{x%.*}}"
        )
    if any(names) and re.fullmatch(r"\w[\w -]*", name := body.rstrip("/.")):
        import difflib

        if not is_quoted or difflib.get_close_matches(name.lower(), [each.lower() for each in names], 1, 0.8):
            raise ValueError(f"the command has {{{body}}}, but the item's names are {list(filter(None, names))}")
    return None


def fill(pattern: str, values: Values) -> list[str]:
    """The names that an input or an output stands for. A lone `{}` gives one for each value."""

    def text_of(match: re.Match[str]) -> str:
        found = parse(match[1], values.names)
        return match[0] if found is None else " ".join(found.words(values))

    if (whole := BRACES.fullmatch(pattern)) and (found := parse(whole[1], values.names)):
        return found.words(values)
    return [BRACES.sub(text_of, pattern)]


def leading(pattern: str, names: Names) -> tuple[int, ...]:
    """The positions of the values whose folder this pattern begins with."""
    found = parse(match[1], names) if (match := BRACES.match(pattern)) else None
    return found.positions if found is not None and found.modifier not in ("/", "/.") else ()
