"""The command that leaves this Python environment with one CuPy, and all else for the same CUDA."""

from __future__ import annotations

import shlex
import sys

from grainflow_gpuworker.host.installation import CUDA_13_LIBRARIES, Installation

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
    if found.torch_cuda is not None:
        remove += _left_by_other_torch(found, cuda)
    if found.torch_cuda == cuda:
        add.append(f"torch=={found.wheels['torch']}")  # pip heeds the pins only of what it is asked for
    elif found.torch_cuda is not None:
        companions = [name for name in BUILT_FOR_ONE_TORCH if name in found.wheels]
        remove += ["torch", *companions]
        add += [torch, *companions]
    commands = [_pip(found, "install", add)]
    if remove := [name for name in remove if name in found.wheels]:
        commands.insert(0, _pip(found, "uninstall", remove))
    return " && ".join(commands)


def _left_by_other_torch(found: Installation, cuda: int) -> list[str]:
    """The other CUDA's wheels, each with its twin: NCCL, cuDNN and their kin use the same paths for both."""
    suffix = "-cu12" if cuda == 13 else "-cu13"
    names = sorted(name for name in found.wheels if name.startswith("nvidia-") and name.endswith(suffix))
    return [twin for name in names for twin in (name, f"{name.removesuffix(suffix)}-cu{cuda}")]


def _pip(found: Installation, action: str, names: list[str]) -> str:
    """The command names this interpreter, since a worker's environment is often not the shell's."""
    if "pip" not in found.wheels:  # uv's environments have none
        return shlex.join(["uv", "pip", action, *names, "--python", sys.executable])
    return shlex.join([sys.executable, "-m", "pip", action, *(["-y"] if action == "uninstall" else []), *names])
