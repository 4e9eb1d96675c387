"""Finds the placeholders in a shell command, and how the shell will read each."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from grainflow_protocol.commands import placeholders
from grainflow_protocol.commands.placeholders import BRACES, Names, Placeholder

HEREDOC = "<<"


class Limit(NamedTuple):
    """Where no quoting keeps a value from being run, it may be only what cannot do harm."""

    where: str
    allowed: re.Pattern[str] = re.compile(r"[\w@%+=:,./-]+")
    what: str = "a plain word"


_ARITHMETIC = Limit("in arithmetic", re.compile(r"[-+]?[0-9]+(\.[0-9]+)?"), "a number")
_BY_PROGRAM = {"let": _ARITHMETIC} | {name: Limit(f"after {name}") for name in ("eval", "trap", "ssh", "watch")}
_COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}
_BEFORE_PROGRAM = re.compile(r"(if|then|else|elif|do|while|until|time|command|builtin|exec|!|\{|\w+=.*)\Z", re.DOTALL)
_BEFORE_SCRIPT = re.compile(
    r"(?<![\w.-])((ba|da|a|k|z)?sh(\s+([-+]\S+|pipefail))*\s+-[a-z]*c[a-z]*(\s+-\S+)*|(su|flock)\s.*\s-c)\s+\Z"
)
_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:[^\s;&|<>()'"]|'[^']*'|"[^"]*")+)""")
_REDIRECTION = re.compile(r"<<<|[<>][&|]?|&>")
_TEXT_OPERATOR = re.compile(r"\$\{\w+:?[-=+?#%/]")
_SUBSCRIPT = re.compile(r"\w+\[.*\]\+?=")


class Hole(NamedTuple):
    start: int
    stop: int
    content: Placeholder | str  # text is the template of an inner shell
    quote: str  # what opened the quotes around it, if any
    starts_word: bool = False
    limit: Limit | None = None


class _Word(NamedTuple):
    start: int
    text: str
    holes: range
    is_literal: bool  # the shell would only remove its quotes


def holes_in(template: str, names: Names) -> list[Hole]:
    scanner = _Scanner(template, names)
    scanner.commands()
    return [hole for hole in scanner.holes if hole is not None]


class _Scanner:
    def __init__(self, text: str, names: Names) -> None:
        self.holes: list[Hole | None] = []
        self._text, self._names = text, names
        self._at = self._word_start = self._expansions = 0
        self._end = len(text)
        self._limit: Limit | None = None
        self._heredocs: list[re.Match[str]] = []

    def _take(self, opener: str) -> bool:
        if is_there := self._text.startswith(opener, self._at):
            self._at += len(opener)
        return is_there

    def commands(self, closer: str = "") -> None:
        outer, self._limit = (self._limit, self._word_start), None
        words: list[_Word] = []
        depth = cases = 0
        while self._at < self._end:
            char = self._text[self._at]
            if char == closer and (char == "`" or not (depth or cases)):
                self._at += 1
                break
            if self._take(" ") or self._take("\t") or self._take("\\\n"):
                continue
            if char == "#":
                self._at = (self._text + "\n").index("\n", self._at)
            elif self._take("(("):
                self._bracketed("()", 2, _ARITHMETIC)
            elif match := _HEREDOC.match(self._text, self._at) or _REDIRECTION.match(self._text, self._at):
                self._heredocs += [match] if match.re is _HEREDOC else []
                self._at = match.end()
            elif char in ";&|()\n":
                self._at, depth = self._at + 1, max(depth + (char == "(") - (char == ")"), 0)
                self._judge(words)
                words = []
                while char == "\n" and self._heredocs:
                    self._heredoc(*self._heredocs.pop(0).groups())
            else:
                words.append(self._word(closer))
                if all(_BEFORE_PROGRAM.match(word.text) for word in words[:-1]):
                    cases += (words[-1].text == "case") - (words[-1].text == "esac")
        self._judge(words)
        self._limit, self._word_start = outer

    def _word(self, closer: str) -> _Word:
        self._word_start = start = self._at
        holes, expansions = len(self.holes), self._expansions
        while self._at < self._end and self._text[self._at] not in " \t\n;&|()<>" + closer:
            self._step("")
        return _Word(start, self._text[start : self._at], range(holes, len(self.holes)), expansions == self._expansions)

    def _step(self, quote: str) -> None:
        """Pass one character, or all of what it opens."""
        text, start = self._text, self._at
        if (match := BRACES.match(text, start)) and (
            found := placeholders.parse(match[1], self._names, is_quoted=bool(quote))
        ):
            starts_word = quote != HEREDOC and not text[self._word_start : start].strip("$'\"")
            self.holes.append(Hole(start, match.end(), found, quote, starts_word, self._limit))
            self._at = match.end()
            return
        self._expansions += quote != "'" and text[start] in "\\$`"
        if (quote != "'" and self._take("\\")) or quote.endswith("'"):
            self._at += 1
        elif self._take("$(("):
            self._bracketed("()", 2, _ARITHMETIC)
        elif self._take("$["):
            self._bracketed("[]", 1, _ARITHMETIC)
        elif self._take("${"):
            self._bracketed("{}", 1, Limit("inside ${...}") if _TEXT_OPERATOR.match(text, start) else _ARITHMETIC)
        elif self._take("$(") or self._take("`"):
            self.commands("`" if text[start] == "`" else ")")
        elif not quote and (opener := next(filter(self._take, ("'", '"', "$'")), None)):
            while not self._take(opener[-1]):
                if self._at >= self._end:
                    raise ValueError(f"the command's {opener} at character {start + 1} is never closed")
                self._step(opener)
        elif not self._take("$$"):
            self._at += 1

    def _bracketed(self, brackets: str, depth: int, limit: Limit) -> None:
        outer, self._limit = self._limit, _ARITHMETIC if self._limit is _ARITHMETIC else limit
        while depth and self._at < self._end:
            start = self._at
            self._step("")
            passed = self._text[start : self._at]
            depth += (passed == brackets[0]) - (passed == brackets[1])
        self._limit = outer

    def _heredoc(self, dash: str, delimiter: str) -> None:
        name = re.sub(r"""['"\\]""", "", delimiter)
        last = re.compile("^" + "\t*" * len(dash) + re.escape(name) + "$", re.MULTILINE).search(self._text, self._at)
        outer, (self._end, after) = self._end, last.span() if last else (self._end, self._end)
        self._limit = None if name == delimiter else Limit("in a here-document whose delimiter is quoted")
        while self._at < self._end:
            self._step(HEREDOC if name == delimiter else "'")
        self._at, self._end, self._limit = after, outer, None

    def _judge(self, words: list[_Word]) -> None:
        """Look at one simple command for the words that will be read as code again."""
        program = next((word for word in words if not _BEFORE_PROGRAM.match(word.text)), None)
        for at, word in enumerate(words):
            if not word.holes:
                continue
            neighbours = {each.text for each in words[max(at - 1, 0) : at + 2]}
            if ("[[" in self._text and neighbours & _COMPARISONS) or _SUBSCRIPT.match(word.text):
                self._restrict(word, _ARITHMETIC)
            elif program is not None and program.text in _BY_PROGRAM and word.start > program.start:
                self._restrict(word, _BY_PROGRAM[program.text])
            elif _BEFORE_SCRIPT.search(self._text, words[0].start, word.start):
                if not word.is_literal:
                    self._restrict(word, Limit("in the script of an inner shell that is not in single quotes"))
                elif not BRACES.fullmatch(inner := word.text.strip("'\"")):  # `sh -c {}` asks to run the item
                    inner = " ".join(shlex.split(word.text))
                    self.holes[word.holes.start : word.holes.stop] = [None] * len(word.holes)
                    self.holes[word.holes.start] = Hole(word.start, word.start + len(word.text), inner, "")

    def _restrict(self, word: _Word, limit: Limit) -> None:
        for at in word.holes:
            if (hole := self.holes[at]) is not None and hole.limit is None:
                self.holes[at] = hole._replace(limit=limit)
