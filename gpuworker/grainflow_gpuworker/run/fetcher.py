"""Fetches a module, a file or a broadcast value from a job's client, and blocks until it has arrived.

It has a link of its own, since an import can happen on any thread, even one that is serving the worker's link.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable

import zmq

from grainflow_gpuworker.run.interruptions import ClientStalled, interrupt
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import FILES_KEY, Asset, Hello, Message, Want, Welcome

_TICK_MS = 50
_UNDER_WAY = 4


class Fetcher:
    def __init__(self, address: str, keys: Keys | None) -> None:
        self._address, self._keys = address, keys
        self._lock = threading.RLock()
        self._dialer: Dialer | None = None
        self._asked: dict[tuple[int, str], Payload] = {}  # by the job's handle and the key
        self._answers: dict[tuple[int, str], tuple[Asset, Payload]] = {}
        self._inherited: list[Dialer | None] = []
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def another(self) -> Fetcher:
        """One with a link of its own."""
        return Fetcher(self._address, self._keys)

    def _reset_after_fork(self) -> None:
        """Drop the link in a forked child, which lacks the threads behind it and so may neither use nor close it."""
        self._inherited.append(self._dialer)
        self._lock, self._dialer, self._asked, self._answers = threading.RLock(), None, {}, {}

    def fetch(self, handle: int, key: str) -> tuple[Asset, Payload]:
        with self._lock:
            self._ask(handle, key, NO_PAYLOAD)
            return self._await(handle, key)

    def exchange(self, handle: int, requests: Iterable[Payload]) -> Generator[Payload, None, None]:
        """The answers to requests about files, in order. A few are under way at once, which keeps the links full."""
        keys: deque[str] = deque()
        with self._lock:
            try:
                for request in requests:
                    keys.append(f"{FILES_KEY}{new_id()}")
                    self._ask(handle, keys[-1], request)
                    if len(keys) >= _UNDER_WAY:
                        yield self._await(handle, keys.popleft())[1]
                while keys:
                    yield self._await(handle, keys.popleft())[1]
            finally:
                for key in keys:
                    self._forget(handle, key)

    def _ask(self, handle: int, key: str, payload: Payload) -> None:
        self._dialer = self._dialer or Dialer(self._address, self._keys, Hello("fetcher", new_id(), PYTHON), self)
        self._asked[handle, key] = payload
        self._dialer.send(Want(handle, key), payload)
        self._dialer.serve()

    def _await(self, handle: int, key: str) -> tuple[Asset, Payload]:
        try:
            while (answer := self._next_answer(handle, key))[0].is_stalled:
                interrupt(ClientStalled())
                self._ask(handle, key, self._asked[handle, key])
        finally:
            self._forget(handle, key)
        if answer[0].refusal:
            raise GrainflowError(answer[0].refusal)
        return answer

    def _next_answer(self, handle: int, key: str) -> tuple[Asset, Payload]:
        dialer, up_s = self._dialer, time.monotonic()
        assert dialer is not None
        while dialer.serve() or (handle, key) not in self._answers:
            if (handle, key) not in self._answers:
                up_s = time.monotonic() if dialer.is_up else up_s
                if time.monotonic() - up_s > 2 * dialer.silence_s:
                    raise ConnectError(f"the broker at {self._address} took no second link from this worker")
                zmq.zmq_poll([(descriptor, sockets.READABLE) for descriptor in dialer.descriptors], _TICK_MS)
        return self._answers.pop((handle, key))

    def _forget(self, handle: int, key: str) -> None:
        self._asked.pop((handle, key), None)
        self._answers.pop((handle, key), None)

    def hang_up(self) -> None:
        """Close the link unless a fetch is using it. It is not read between fetches, so it should not stay open."""
        if self._dialer is not None and self._lock.acquire(blocking=False):
            if not self._asked:
                self._dialer.close()
                self._dialer = None
            self._lock.release()

    def on_welcome(self, welcome: Welcome) -> None:
        assert self._dialer is not None
        for asked, payload in self._asked.items():
            if asked not in self._answers:
                self._dialer.send(Want(*asked), payload)

    def on_message(self, message: Message, payload: Payload) -> None:
        if isinstance(message, Asset) and (message.job, message.key) in self._asked:
            self._answers[message.job, message.key] = message, payload

    def on_lost(self) -> None:
        pass

    def on_refused(self, error: GrainflowError) -> None:
        pass
