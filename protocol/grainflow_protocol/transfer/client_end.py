"""A client's end of the transfers that pass the broker by. No I/O and no clock.

It stands between the client's ledgers and their link to the broker. It keeps each large block until a worker fetches
it, and each result that a worker has pushed until the broker delivers its reference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from grainflow_protocol.errors import ProtocolError
from grainflow_protocol.transfer.interfaces import Links, Send
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload, Reference, payload_bytes


class OpenJob(Protocol):
    def lacks(self, start: int, stop: int) -> bool:
        """Whether the round under way still waits for any of these grains."""

    def is_current(self, serial: int) -> bool: ...


class _Kept(NamedTuple):
    key: int
    job: int
    start: int
    stop: int
    payload: Payload


class ClientEnd:
    def __init__(
        self,
        links: Links,
        to_broker: Send,
        to_client: Send,
        job_of: Callable[[int], OpenJob | None],
        new_key: Callable[[], int],
    ) -> None:
        self._links = links
        self._to_broker, self._to_client = to_broker, to_client
        self._job_of, self._new_key = job_of, new_key
        self._pulls: dict[tuple[int, int], int] = {}  # that may be answered by reference: the job and start, to stop
        self._blocks: dict[tuple[int, int], _Kept] = {}  # by the job and start
        self._results: dict[int, _Kept] = {}  # by key
        self._askers: dict[tuple[int, str], int] = {}  # the fetcher that sent each `Want` directly

    @property
    def is_empty(self) -> bool:
        return not (self._pulls or self._blocks or self._results or self._askers)

    def send(self, message: m.Message, payload: Payload = NO_PAYLOAD) -> None:
        """Send a message to the broker."""
        if self._pulls:
            if type(message) is m.Blob and payload_bytes(payload) > limits.DIRECT_BYTES:
                payload = self._offer(message, payload)
            elif type(message) is m.Pulled and message.kind is m.BlobKind.ITEMS:
                self._pulls.pop((message.job, message.start), None)
        if self._askers and type(message) is m.Asset and (asker := self._askers.pop((message.job, message.key), 0)):
            self._links.send(asker, message, payload)
        else:
            self._to_broker(message, payload)

    def _offer(self, blob: m.Blob, payload: Payload) -> Payload:
        pulls = [(start, stop) for (job, start), stop in self._pulls.items() if job == blob.job]
        if blob.kind is not m.BlobKind.ITEMS or not any(a < blob.stop and blob.start < b for a, b in pulls):
            return payload
        self._blocks[blob.job, blob.start] = kept = _Kept(self._new_key(), blob.job, blob.start, blob.stop, payload)
        return [Reference(payload_bytes(payload), kept.key)]

    def note_pull(self, pull: m.Pull) -> None:
        if pull.by_reference:
            self._pulls[pull.job, pull.start] = pull.stop
        elif pull.kind is m.BlobKind.ITEMS:  # an earlier pull, which may never be answered, must not overrule this one
            self._pulls = {(job, start): stop for (job, start), stop in self._pulls.items() if job != pull.job}

    def resolve(self, results: m.Results, reference: Reference) -> Payload:
        """The payload that a reference stands for."""
        if (job := self._job_of(results.job)) is None or not job.is_current(results.serial):
            return [reference]  # only its size matters. The broker may deliver it again, under the current serial.
        if (kept := self._results.pop(reference.key, None)) is None:
            raise ProtocolError("the broker delivered a result that no worker has sent")
        return kept.payload

    def sweep(self) -> None:
        """Free what will never be asked for, as when a worker has died or a copy of a grain has won."""
        self._blocks = {place: kept for place, kept in self._blocks.items() if self._is_needed(kept)}
        self._results = {key: kept for key, kept in self._results.items() if self._is_needed(kept)}
        self._pulls = {place: stop for place, stop in self._pulls.items() if self._job_of(place[0])}
        for job, key in [asked for asked in self._askers if not self._job_of(asked[0])]:
            self.send(m.Asset(job, key, refusal=m.JOB_ENDED))

    def _is_needed(self, kept: _Kept) -> bool:
        return (job := self._job_of(kept.job)) is not None and job.lacks(kept.start, kept.stop)

    def _take_block(self, fetch: m.Fetch) -> Payload:
        """It is empty if the block has been freed, or offered again under another key."""
        place = fetch.id, fetch.start
        if place in self._blocks and self._blocks[place].key == fetch.key:
            return self._blocks.pop(place).payload
        return NO_PAYLOAD

    def on_linked(self, peer: int) -> None:
        pass

    def on_unlinked(self, peer: int) -> None:
        self._askers = {asked: asker for asked, asker in self._askers.items() if asker != peer}

    def on_direct(self, peer: int, message: m.Message, payload: Payload) -> None:
        match message:
            case m.Push():
                self._results[message.key] = _Kept(message.key, message.id, message.start, message.stop, payload)
                self._links.send(peer, m.Stored(message.key))
            case m.Fetch():
                self._links.send(peer, m.Fetched(message.channel, message.key), self._take_block(message))
            case m.Want():
                self._askers[message.job, message.key] = peer
                self._to_client(message, payload)
            case m.Close():
                self._links.send(peer, message)
            case _:
                raise ProtocolError(f"{type(message).__name__} is out of turn")
