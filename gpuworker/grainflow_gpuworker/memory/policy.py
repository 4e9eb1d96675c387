"""Decides which buffers leave the device, and which come back early. No I/O, no clock and no arrays.

Time is counted in a job's uses of its buffers. Each buffer remembers the gap between its uses, and the one whose next
use should come last is evicted first. In a sweep that is the one just used, which is the opposite of LRU.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator

PREFETCH_USES = 4  # how many uses ahead to prefetch
_CANDIDATES = 16  # how many of the buffers that are due last are compared by size
_FRESH_USES = 4  # for this many uses, a buffer with no history may still be wanted by its grain

# Priority, whether it has no history, when it is due (or else when it was used), and a serial that breaks ties.
_Rank = tuple[float, bool, float, int, "Entry"]


class Account:
    """One job's buffers on one device."""

    def __init__(self) -> None:
        self.now = 0
        self.count = 0
        self.resident_bytes = 0
        self.swapped_bytes = 0  # not yet reported
        self.kept_bytes = 0  # room kept for the job's plain arrays, since an allocation that has to evict is slow
        self.longest_gap = 0
        self.movable: list[_Rank] = []  # resident and not held, sorted
        self.by_last_use: dict[int, Entry] = {}  # keyed by the time of each buffer's latest use

    def wait_for(self, entry: Entry) -> float:
        """How many uses should pass before the buffer's next. One that is overdue is expected later and later."""
        gap = entry.gap or max(self.longest_gap, self.count)
        return abs(entry.used_at + gap - self.now)


class Visit:
    """One run of one grain. A grain may use a buffer in each stage, and then not for a whole round."""

    def __init__(self) -> None:
        self.entries: set[Entry] = set()


class Entry:
    """What the policy knows of a buffer."""

    def __init__(self, size: int, priority: float | None = None) -> None:
        self.size = size
        self.priority = priority or 0.0
        self.account: Account | None = None
        self.is_resident = False
        self.holds = 0
        self.rank: _Rank | None = None
        self.used_at = 0
        self.gap = 0.0  # the expected uses until this buffer's next, or 0 if unknown
        self.gap_within = self.gap_between = 0.0  # the usual gap within a visit, and between two visits
        self.visit: Visit | None = None
        self.uses = self.usual_uses = 0  # how often it was used in its latest visit, and in the one before


class Policy:
    def __init__(self) -> None:
        self.resident_bytes = 0
        self._accounts: dict[Account, None] = {}  # the accounts that have at least one buffer
        self._swapped_out: dict[Entry, None] = {}
        self._serials = itertools.count()

    def assign(self, entry: Entry, account: Account) -> None:
        """Move a buffer to `account`. A buffer belongs to the job that last used it."""
        if entry.account is not account:
            was_resident = entry.is_resident
            self.remove(entry)
            entry.account, entry.used_at, entry.uses = account, account.now, 0
            account.count += 1
            self._accounts[account] = self._swapped_out[entry] = None
            if was_resident:
                self.arrive(entry)

    def remove(self, entry: Entry) -> None:
        if (account := entry.account) is None:
            return
        if entry.is_resident:
            self.depart(entry)
        del self._swapped_out[entry]
        if account.by_last_use.get(entry.used_at) is entry:
            del account.by_last_use[entry.used_at]
        if entry.visit is not None:
            entry.visit.entries.discard(entry)
        entry.account = entry.visit = None
        account.count -= 1
        if not account.count:
            del self._accounts[account]

    def arrive(self, entry: Entry) -> None:
        del self._swapped_out[entry]
        self._set_resident(entry, True)

    def depart(self, entry: Entry) -> None:
        self._swapped_out[entry] = None
        self._set_resident(entry, False)

    def hold(self, entry: Entry) -> None:
        entry.holds += 1
        self._rerank(entry)

    def release(self, entry: Entry) -> None:
        entry.holds -= 1
        self._rerank(entry)

    def use(self, entry: Entry, visit: Visit | None = None) -> list[Entry]:
        """Record a use. Returns the swapped-out buffers that followed it last time, which are worth prefetching."""
        account = entry.account
        assert account is not None
        account.now += 1
        before, gap = entry.used_at, account.now - entry.used_at
        has_history = account.by_last_use.get(before) is entry
        if visit is not None and visit is entry.visit:
            entry.gap_within = _blend(entry.gap_within, gap)
            entry.uses += 1
        else:
            if has_history:
                entry.gap_between = _blend(entry.gap_between, gap)
            if entry.visit is not None:
                entry.visit.entries.discard(entry)
            entry.visit, entry.usual_uses, entry.uses = visit, entry.uses, 1
            if visit is not None:
                visit.entries.add(entry)
        if has_history:
            del account.by_last_use[before]
            account.longest_gap = max(account.longest_gap, gap)
        account.by_last_use[account.now], entry.used_at = entry, account.now
        entry.gap = entry.gap_between if entry.uses == entry.usual_uses else entry.gap_within
        self._rerank(entry)
        if not has_history:
            return []
        followers = (account.by_last_use.get(before + step) for step in range(1, PREFETCH_USES + 1))
        return [other for other in followers if other and not other.is_resident and _is_near(account, other)]

    def leave(self, visit: Visit) -> None:
        """End a visit, since its grain has finished. Its buffers are not expected until the next visit."""
        for entry in visit.entries:
            entry.visit = None
            if entry.gap != entry.gap_between:
                entry.gap = entry.gap_between
                self._rerank(entry)
        visit.entries.clear()

    def victim(self) -> Entry | None:
        """Choose a buffer to evict: the least valuable movable one, of the job that holds the most memory."""
        accounts = (account for account in self._accounts if account.movable)
        if (account := max(accounts, key=lambda account: account.resident_bytes, default=None)) is None:
            return None
        waits = {entry: account.wait_for(entry) for entry in _candidates(account)}
        settled = {entry: wait for entry, wait in waits.items() if not _is_fresh(account, entry)}
        if max(settled.values(), default=0.0) > 4 * _FRESH_USES:
            waits = settled
        # Evict the buffer with the fewest uses per byte, but only among those with long waits. Every use of an evicted
        # buffer costs all its bytes, so size alone must not evict a busy buffer before an idle one.
        least = max(waits.values()) / 2
        return max((entry for entry in waits if waits[entry] >= least), key=lambda entry: waits[entry] * entry.size)

    def is_worth_trading(self, victim: Entry, wanted: Entry) -> bool:
        """Whether to evict `victim` in order to prefetch `wanted`, which no grain has asked for yet."""
        assert victim.account is not None and wanted.account is not None
        if victim.account is not wanted.account:
            return True
        is_later = victim.account.wait_for(victim) > 4 * max(PREFETCH_USES, victim.account.wait_for(wanted))
        return is_later and victim.priority <= wanted.priority

    def returning(self) -> list[Entry]:
        """The swapped-out buffers, in the order in which to bring them back: the reverse of eviction's."""

        def order(entry: Entry) -> tuple[float, ...]:
            assert entry.account is not None
            return entry.account.resident_bytes, -entry.priority, entry.account.wait_for(entry)

        return sorted(self._swapped_out, key=order)

    def _set_resident(self, entry: Entry, is_resident: bool) -> None:
        assert entry.account is not None
        change = entry.size if is_resident else -entry.size
        entry.is_resident = is_resident
        entry.account.resident_bytes += change
        self.resident_bytes += change
        self._rerank(entry)

    def _rerank(self, entry: Entry) -> None:
        if entry.account is None:
            return
        movable = entry.account.movable
        if entry.rank is not None:
            del movable[bisect.bisect_left(movable, entry.rank[:4])]
            entry.rank = None
        if entry.is_resident and not entry.holds and entry.size:
            entry.rank = entry.priority, not entry.gap, entry.used_at + entry.gap, next(self._serials), entry
            bisect.insort(movable, entry.rank)


def _candidates(account: Account) -> Iterator[Entry]:
    """Yield the lowest priority's buffers that are due last or most overdue, both with a history and without."""
    movable = account.movable
    priority = movable[0][0]
    middle = bisect.bisect_left(movable, (priority, True))
    for start, stop in (0, middle), (middle, bisect.bisect_left(movable, (priority, True, math.inf))):
        if start < stop:
            yield from (rank[4] for rank in reversed(movable[max(start + 1, stop - _CANDIDATES) : stop]))
            yield movable[start][4]


def _is_fresh(account: Account, entry: Entry) -> bool:
    return not entry.gap and entry.visit is not None and account.now - entry.used_at < _FRESH_USES


def _is_near(account: Account, entry: Entry) -> bool:
    return account.wait_for(entry) <= max(PREFETCH_USES, (account.now - entry.used_at) / 8)


def _blend(usual: float, gap: int) -> float:
    return (usual + gap) / 2 if gap < 4 * usual else gap
