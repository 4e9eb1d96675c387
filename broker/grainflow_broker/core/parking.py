"""Keeps the staged jobs of a client that has gone silent, so that it finds their state when it is back."""

from __future__ import annotations

from grainflow_broker.core.jobs import Job
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload, payload_bytes
from grainflow_protocol.wire.messages import DropGrains, Results, RoundSpec
from grainflow_protocol.wire.spans import Span, Spans

_ENTRY_BYTES = 256


class Steps:
    """Which grains have been through the latest round, and those of its results that fit the window."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.taken = Spans()
        self._results: list[tuple[Results, Payload]] = []
        self._size = 0

    def keep(self, results: Results, payload: Payload) -> None:
        self._size += payload_bytes(payload) + _ENTRY_BYTES
        if self._size <= limits.RESULT_WINDOW_BYTES:
            self._results.append((results, payload))

    def catch_up(self, job: Job, round: RoundSpec, missing: list[Span]) -> list[Span]:
        """The round is submitted again. Send what the client missed, and return the grains that must still run."""
        rest = Spans(missing)
        for results, payload in self._results:
            if all(rest.covers(*span) for span in results.spans):
                for span in results.spans:
                    rest.remove(*span)
                grains = sum(stop - start for start, stop in results.spans)
                job.unread_bytes += job.spec.credit_cost(payload_bytes(payload), grains)
                job.client.send(
                    Results(job.id, round.serial, results.worker, results.spans, results.on_device), payload
                )
        # These have stepped, but their results are gone. They are rebuilt, so that no step is applied twice.
        for span in [piece for lacking in rest for piece in self.taken.within(*lacking)]:
            for start, stop, home in job.homes.pieces(*span):
                if home is not None:
                    home.worker.send(DropGrains(job.handle, start, stop))
            job.homes.assign(*span, None)
            self.taken.remove(*span)
            job.plan = None
        return list(rest)


class Parking:
    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._jobs: dict[tuple[int, int], tuple[Job, float]] = {}  # by the ids of client and job, oldest first

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def park(self, job: Job, now_s: float) -> None:
        job.is_parked = True
        self._jobs[job.client.hello.id, job.id] = job, now_s + self._grace_s

    def take(self, client_id: int, job_id: int) -> Job | None:
        job, _ = self._jobs.pop((client_id, job_id), (None, 0.0))
        if job is not None:
            job.is_parked = False
        return job

    def take_expired(self, now_s: float) -> list[Job]:
        return [self._jobs.pop(key)[0] for key, (_, until_s) in list(self._jobs.items()) if until_s <= now_s]
