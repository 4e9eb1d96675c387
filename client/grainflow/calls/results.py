"""Unpickles what arrives. This runs user code, so it is never called with the lock held."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from grainflow.calls import missing_files
from grainflow.ledger.round import Arrival
from grainflow_protocol import failures, payloads
from grainflow_protocol.errors import GrainTimeout, PickleError, WorkerLost
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Cause, Failed, JobSpec, Results, plain_text

Chunk = tuple[int, list[Any]]  # the results of consecutive grains, and the index of the first


def chunks_of(arrival: Arrival, spec: JobSpec, *, returns_errors: bool) -> list[Chunk]:
    """An exception stands in its grain's place. So does a result that cannot be loaded, if `returns_errors`."""
    message = arrival.message
    if isinstance(message, Failed):
        return [(message.index, [error_of(arrival, spec)])]
    parts = iter(arrival.payload)
    try:
        return [(start, load(parts, message, start, stop)) for start, stop in message.spans]
    except PickleError:
        if (chunks := _chunks_in_part(arrival.payload, message)) is None:
            raise
    for start, chunk in chunks:
        for at, result in enumerate(chunk):
            if type(result) is payloads.Unloadable:
                chunk[at] = _cannot_load(f"grain {start + at}", message, result.error)
                if not returns_errors:
                    raise chunk[at]
    return chunks


def _chunks_in_part(payload: Payload, message: Results) -> list[Chunk] | None:
    from grainflow_protocol import partial_loads

    parts = iter(payload)
    with contextlib.suppress(Exception):
        return [(start, partial_loads.load_next(parts)) for start, _ in message.spans]
    return None


def by_index(chunks: Iterable[Chunk]) -> dict[int, Any]:
    ordered = sorted(chunks, key=lambda chunk: chunk[0])
    return {index: result for start, chunk in ordered for index, result in enumerate(chunk, start)}


def load(parts: Any, message: Results, start: int, stop: int) -> Any:
    try:
        return payloads.load_next(parts)
    except Exception as error:
        which = f"grain {start}" if stop == start + 1 else f"one of grains {start} to {stop - 1}"
        raise _cannot_load(which, message, error) from error


def _cannot_load(which: str, message: Results, cause: Exception) -> PickleError:
    error = PickleError(f"the result of {which}, from worker {message.worker}, cannot be loaded here: {cause!r}")
    error.__cause__ = cause
    return error


def error_of(arrival: Arrival, spec: JobSpec) -> BaseException:
    failed = arrival.message
    assert isinstance(failed, Failed)
    grain, worker, how = (
        f"grain {failed.index} of {spec.name}",
        f"worker {failed.worker}",
        plain_text(failed.text, 2000),
    )
    match failed.cause:
        case Cause.LOST:
            return WorkerLost(f"{grain} ended each process that ran it. The last, {worker}, {how}")
        case Cause.SETUP_LOST:
            return WorkerLost(
                f"loading {spec.name}, or its setup, ended each process that tried. The last, {worker}, {how}"
            )
        case Cause.TIMEOUT:
            return GrainTimeout(f"{grain} ran for more than {spec.timeout_s:g} s on {worker}, and was stopped")
        case cause:
            where = spec.name if cause is Cause.JOB else grain
            error = failures.unpack(arrival.payload, f"grainflow: in {where}, on {worker}")
            missing_files.add_hint(error)
            return error
