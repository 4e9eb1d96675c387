"""HTML for Jupyter. Every cell goes through `as_html`, so that users' text stays text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from grainflow_protocol.wire.messages import plain_text

_MOST_ROWS = 100


class Html(str):
    """Markup that grainflow wrote, which is not escaped."""


def as_html(value: str) -> str:
    if isinstance(value, Html):
        return value
    # MathJax would typeset what stands between dollar signs, unless they are in separate elements.
    return html.escape(plain_text(value, 2000)).replace("$", "<span>$</span>")


def html_table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        sides = ["left"] * text_columns + ["right"] * len(headings)
        joined = "".join(
            f'<{tag} style="text-align:{side};padding:0.3em 0.5em">{as_html(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=False)
        )
        return f"<tr>{joined}</tr>"

    body = "".join(row("td", cells) for cells in rows[:_MOST_ROWS])
    rest = f"<p>and {len(rows) - _MOST_ROWS:,} more</p>" if len(rows) > _MOST_ROWS else ""
    return f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>{rest}"


def html_view(title: str, summary: str, *parts: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b> {as_html(summary)}</p>{"".join(parts)}</div>'
