"""An environment as a client describes it. The broker passes it on as bytes."""

from __future__ import annotations

import hashlib
import re

import msgspec


class EnvSpec(msgspec.Struct, frozen=True, array_like=True):
    """The lines are those of a requirements file. Any of them may hold a password."""

    python: str
    requirements: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()  # versions for the packages that the requirements bring in
    options: tuple[str, ...] = ()  # such as `--index-url URL`
    is_copy: bool = False  # it lists whatever a client has installed, so a host may leave out what it cannot get
    local: tuple[str, ...] = ()  # compiled packages that the client installed from its own disk

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> EnvSpec:
        return msgspec.msgpack.decode(data, type=cls)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"<environment {self.digest} for Python {self.python}>"


def without_secrets(text: str) -> str:
    """Hide the user, password and query of each URL."""
    return re.sub(r"(://[^\s?]*)\?[^\s`)]+", r"\1?****", re.sub(r"://[^\s/]*@", "://****@", text))
