"""What to tell someone who has a GPU, but no driver or CuPy that works on it."""

from __future__ import annotations

import contextlib
import os

from grainflow_gpuworker.host import nvml
from grainflow_gpuworker.host.installation import Installation, find_installation
from grainflow_gpuworker.host.reinstall import reinstall_command, torch_requirement
from grainflow_protocol.errors import DeviceError

OLDEST_CARD_FOR_CUDA_13 = (7, 5)
IMAGE_VARIABLE = "GRAINFLOW_IMAGE_CUDA"  # compose/Dockerfile sets it, since pip cannot change a running container
GRANT_A_GPU = "A container needs --gpus and the NVIDIA Container Toolkit, and a Slurm job needs --gres=gpu:1"
CARD_WITHOUT_DRIVER = f"this host has an NVIDIA card, but no driver is in sight: install it. {GRANT_A_GPU}"
IF_IT_PERSISTS = (
    "If you have done that already, the wheels are not the cause: check nvidia-smi, "
    "and look for another CUDA in LD_LIBRARY_PATH, LD_PRELOAD and CUDA_PATH."
)


def cupy_failure(what: str, cause: BaseException | None = None) -> DeviceError:
    """The error for a CuPy that is missing or does not work, with any clash that may explain it and the remedy."""
    if isinstance(cause, OSError) and _is_about_the_kernel_cache(cause):
        return DeviceError(
            f"CuPy cannot write its kernel cache ({cause}). "
            f"Set CUPY_CACHE_DIR to a writable folder, {nvml.OR_USE_THE_CPU}"
        )
    if cause is not None:
        # CuPy's own import error is a page of advice around the line that matters.
        text = " ".join(str(cause).rpartition("Original error:")[2].split()).strip("= ")
        what += f" ({type(cause).__name__}: {text})"
    found = find_installation()
    if clashes := found.clashes():
        what += f". {clashes}"
    remedy = f"{install_advice(found)}, {nvml.OR_USE_THE_CPU}"
    if found.cupy_wheels and not clashes:
        remedy += f" {IF_IT_PERSISTS}"
    return DeviceError(f"{what}. {remedy}")


def clash_warning() -> str:
    """What clashes in this environment and how to mend it, or "" if nothing does."""
    found = find_installation()
    clashes = found.clashes()
    return clashes and f"{clashes}, so some GPU calls may fail. {install_advice(found)}"


def install_advice(found: Installation) -> str:
    """Which CUDA suits this host, and the step that moves all of `found` to it."""
    oldest_card = _oldest_card()
    cuda, reason = _choose_cuda(nvml.driver_cuda_version(), oldest_card, found.torch_cuda)
    torch = torch_requirement(cuda, oldest_card)
    if IMAGE_VARIABLE not in os.environ:
        return f"{reason} run `{reinstall_command(found, cuda, torch)}`"
    listed = f"{torch} and " if found.torch_cuda else ""
    return f"{reason} build the image with CUDA_VERSION={cuda}, and {listed}no CuPy or CUDA wheel in requirements.txt"


def _choose_cuda(
    driver: tuple[int, int] | None, oldest_card: tuple[int, int] | None, torch_cuda: int | None
) -> tuple[int, str]:
    """The major version, and the words that lead up to the step. The hardware decides first, and then PyTorch."""
    if driver is None:
        return 13 if torch_cuda == 13 else 12, "If nvidia-smi works,"
    supports = "The driver supports CUDA {}.{}".format(*driver)
    if driver < (12, 0):
        return 12, f"{supports}, which is too old: update it, then"
    if driver < (13, 0):
        return 12, f"{supports}:"
    if oldest_card and oldest_card < OLDEST_CARD_FOR_CUDA_13:
        return 12, f"{supports}, but a card here is too old for 13:"
    if torch_cuda == 12:
        return 12, f"{supports}, and PyTorch needs 12:"
    return 13, f"{supports}:"


def _is_about_the_kernel_cache(error: OSError) -> bool:
    cache = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    path = str(error.filename)
    return path.startswith(cache) or cache.startswith(path)  # it may have failed to make a parent


def _oldest_card() -> tuple[int, int] | None:
    with contextlib.suppress(DeviceError):
        return min(filter(None, (card.compute_capability for card in nvml.list_cards())), default=None)
    return None
