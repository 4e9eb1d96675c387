"""What `client.workers()`, `client.jobs()` and `grainflow status` report."""

from __future__ import annotations

import msgspec


class WorkerRecord(msgspec.Struct, frozen=True, kw_only=True):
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
    """The same for a plain function."""
    python: str
    numpy: str
    state: str
    """`"idle"`, `"setup"`, `"busy"`, `"draining"` or `"set aside"`."""
    note: str
    """Why it was set aside."""
    grains: int
    """Run since it joined."""
    busy_seconds: float
    share: float | None = None
    """Its fraction of the grains of the running rounds, or else of the last round that ran."""
    grains_per_second: float = 0.0
    """Over the last five seconds, or over its last grains if they take longer."""
    busy_fraction: float = 0.0
    """Of the last five seconds."""
    form: str = ""
    """`"card"`, `"passthrough"`, `"vgpu"` or `"mig"`. Empty on a CPU, and where NVML does not tell."""
    compute_capability: tuple[int, int] | None = None
    labels: dict[str, str] = {}
    memory_declared: int = 0
    """Of `memory`, what is set aside for the jobs that have been admitted."""
    gang: str = ""
    """The name of the gang that holds it."""
    rank: int | None = None
    """Its place in that gang."""

    # From NVML, for the whole device. Each is `None` on a CPU, and where NVML refuses it.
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
    """Why its clocks are held down. Empty if they are not."""


class JobRecord(msgspec.Struct, frozen=True):
    id: str
    name: str
    state: str
    """`"running"`, `"waiting"` (for a worker) or `"idle"` (between rounds).

    Once it has ended, `"done"`, `"failed"` or `"cancelled"`.
    """
    round: int
    done: int
    """Grains of that round."""
    total: int | None
    """`None` until an iterator has ended."""
    seconds: float
    """From its opening until now, or until it ended."""
    seconds_left: float | None = None
    """Of the running round, at its pace so far. `None` while that is not known."""
    failed: int = 0
    """Of `done`, the grains that gave an error."""
    ended_seconds_ago: float | None = None
    """`None` while it is open."""
    note: str = ""
    """What it waits for, or why it was cancelled."""
    is_gang: bool = False
    """If so, its grains are its ranks."""
    ranks: tuple[str, ...] = ()
    """The workers of a running gang, by rank."""
