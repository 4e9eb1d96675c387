"""Lets the threads that wait for a link serve it themselves.

Handing every message to an I/O thread would cost two wake-ups, and beside a busy grain 5 ms for the GIL. So whichever
thread holds the lock uses the socket. Of the waiting threads, one (the leader) sleeps on the socket, and the others
(the followers) wait for it. A background thread serves the link only when no other thread has for a while.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence

import zmq

from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.dialer import Dialer

BACKGROUND_TICK_S = 0.02
_IDLE_TICK_S = 0.25
_FAST_TICKS_S = 1.0
_FAST_TICKS_BESIDE_LEADER_S = 0.05


class _Sleeper:
    """Sleeps on the link's descriptors, and can be woken by another thread."""

    def __init__(self) -> None:
        self._inside, self._outside = socket.socketpair()
        self._inside.setblocking(False)
        self.is_asleep = False
        self._woken = False
        self._watch(())

    def _watch(self, descriptors: Sequence[int]) -> None:
        self._descriptors = descriptors
        inside = self._inside.fileno()
        self._wait = sockets.watcher(descriptors if inside < 0 else [inside, *descriptors])

    def sleep(self, lock: threading.Lock, descriptors: Sequence[int], timeout_s: float) -> list[tuple[int, int]]:
        """Sleep with `lock` released. Returns the descriptors that are readable, each with its events."""
        if descriptors is not self._descriptors:
            self._watch(descriptors)
        self.is_asleep = True
        lock.release()
        try:
            return self._wait(int(timeout_s * 1000) + 1)
        except zmq.ZMQError:  # another thread has closed a descriptor
            return []
        finally:
            lock.acquire()
            self.is_asleep = False
            if self._woken:
                self._woken = False
                with contextlib.suppress(BlockingIOError):
                    self._inside.recv(64)

    def wake(self) -> None:
        if self.is_asleep and not self._woken:
            self._woken = True
            self._outside.send(b"!")

    def close(self) -> None:
        self._inside.close()
        self._outside.close()
        self._watch(())  # a thread that sleeps after this must not poll closed descriptors


class Pump:
    """Hold `lock` for every call, and for every use of the dialer or of what its listener touches."""

    def __init__(self, dialer: Dialer, on_tick: Callable[[], bool], on_fault: Callable[[BaseException], None]) -> None:
        """`on_tick` runs at each tick of the background thread, and returns whether work is under way.

        `on_fault` gets any exception from `on_tick` or from serving the link. A message may have been lost with it.
        """
        self.lock = threading.Lock()
        self.background_tick_s = BACKGROUND_TICK_S
        self.on_change: list[Callable[[], object]] = []
        self._dialer = dialer
        self._on_tick = on_tick
        self._on_fault = on_fault
        self._followers: dict[threading.Condition, Callable[[], bool]] = {}  # each with what it waits for
        self._leader = _Sleeper()
        self._background = _Sleeper()
        self._is_idling = False
        self._has_work = False
        self._was_served = False
        self._closed = False
        self._thread = threading.Thread(target=self._run_background, name="grainflow-background", daemon=True)

    def start(self) -> int | None:
        """Start the background thread, and return its id."""
        self._thread.start()
        return self._thread.ident

    def serve(self, *, will_return: bool = True, skip_monitor: bool = False) -> bool:
        """Serve the link once. `will_return` promises another call soon, so the background thread need not serve."""
        self._was_served |= will_return
        try:
            happened = self._dialer.serve(skip_monitor=skip_monitor)
        except BaseException as error:
            self._on_fault(error)
            happened = True
        if happened:
            self.announce()
            if not self._dialer.is_up:
                self._background.wake()  # it may be sleeping on descriptors that have been closed
        return happened

    def has_input(self) -> bool:
        """Whether the link needs a `serve`. Only this method needs no lock. It promises another call soon."""
        self._was_served = True
        return bool(sockets.watcher(self._dialer.descriptors)(0))

    def announce(self) -> None:
        """Wake every waiting thread that may now have something to do."""
        self._leader.wake()
        if self._followers:
            self._wake_followers()
        for callback in self.on_change:
            callback()

    def _wake_followers(self) -> None:
        for follower, is_ready in self._followers.items():
            if is_ready():
                follower.notify()

    def _follow(self, is_ready: Callable[[], bool], timeout_s: float | None) -> None:
        follower = threading.Condition(self.lock)
        self._followers[follower] = is_ready
        try:
            follower.wait(timeout_s)
        finally:
            del self._followers[follower]

    @property
    def is_watched(self) -> bool:
        """Whether a waiting thread will serve the link as soon as a message arrives."""
        return self._leader.is_asleep

    def wait_until(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        """Wait until `is_ready()` or the timeout. Other threads call `is_ready` too, to wake only those it suits."""
        until_s = time.monotonic() + timeout_s
        try:
            while not is_ready() and (left_s := until_s - time.monotonic()) > 0:
                if self._leader.is_asleep:
                    self._follow(is_ready, left_s)
                else:
                    self.wait(left_s)
        finally:
            if self._followers and not self._leader.is_asleep:
                next(iter(self._followers)).notify()  # a follower must become the leader

    def wait(self, timeout_s: float = _IDLE_TICK_S) -> None:
        """Return when something may have changed. One thread watches the link, and the rest wait for it."""
        dialer = self._dialer
        # Serving always ends by rearming the descriptor, so with nothing to send it is safe to sleep at once.
        if not (dialer.is_up and dialer.is_flushed) and self.serve():
            return
        timeout_s = min(timeout_s, _IDLE_TICK_S if dialer.is_up else BACKGROUND_TICK_S)
        if self._leader.is_asleep:
            self._follow(_always, timeout_s)
            return
        try:
            ready = self._leader.sleep(self.lock, dialer.descriptors, timeout_s)
        finally:
            if self._followers:
                self._wake_followers()
        self.serve(skip_monitor=len(ready) == 1 and ready[0][0] in dialer.descriptors[:1])

    def interrupt(self) -> None:
        """End a `wait` early. For signal handlers, which cannot take the lock."""
        self._leader.wake()

    def wake_background(self) -> None:
        """Make the background thread tick quickly, since work has begun that may leave the link unserved."""
        self._has_work = True
        if self._is_idling:
            self._background.wake()

    def hand_over(self) -> None:
        """Have the background thread serve the link from now on, since the caller will be away for long."""
        self._was_served = False
        self._background.wake()

    def close(self, linger_s: float = 0.0) -> None:
        """Close the link and stop the background thread. Call it without the lock."""
        with self.lock:
            self._closed = True
            self._background.wake()
            self._dialer.close(linger_s)
            self.announce()
        if self._thread.is_alive():
            self._thread.join()
        self._background.close()
        with self.lock:
            while self._leader.is_asleep:
                self._follow(_always, None)
            self._leader.close()

    def _run_background(self) -> None:
        active_s = time.monotonic()
        with self.lock:
            while not self._closed:
                is_unserved = not (self._was_served or self._leader.is_asleep)
                self._was_served = False
                if is_unserved:
                    self.serve(will_return=False)
                try:
                    self._has_work |= self._on_tick()
                except BaseException as error:
                    self._on_fault(error)
                if not self._dialer.is_flushed:
                    self.serve(will_return=False)
                if self._has_work:
                    self._has_work, active_s = False, time.monotonic()
                # The thread keeps ticking quickly for a while after work, so that the next call need not wake it.
                fast_s = _FAST_TICKS_BESIDE_LEADER_S if self._leader.is_asleep else _FAST_TICKS_S
                self._is_idling = self._dialer.is_up and time.monotonic() - active_s > fast_s
                tick_s = _IDLE_TICK_S if self._is_idling else self.background_tick_s
                self._background.sleep(self.lock, self._dialer.descriptors if is_unserved else (), tick_s)


def _always() -> bool:
    return True
