"""Fetches a module, a file or a broadcast value from a job's client, and blocks until it has arrived.

It has a link of its own, since an import can happen on any thread, even one that is serving the worker's link.
Large pieces of files go straight to and from the client. If that link breaks, the requests are repeated by the relay.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable

import zmq

from grainflow_gpuworker.run.interruptions import ClientStalled, interrupt
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.transfer.links import DirectLinks
from grainflow_protocol.wire import limits, sockets
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, payload_bytes
from grainflow_protocol.wire.messages import FILES_KEY, Asset, Hello, Introduce, JobSpec, Message, Want, Welcome

_TICK_MS = 50
_UNDER_WAY = 4
_DIRECT_ANSWER_S = 10.0  # then the broker is asked, which can tell this worker that the client has stalled


class Fetcher:
    def __init__(
        self,
        address: str,
        keys: Keys | None,
        new_links: Callable[[Dialer], DirectLinks],
        spec_of: Callable[[int], JobSpec | None],
    ) -> None:
        self._address, self._keys, self._new_links, self._spec_of = address, keys, new_links, spec_of
        self._lock = threading.RLock()
        self._dialer: Dialer | None = None
        self._asked: dict[tuple[int, str], Payload] = {}  # by the job's handle and the key
        self._answers: dict[tuple[int, str], tuple[Asset, Payload]] = {}
        self._links: DirectLinks  # of that dialer
        self._direct: dict[str, tuple[int, int]] = {}  # by the key of a request on a direct link: its handle and client
        self._unreached = 0  # the latest client that could not be linked to
        self._inherited: list[Dialer | None] = []
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def another(self) -> Fetcher:
        """One with a link of its own."""
        return Fetcher(self._address, self._keys, self._new_links, self._spec_of)

    def _reset_after_fork(self) -> None:
        """Drop the link in a forked child, which lacks the threads behind it and so may neither use nor close it."""
        self._inherited.append(self._dialer)
        self._lock, self._dialer, self._asked, self._answers, self._direct = threading.RLock(), None, {}, {}, {}

    def fetch(self, handle: int, key: str) -> tuple[Asset, Payload]:
        with self._lock:
            self._ask(handle, key, NO_PAYLOAD)
            return self._await(handle, key)

    def exchange(self, handle: int, requests: Iterable[Payload], size: int = 0) -> Generator[Payload, None, None]:
        """The answers to requests about files, in order. A few are under way at once, which keeps the links full.

        `size` is how many bytes the answers are expected to hold.
        """
        keys: deque[str] = deque()
        with self._lock:
            try:
                for request in requests:
                    if max(size, payload_bytes(request)) > limits.DIRECT_BYTES:
                        self._link(handle)
                    while keys and keys[-1] not in self._direct and self._linked_spec(handle):
                        yield self._await(handle, keys.popleft())[1]  # or a direct request could pass these
                    keys.append(f"{FILES_KEY}{new_id()}")
                    self._ask(handle, keys[-1], request)
                    if len(keys) >= _UNDER_WAY:
                        yield self._await(handle, keys.popleft())[1]
                while keys:
                    yield self._await(handle, keys.popleft())[1]
            finally:
                for key in keys:
                    self._forget(handle, key)

    def _link(self, handle: int) -> None:
        """Link to the job's client. This waits a moment for that, unless the last wait for it was in vain."""
        if (spec := self._spec_of(handle)) is None or not spec.id:
            return
        dialer, client = self._dialled(), spec.environment.client
        until_s = time.monotonic() + (limits.DIRECT_PATIENCE_S if client != self._unreached else 0.0)
        dialer.serve()
        while not self._links.is_up(client):
            if (dialer.is_up and not self._links.connect(client)) or time.monotonic() >= until_s:
                self._unreached = client
                return
            if not dialer.serve():
                self._sleep(dialer)

    def _sleep(self, dialer: Dialer) -> None:
        began_s = time.monotonic()
        zmq.zmq_poll([(descriptor, sockets.READABLE) for descriptor in dialer.descriptors], _TICK_MS)
        elapsed_s = min(time.monotonic() - began_s, 2 * _TICK_MS / 1000)
        self._links.tick(elapsed_s, {client for _, client in self._direct.values()})

    def _linked_spec(self, handle: int) -> JobSpec | None:
        """The job's spec, if a direct link to its client is up."""
        spec = self._spec_of(handle)
        return spec if spec is not None and self._links.is_up(spec.environment.client) else None

    def _dialled(self) -> Dialer:
        if self._dialer is None:
            self._dialer = Dialer(self._address, self._keys, Hello("fetcher", new_id(), PYTHON), self)
            self._links = self._new_links(self._dialer)
            self._links.listener = self
        return self._dialer

    def _ask(self, handle: int, key: str, payload: Payload) -> None:
        dialer = self._dialled()
        self._asked[handle, key] = payload
        if payload and (spec := self._linked_spec(handle)) is not None:
            self._direct[key] = handle, spec.environment.client
            self._links.send(spec.environment.client, Want(spec.id, key), payload)
        else:
            dialer.send(Want(handle, key), payload)
        dialer.serve()

    def _await(self, handle: int, key: str) -> tuple[Asset, Payload]:
        try:
            while (answer := self._next_answer(handle, key))[0].is_stalled:
                interrupt(ClientStalled())
                self._ask_broker(handle, key)
        finally:
            self._forget(handle, key)
        if answer[0].refusal:
            raise GrainflowError(answer[0].refusal)
        return answer

    def _ask_broker(self, handle: int, key: str) -> None:
        assert self._dialer is not None
        self._direct.pop(key, None)
        self._dialer.send(Want(handle, key), self._asked[handle, key])

    def _next_answer(self, handle: int, key: str) -> tuple[Asset, Payload]:
        dialer, up_s = self._dialer, time.monotonic()
        assert dialer is not None
        began_s = up_s
        while dialer.serve() or (handle, key) not in self._answers:
            if (handle, key) not in self._answers:
                up_s = time.monotonic() if dialer.is_up else up_s
                if time.monotonic() - up_s > 2 * dialer.silence_s:
                    raise ConnectError(f"the broker at {self._address} took no second link from this worker")
                self._sleep(dialer)
                if time.monotonic() - began_s > _DIRECT_ANSWER_S and key in self._direct:
                    self._links.give_up(self._direct[key][1])
        return self._answers.pop((handle, key))

    def _forget(self, handle: int, key: str) -> None:
        self._asked.pop((handle, key), None)
        self._answers.pop((handle, key), None)
        self._direct.pop(key, None)

    def hang_up(self) -> None:
        """Close the link unless a fetch is using it. It is not read between fetches, so it should not stay open."""
        if self._dialer is not None and self._lock.acquire(blocking=False):
            if not self._asked:
                self._links.close()
                self._dialer.close()
                self._dialer = None
            self._lock.release()

    def on_welcome(self, welcome: Welcome) -> None:
        for asked in self._asked:
            if asked not in self._answers:
                self._ask_broker(*asked)

    def on_message(self, message: Message, payload: Payload) -> None:
        if isinstance(message, Asset) and (message.job, message.key) in self._asked:
            self._answers[message.job, message.key] = message, payload
        elif isinstance(message, Introduce):
            self._links.introduced(message)

    def on_lost(self) -> None:
        self._links.drop()

    def on_linked(self, peer: int) -> None:
        pass

    def on_unlinked(self, peer: int) -> None:
        for key, (handle, client) in list(self._direct.items()):
            if client == peer and (handle, key) not in self._answers:
                self._ask_broker(handle, key)

    def on_direct(self, peer: int, message: Message, payload: Payload) -> None:
        if isinstance(message, Asset) and message.key in self._direct:
            self._answers[self._direct[message.key][0], message.key] = message, payload

    def on_refused(self, error: GrainflowError) -> None:
        pass
