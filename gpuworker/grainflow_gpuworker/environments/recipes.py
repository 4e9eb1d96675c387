"""From a client's spec and a device to what uv is asked to install."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from grainflow_gpuworker.environments.cards import Build, Target
from grainflow_gpuworker.host.installation import CUDA_12_LIBRARIES
from grainflow_protocol.environments.spec import EnvSpec

# What grainflow needs in a worker or a script, and its extras for each CUDA. A test keeps them equal to pyproject.toml.
OWN = (
    "click>=8.1",
    "cloudpickle>=3.0,<3.2",
    "msgspec>=0.19",
    "numpy>=1.26.4",
    "nvidia-ml-py>=12.535",
    "packaging>=23",
    "psutil>=5.9",
    "pyzmq>=26",
    "rich>=13.7",
    "tblib>=3.0",
)
LIBRARIES = {
    12: ("cuda-toolkit>=12,<13", *CUDA_12_LIBRARIES),
    13: (
        "nvidia-cublas>=13,<14",
        "nvidia-cuda-nvrtc>=13,<14",
        "nvidia-cuda-runtime>=13,<14",
        "nvidia-cufft>=12,<13",
        "nvidia-curand>=10.4,<10.5",
        "nvidia-cusolver>=12,<13",
        "nvidia-cusparse>=12.6,<13",
        "nvidia-nvjitlink>=13,<14",
    ),
}
_CUPY = re.compile(r"cupy(-cuda\d+x?|-rocm.*)?")
_CUDA = re.compile(r"cuda-toolkit|nvidia-(cu(blas|da-|dnn|fft|file|rand|solver|sparse)|nccl|nvjitlink|nvshmem|nvtx).*")
_UNDER_TORCH = ("cuda-bindings", "cuda-pathfinder", "triton")  # it pins these, and each build differently
_FOR_ONE_TORCH = ("torch", "torchaudio", "torchcodec", "torchvision", "xformers")
_RELEASES = [f"2.{minor}.{patch}" for minor in range(50) for patch in range(3)]


class Recipe(NamedTuple):
    requirements: list[str]  # with the spec's options
    constraints: list[str]
    backend: str = ""
    forced: tuple[tuple[str, str], ...] = ()  # the packages that get another version, and what was asked of each


def name_of(line: str) -> str:
    """Empty for an option or a bare URL."""
    match = re.match(r"(\w[\w.-]*)\s*($|[\[<>=!~;@(]|--)", line)
    return canonicalize_name(match[1]) if match else ""


def recipes(spec: EnvSpec, target: Target) -> list[Recipe]:
    """The ways to build it, the best first. They differ only in PyTorch and CUDA."""
    asked = [line for line in (*spec.requirements, *spec.constraints) if _applies(line, spec.python)]
    torch = _specifier(line for line in asked if name_of(line) == "torch")
    cupy = _specifier(line for line in asked if _CUPY.fullmatch(name_of(line)))
    if not target.builds:  # PyPI's PyTorch runs on a CPU too, but it brings gigabytes of CUDA
        return [Recipe(*_lines(spec, is_forced=False), backend) for backend in ("cpu", "")]

    forced: tuple[tuple[str, str], ...] = ()
    if not any((cupy & ">=14").filter([*_named(cupy), "14.0", "99"])):
        cupy, forced = SpecifierSet(), (("cupy", str(cupy)),)

    def recipe(build: Build, *, is_forced: bool) -> Recipe:
        requirements, constraints = _lines(spec, is_forced=is_forced)
        requirements += [f"cupy-cuda{build.cuda}x{cupy & '>=14'}", *LIBRARIES[build.cuda]]
        constraints += [f"torch{build.torch}"] + ["nvidia-cuda-nvrtc-cu12>=12.8"] * target.is_blackwell
        return Recipe(requirements, constraints, build.backend, forced + (("torch", str(torch)),) * is_forced)

    wanted = list(torch.filter([*_named(torch), *_RELEASES]))
    fitting = [build for build in target.builds if any(SpecifierSet(build.torch).filter(wanted))]
    is_old = not any(SpecifierSet(">=2.8").filter(wanted))
    nearest = sorted(target.builds, key=lambda build: build.before, reverse=not is_old) if torch else []
    if any(not build.backend for build in fitting):
        nearest = []  # PyPI has what was asked for, so the card is no reason to change it
    return [recipe(build, is_forced=False) for build in fitting] + [recipe(build, is_forced=True) for build in nearest]


def _lines(spec: EnvSpec, *, is_forced: bool) -> tuple[list[str], list[str]]:
    """The requirements and the constraints, less all that was chosen for the client's own card."""
    has_torch = "torch" in map(name_of, (*spec.requirements, *spec.constraints))

    def kept(lines: Iterable[str]) -> Iterable[str]:
        for line in lines:
            name = name_of(line)
            if name in _FOR_ONE_TORCH and "@" not in line:
                marker = _parsed(line).marker
                yield f"{name}{'' if is_forced else _specifier([line])}{f'; {marker}' if marker else ''}"
            elif not (_CUPY.fullmatch(name) or _CUDA.fullmatch(name) or (has_torch and name in _UNDER_TORCH)):
                yield from [line] * (name != "grainflow")

    options = [line for line in spec.options if "//download.pytorch.org/whl/" not in line or "nightly" in line]
    return [*options, *kept(spec.requirements), *OWN], list(kept(spec.constraints))


def _parsed(line: str) -> Requirement:
    return Requirement(line.partition(" --hash=")[0])


def _applies(line: str, python: str) -> bool:
    if not name_of(line):
        return False
    marker = _parsed(line).marker if ";" in line else None
    return marker is None or marker.evaluate({"python_version": python, "python_full_version": f"{python}.0"})


def _specifier(lines: Iterable[str]) -> SpecifierSet:
    """What the lines ask for together. A local version such as `+cu128` names a build, so it is dropped."""
    return SpecifierSet(",".join(str(each).partition("+")[0] for line in lines for each in _parsed(line).specifier))


def _named(specifier: SpecifierSet) -> list[str]:
    return [each.version.removesuffix(".*") for each in specifier]
