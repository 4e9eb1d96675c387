"""Unpickles what arrives. This runs user code, so it is never called with the lock held."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from grainflow.calls import missing_files
from grainflow.engine.loader import Loader
from grainflow.ledger.round import Arrival, RoundLedger
from grainflow_protocol import failures, payloads
from grainflow_protocol.errors import Cancelled, GrainTimeout, PickleError, WorkerLost
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Cause, Failed, JobSpec, Results, plain_text

Chunk = tuple[int, list[Any]]  # the results of consecutive grains, and the index of the first


class Withdrawn(Cancelled):
    """Stands for the result of an executor's call that was cancelled in time."""


def chunks_of(arrival: Arrival, loader: Loader, round: RoundLedger) -> list[Chunk]:
    """An exception stands in its grain's place. So does a result that cannot be loaded, if errors are returned."""
    message = arrival.message
    if isinstance(message, Failed):
        return [(message.index, [error_of(arrival, loader, round)])]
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
                if not loader.ledger.returns_errors:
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


def error_of(arrival: Arrival, loader: Loader, round: RoundLedger) -> BaseException:
    failed, spec = arrival.message, loader.ledger.spec
    assert isinstance(failed, Failed)
    error = (_grain_s_error if spec.gang is None else _rank_s_error)(failed, arrival.payload, spec)
    if spec.gang is not None or failed.cause not in (Cause.JOB, Cause.SETUP_LOST, Cause.WITHDRAWN):
        from grainflow.calls import replay

        replay.attach(error, arrival, loader, round)
    if "seed" not in loader.options and not failed.is_stopped:  # nothing else records it
        note = f"grainflow: the job drew seed={int.from_bytes(spec.seed, 'little')}"
        failures.add_note(error, note, before_last=bool(arrival.payload))
    if failed.is_stopped and not (loader.ledger.returns_errors or spec.reduces or spec.gang):
        failures.add_note(error, 'grainflow: for the other grains to go on, pass errors="return"', before_last=True)
    if arrival.payload:
        missing_files.add_hint(error)
    return error


def _grain_s_error(failed: Failed, payload: Payload, spec: JobSpec) -> BaseException:
    grain, worker = f"grain {failed.index} of {spec.name}", f"worker {failed.worker}"
    how = plain_text(failed.text, 2000)
    match failed.cause:
        case Cause.LOST:
            return WorkerLost(f"{grain} ended each process that ran it. The last, {worker}, {how}")
        case Cause.SETUP_LOST:
            return WorkerLost(
                f"loading {spec.name}, or its setup, ended each process that tried. The last, {worker}, {how}"
            )
        case Cause.TIMEOUT:
            return GrainTimeout(f"{grain} ran for more than {spec.timeout_s:g} s on {worker}, and was stopped")
        case Cause.WITHDRAWN:
            return Withdrawn(f"{grain} was cancelled before it started")
        case cause:
            return failures.unpack(payload, f"grainflow: in {spec.name if cause is Cause.JOB else grain}, on {worker}")


def _rank_s_error(failed: Failed, payload: Payload, spec: JobSpec) -> BaseException:
    rank, worker = f"rank {failed.index} of {spec.name}", f"worker {failed.worker}"
    if failed.cause is Cause.LOST:
        return WorkerLost(f"{rank} was lost, which ended its gang: {worker} {plain_text(failed.text, 2000)}")
    if failed.cause is Cause.TIMEOUT:
        return GrainTimeout(
            f"the gang {spec.name} ran for more than {spec.timeout_s:g} s. "
            f"The first to be stopped was rank {failed.index}, on {worker}"
        )
    return failures.unpack(payload, f"grainflow: in {rank}, on {worker}")
