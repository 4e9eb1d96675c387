"""`Comm`: how the ranks of a gang talk to one another. The names are mpi4py's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Final, NoReturn

from grainflow_protocol.errors import GrainflowError

# These are far from any rank, so that `rank - 1` at the edge of a domain is an error and not a wildcard.
ANY_SOURCE: Final = -1_000_001
ANY_TAG: Final = -1
PROC_NULL: Final = -1_000_002
MOST_TAG: Final = (1 << 31) - 1

Operation = str | Callable[[Any, Any], Any]


class CommError(GrainflowError):
    """A message can never arrive: its rank has returned, the ranks are deadlocked, or their link broke."""


class Request(ABC):
    """A send or a receive that is under way, as returned by `Comm.isend` and `Comm.irecv`."""

    source: int | None
    """The sender's rank, once a receive has completed."""
    tag: int | None
    """The message's tag, once a receive has completed."""

    @abstractmethod
    def wait(self) -> Any:
        """Wait until the request is complete. A receive returns its value, and a send returns `None`."""

    @abstractmethod
    def test(self) -> tuple[bool, Any]:
        """Return whether the request is complete, and if so what `wait` would return. It does not block."""

    @staticmethod
    def waitall(requests: Iterable[Request]) -> list[Any]:
        """Wait for each request, and return their values in the same order."""
        return [request.wait() for request in requests]


class Comm(ABC):
    """One rank's end of a gang. Use it from one thread at a time.

    A value is a device array, a host array or anything that pickles. An array arrives on the side that it
    left, unless `out` is given. Two messages from one rank that both fit a receive arrive in the order sent.
    `PROC_NULL` as a `dest` or a `source` means no rank, which suits the edge of a domain: such a call does nothing.
    """

    rank: int
    size: int
    weights: tuple[float, ...]
    """Each rank's measured speed, as a fraction of the gang's. Equal where nothing is known."""
    route: str
    """`"nccl"`; else `"staged"` if this rank has a direct link to every other, and `"relay"` if it has not."""

    @abstractmethod
    def send(self, x: Any, dest: int, tag: int = 0) -> None:
        """Send `x`, as it is after the kernels already on this lane. It may be changed once this returns."""

    @abstractmethod
    def recv(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, out: Any = None) -> Any:
        """Return the next matching message. If given, the array `out` of the same shape and dtype is filled."""

    @abstractmethod
    def isend(self, x: Any, dest: int, tag: int = 0) -> Request:
        """Start a `send` without waiting for the receiver. It copies `x`, which may be changed at once."""

    @abstractmethod
    def irecv(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, out: Any = None) -> Request:
        """Start a `recv`. Do not use `out` until the request is complete."""

    @abstractmethod
    def sendrecv(
        self,
        x: Any,
        dest: int,
        sendtag: int = 0,
        *,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        out: Any = None,
    ) -> Any:
        """Send and receive at once, which cannot deadlock at any size. `out` may be `x`."""

    @abstractmethod
    def barrier(self) -> None:
        """Return when every rank has called it."""

    @abstractmethod
    def bcast(self, x: Any = None, root: int = 0) -> Any:
        """Return the root's `x` on every rank."""

    @abstractmethod
    def scatter(self, xs: Iterable[Any] | None = None, root: int = 0) -> Any:
        """The root passes one value for each rank, and each rank gets its own."""

    @abstractmethod
    def gather(self, x: Any, root: int = 0) -> list[Any] | None:
        """On the root, return every rank's `x` in rank order. The other ranks get `None`."""

    @abstractmethod
    def allgather(self, x: Any) -> list[Any]:
        """On every rank, return every rank's `x` in rank order."""

    @abstractmethod
    def allreduce(self, x: Any, op: Operation = "sum") -> Any:
        """Combine every rank's `x`, and return the same bits on every rank. `x` is not changed.

        `op` is "sum", "prod", "min", "max", or an associative function of two values, lower ranks on the left.
        """

    def __repr__(self) -> str:
        return f"<Comm rank {self.rank} of {self.size} ({self.route})>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Comm belongs to its rank, and cannot be sent or returned")
