"""Lets a client compare an environment variable with a worker's, though neither value travels."""

from __future__ import annotations

import os
from _blake2 import blake2b  # hashlib's own, without the 5 ms that a first grain would wait for OpenSSL


def digest(value: str | bytes | None, client: int) -> bytes:
    """Empty for a variable that is not set."""
    return b"" if value is None else blake2b(os.fsencode(value), digest_size=8, key=client.to_bytes(8)).digest()
