"""The device half of `grainflow doctor`. It runs as a child, since a bad driver can crash or hang its caller.

With a `--device` value it checks the host, and names the slots to try. With `--kernel` and a slot, it tries that one.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator

import msgspec

from grainflow_gpuworker.host import cpus, nvml, remedies
from grainflow_gpuworker.host.discovery import find_slots
from grainflow_gpuworker.host.installation import find_installation
from grainflow_gpuworker.host.slots import Slot
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.findings import Finding, Report, Starting, Trial


def check_host(device: str) -> Iterator[Report]:
    if device.strip().lower() == "cpu":
        yield from (Finding("skip", name, "not needed with --device cpu") for name in ("driver", "NVML", "CuPy"))
    else:
        yield Starting("driver")
        try:
            cards = nvml.list_cards()
        except DeviceError as error:
            yield Finding("FAIL", "driver", str(error))
            yield from (Finding("skip", name, "needs the driver") for name in ("NVML", "CuPy", "kernel"))
            return
        yield _driver(cards)
        if cards:
            yield from map(_card, cards)
            yield Starting("CuPy")
            yield (cupy := _cupy())
            if cupy.verdict == "FAIL":
                yield Finding("skip", "kernel", "needs CuPy")
                return
        else:
            yield from (Finding("skip", name, "not needed without a GPU") for name in ("NVML", "CuPy"))
    yield Starting("devices")
    yield from _devices(device)


def _driver(cards: list[nvml.Gpu]) -> Finding:
    cuda = nvml.driver_cuda_version()
    if cuda is None and not cards:
        if nvml.card_is_on_the_bus():
            return Finding("warn", "driver", remedies.CARD_WITHOUT_DRIVER)
        return Finding("skip", "driver", "this host has no NVIDIA driver")
    if not cards:
        return Finding("warn", "driver", f"it runs, but shows no GPU here. {remedies.GRANT_A_GPU}")
    if cuda is None:
        return Finding("warn", "driver", "it does not tell which CUDA it supports: see nvidia-smi")
    return Finding("ok", "driver", "supports CUDA up to {}.{}".format(*cuda))


def _card(card: nvml.Gpu) -> Finding:
    if not card.uuid:
        return Finding("warn", "NVML", f"cannot identify {card.model}, so no worker will use it: see nvidia-smi")
    facts = [
        card.model,
        card.memory and f"{card.memory / (1 << 30):.1f} GiB",
        card.compute_capability and "compute capability {}.{}".format(*card.compute_capability),
        card.slices is not None and f"MIG slices: {len(card.slices)}",
        card.uuid,
    ]
    return Finding("ok", "NVML", ", ".join(str(fact) for fact in facts if fact))


def _cupy() -> Finding:
    try:
        import cupy
    except Exception as error:  # a damaged install raises more than ImportError
        return Finding("FAIL", "CuPy", str(remedies.cupy_failure("cannot be imported", error)))
    if warning := remedies.clash_warning():
        return Finding("warn", "CuPy", warning)  # the kernel's check tells whether it is fatal
    return Finding("ok", "CuPy", " ".join([*find_installation().cupy_wheels, cupy.__version__]))


def _devices(device: str) -> Iterator[Report]:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            slots = find_slots(device)
    except DeviceError as error:
        yield Finding("FAIL", "devices", str(error))
        yield Finding("skip", "kernel", "needs a device")
        return
    yield from (Finding("warn", "devices", str(warning.message)) for warning in caught)
    if slots[0].kind == "cuda":
        yield Finding("ok", "devices", f"GPUs for workers: {len(slots)}")
    elif device.strip().lower() != "cpu" and nvml.list_cards():
        hiding = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        yield Finding("warn", "devices", f"{hiding} hides every GPU, so workers would use the CPU: unset it")
    else:
        yield Finding("ok", "devices", f"CPU cores for workers: {cpus.usable_cores()}")
    for slot in slots if slots[0].kind == "cuda" else slots[:1]:
        name = f"{slot.model} {slot.uuid}".strip()
        yield Trial(name, ["--kernel", msgspec.json.encode(slot).decode()], slot.environment)


def check_kernel(slot: Slot) -> Iterator[Report]:
    """Start as a worker does, and then take a known sum to the device and back."""
    try:
        import numpy as np

        from grainflow_gpuworker.backends.selection import open_backend

        backend = open_backend(slot, "doctor")
        values = backend.upload(np.array([1, 2], np.float16))
        doubled = backend.download(values + values)
        backend.synchronize()
    except DeviceError as error:
        yield Finding("FAIL", "kernel", str(error))
        return
    if doubled.tolist() == [2, 4]:
        yield Finding("ok", "kernel", "gave the right answer")
    else:
        yield Finding("FAIL", "kernel", f"doubling [1, 2] gave {doubled.tolist()}: take this device out of service")


def main(arguments: list[str]) -> None:
    # Libraries print too, so reports get the pipe to themselves.
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    match arguments:
        case ["--kernel", slot]:
            found = check_kernel(msgspec.json.decode(slot, type=Slot))
        case _:
            found = check_host(arguments[0])
    for report in found:
        reports.write(msgspec.json.encode(report) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1:])
