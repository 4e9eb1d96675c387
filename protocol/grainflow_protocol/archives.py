"""Packs files into a payload: the first part is an index, and each further part is one file."""

from __future__ import annotations

import os
from collections.abc import Iterator

import msgspec

from grainflow_protocol.wire.link import Buffer, Payload

ORIGIN = ".origin"  # the file in a module's archive that names the module's folder on the client

File = tuple[str, bool, bytes]  # its path with forward slashes, whether it is executable, and its content
_Index = list[tuple[bytes, bool]]


def pack(files: list[File]) -> list[Buffer]:
    index = [(os.fsencode(name), is_executable) for name, is_executable, _ in files]
    return [msgspec.msgpack.encode(index), *(content for _, _, content in files)]


def unpack(payload: Payload) -> Iterator[File]:
    index = msgspec.msgpack.decode(payload[0], type=_Index)
    for (name, is_executable), content in zip(index, payload[1:], strict=True):
        yield os.fsdecode(name), is_executable, content


def extract(payload: Payload, folder: str) -> None:
    """Write an archive's files read-only, since all the host's jobs that use the same content share them."""
    os.makedirs(folder, exist_ok=True)
    for name, is_executable, content in unpack(payload):
        path = inside(folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            file.write(content)
        os.chmod(path, 0o555 if is_executable else 0o444)


def inside(folder: str, name: str) -> str:
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(folder + os.sep):
        raise ValueError(f"{name!r} is not a relative name")
    return path
