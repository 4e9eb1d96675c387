"""Lets a client compare an environment variable with a worker's, though neither value travels."""

from __future__ import annotations

import os


def digest(value: str | bytes | None, client: int) -> bytes:
    """Empty for a variable that is not set."""
    import hashlib  # imported late, since it loads OpenSSL

    return b"" if value is None else hashlib.blake2b(os.fsencode(value), digest_size=8, key=client.to_bytes(8)).digest()
