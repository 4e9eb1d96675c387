"""Shows what grains have printed, logged and warned."""

from __future__ import annotations

import logging
import sys
from itertools import chain, repeat

from grainflow_protocol.reducers import log_records
from grainflow_protocol.wire.messages import STDERR, STDOUT, Printed, plain_text


def show(printed: Printed) -> None:
    worker = printed.worker
    for (level, source, text), packed in zip(printed.lines, chain(printed.records, repeat(b"")), strict=False):
        if level in (STDOUT, STDERR):
            _write(sys.stdout if level == STDOUT else sys.stderr, _tagged(worker, text))
        elif (logger := logging.getLogger(plain_text(source))).level <= level:
            fields, message = log_records.unpack(packed, worker) if packed else ({}, None)
            tagged = _tagged(worker, text if message is None else message)
            record = logger.makeRecord(logger.name, level, "", 0, tagged, (), None)
            vars(record).update({"worker": worker} | fields)
            logger.handle(record)


def _tagged(worker: str, text: str) -> str:
    return "\n".join(f"[{worker}] {plain_text(line.expandtabs(), len(line) * 10)}" for line in text.split("\n"))


def _write(stream: object, text: str) -> None:
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)  # type: ignore[call-overload]
