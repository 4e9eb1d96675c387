"""Shared memory for the chunks of one link, where both ends are on one host. Only Linux has it.

A segment has no name in any folder, so it goes with the last process that holds it, however that ends.
"""

from __future__ import annotations

import mmap
import os

import msgspec

from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Buffer

# The link's credit lets a window and one more chunk be unread, and a chunk that does not fit at the end skips less
# than another. So a writer never reaches what is unread, and the reader need not release anything.
RING_BYTES = limits.LINK_WINDOW_BYTES + 2 * limits.CHUNK_BYTES


class Handle(msgspec.Struct, array_like=True):
    """Where another process of the same user finds a segment."""

    pid: int
    descriptor: int
    name: str  # random, since the same numbers mean something else on another host or in another container


class Ring:
    """One direction. The writer and the reader each have one, and ask for the same sizes in the same order."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._end = 0

    def next(self, size: int) -> memoryview:
        if not 0 < size <= limits.CHUNK_BYTES:
            raise ProtocolError("a chunk does not fit in shared memory")
        start = self._end if self._end + size <= RING_BYTES else 0
        self._end = start + size
        return self._memory[start : self._end]


class Segment:
    """Two rings. The pages are used again and again, since a fresh one costs more than the copy into it."""

    def __init__(self, descriptor: int, handle: Handle, *, is_creator: bool) -> None:
        self.handle = handle
        self._descriptor = descriptor
        memory = memoryview(mmap.mmap(descriptor, 2 * RING_BYTES))
        first, second = Ring(memory[:RING_BYTES]), Ring(memory[RING_BYTES:])
        self._outgoing, self._incoming = (first, second) if is_creator else (second, first)

    def write(self, chunk: Buffer) -> bytes:
        """Returns the frame that stands for the chunk."""
        self._outgoing.next(len(chunk))[:] = chunk
        return len(chunk).to_bytes(4)

    def read(self, frame: Buffer) -> memoryview:
        """The chunk that `frame` stands for. It is valid until the link has returned its credit."""
        return self._incoming.next(int.from_bytes(frame))

    def close(self) -> None:
        os.close(self._descriptor)
        del self._outgoing, self._incoming


def create() -> Segment | None:
    """`None` if this system cannot."""
    if not hasattr(os, "memfd_create"):
        return None
    import fcntl

    name, descriptor = f"grainflow-link-{os.urandom(12).hex()}", -1
    try:
        descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, 2 * RING_BYTES)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # shrinking it would kill its reader
        return Segment(descriptor, Handle(os.getpid(), descriptor, name), is_creator=True)
    except OSError:
        if descriptor >= 0:
            os.close(descriptor)
        return None


def attach(handle: Handle) -> Segment | None:
    """`None` if it is on another host, in another container or another user's."""
    path, descriptor = f"/proc/{handle.pid}/fd/{handle.descriptor}", -1
    expected = f"/memfd:{handle.name} (deleted)"
    try:
        if os.readlink(path) != expected:
            return None
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        if os.readlink(f"/proc/self/fd/{descriptor}") == expected:  # the number may have been reused meanwhile
            return Segment(descriptor, handle, is_creator=False)
    except (OSError, ValueError):
        pass
    if descriptor >= 0:
        os.close(descriptor)
    return None
