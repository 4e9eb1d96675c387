"""A value that travels as its digest, and is fetched once per host."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from grainflow_protocol import current, payloads, values
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.reducers import released
from grainflow_protocol.wire.link import Payload, payload_bytes

T = TypeVar("T")

is_loading = contextvars.ContextVar("is_loading", default=False)  # whether a broadcast value is being unpickled


def digest_of(payload: Payload) -> str:
    import hashlib  # imported late, since it loads OpenSSL

    digest = hashlib.sha256()
    for part in payload:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()


class Broadcast(payloads.Referenced, Generic[T]):
    """A handle to a value, made by `client.broadcast`. Use it in a function, an item or a round's arguments."""

    def __init__(self, digest: str, payload: Payload) -> None:
        self.digest = digest
        self.nbytes = payload_bytes(payload)
        self.payload = payload
        self._lock = threading.RLock()  # makes sure that only one lane loads and uploads the value
        self._loaded: dict[str, Any] = {}

    @property
    def value(self) -> T:
        """The value in host memory, read-only."""
        with self._lock:
            if "host" not in self._loaded:
                self._loaded["host"] = self._load()
            value: T = self._loaded["host"]
            return value

    def on_device(self) -> Any:
        """The value with its numeric arrays on this grain's device. Other grains share them: do not write."""
        device = current.device()
        if device.kind == "cpu":
            return self.value
        with self._lock:
            if "device" not in self._loaded:
                value = self._load(device)
                device.synchronize()  # the upload must be complete before other lanes read the value
                self._loaded["device"] = value
            return self._loaded["device"]

    def _load(self, device: Any = None) -> Any:
        token = is_loading.set(True)
        try:
            return values.read_only(payloads.load(self.payload, device, land_all=device is not None))
        finally:
            is_loading.reset(token)

    def __getitem__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("this is a handle to a broadcast value: use its .value, or .on_device()")

    __array__ = __getitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.digest,)

    def __repr__(self) -> str:
        return f"<grainflow.Broadcast {self.digest[:12]}, {self.nbytes:,} bytes>"


# The handles that this client has made. Each lives while the user keeps it, or a payload mentions it.
made: weakref.WeakValueDictionary[str, Broadcast[Any]] = weakref.WeakValueDictionary()
GONE = "a broadcast value is no longer on the client: keep its handle for as long as grains may use it"


def _find_made(digest: str) -> Broadcast[Any]:
    if (handle := made.get(digest)) is None:
        raise GrainflowError(GONE)
    return handle


finder: Callable[[str], Broadcast[Any]] = _find_made  # a worker replaces this with a function that fetches


def _find(digest: str) -> Broadcast[Any]:
    return finder(digest)


def make(value: T) -> Broadcast[T]:
    dump = payloads.Dump(value, payloads.Access.READ_ONLY, snapshot=True)
    digest = digest_of(dump.parts)
    handle = made.setdefault(digest, Broadcast(digest, dump.parts))
    if dump.may_have_older_form:
        with contextlib.suppress(Exception):  # a value that 0.1.0 could not pickle is in none of its journals
            made.setdefault(digest_of(released.Dump(value, payloads.Access.READ_ONLY).parts), handle)
    return handle
