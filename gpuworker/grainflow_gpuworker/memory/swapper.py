"""Moves buffers between the host and the device as the policy says. A process makes one with its first buffer."""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from grainflow_gpuworker.memory.host import HostBudget
from grainflow_gpuworker.memory.policy import Account, Entry, Policy, Visit
from grainflow_gpuworker.memory.store import Fence, Store
from grainflow_protocol.current import Identity
from grainflow_protocol.errors import LimitExceeded
from grainflow_protocol.grain import Buffer, DeviceFull
from grainflow_protocol.wire.limits import MIB

_WAIT_S = 10.0  # how long to wait for other lanes' buffers. Then the job's lanes are halved, as for any shortage.
_REFILL_BYTES = 256 * MIB  # the most that one refill brings back, since the caller has other work


class _Block(Entry):
    """A buffer's memory. It outlives the `Buffer` until its reuse has been ordered after the queued work on it."""

    def __init__(self, source: Any, priority: float | None) -> None:
        super().__init__(source.nbytes, priority)
        order: Any = "F" if source.flags.fnc else "C"
        self.layout = source.shape, source.dtype.newbyteorder("="), order
        self.array: Any = None
        self.host: Any = None
        self.is_dirty = False
        self.was_swapped = False  # if false, the next copy in is its first upload and is not counted as a swap
        self.ready: Any = None  # the mark after which `array` is valid
        self.copied: Any = None  # the mark after which no copy touches `host`
        self.fences: dict[Hashable, Fence] = {}


class _Lane(threading.local):
    def __init__(self) -> None:
        self.grain: Identity | None = None
        self.visit: Visit | None = None
        self.fences: dict[Hashable, Fence] = {}


class SwappedBuffer(Buffer):
    def __init__(self, swapper: Swapper, block: _Block, priority: float | None, is_writable: bool) -> None:
        super().__init__(block.layout[0], block.layout[1], priority, is_writable)
        self._swapper, self._block = swapper, block

    @property
    def is_resident(self) -> bool:
        return self._block.is_resident

    @contextlib.contextmanager
    def _resident(self, write: bool) -> Iterator[Any]:
        array = self._swapper.hold(self._block, write)
        try:
            yield array
        finally:
            self._swapper.release(self._block)

    def get(self) -> Any:
        return self._swapper.read(self._block)

    def __deepcopy__(self, memo: dict[int, Any]) -> Buffer:
        return self._swapper.land(self.get(), self.priority, True)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._swapper.discard(self._block)


class Swapper:
    def __init__(self, store: Store, whose_turn: Callable[[], object], grain: Callable[[], Identity | None]) -> None:
        self._store = store
        self._whose_turn = whose_turn
        self._grain = grain
        self._policy = Policy()
        self._host = HostBudget()
        self._accounts: weakref.WeakKeyDictionary[Any, Account] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._released = threading.Condition(self._lock)
        self._lane = _Lane()
        self._holders: Counter[int] = Counter()  # by thread, how many `resident` blocks it is inside
        self._waiters: set[int] = set()
        self._dead: deque[_Block] = deque()
        self._has_freed = self._has_evicted = False
        store.watch_allocations(self._make_room_for_array)

    def create(self, array: Any, priority: float | None) -> Buffer:
        source = self._store.as_array(array.get() if isinstance(array, Buffer) else array)
        _check(source, priority)
        block = _Block(source, priority)
        buffer = SwappedBuffer(self, block, priority, True)
        self._check_size(block)
        with self._lock:
            self._reap()
            self._policy.assign(block, self._account())
            if isinstance(source, np.ndarray):
                self._allocate_if_free(block)
            else:
                self._allocate(block)
            if block.array is None:
                self._give_host(block)
                block.host[...], block.was_swapped = source, True
                return buffer
            block.is_dirty = True
            self._follow_grain()
            self._hold(block)
            self._policy.arrive(block)
        try:
            block.ready = self._store.fill(block.array, source)  # this may allocate, so the lock must not be held
        finally:
            self.release(block)
        return buffer

    def land(self, array: Any, priority: float | None, is_writable: bool) -> Buffer:
        """A buffer that arrives by pickle stays on the host until it is used."""
        block = _Block(array, priority)
        with self._lock:
            self._reap()
            self._give_host(block)
        block.host[...] = array
        return SwappedBuffer(self, block, priority, is_writable)

    def hold(self, block: _Block, write: bool) -> Any:
        with self._lock:
            self._reap()
            self._policy.assign(block, account := self._account())
            is_learning = self._follow_grain()
            coming = self._policy.use(block, self._lane.visit) if is_learning else []
            if not block.is_resident:
                self._check_size(block)
                if self._allocate(block):
                    self._copy_in(block, account)
            self._hold(block)
            block.is_dirty |= write
        try:
            if coming:
                self._prefetch(coming, account)
            return self._store.view(block.array, write)
        except BaseException:
            self.release(block)
            raise

    def release(self, block: _Block) -> None:
        with self._lock:
            self._fence(block)  # fenced again, since a hold may outlast the grain that took it
            self._policy.release(block)
            thread = threading.get_ident()
            self._holders[thread] -= 1
            if not self._holders[thread]:
                del self._holders[thread]
            if self._waiters:
                self._released.notify_all()

    def read(self, block: _Block) -> Any:
        """Return a host copy, taken from whichever side is up to date. Nothing is swapped for it."""
        copy = np.empty(*block.layout)
        with self._lock:
            if block.is_dirty:
                self._store.copy_after(block.fences.values(), block.ready)
                self._store.wait(self._store.copy_out(block.array, copy))
            else:
                self._store.wait(block.copied)
                copy[...] = block.host
        return copy

    def discard(self, block: _Block) -> None:
        """Free a block now, or later if the lock is taken. The collector may call this even under the lock."""
        self._dead.append(block)
        if self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(RuntimeError):  # the device is broken, and the next grain will find that out
                    self._reap()
            finally:
                self._lock.release()

    def end_slice(self) -> int:
        """Tidy up after a slice. Returns the bytes swapped for the job since the last call."""
        with self._lock:
            self._reap()
            self._end_visit()
            if self._has_freed and not self._has_evicted:
                self._refill()
            self._has_evicted = False
            account = self._account()
            swapped, account.swapped_bytes = account.swapped_bytes, 0
            return swapped

    def evict_all(self) -> None:
        """Evict every movable buffer, after a shortage that CuPy's allocator did not see, such as PyTorch's."""
        with self._lock, contextlib.suppress(LimitExceeded):
            self._reap()
            while (victim := self._policy.victim()) is not None:
                self._evict(victim)
            self._has_freed = False

    def tidy(self) -> None:
        """Free dead buffers and bring swapped ones back. Call it when a job has ended and the worker is idle."""
        with self._lock:
            self._reap()
            self._refill()

    def _account(self) -> Account:
        job = self._whose_turn() or self
        return self._accounts.get(job) or self._accounts.setdefault(job, Account())

    def _follow_grain(self) -> bool:
        """Start a visit if the grain has changed. Returns false in `setup` and `init`, whose uses do not recur."""
        lane, grain = self._lane, self._grain()
        if grain != lane.grain:
            self._end_visit()
            lane.grain, lane.visit = grain, Visit()
        return grain is None or grain[1] >= 0

    def _end_visit(self) -> None:
        lane = self._lane
        if lane.visit is not None:
            self._policy.leave(lane.visit)
        for fence in lane.fences.values():
            fence.close()
        lane.grain, lane.visit, lane.fences = None, None, {}

    def _fence(self, block: _Block) -> None:
        """Record that any move of the block must first wait for the caller's stream."""
        key, fences = self._store.stream_key(), self._lane.fences
        if self._lane.grain is None and key not in fences:
            fences.clear()  # outside a grain, nothing else would drop the fences of earlier streams
        block.fences[key] = fences.get(key) or fences.setdefault(key, self._store.fence())

    def _hold(self, block: _Block) -> None:
        self._store.run_after(block.ready)
        self._fence(block)
        self._policy.hold(block)
        self._holders[threading.get_ident()] += 1

    def _room(self) -> int:
        return self._store.room(self._policy.resident_bytes, self._account().kept_bytes)

    def _check_size(self, block: _Block) -> None:
        if block.size > self._store.memory:
            raise DeviceFull(
                f"a buffer of {block.size:,} bytes cannot fit in the device's {self._store.memory:,}: "
                "buffers are swapped whole, so split it"
            )

    def _try_allocating(self, block: _Block) -> bool:
        if self._policy.resident_bytes + block.size > self._store.memory:
            return False
        try:
            block.array, block.ready = self._store.on_device(*block.layout)
        except MemoryError:
            return False
        return True

    def _allocate_if_free(self, block: _Block) -> bool:
        return self._room() >= block.size and self._try_allocating(block)

    def _allocate(self, block: _Block) -> bool:
        """Allocate the block, evicting or waiting. Returns false if another lane brought it in meanwhile."""
        thread, until_s = threading.get_ident(), time.monotonic() + _WAIT_S
        while not self._allocate_if_free(block):
            if (victim := self._policy.victim()) is not None:
                self._evict(victim)
                continue
            if self._try_allocating(block):  # as a last resort, use the room that is kept for plain arrays
                break
            if not self._holders.keys() - self._waiters - {thread} or time.monotonic() > until_s:
                raise DeviceFull(
                    f"there is no room for a buffer of {block.size:,} bytes in the device's {self._store.memory:,}: "
                    f"buffers that are in use hold {self._policy.resident_bytes:,}, and nothing else can leave. "
                    "On a GPU, the array from an earlier resident() takes room for as long as a variable names it"
                )
            self._waiters.add(thread)
            try:
                self._released.wait(until_s - time.monotonic())
            finally:
                self._waiters.remove(thread)
            self._reap()
            if block.is_resident:
                return False
        return True

    def _prefetch(self, coming: list[Entry], account: Account) -> None:
        with self._lock, contextlib.suppress(LimitExceeded):  # a real use will raise it, if room is still short
            for block in coming:
                assert isinstance(block, _Block)
                while block.account is not None and not block.is_resident:
                    if self._allocate_if_free(block):
                        self._copy_in(block, account)
                    elif (victim := self._policy.victim()) and self._policy.is_worth_trading(victim, block):
                        self._evict(victim)
                    else:
                        return

    def _refill(self) -> None:
        left = _REFILL_BYTES
        for block in self._policy.returning():
            assert isinstance(block, _Block) and block.account is not None
            if left <= 0:
                return
            if not self._allocate_if_free(block):
                break
            self._copy_in(block, block.account)
            left -= block.size
        self._has_freed = False

    def _make_room_for_array(self, size: int) -> bool:
        with self._lock:
            before = self._policy.resident_bytes
            self._reap()
            wanted = max(size - max(self._store.room(self._policy.resident_bytes, 0), 0), 1)
            account, needed = self._account(), self._store.plain_bytes(self._policy.resident_bytes) + size
            account.kept_bytes = min(max(account.kept_bytes, needed), self._store.memory // 4)
            while before - self._policy.resident_bytes < wanted and (victim := self._policy.victim()) is not None:
                self._evict(victim)
            return self._policy.resident_bytes < before

    def _copy_in(self, block: _Block, account: Account) -> None:
        block.ready = block.copied = self._store.copy_in(block.array, block.host)
        account.swapped_bytes += block.size * block.was_swapped
        self._policy.arrive(block)

    def _evict(self, block: Entry) -> None:
        assert isinstance(block, _Block)
        if block.host is None:
            self._give_host(block)
        self._store.copy_after(block.fences.values(), block.ready)
        if block.is_dirty:
            block.copied = self._store.copy_out(block.array, block.host)
            self._account().swapped_bytes += block.size
        block.array, block.fences, block.is_dirty, block.was_swapped = None, {}, False, True
        self._policy.depart(block)
        self._has_evicted = True

    def _give_host(self, block: _Block) -> None:
        self._host.take(block.size)
        try:
            block.host = self._store.on_host(*block.layout)
        except MemoryError:
            self._host.give_back(block.size)
            raise self._host.full(block.size, "the system refuses more") from None

    def _reap(self) -> None:
        while self._dead:
            block = self._dead.popleft()
            self._has_freed |= block.is_resident
            self._policy.remove(block)
            if block.array is not None:
                self._store.copy_after(block.fences.values(), block.ready)
            if block.host is not None:
                self._host.give_back(block.size)
                self._store.wait(block.copied)
            block.array = block.host = None


def _check(source: Any, priority: object) -> None:
    if source.dtype.kind not in "biufc":
        raise TypeError(f"a buffer holds numbers or booleans, not {source.dtype}")
    if priority is not None and not isinstance(priority, numbers.Real):
        raise TypeError(f"priority must be a number or None, not {priority!r}")
    if priority is not None and not math.isfinite(priority):
        raise ValueError(f"priority must be finite, not {priority!r}")
