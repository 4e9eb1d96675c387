"""Gives classes and broadcast values the names by which a journal's pickles know them.

A class that travels by value is pickled under a random id, and a broadcast value under the digest of its own pickle.
"""

from __future__ import annotations

from typing import Any

from grainflow_protocol import broadcast, classes, payloads
from grainflow_protocol.broadcast import Broadcast


def name_class(cls: type, earlier: str | None) -> str:
    """Returns its id, which is `earlier` if there is one. Saved objects then load as instances of `cls`."""
    current = classes.keep_id(cls, None)
    if earlier is None or earlier == current:
        return current
    classes.keep_id(cls, earlier)
    # On a worker, a value that was broadcast under the other id would have a class of its own.
    for handle in set(broadcast.made.values()):
        stream, *buffers = handle.payload
        if len(earlier) == len(current) and current.encode() in (stream := bytes(stream)):
            parts = [stream.replace(current.encode(), earlier.encode()), *buffers]
            handle.payload = payloads.keeping(parts, payloads.referenced_by(handle.payload))
            handle.digest = broadcast.digest_of(handle.payload)
            broadcast.made[handle.digest] = handle
    return earlier


def name_broadcast(handle: Broadcast[Any], earlier: list[str]) -> list[str]:
    """Returns every digest that an equal value has had. Each of them finds `handle`, unless it has one of its own."""
    for digest in earlier:
        broadcast.made.setdefault(digest, handle)
    return earlier if handle.digest in earlier else [*earlier, handle.digest]
