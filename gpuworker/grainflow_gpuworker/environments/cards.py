"""Which builds of PyTorch and CuPy a card can run with its driver."""

from __future__ import annotations

from typing import NamedTuple

from grainflow_protocol.errors import BuildError

Version = tuple[int, int]


class Build(NamedTuple):
    """A run of PyTorch's releases from one index. CuPy is given the same major version of CUDA."""

    cuda: int
    first: Version
    before: Version
    oldest_card: Version
    newest_card: Version
    backend: str = ""  # uv's name for one of PyTorch's own indexes; empty for PyPI

    @property
    def torch(self) -> str:
        return ">={}.{},<{}.{}".format(*self.first, *self.before)


_ANY = (99, 0)
# PyPI comes first, since a host may reach no other index.
_BUILDS = (
    Build(13, (2, 11), _ANY, (7, 5), _ANY),
    Build(12, (2, 8), (2, 11), (7, 0), _ANY),
    Build(12, (2, 1), (2, 8), (5, 0), (9, 0)),
    Build(12, (2, 8), (2, 15), (5, 0), (9, 0), "cu126"),
    Build(12, (2, 7), (2, 12), (7, 5), _ANY, "cu128"),
)


class Target(NamedTuple):
    """All that a build depends on, of a device. Cards with the same target share an environment."""

    builds: tuple[Build, ...] = ()  # none on a CPU
    is_blackwell: bool = False  # or later


CPU = Target()


def target_of(capability: Version | None, driver: Version | None) -> Target:
    """`driver` is the newest CUDA that it supports. What NVML does not tell is taken to be a Turing on CUDA 12."""
    capability, driver = capability or (7, 5), driver or (12, 0)
    if driver < (12, 0):
        raise BuildError("its driver supports only CUDA {}.{}: update it to 525 or later".format(*driver))
    builds = [each for each in _BUILDS if each.cuda <= driver[0] and each.oldest_card <= capability <= each.newest_card]
    if not builds:
        raise BuildError("its card has compute capability {}.{}, and CuPy needs 5.0 or more".format(*capability))
    return Target(tuple(builds), capability >= (10, 0))
