"""Encodes a collective call in its messages' tag, so that ranks that make different calls are detected."""

from __future__ import annotations

from grainflow_gpuworker.gang.matching import COLLECTIVE

BARRIER, BCAST, SCATTER, GATHER, ALLGATHER, ALLREDUCE = range(6)
NAMES = "barrier", "bcast", "scatter", "gather", "allgather", "allreduce"
OPERATIONS = "sum", "prod", "min", "max"

RULE = "Every rank must make the same collective calls, in the same order"


def tag(count: int, kind: int, detail: int, layout: int) -> int:
    """`detail` is the root, or the index of the operation. `layout` is a hash of whatever else must agree."""
    return COLLECTIVE - (kind | (detail & 0xFFFF) << 3 | (count & 0xFFFF) << 19 | (layout & 0xFFFFFF) << 35)


def _fields(tag: int) -> tuple[int, int, int]:
    code = COLLECTIVE - tag
    return code & 7, code >> 3 & 0xFFFF, code >> 19 & 0xFFFF


def name(tag: int) -> str:
    kind, detail, _ = _fields(tag)
    if kind == ALLREDUCE:
        return f"allreduce(op={repr(OPERATIONS[detail]) if detail < len(OPERATIONS) else 'a function'})"
    return f"{NAMES[kind]}(root={detail})" if kind in (BCAST, SCATTER, GATHER) else f"{NAMES[kind]}()"


def difference(rank: int, own: int, other_rank: int, other: int) -> str:
    if _fields(own) == _fields(other):
        return f"ranks {rank} and {other_rank} gave {name(own)} values that differ in type, shape or dtype"
    when = "" if _fields(own)[2] == _fields(other)[2] else " at another point in its order"
    return f"rank {rank} called {name(own)}, but rank {other_rank} called {name(other)}{when}. {RULE}"
