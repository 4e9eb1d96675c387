"""A worker's end of the transfers that pass the broker by. No I/O and no clock.

It stands between the worker and its link to the broker. A message waits here while its payload travels, and so do the
later messages of its job. So the worker sees a large block as if it had come with its `Blob`, and the broker hears of a
result only once the client has it. If the direct link fails, results go on by the relay, and blocks arrive empty.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.transfer.interfaces import Links, Send
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, Reference, payload_bytes


class _Held:
    def __init__(self, message: m.JobMessage, payload: Payload) -> None:
        self.message = message
        self.payload = payload
        self.client = 0
        self.request: m.Push | m.Fetch | None = None  # until its transfer has ended


class WorkerEnd:
    def __init__(
        self,
        links: Links,
        to_broker: Send,
        to_worker: Callable[[m.JobMessage, Payload], None],
        spec_of: Callable[[int], m.JobSpec | None],
        new_key: Callable[[], int],
    ) -> None:
        self.transfers: dict[int, _Held] = {}  # by key
        self._links = links
        self._to_broker, self._to_worker = to_broker, to_worker
        self._spec_of, self._new_key = spec_of, new_key
        self._incoming: dict[int, deque[_Held]] = {}  # by the job's handle
        self._outgoing: dict[int, deque[_Held]] = {}
        self._patience_s: dict[int, float] = {}  # how much longer transfers wait for a link that is being made
        self._relayed: set[int] = set()  # the clients whose blocks the broker has been told to carry

    def send(self, message: m.Message, payload: Payload = NO_PAYLOAD) -> None:
        """Send a message to the broker."""
        if self._outgoing or (payload and payload_bytes(payload) > limits.DIRECT_BYTES):
            self._send_or_hold(message, payload)
        else:
            self._to_broker(message, payload)

    def _send_or_hold(self, message: m.Message, payload: Payload) -> None:
        if not isinstance(message, m.JobMessage):
            self._to_broker(message, payload)
            return
        self._outgoing.setdefault(message.job, deque()).append(held := _Held(message, payload))
        spans = message.delivered if type(message) is m.Report else message.spans if type(message) is m.Folded else ()
        if spans and payload_bytes(payload) > limits.DIRECT_BYTES and (spec := self._spec_of(message.job)) and spec.id:
            self._begin(held, spec.environment.client, m.Push(message.job, self._new_key(), spec.id, *spans[0]))
        _release(self._outgoing, message.job, self._to_broker)

    def receive(self, message: m.JobMessage, payload: Payload) -> None:
        """Take a message from the broker."""
        if self.transfers and type(message) is m.Close:
            self._abandon(message.job)
        is_block = type(message) is m.Blob and message.kind is m.BlobKind.ITEMS
        if not (self._incoming or (is_block and payload_bytes(payload) > limits.DIRECT_BYTES)):
            self._to_worker(message, payload)
            return
        self._incoming.setdefault(message.job, deque()).append(held := _Held(message, payload))
        if type(message) is m.Blob and is_block and payload and (spec := self._spec_of(message.job)) and spec.id:
            if type(part := payload[0]) is Reference:
                self._begin(held, spec.environment.client, m.Fetch(message.job, part.key, spec.id, message.start))
            elif payload_bytes(payload) > limits.DIRECT_BYTES:
                self._links.connect(spec.environment.client)  # so that later blocks need no relay
        _release(self._incoming, message.job, self._to_worker)

    def _abandon(self, handle: int) -> None:
        clients = set()
        for held in (*self._incoming.pop(handle, ()), *self._outgoing.pop(handle, ())):
            if held.request is not None:
                clients.add(self.transfers.pop(held.request.key).client)
        for client in filter(self._links.is_up, clients):
            self._links.send(client, m.Close(handle))  # which drops the chunks that either end has queued

    def forget(self, client: int | None) -> None:
        """A client has left. With `None`, the link to the broker has broken, and every job with it."""
        if client is None:
            for each in (self.transfers, self._incoming, self._outgoing, self._patience_s, self._relayed):
                each.clear()
        else:
            self._patience_s.pop(client, None)
            self._fail_transfers(client)
            self._relayed.discard(client)

    def _begin(self, held: _Held, client: int, request: m.Push | m.Fetch) -> None:
        held.client, held.request, self.transfers[request.key] = client, request, held
        if self._links.is_up(client):
            self._request(held)
        elif self._links.connect(client) and client not in self._relayed:
            self._patience_s.setdefault(client, limits.DIRECT_PATIENCE_S)
        else:
            # Only this transfer ends. Ending a fetch here would hand the worker a message while it is sending one.
            self._note_relayed(client)
            self._end(request.key, None)

    def _request(self, held: _Held) -> None:
        assert held.request is not None
        self._links.send(held.client, held.request, held.payload if type(held.request) is m.Push else NO_PAYLOAD)

    def _end(self, key: int, answer: Payload | None) -> None:
        """`answer` is `None` if the transfer has failed."""
        held = self.transfers.pop(key)
        request, held.request, message = held.request, None, held.message
        if type(request) is m.Push:
            held.payload = held.payload if answer is None else [Reference(payload_bytes(held.payload), key)]
            _release(self._outgoing, message.job, self._to_broker)
            return
        assert isinstance(message, m.Blob)
        held.payload = answer or NO_PAYLOAD
        if not answer:
            self._to_broker(m.Unfetched(message.job, message.start, message.stop), NO_PAYLOAD)
        _release(self._incoming, message.job, self._to_worker)

    def _use_relay(self, client: int) -> None:
        self._patience_s.pop(client, None)
        self._note_relayed(client)
        self._fail_transfers(client)

    def _note_relayed(self, client: int) -> None:
        if client not in self._relayed:
            self._relayed.add(client)
            self._to_broker(m.Reach(client, False), NO_PAYLOAD)

    def _fail_transfers(self, client: int) -> None:
        for key, held in list(self.transfers.items()):
            if held.client == client and key in self.transfers:
                self._end(key, None)

    def tick(self, elapsed_s: float) -> None:
        """Call it often while there are `transfers`."""
        for client in list(self._patience_s):
            self._patience_s[client] -= elapsed_s
            if self._patience_s[client] <= 0:
                self._use_relay(client)

    def on_linked(self, peer: int) -> None:
        self._patience_s.pop(peer, None)
        self._relayed.discard(peer)
        self._to_broker(m.Reach(peer, True), NO_PAYLOAD)
        for held in self.transfers.values():
            if held.client == peer:
                self._request(held)

    def on_unlinked(self, peer: int) -> None:
        self._patience_s.pop(peer, None)
        if any(held.client == peer for held in self.transfers.values()):
            self._use_relay(peer)

    def on_direct(self, peer: int, message: m.Message, payload: Payload) -> None:
        if type(message) is m.Stored or type(message) is m.Fetched:
            if (held := self.transfers.get(message.key)) is None:
                return  # its job has ended
            if held.client != peer or (type(message) is m.Stored) != (type(held.request) is m.Push):
                raise ProtocolError("an answer does not fit its request")
            self._end(message.key, payload)
        elif type(message) is not m.Close:
            raise ProtocolError(f"{type(message).__name__} is out of turn")


def _release(queues: dict[int, deque[_Held]], handle: int, send: Callable[[m.JobMessage, Payload], None]) -> None:
    """Pass on a job's messages, up to the first whose transfer is under way. `send` may change the queues."""
    while (queue := queues.get(handle)) and queue[0].request is None:
        held = queue.popleft()
        if not queue:
            del queues[handle]
        send(held.message, held.payload)
