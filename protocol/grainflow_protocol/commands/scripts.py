"""Fills a template in. Values are assigned to variables first, so a misjudged quote cannot make code of them."""

from __future__ import annotations

import functools
import re
import shlex
from typing import NamedTuple

from grainflow_protocol.commands import quoting
from grainflow_protocol.commands.placeholders import Names, Values
from grainflow_protocol.commands.quoting import HEREDOC, Hole

_holes_in = functools.lru_cache(64)(quoting.holes_in)
_ENDS_IN_VARIABLE = re.compile(r"\$\w+\Z")


class Script(NamedTuple):
    to_run: str
    to_show: str  # the same, as a person would write it


@functools.lru_cache(64)
def completed(template: str, names: Names) -> str:
    """With `{}` at its end if it has no placeholder, as in GNU parallel."""
    if not names or not template or _holes_in(template, names):
        return template
    longer = template.rstrip() + " {}"
    if re.search(r"(?<!\\)[;&|]\s*\Z|(?<!<)<<(?!<)", template) or not _holes_in(longer, names):
        raise ValueError("the command has no placeholder, and the item cannot go at its end: put {} where it belongs")
    return longer


def fill(template: str, values: Values) -> Script:
    """With no template, the item is itself the command."""
    if not template:
        return Script(line := " ".join(values.texts), line)
    assignments, to_run, to_show, at, can_show = list[str](), "", "", 0, True
    for hole in _holes_in(template, values.names):
        before, at = template[at : hole.start], hole.stop
        if isinstance(hole.content, str):
            inner = fill(hole.content, values)
            words, shown = [inner.to_run], [inner.to_show]
        else:
            words = shown = hole.content.words(values, starts_word=hole.starts_word)
        if hole.limit is not None:
            _check(template, hole, words)
            to_run, to_show = to_run + before + " ".join(words), to_show + before + " ".join(words)
            continue
        variables = [f"_grainflow{len(assignments) + number}" for number in range(len(words))]
        assignments += [f"{name}={shlex.quote(word)}" for name, word in zip(variables, words, strict=True)]
        references = " ".join(f"${{{name}}}" if hole.quote else f'"${{{name}}}"' for name in variables)
        to_run += before + (f'\'"{references}"{hole.quote}' if hole.quote.endswith("'") else references)
        to_show += before + " ".join(_written(word, hole.quote) for word in shown)
        is_plain = all(shlex.quote(word) == word for word in shown)
        can_show &= not _ENDS_IN_VARIABLE.search(before) and (
            is_plain or not (hole.quote == HEREDOC or "`" in template)
        )
    to_run = (" ".join(assignments) + "; " if assignments else "") + to_run + template[at:]
    return Script(to_run, to_show + template[at:] if can_show else to_run)


def _check(template: str, hole: Hole, words: list[str]) -> None:
    assert hole.limit is not None
    for word in words:
        if not hole.limit.allowed.fullmatch(word):
            raise ValueError(
                f"{template[hole.start : hole.stop]} stands {hole.limit.where}, where the shell could run it. "
                f"So it must be {hole.limit.what}, which {word!r} is not"
            )


def _written(word: str, quote: str) -> str:
    if not quote:
        return shlex.quote(word)
    if quote == "'":
        return word.replace("'", "'\\''")
    return re.sub(r"([\\'])" if quote == "$'" else r'([\\"$`])', r"\\\1", word)
