"""Shows what grains have printed, logged and warned."""

from __future__ import annotations

import logging
import sys

from grainflow_protocol.wire.messages import STDERR, STDOUT, Printed, plain_text


def show(printed: Printed) -> None:
    for level, source, text in printed.lines:
        lines = (plain_text(line.expandtabs(), len(line) * 10) for line in text.split("\n"))
        tagged = "\n".join(f"[{printed.worker}] {line}" for line in lines)
        if level in (STDOUT, STDERR):
            _write(sys.stdout if level == STDOUT else sys.stderr, tagged)
        elif (logger := logging.getLogger(plain_text(source))).level <= level:
            extra = {"worker": printed.worker}
            logger.handle(logger.makeRecord(logger.name, level, "", 0, tagged, (), None, extra=extra))


def _write(stream: object, text: str) -> None:
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)  # type: ignore[call-overload]
