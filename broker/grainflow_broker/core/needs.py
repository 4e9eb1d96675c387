"""Whether a worker has what a job needs, and the words for what it lacks."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from grainflow_broker.core.jobs import Job
from grainflow_broker.core.peers import Worker
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Hardware, Requirements, WaitReason

_NAMED = 5
_REASONS = 12


def unmet(requirements: Requirements, hardware: Hardware) -> list[str]:
    """Each need that the worker fails, as it reads after the worker's name."""
    failures = []
    if requirements.gpu and hardware.kind != "cuda":
        failures.append("no GPU")
    if requirements.memory > hardware.memory:
        failures.append(f"memory {size(hardware.memory)}, not {size(requirements.memory)}")
    has, needs = hardware.compute_capability, requirements.compute_capability
    if needs is not None and (has is None or has < needs):
        failures.append(f"compute_capability {_version(has) or 'unknown'}, not {_version(needs)}")
    if requirements.profile and not fnmatch.fnmatchcase(hardware.model.casefold(), requirements.profile.casefold()):
        failures.append(f"profile {hardware.model!r}, not {requirements.profile!r}")
    for key, value in requirements.labels.items():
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


def why_no_seat(job: Job, connected: Iterable[Worker]) -> tuple[str, WaitReason]:
    python, requirements = job.client.hello.python, job.spec.requirements
    workers = [worker for worker in connected if job.spec.only in ("", worker.name)]
    others = [worker for worker in workers if worker.hello.python != python]
    lacking = {
        worker: failed for worker in workers if requirements and (failed := unmet(requirements, worker.hardware))
    }
    if lacking:
        for worker in others:
            lacking.setdefault(worker, []).append(f"Python {worker.hello.python}, not {python}")
        reasons = by_reason((worker.name, ", and ".join(failed)) for worker, failed in lacking.items())
        return f"no worker meets its needs ({reasons})", WaitReason.NEEDS
    if others:
        named = ", ".join(f"{worker.name} has {worker.hello.python}" for worker in others[:5])
        return f"no worker has Python {python}, as this client does ({named})", WaitReason.WORKERS
    return "no worker is connected", WaitReason.WORKERS
