"""What `client.workers()`, `client.jobs()` and `grainflow status` report."""

from __future__ import annotations

import msgspec


class KeptRecord(msgspec.Struct, frozen=True):
    """One value that a worker holds under `gf.keep`."""

    name: str
    """Its function, with the arguments."""
    load_seconds: float
    """How long the function took."""
    seconds_left: float | None
    """Until it is dropped. `None` while an open job has used it, and with `idle=None`."""


class WorkerRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One worker's device, state and recent work, as `client.workers()` reports it."""

    name: str
    host: str
    pid: int
    kind: str
    """`"cuda"` or `"cpu"`."""
    device: str
    """The hardware's name."""
    uuid: str
    memory: int
    lanes: int
    """How many grains of a `Grain` class it runs at once."""
    function_lanes: int = 1
    """How many grains of a plain function it runs at once."""
    python: str
    numpy: str
    version: str = ""
    """Of its grainflow. Empty where the broker's is 0.1.0."""
    state: str
    """`"idle"`, `"setup"`, `"busy"`, `"draining"`, `"restarting"` or `"set aside"`."""
    note: str
    """Why the worker was set aside."""
    grains: int
    """How many grains it has run since it joined."""
    busy_seconds: float
    share: float | None = None
    """Its fraction of the grains of the running rounds, or else of the last round that ran."""
    grains_per_second: float = 0.0
    """Its rate over the last five seconds, or over its last grains if they take longer."""
    busy_fraction: float = 0.0
    """The part of the last five seconds in which it was busy."""
    form: str = ""
    """`"card"`, `"passthrough"`, `"vgpu"` or `"mig"`. Empty on a CPU, and where NVML does not tell."""
    compute_capability: tuple[int, int] | None = None
    labels: dict[str, str] = {}
    memory_declared: int = 0
    """The bytes of `memory` that are set aside for the jobs that have been admitted."""
    gang: str = ""
    """The name of the gang that holds it."""
    rank: int | None = None
    """Its rank in that gang."""
    environment: str = ""
    """The id of the client's environment that it runs in. Empty if it runs in its host's own."""
    kept: tuple[KeptRecord, ...] = ()
    """The values that it holds under `gf.keep`."""
    report: str = ""
    """The latest `gf.report` of an open job's grains there, as text."""

    # The rest come from NVML, for the whole device. Each is `None` on a CPU, and where NVML does not report it.
    utilization: int | None = None
    """Percent."""
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: int | None = None
    """Degrees Celsius."""
    power: float | None = None
    """Watts."""
    power_limit: float | None = None
    throttling: tuple[str, ...] | None = None
    """The reasons why its clocks are slowed. Empty if they are not."""


class JobRecord(msgspec.Struct, frozen=True):
    """One job's state and progress, as `client.jobs()` reports it."""

    id: str
    name: str
    state: str
    """`"running"`, `"waiting"` (for a worker) or `"idle"` (between rounds).

    Once it has ended, `"done"`, `"failed"` or `"cancelled"`.
    """
    round: int
    done: int
    """How many grains of that round have finished."""
    total: int | None
    """How many grains the round has. `None` until an iterator of items has ended."""
    seconds: float
    """The time from the job's opening until now, or until it ended."""
    seconds_left: float | None = None
    """The time that the running round still needs, at its pace so far. `None` while that is not known."""
    failed: int = 0
    """How many of the `done` grains gave an error."""
    ended_seconds_ago: float | None = None
    """`None` while the job is open."""
    note: str = ""
    """What the job is waiting for, or why it was cancelled."""
    is_gang: bool = False
    """Whether the job is a gang, whose grains are its ranks."""
    ranks: tuple[str, ...] = ()
    """The workers of a running gang, by rank."""
