"""What swapping needs from a back end. The base classes are the `cpu` back end's implementation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np


class Fence:
    """Marks the work that one grain enqueues on one stream. On a CPU that work is always complete."""

    def close(self) -> None:
        """The grain has ended, so later work on its stream does not count."""


class Store:
    """Allocates and copies arrays on the host and the device. Copies run in order, and return a mark of their end.

    On a CPU both sides are ordinary memory, and only the budget tells them apart.
    """

    def __init__(self, memory: int) -> None:
        self.memory = memory

    def watch_allocations(self, make_room: Callable[[int], bool]) -> None:
        """Call `make_room(bytes)` when a plain array does not fit, for as long as it returns true."""

    def room(self, resident_bytes: int, kept_bytes: int) -> int:
        """How many more bytes of buffers should fit, if plain arrays may grow to `kept_bytes`."""
        return self.memory - resident_bytes

    def plain_bytes(self, resident_bytes: int) -> int:
        """How much of the budget plain arrays hold."""
        return 0

    def as_array(self, value: Any) -> Any:
        return np.asarray(value)

    def on_device(self, shape: tuple[int, ...], dtype: Any, order: Any) -> tuple[Any, Any]:
        """An empty array, and the mark after which it may be written. Raises `MemoryError`."""
        return np.empty(shape, dtype, order), None

    def on_host(self, shape: tuple[int, ...], dtype: Any, order: Any) -> Any:
        return np.empty(shape, dtype, order)

    def fill(self, array: Any, source: Any) -> Any:
        """Copy from either side to the device, on the caller's stream."""
        array[...] = source

    def copy_in(self, array: Any, host: Any) -> Any:
        array[...] = host

    def copy_out(self, array: Any, host: Any) -> Any:
        host[...] = array

    def view(self, array: Any, is_writable: bool) -> Any:
        view = array.view()
        view.flags.writeable = is_writable
        return view

    def stream_key(self) -> Hashable:
        return None

    def fence(self) -> Fence:
        return Fence()

    def copy_after(self, fences: Iterable[Fence], mark: Any) -> None:
        """Make later copies, and so any reuse of a buffer's memory, wait for `fences` and `mark`."""

    def run_after(self, mark: Any) -> None:
        """Make later work on the caller's stream wait for `mark`."""

    def wait(self, mark: Any) -> None:
        """Block until the device has reached `mark`."""
