"""Relays what workers ask of a job's client by name: broadcast values, modules and uploaded files."""

from __future__ import annotations

from collections import OrderedDict

from grainflow_broker.core.jobs import Job
from grainflow_broker.core.peers import Peer
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Asset, Want

_ENTRY_BYTES = 400
_ENDED = "its job has ended"


class Assets:
    """Keeps the latest answers, so that hosts that ask one after another cost the client's link one transfer."""

    def __init__(self) -> None:
        self._answers: OrderedDict[tuple[Job, str], tuple[Asset, Payload]] = OrderedDict()  # oldest first
        self._size = 0

    def want(self, asker: Peer, job: Job | None, want: Want) -> None:
        if job is None:
            asker.send(Asset(want.job, want.key, refusal=_ENDED))
        elif (answer := self._answers.get((job, want.key))) is not None:
            asker.send(*answer)
        else:
            if want.key not in job.wants:
                job.client.send(Want(job.id, want.key))
            job.wants.setdefault(want.key, []).append(asker)

    def answer(self, job: Job, asset: Asset, payload: Payload) -> None:
        if (askers := job.wants.pop(asset.key, None)) is None:
            return
        answer = Asset(job.handle, asset.key, asset.digest, asset.refusal), payload
        for asker in askers:
            asker.send(*answer)
        if not asset.refusal:
            self._answers[job, asset.key] = answer
            self._size += payload_bytes(payload) + _ENTRY_BYTES
            job.has_assets = True
        while self._size > limits.BROKER_CACHE_BYTES and len(self._answers) > 1:
            self._evict(next(iter(self._answers)))

    def ask_again(self, job: Job) -> None:
        """Its client is back on a new link."""
        for key in job.wants:
            job.client.send(Want(job.id, key))

    def forget(self, job: Job) -> None:
        for key in list(job.wants):
            self.answer(job, Asset(job.id, key, refusal=_ENDED), ())
        for entry in [entry for entry in self._answers if entry[0] is job] if job.has_assets else ():
            self._evict(entry)

    def _evict(self, entry: tuple[Job, str]) -> None:
        self._size -= payload_bytes(self._answers.pop(entry)[1]) + _ENTRY_BYTES
