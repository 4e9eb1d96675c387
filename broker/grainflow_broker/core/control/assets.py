"""Relays what workers ask of a job's client by name: broadcast values, modules and files."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from grainflow_broker.core.state.model import Job, Peer
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import JOB_ENDED, Asset, Want

_ENTRY_BYTES = 400
_SILENT_S = 1.0
_SLOW_S = 10.0  # for a client that is heard from, and may be sending its answer


class _Request(NamedTuple):
    asked_s: float
    askers: list[Peer]
    payload: Payload  # a request about files has one, and its answer is of no use to anyone else


class AssetCache:
    """Keeps the latest answers, so that hosts that ask one after another cost the client's link one transfer."""

    def __init__(self) -> None:
        self.cached_bytes = 0
        self._answers: OrderedDict[tuple[Job, str], tuple[Asset, Payload]] = OrderedDict()  # oldest first
        self._requests: dict[Job, dict[str, _Request]] = {}  # by the key that the client has been asked for
        self._answered_s: dict[Job, float] = {}  # when its client last answered

    def want(self, asker: Peer, job: Job | None, want: Want, payload: Payload, now_s: float) -> None:
        if job is None:
            asker.send(Asset(want.job, want.key, refusal=JOB_ENDED))
        elif (answer := self._answers.get((job, want.key))) is not None:
            asker.send(*answer)
        else:
            requests = self._requests.setdefault(job, {})
            if want.key not in requests:
                requests[want.key] = _Request(now_s, [], payload)
                job.client.send(Want(job.id, want.key), payload)
            requests[want.key].askers.append(asker)

    def release_stalled(self, running: Collection[Job], now_s: float) -> None:
        """Tell the workers that wait for a stalled client to turn to the jobs of other clients."""
        for job, requests in self._requests.items():
            if not requests or (job.is_staged and not job.can_rebuild) or job.gang is not None:
                continue  # its grains cannot be interrupted
            if all(other.client is job.client for other in running):
                continue
            for key, (asked_s, askers, _) in requests.items():
                silent_s = now_s - max(asked_s, job.client.connection.heard_s)
                # Requests queue up on a slow link. A transfer that was interrupted for that would begin anew for ever.
                if silent_s > _SILENT_S or now_s - max(asked_s, self._answered_s.get(job, 0.0)) > _SLOW_S:
                    job.set_stalled(True)
                    for asker in [asker for asker in askers if features.HEALTH in asker.hello.features]:
                        asker.send(Asset(job.handle, key, is_stalled=True))
                        askers.remove(asker)

    def answer(self, job: Job, asset: Asset, payload: Payload, now_s: float) -> None:
        if (request := self._requests.get(job, {}).pop(asset.key, None)) is None:
            return
        self._answered_s[job] = now_s
        job.set_stalled(job.is_stalled and bool(self._requests[job]))
        answer = Asset(job.handle, asset.key, asset.digest, asset.refusal), payload
        for asker in request.askers:
            asker.send(*answer)
        if not (asset.refusal or request.payload):
            self._answers[job, asset.key] = answer
            self.cached_bytes += payload_bytes(payload) + _ENTRY_BYTES
        while self.cached_bytes > limits.BROKER_ASSET_BYTES and len(self._answers) > 1:
            self._evict(next(iter(self._answers)))

    def ask_again(self, job: Job) -> None:
        """The job's client is back on a new link."""
        for key, request in self._requests.get(job, {}).items():
            job.client.send(Want(job.id, key), request.payload)

    def forget(self, job: Job) -> None:
        if job not in self._requests:
            return
        for key in list(self._requests[job]):
            self.answer(job, Asset(job.id, key, refusal=JOB_ENDED), (), 0.0)
        del self._requests[job]
        self._answered_s.pop(job, None)
        for entry in [entry for entry in self._answers if entry[0] is job]:
            self._evict(entry)

    def _evict(self, entry: tuple[Job, str]) -> None:
        self.cached_bytes -= payload_bytes(self._answers.pop(entry)[1]) + _ENTRY_BYTES
