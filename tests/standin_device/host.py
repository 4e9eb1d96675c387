"""The test's side: lay out a folder and an environment that put subprocesses on the stand-in."""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import nvml_table
from .build import CACHE, PACKAGE, shared_library
from .cards import FOLDER_VARIABLE, NCCL_VARIABLE, USAGE, Card, Machine, usage_file, with_uuids, write_atomically


def unavailable_reason() -> str | None:
    """Why the stand-in cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the stand-in device needs Linux"
    for compiler in ("gcc", "g++"):
        if shutil.which(compiler) is None:
            return f"the stand-in device needs {compiler}"
    if importlib.util.find_spec("cupy") is None:
        return "the stand-in device needs the CuPy wheel"
    return None


def environment(
    folder: str | os.PathLike[str],
    cards: Sequence[Card] = (Card(),),
    cuda_order: Sequence[int] | None = None,
    seed: int = 0,
    broken_cupy: bool = False,
    nccl: bool = False,
) -> dict[str, str]:
    """The variables to add to a subprocess's environment.

    `cards` is in NVML's order; `cuda_order=[1, 0]` makes `cards[1]` CUDA's device 0. Calling this
    again on the same folder changes what NVML tells processes that are already running.
    With `nccl`, CuPy finds the stand-in for that library too.
    """
    order = list(range(len(cards)) if cuda_order is None else cuda_order)
    if sorted(order) != list(range(len(cards))):
        raise ValueError(f"cuda_order must name each of the {len(cards)} cards once, not {order}")
    cards = [with_uuids(card, position) for position, card in enumerate(cards)]

    home = _home(folder)
    importable = home / "python"
    importable.mkdir(parents=True, exist_ok=True)
    Machine(cards, order, seed, broken_cupy).save(home)
    write_atomically(home / "nvml.txt", nvml_table.render(cards))
    # Links, because all of tests/ on the path would let workers import what a client has to send them.
    with contextlib.suppress(FileExistsError):
        (importable / "standin_device").symlink_to(PACKAGE)
    with contextlib.suppress(FileExistsError):
        (importable / "sitecustomize.py").symlink_to(PACKAGE / "startup.py")

    nvml = shared_library("libnvidia-ml.so.1", (PACKAGE / "nvml.c").read_text())
    # Libraries such as cuFFT go past the hook. Where there is a real driver, hide it,
    # or they would hand it the stand-in's pointers and streams.
    no_driver = shared_library("libcuda.so.1", "int standin_has_no_driver;")
    return {
        FOLDER_VARIABLE: str(home),
        NCCL_VARIABLE: str(shared_library("libnccl.so.2", (PACKAGE / "nccl.c").read_text())) if nccl else "",
        "PYTHONPATH": _prepended("PYTHONPATH", importable),
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", nvml.parent, no_driver.parent),
        "CUPY_CACHE_DIR": str(CACHE / "cupy"),
    }


def memory_of(folder: str | os.PathLike[str], pid: int) -> tuple[int, int]:
    """The device bytes and pinned bytes that a process holds, read without disturbing it."""
    return USAGE.unpack(usage_file(_home(folder), pid).read_bytes())


def _home(folder: str | os.PathLike[str]) -> Path:
    return Path(folder).resolve() / "standin"


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
