"""Relays what workers ask of a job's client by name: broadcast values, modules and uploaded files."""

from __future__ import annotations

from collections import OrderedDict

from grainflow_broker.core.state.model import Job, Peer
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import Asset, Want

_ENTRY_BYTES = 400
_ENDED = "its job has ended"


class AssetCache:
    """Keeps the latest answers, so that hosts that ask one after another cost the client's link one transfer."""

    def __init__(self) -> None:
        self.cached_bytes = 0
        self._answers: OrderedDict[tuple[Job, str], tuple[Asset, Payload]] = OrderedDict()  # oldest first
        self._askers: dict[Job, dict[str, list[Peer]]] = {}  # by the key that the client has been asked for

    def want(self, asker: Peer, job: Job | None, want: Want) -> None:
        if job is None:
            asker.send(Asset(want.job, want.key, refusal=_ENDED))
        elif (answer := self._answers.get((job, want.key))) is not None:
            asker.send(*answer)
        else:
            askers = self._askers.setdefault(job, {}).setdefault(want.key, [])
            if not askers:
                job.client.send(Want(job.id, want.key))
            askers.append(asker)

    def answer(self, job: Job, asset: Asset, payload: Payload) -> None:
        if (askers := self._askers.get(job, {}).pop(asset.key, None)) is None:
            return
        answer = Asset(job.handle, asset.key, asset.digest, asset.refusal), payload
        for asker in askers:
            asker.send(*answer)
        if not asset.refusal:
            self._answers[job, asset.key] = answer
            self.cached_bytes += payload_bytes(payload) + _ENTRY_BYTES
        while self.cached_bytes > limits.BROKER_ASSET_BYTES and len(self._answers) > 1:
            self._evict(next(iter(self._answers)))

    def ask_again(self, job: Job) -> None:
        """The job's client is back on a new link."""
        for key in self._askers.get(job, ()):
            job.client.send(Want(job.id, key))

    def forget(self, job: Job) -> None:
        if job not in self._askers:
            return
        for key in list(self._askers[job]):
            self.answer(job, Asset(job.id, key, refusal=_ENDED), ())
        del self._askers[job]
        for entry in [entry for entry in self._answers if entry[0] is job]:
            self._evict(entry)

    def _evict(self, entry: tuple[Job, str]) -> None:
        self.cached_bytes -= payload_bytes(self._answers.pop(entry)[1]) + _ENTRY_BYTES
