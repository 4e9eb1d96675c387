"""Whether a worker has what a job needs, and the words for what it lacks."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from grainflow_broker.core.state.model import Job, Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Hardware, Requirements, WaitReason

_NAMED = 5
_REASONS = 12
_BRING_PYTHON = 'Give the client env="mine" to have hosts set that up'


def is_candidate(job: Job, worker: Worker) -> bool:
    """Whether the job would use the worker, if that met its needs."""
    return worker.hello.environment == job.environment and job.spec.only in ("", worker.name)


def unmet(job: Job, worker: Worker) -> list[str]:
    """Why the worker cannot run the job. Each reason reads after the worker's name."""
    needs, python = job.spec.requirements, job.client.hello.python
    failures = [] if needs is None else _unmet_by_hardware(needs, worker.hardware)
    if worker.hello.python != python:
        failures.append(f"Python {worker.hello.python}, not {python}")
    return failures


def _unmet_by_hardware(needs: Requirements, hardware: Hardware) -> list[str]:
    failures = []
    if needs.gpu and not hardware.is_gpu:
        failures.append("no GPU")
    if needs.memory > hardware.memory:
        failures.append(f"memory {size(hardware.memory)}, not {size(needs.memory)}")
    has, least = hardware.compute_capability, needs.compute_capability
    if least is not None and (has is None or has < least):
        failures.append(f"compute_capability {_version(has) or 'unknown'}, not {_version(least)}")
    if needs.profile and not fnmatch.fnmatchcase(hardware.model.casefold(), needs.profile.casefold()):
        failures.append(f"profile {hardware.model!r}, not {needs.profile!r}")
    for key, value in needs.labels.items():
        if (own := hardware.labels.get(key)) != value:
            failures.append(f"no label {key}={value}" if own is None else f"label {key}={own}, not {value}")
    return failures


def _version(capability: tuple[int, int] | None) -> str:
    return "" if capability is None else f"{capability[0]}.{capability[1]}"


def size(count: int) -> str:
    for unit, each in ("GiB", limits.GIB), ("MiB", limits.MIB), ("KiB", limits.KIB):
        if count >= each:
            return f"{count / each:.4g} {unit}" if count < 9999 * each else f"{count // each:,} {unit}"
    return f"{count} B"


def by_reason(pairs: Iterable[tuple[str, str]]) -> str:
    """One line from (worker, reason), which stays short in a large cluster."""
    names: dict[str, list[str]] = {}
    for name, reason in sorted(pairs):
        names.setdefault(reason, []).append(name)
    parts = [f"{some(workers)}: {reason}" for reason, workers in names.items()]
    return "; ".join(parts[:_REASONS] + ["and more"] * (len(parts) > _REASONS))


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_NAMED]) + (f" and {len(listed) - _NAMED} more" if len(listed) > _NAMED else "")


def why_no_worker(job: Job, connected: Iterable[Worker]) -> tuple[str, WaitReason]:
    python = job.client.hello.python
    unfit = {each: failed for each in connected if is_candidate(job, each) and (failed := unmet(job, each))}
    if any(len(failed) > (worker.hello.python != python) for worker, failed in unfit.items()):
        reasons = by_reason((worker.name, ", and ".join(failed)) for worker, failed in unfit.items())
        return f"no worker meets its needs ({reasons})", WaitReason.NEEDS
    if unfit:
        named = ", ".join(f"{worker.name} has {worker.hello.python}" for worker in list(unfit)[:_NAMED])
        return f"no worker has Python {python}, as this client does ({named}). {_BRING_PYTHON}", WaitReason.WORKERS
    return "no worker is connected", WaitReason.WORKERS
