"""Turning `--device` and `--procs` into a slot per worker process."""

from __future__ import annotations

import importlib.util
import logging
import os
import warnings

from grainflow_gpuworker.host import cpus, visibility
from grainflow_gpuworker.host.nvml import OR_USE_THE_CPU, Gpu
from grainflow_gpuworker.host.remedies import cupy_failure
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol.errors import DeviceError

log = logging.getLogger("grainflow.worker")

POOL_LIMIT_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"
# These are set for CPU workers, since each library would otherwise start a thread per core in every process.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
)


def find_slots(
    device: str = "auto", procs: int | None = None, memory: int | None = None, *, needs_cupy: bool = True
) -> list[Slot]:
    """At least one slot, or `DeviceError`.

    `device` is "auto", "cpu", "cuda", or a list such as "cuda:0,cuda:1" that counts as CUDA does, within
    CUDA_VISIBLE_DEVICES. `procs` is per GPU, or in all on the CPU. `memory` is each process's budget, in place of
    an equal part of its device.
    """
    if procs is not None and procs < 1:
        raise DeviceError(f"--procs must be at least 1, not {procs}")
    choice = device.strip().lower()
    if choice == "cpu":
        return _cpu_slots(procs, memory)

    indices = None if choice in ("auto", "cuda") else _parse_indices(device)
    gpus = visibility.visible_gpus(in_cuda_order=indices is not None)
    if not gpus and choice == "auto":
        return _cpu_slots(procs, memory)
    if len(gpus) <= max(indices or [0]):
        raise _too_few_gpus(device, len(gpus))
    if needs_cupy and importlib.util.find_spec("cupy") is None:
        raise cupy_failure(f"this host has a GPU ({gpus[0].model}), but CuPy is not installed")
    if indices is not None:
        gpus = [gpus[index] for index in indices]
    return [slot for gpu in _usable(gpus) for slot in _cuda_slots(gpu, procs or 1, memory)]


def _parse_indices(device: str) -> list[int]:
    indices: list[int] = []
    for entry in device.lower().split(","):
        kind, _, number = entry.strip().partition(":")
        if kind != "cuda" or not number.isdecimal():
            raise DeviceError(f"unknown device {device!r}: use auto, cpu, cuda, or a list such as cuda:0,cuda:1")
        if int(number) in indices:
            raise DeviceError(f"device {device!r} names a GPU twice: use --procs for several processes on one")
        indices.append(int(number))
    return indices


def _too_few_gpus(device: str, count: int) -> DeviceError:
    seen = {0: "no GPU is", 1: "only cuda:0 is"}.get(count, f"only cuda:0 to cuda:{count - 1} are")
    setting = os.environ.get(visibility.VARIABLE)
    within = "" if setting is None else f" with {visibility.VARIABLE}={setting!r}"
    return DeviceError(
        f"device {device!r} was asked for, but {seen} visible{within}. See `nvidia-smi -L`, {OR_USE_THE_CPU}"
    )


def _usable(gpus: list[Gpu]) -> list[Gpu]:
    """Replace each card in MIG mode with its slices, and leave out unusable cards with a warning."""
    parts = [part for gpu in gpus for part in gpu.slices or [gpu]]
    # Keyed by UUID to drop duplicates, since CUDA_VISIBLE_DEVICES may name both a card and one of its slices.
    usable = {part.uuid: part for part in parts if part.uuid and part.slices is None}
    problems = [
        f"{part.model} is in MIG mode but has no slices" if part.uuid else f"NVML cannot identify {part.model}"
        for part in parts
        if part.uuid not in usable
    ]
    if not usable:
        raise DeviceError(f"no GPU can be used: {'; '.join(problems)}. Check nvidia-smi, {OR_USE_THE_CPU}")
    for problem in problems:
        warnings.warn(f"a GPU is left out: {problem}. Check nvidia-smi.", RuntimeWarning, stacklevel=3)
    return list(usable.values())


def _cuda_slots(gpu: Gpu, procs: int, budget: int | None) -> list[Slot]:
    memory = budget or gpu.memory // procs
    environment = visibility.showing_only(gpu)
    if gpu.memory:
        _warn_if_overdrawn(memory, procs, gpu.memory, gpu.model)
        memory = min(memory, gpu.memory)
    elif not budget and procs > 1 and not os.environ.get(POOL_LIMIT_VARIABLE):
        # NVML does not report the card's size, so CuPy is given a percentage of the size that CUDA reports.
        environment[POOL_LIMIT_VARIABLE] = f"{100 / procs}%"
    slot = Slot("cuda", memory, gpu.model, gpu.uuid, environment, gpu.compute_capability, gpu.form, index=gpu.index)
    return [slot] * procs


def _cpu_slots(procs: int | None, budget: int | None) -> list[Slot]:
    procs = procs or cpus.usable_cores()
    total = cpus.usable_memory()
    memory = budget or total // procs
    _warn_if_overdrawn(memory, procs, total, "this host")
    return [Slot("cpu", memory, "CPU core", environment=_thread_counts(procs))] * procs


def _thread_counts(procs: int) -> dict[str, str]:
    """One thread, or what the user asks for up to each process's part of the cores: batch systems ask for all."""
    most = cpus.usable_cores() // procs
    asked = {name: os.environ.get(name) or os.environ.get("OMP_NUM_THREADS", "") for name in THREAD_VARIABLES}
    return {name: str(max(min(int(text), most), 1)) if text.isdecimal() else "1" for name, text in asked.items()}


def _warn_if_overdrawn(memory: int, procs: int, total: int, device: str) -> None:
    """Warn if the budgets exceed the device. It is no error, since one setting may serve unequal devices."""
    if memory * procs > total:
        asked = f"{memory >> 20:,} MiB" + (f" for each of {procs} processes" if procs > 1 else "")
        log.warning("--memory asks for %s, but %s has %s MiB", asked, device, f"{total >> 20:,}")
