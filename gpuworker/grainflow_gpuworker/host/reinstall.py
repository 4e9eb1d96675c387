"""The command that leaves this Python environment with one CuPy, and all else for the same CUDA."""

from __future__ import annotations

import shlex
import sys

from grainflow_gpuworker.host.installation import Installation

# CuPy loads these before their `-cu12` twins, whichever CUDA it was built for.
CUDA_13_LIBRARIES = (
    "nvidia-cublas",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime",
    "nvidia-cufft",
    "nvidia-curand",
    "nvidia-cusolver",
    "nvidia-cusparse",
    "nvidia-nvjitlink",
)
BUILT_FOR_ONE_TORCH = ("torchaudio", "torchvision")
OLDEST_CARD_FOR_TORCH_2_8 = (7, 0)


def torch_requirement(cuda: int, oldest_card: tuple[int, int] | None) -> str:
    """The releases on PyPI that are built for that CUDA and that card.

    Without a lower bound, uv may keep the newest CUDA libraries and go back to a PyTorch that does not use them.
    """
    if cuda == 13:
        return "torch>=2.11"
    return "torch>=2.6,<2.8" if oldest_card and oldest_card < OLDEST_CARD_FOR_TORCH_2_8 else "torch>=2.6,<2.11"


def reinstall_command(found: Installation, cuda: int, torch: str) -> str:
    """A shell command that moves `found` to that CUDA. `torch` takes the place of a PyTorch built for another."""
    remove, add = found.cupy_wheels, [f"grainflow[cuda{cuda}]"]
    if cuda == 12:
        remove += CUDA_13_LIBRARIES
    if found.torch_cuda == cuda:
        add.append(f"torch=={found.wheels['torch']}")  # pip heeds the pins only of what it is asked for
    elif found.torch_cuda is not None:
        companions = [name for name in BUILT_FOR_ONE_TORCH if name in found.wheels]
        remove += ["torch", *companions, *_sharing_files(found)]
        add += [torch, *companions]
    commands = [_pip(found, "install", add)]
    if remove := [name for name in remove if name in found.wheels]:
        commands.insert(0, _pip(found, "uninstall", remove))
    return " && ".join(commands)


def _sharing_files(found: Installation) -> list[str]:
    """NCCL, cuDNN and their kin use the same paths for both CUDAs, so either wheel may hold the other's files."""
    names = sorted(name for name in found.wheels if name.startswith("nvidia-") and name.endswith("-cu13"))
    return [twin for name in names for twin in (name, name.removesuffix("13") + "12")]


def _pip(found: Installation, action: str, names: list[str]) -> str:
    """The command names this interpreter, since a worker's environment is often not the shell's."""
    if "pip" not in found.wheels:  # uv's environments have none
        return shlex.join(["uv", "pip", action, *names, "--python", sys.executable])
    return shlex.join([sys.executable, "-m", "pip", action, *(["-y"] if action == "uninstall" else []), *names])
