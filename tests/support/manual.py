"""The manual's pages, cut into prose and fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^(<!-- numbers vary -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    line: int  # of its first line of text
    numbers_vary: bool
    follows_block: bool  # with no prose between


def blocks(page):
    source, found, end = page.read_text(), [], 0
    for match in FENCED.finditer(source):
        line = source.count("\n", 0, match.start(3)) + 1
        found.append(Block(match[2], match[3], line, bool(match[1]), not source[end : match.start()].strip()))
        end = match.end()
    return found


def prose(page):
    return FENCED.sub("", page.read_text())


def code_spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def section(page, heading):
    return re.search(rf"^## {heading}.*?(?=^## |\Z)", prose(page), re.MULTILINE | re.DOTALL)[0]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
