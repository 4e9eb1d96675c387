"""Users' text in a notebook stays text."""

from __future__ import annotations

import html

from grainflow_protocol.wire.messages import plain_text


class Html(str):
    """Ours, and so not escaped."""


def as_html(value: str) -> str:
    if isinstance(value, Html):
        return value
    # MathJax would typeset what stands between dollar signs, unless they are in separate elements.
    return html.escape(plain_text(value, 2000)).replace("$", "<span>$</span>")
