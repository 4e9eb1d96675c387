"""Fetches the files of a worker's batches on a thread of its own, while earlier grains run.

It only saves time. Whatever goes wrong here, the grain fetches its file itself, and then meets the error.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque

from grainflow_gpuworker.files.downloads import Downloads, Need
from grainflow_gpuworker.host.cache import Cache
from grainflow_gpuworker.run import interruptions
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_gpuworker.run.jobs import ActiveBatch
from grainflow_protocol.files import transfers
from grainflow_protocol.files.transfers import Listing

_MOST_AHEAD = 128
_AT_ONCE = 32
_PATIENCE_S = 0.05  # of a grain whose file's turn has not come
_IDLE_S = 1.0


class _Unwanted(Exception):
    pass


class Wish:
    """One path that a batch will need."""

    def __init__(self, batch: ActiveBatch, path: bytes) -> None:
        self.batch, self.path = batch, path
        self.listing: Listing | None = None
        self.is_begun = self.is_used = False
        self.is_done = threading.Event()

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.listing.entries) if self.listing else 0

    @property
    def is_wanted(self) -> bool:
        """A batch that has overrun has given its waiting grains back."""
        return self.batch.is_wanted and (self.is_used or not self.batch.has_overrun) and not self.batch.is_retired


class Prefetcher:
    def __init__(self, cache: Cache, fetcher: Fetcher) -> None:
        self._cache, self._fetcher = cache, fetcher
        self._changed = threading.Condition()
        self._queue: deque[Wish] = deque()
        self._unused: list[Wish] = []  # fetched, and not yet asked for
        threading.Thread(target=self._run, name="grainflow-prefetch", daemon=True).start()

    def add(self, wishes: list[Wish]) -> None:
        with self._changed:
            self._queue += wishes
            self._changed.notify()

    def wait_for(self, wish: Wish) -> Listing | None:
        """What the client said of it, if this thread has got that far."""
        with self._changed:
            wish.is_used = True
            self._changed.notify()
            if not (wish.is_done.is_set() or wish.is_begun or self._queue):
                return None
            if not (wish.is_done.is_set() or wish.is_begun):
                self._queue.appendleft(wish)  # those before it may be held back, and may never be used
        if not wish.is_done.wait(_PATIENCE_S):
            while wish.is_begun and not wish.is_done.wait(_PATIENCE_S):
                pass
            wish.is_done.set()
        return wish.listing

    def _run(self) -> None:
        interruptions.thread.on_interrupt = lambda interruption: None  # so that a stalled client ends a step
        while True:
            with self._changed:
                step = self._changed.wait_for(self._next_step, _IDLE_S)
            if not step:
                self._fetcher.hang_up()
                continue
            try:
                done = self._fetch(step)
            except (Exception, interruptions.Interruption):
                done = len(step)
            with self._changed:
                for wish in step:
                    wish.is_begun = False
                self._unused += step[:done]
                self._queue.extendleft(reversed(step[done:]))
            for wish in step[:done]:
                wish.is_done.set()
            del step, wish  # they would keep their job's items alive

    def _next_step(self) -> list[Wish]:
        self._unused = [wish for wish in self._unused if wish.is_wanted and not wish.is_used]
        # What is fetched too early could be evicted before its use, or be for a grain that moves to another host.
        is_ahead = len(self._unused) >= _MOST_AHEAD or self._spare_bytes() < self._cache.limit_bytes // 4
        queue, step = self._queue, list[Wish]()
        while queue and len(step) < _AT_ONCE:
            if queue[0].is_begun:  # it has jumped the queue, and this is its old place
                queue.popleft()
            elif queue[0].is_done.is_set() or not queue[0].is_wanted:
                queue.popleft().is_done.set()
            elif (is_ahead and not step and not queue[0].is_used) or (step and queue[0].batch is not step[0].batch):
                break
            else:
                step.append(queue.popleft())
                step[-1].is_begun = True
        return step

    def _spare_bytes(self) -> int:
        return self._cache.limit_bytes // 2 - sum(wish.size for wish in self._unused)

    def _fetch(self, step: list[Wish]) -> int:
        """Returns how many of the first wishes are settled."""

        def check() -> None:
            if not any(wish.is_wanted for wish in ready):
                raise _Unwanted

        downloads = Downloads(self._cache, self._fetcher, step[0].batch.job.handle, check)
        if unknown := [wish for wish in step if wish.listing is None or wish.listing.is_pending]:
            for wish, listing in zip(unknown, downloads.describe([wish.path for wish in unknown]), strict=True):
                wish.listing = listing
        ready: list[Wish] = []
        needs: list[Need] = []
        for wish in step:
            assert wish.listing is not None
            if wish.listing.is_pending or (ready and sum(w.size for w in ready) + wish.size > transfers.PIECE_BYTES):
                break
            ready.append(wish)
            if wish.size <= self._spare_bytes():
                needs += [Need(wish.path, entry, None) for entry in wish.listing.entries if entry.digest]
        for wish in step[len(ready) or 1 :]:
            wish.is_begun = False  # its grain need not wait for a large file before it
        with contextlib.suppress(_Unwanted):
            downloads.fetch(needs)
        return len(ready)
