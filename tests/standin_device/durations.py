"""How long kernels take in the model. The time that the CPU spends on them does not count."""

from collections.abc import Callable, Sequence

Duration = float | Callable[..., float]

_durations: dict[str, Duration] = {}


def set_kernel_seconds(name: str, seconds: Duration) -> None:
    """Set how long later launches of a kernel take: a number, or a function of the kernel's arguments.

    That function gets numbers as NumPy scalars, pointers and arrays as addresses, and the rest as bytes.
    """
    _durations[name] = seconds


def seconds_of(name: str, arguments: Sequence[object]) -> float:
    family = name.partition("__")[0]  # CuPy adds the types to a ufunc's name, as in cupy_add__int64_int64_int64
    duration = _durations.get(name, _durations.get(family, 0.0))
    return float(duration(*arguments) if callable(duration) else duration)
