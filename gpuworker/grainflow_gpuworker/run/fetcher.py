"""Fetches a module, an upload or a broadcast value from a job's client, and blocks until it has arrived.

It has a link of its own, since an import can happen on any thread, even one that is serving the worker's link.
"""

from __future__ import annotations

import os
import threading
import time

import zmq

from grainflow_gpuworker.run.interruptions import ClientStalled, interrupt
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Asset, Hello, Message, Want, Welcome

_TICK_MS = 50


class Fetcher:
    def __init__(self, address: str, keys: Keys | None) -> None:
        self._address, self._keys = address, keys
        self._lock = threading.Lock()
        self._dialer: Dialer | None = None
        self._want: Want | None = None
        self._answer: tuple[Asset, Payload] | None = None
        self._inherited: list[Dialer | None] = []
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """Drop the link in a forked child, which lacks the threads behind it and so may neither use nor close it."""
        self._inherited.append(self._dialer)
        self._lock, self._dialer = threading.Lock(), None

    def fetch(self, handle: int, key: str) -> tuple[Asset, Payload]:
        while (answer := self._ask(handle, key))[0].is_stalled:
            interrupt(ClientStalled())
        if answer[0].refusal:
            raise GrainflowError(answer[0].refusal)
        return answer

    def _ask(self, handle: int, key: str) -> tuple[Asset, Payload]:
        with self._lock:
            dialer = self._dialer = self._dialer or Dialer(
                self._address, self._keys, Hello("fetcher", new_id(), PYTHON), self
            )
            self._want, self._answer = Want(handle, key), None
            dialer.send(self._want)
            up_s = time.monotonic()
            while dialer.serve() or self._answer is None:
                if self._answer is None:
                    up_s = time.monotonic() if dialer.is_up else up_s
                    if time.monotonic() - up_s > 2 * dialer.silence_s:
                        raise ConnectError(f"the broker at {self._address} took no second link from this worker")
                    zmq.zmq_poll([(descriptor, sockets.READABLE) for descriptor in dialer.descriptors], _TICK_MS)
            answer, self._want, self._answer = self._answer, None, None
        return answer

    def hang_up(self) -> None:
        """Close the link unless a fetch is using it. It is not read between fetches, so it should not stay open."""
        if self._dialer is not None and self._lock.acquire(blocking=False):
            self._dialer.close()
            self._dialer = None
            self._lock.release()

    def on_welcome(self, welcome: Welcome) -> None:
        if self._want is not None and self._dialer is not None:
            self._dialer.send(self._want)

    def on_message(self, message: Message, payload: Payload) -> None:
        if isinstance(message, Asset) and Want(message.job, message.key) == self._want:
            self._answer = message, payload

    def on_lost(self) -> None:
        pass

    def on_refused(self, error: GrainflowError) -> None:
        pass
