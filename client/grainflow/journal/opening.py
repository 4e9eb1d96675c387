"""Opens a call's checkpoint, and leaves the file untouched unless the whole call is sound."""

from __future__ import annotations

import operator
import os
from typing import TYPE_CHECKING, Any

from grainflow.journal.checkpoint import Checkpoint
from grainflow.shipping import items as sources
from grainflow_protocol import values
from grainflow_protocol.wire.messages import State

if TYPE_CHECKING:
    from grainflow.calls.prepare import Request, Submission


def resume(request: Request, items: Any, path: str | os.PathLike[str]) -> Submission:
    sources.check_iterable(items)
    if isinstance(items, set | frozenset):
        raise TypeError("a set has another order in each run, so it cannot be checkpointed: pass sorted(items)")
    checkpoint = Checkpoint(os.fspath(path))
    try:
        submission = _checked_against(checkpoint, request, items)
        checkpoint.claim()
    except BaseException:
        checkpoint.close()
        raise
    submission.ledger.recovery.checkpoint = checkpoint
    return submission


def _checked_against(checkpoint: Checkpoint, request: Request, items: Any) -> Submission:
    options = request.options
    if request.kind == "rounds" and not sources.is_sequence(items):
        items = [values.detach(item) for item in items]  # an iterator may reuse what it yields
    known = items if sources.is_sequence(items) else None
    code = {"the function": request.function, "setup": options.get("setup"), "reduce": request.reduce}
    seed = checkpoint.check(_describe(request), code, known, request.seed, mended=options.get("mended", False))
    source = request.source(checkpoint.watched(items) if known is None else items)
    if isinstance(source, sources.IteratorItems):
        source.expected = operator.length_hint(items) or None
        checkpoint.fast_forward(source)
    return request.submission(source, seed)


def _describe(request: Request) -> str:
    """Calls that this describes alike can share a journal."""
    what = "a map" if request.reduce is None else "a reduction"
    if request.reduce is not None and not request.options.get("reproducible", True):
        what += " with reproducible=False"
    of = {State.NONE: "a function", State.REBUILT: "a rebuildable Grain", State.CARRIED: "a Grain"}[request.state]
    return f"rounds of {what} by {of}" if request.kind == "rounds" else what
