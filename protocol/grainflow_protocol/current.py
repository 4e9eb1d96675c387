"""Tracks which grain each thread is running, for `gf.device()`, `gf.rng()`, `gf.seed()` and `gf.report()`."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from _blake2 import blake2b  # hashlib's own, without the 5 ms that a first grain would wait for OpenSSL
from collections.abc import Callable, Iterator
from typing import Any

from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.grain import Device

# (seed, round, index). Real rounds count from 0, so negative rounds give `init` and `setup` their own random streams.
Identity = tuple[int, int, int]
INIT_ROUND = -1
SETUP_ROUND = -2

_IDLE = 0, SETUP_ROUND, 0
_IDENTITY = struct.Struct("<Qqq")


class Running:
    """The grain that one lane is running. `identify` is called on demand, so grains that never draw pay nothing."""

    def __init__(self, identify: Callable[[], Identity]) -> None:
        self.runner: Any = None  # the worker's, on a lane
        self.follow(identify)

    def follow(self, identify: Callable[[], Identity]) -> None:
        self.identify = identify
        self._drawn_for: Identity | None = None
        self._generator: Any = None

    def generator(self) -> Any:
        identity = self.identify()
        if identity != self._drawn_for:
            self._generator = device().generator(_key(identity, b"rng"))
            self._drawn_for = identity
        return self._generator


class _Thread(threading.local):
    running: Running | None = None
    is_acting = False


_thread = _Thread()
_device: Device | None = None
_lanes: list[Running] = []
worker_files: Callable[[], Any] = lambda: None  # a worker sets this, to give its `FileService`  # noqa: E731
kept_values: Any = None  # a worker sets this to its `KeptValues`


def install(worker_device: Device) -> None:
    global _device
    _device = worker_device


def enter_lane() -> Running:
    """Make this thread a lane of the worker."""
    _thread.running = running = Running(lambda: _IDLE)
    _lanes.append(running)
    return running


@contextlib.contextmanager
def acting_as(identity: Identity) -> Iterator[None]:
    """Give the calling thread the random streams of `identity` meanwhile, and leave its own where they were."""
    before, running = (_thread.running, _thread.is_acting), Running(lambda: identity)
    running.runner = runner()
    _thread.running, _thread.is_acting = running, True
    try:
        yield
    finally:
        _thread.running, _thread.is_acting = before


def runner() -> Any:
    """What runs the calling thread's grain, or `None` if that cannot be told."""
    try:
        return _running().runner
    except GrainflowError:
        return None


def is_worker() -> bool:
    return bool(_lanes)


def device() -> Device:
    """The device that this grain runs on. Outside a cluster, this machine's own."""
    global _device
    if _device is None:
        # It is imported by name, because the back ends belong to the worker and only this debugging aid needs them.
        import pkgutil

        _device = pkgutil.resolve_name("grainflow_gpuworker.backends.selection:open_local")()
    return _device


def device_if_any() -> Device | None:
    return _device


def rng() -> Any:
    """This grain's random generator, with NumPy's methods on both back ends.

    Its stream depends only on the job's seed, the round and the grain's index.
    """
    return _running().generator()


def seed() -> int:
    """A 64-bit integer that depends only on the job's seed, the round and the grain's index.

    Outside a cluster each call gives a new one, since nothing tells where one grain ends.
    """
    if not (_lanes or _thread.is_acting):
        return int.from_bytes(os.urandom(8))
    return int.from_bytes(_key(_running().identify(), b"seed")[:8], "little")


def report(**values: Any) -> None:
    """Send values from a running grain to its job's `on_report`, and to the progress bar, `top` and the dashboard.

    It does not wait for the client. It raises `Stopped` once the grain has been told to stop. In a plain loop it
    does nothing.
    """
    if _lanes:
        _running().runner.report(values)


def _key(identity: Identity, purpose: bytes) -> bytes:
    return blake2b(_IDENTITY.pack(*identity), digest_size=32, person=purpose).digest()


def _running() -> Running:
    if _thread.running is not None:
        return _thread.running
    if _lanes:
        # A grain started this thread. We can tell which grain only if exactly one is running.
        busy = [lane for lane in _lanes if lane.identify() != _IDLE] or _lanes[:1]
        if len(busy) == 1:
            return busy[0]
        raise GrainflowError(
            "call gf.rng(), gf.seed() and gf.report() on the grain's own thread, and pass the result on"
        )
    identity = (int.from_bytes(os.urandom(8)), 0, 0)
    _thread.running = Running(lambda: identity)
    return _thread.running
