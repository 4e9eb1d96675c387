"""The keys of a job's items, by which its checkpoint and its random streams go instead of by position."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from grainflow.shipping import items as sources


def read(items: Any, key: Callable[[Any], Any]) -> tuple[Any, list[str]]:
    """The items as a sequence, and their keys. An iterator is read to its end."""
    sources.check_iterable(items)
    if not sources.is_sequence(items):
        items = sources.listed(items)
    indices: dict[str, int] = {}
    for index, item in enumerate(items):
        if not isinstance(text := key(item), str):
            raise TypeError(f"key must give text, and for item {index} it gave {text!r}: try key=str")
        if (earlier := indices.setdefault("".join(text), index)) != index:
            raise ValueError(f"items {earlier} and {index} have the same key, {text!r}")
    return items, list(indices)


def numbers(keys: list[str]) -> list[int]:
    """What stands for each item's index in seeding its random stream. Checkpoints rely on these staying the same."""
    digests = (hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest() for key in keys)
    return [int.from_bytes(digest, signed=True) for digest in digests]
