"""Tells deadlocked ranks from ranks that are merely slow. No I/O.

A rank that has waited for a while sends a probe to a rank that it waits for. Each waiting rank adds its report and
passes the probe on, and a rank that is not waiting drops it. If the reports come to cover every rank that is waited
for, and no frame is in flight between them, they are deadlocked.
"""

from __future__ import annotations

import msgspec

_NAMED_RANKS = 8


class Report(msgspec.Struct, array_like=True):
    rank: int
    doing: str
    awaited: list[int]  # a frame from any of these ranks might end the wait
    sent: dict[int, int]  # counts of frames, by rank
    received: dict[int, int]


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(list[Report]).decode


def next_to_ask(reports: list[Report]) -> int | None:
    asked = {report.rank for report in reports}
    return next((rank for report in reports for rank in report.awaited if rank not in asked), None)


def is_quiet(reports: list[Report]) -> bool:
    """Whether the last report's frame counts match those of the others, so that no frame is in flight between them."""
    last = reports[-1]
    return all(
        last.sent.get(other.rank, 0) == other.received.get(last.rank, 0)
        and other.sent.get(last.rank, 0) == last.received.get(other.rank, 0)
        for other in reports
    )


def describe(reports: list[Report]) -> str:
    ordered = sorted(reports, key=lambda report: report.rank)
    waits = [f"rank {report.rank} {report.doing}" for report in ordered[:_NAMED_RANKS]]
    if len(ordered) > _NAMED_RANKS:
        waits.append(f"{len(ordered) - _NAMED_RANKS} more wait too")
    return f"deadlock: {'; '.join(waits)}"
