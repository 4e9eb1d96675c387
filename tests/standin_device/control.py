"""Watch and steer the stand-in from inside a process that runs on it."""

from dataclasses import dataclass

from .context import current, healthy
from .durations import set_kernel_seconds
from .locking import locked
from .memory import PINNED
from .scheduler import Record
from .status import ILLEGAL_ADDRESS, CudaError

__all__ = [
    "Counters",
    "Record",
    "clear_timeline",
    "counters",
    "inject_fault",
    "set_copy_bandwidth",
    "set_kernel_seconds",
    "timeline",
]


@dataclass(frozen=True)
class Counters:
    device_synchronize: int  # calls so far
    device_bytes: int  # on the current device; what CuPy's pool has cached counts
    pinned_bytes: int


def counters() -> Counters:
    context = current()
    used = context.memory.bytes_used
    return Counters(context.device_synchronize_calls, used[context.thread.device], used[PINNED])


def timeline() -> list[Record]:
    """Copies, memsets and kernels in order of issue, whether or not they have run yet."""
    with locked():
        return list(current().scheduler.timeline)


def clear_timeline() -> None:
    with locked():
        current().scheduler.timeline.clear()


def set_copy_bandwidth(bytes_per_s: float | None) -> None:
    """For later copies between the host and any device. None makes them instant."""
    for device in current().devices:
        device.copy_bytes_per_s = bytes_per_s


def inject_fault(status: int = ILLEGAL_ADDRESS) -> None:
    """Queue a crash on the current stream. Once that has run, calls on every stream fail with `status`."""
    import cupy

    context = healthy()
    context.scheduler.mark(context.stream(cupy.cuda.get_current_stream().ptr), CudaError(status).throw)
