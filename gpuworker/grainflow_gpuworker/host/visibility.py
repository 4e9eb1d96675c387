"""Which GPUs CUDA_VISIBLE_DEVICES leaves to this process, by CUDA's rules."""

from __future__ import annotations

import os
import sys

from grainflow_gpuworker.host import nvml
from grainflow_gpuworker.host.nvml import Gpu
from grainflow_gpuworker.host.remedies import cupy_failure
from grainflow_protocol.errors import DeviceError

VARIABLE = "CUDA_VISIBLE_DEVICES"
ORDER_VARIABLE = "CUDA_DEVICE_ORDER"
PCI_ORDER = "PCI_BUS_ID"
ASK_CUDA_TIMEOUT_S = 60
UUID_DIGITS = 32

_PRINT_UUIDS = """
from cupy.cuda import runtime
try:
    count = runtime.getDeviceCount()
except runtime.CUDARuntimeError as error:
    if error.status != 100:  # no device
        raise
    count = 0
for device in range(count):
    print("uuid", runtime.getDeviceProperties(device)["uuid"].hex())
"""


def visible_gpus(*, in_cuda_order: bool) -> list[Gpu]:
    """The cards and slices that the variable names, or every card if it is not set."""
    entries = _entries()
    if entries == []:
        return []
    cards = nvml.list_cards()
    numbers_matter = in_cuda_order if entries is None else any(map(_is_number, entries))
    if numbers_matter and not _numbered_as_nvml_does(cards):
        return _ask_cuda(cards)
    return _select(cards, entries)


def any_gpu_is_visible() -> bool:
    entries = _entries()
    return entries != [] and bool(_select(nvml.list_cards(), entries))


def showing_only(gpu: Gpu) -> dict[str, str]:
    """The variables that show a new process only this GPU, by UUID. PCI order is set for `show_as_index`."""
    return {VARIABLE: gpu.uuid, ORDER_VARIABLE: PCI_ORDER}


def show_as_index(index: int) -> None:
    """Name this process's card by number, since libraries such as vLLM crash on a UUID.

    Call it once CUDA has started. CUDA reads the variable only then, so the process keeps the card of its UUID.
    """
    os.environ[VARIABLE] = str(index)


def _entries() -> list[str] | None:
    text = os.environ.get(VARIABLE)
    if text is None:
        return None
    entries = []
    for entry in map(str.strip, text.split(",")):
        if not _is_number(entry) and not entry.startswith(("GPU-", "MIG-")):
            break  # an invalid entry, such as -1, hides all that follow it
        entries.append(entry)
    return entries


def _is_number(entry: str) -> bool:
    return entry.isascii() and entry.isdecimal()


def _select(cards: list[Gpu], entries: list[str] | None) -> list[Gpu]:
    if entries is None:
        return cards
    chosen: list[Gpu] = []
    for entry in entries:
        if entry.startswith("MIG-GPU-"):
            raise DeviceError(f"{VARIABLE} names a slice as {entry}. Use its UUID from `nvidia-smi -L`.")
        if _is_number(entry):
            matches = cards[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for card in cards for gpu in _with_slices(card) if gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0].uuid and matches[0] in chosen:
            raise DeviceError(f"{VARIABLE} names {matches[0].uuid} twice, which CUDA refuses.")
        chosen += matches
    return chosen


def _with_slices(card: Gpu) -> tuple[Gpu, ...]:
    return card, *(card.slices or ())


def _numbered_as_nvml_does(cards: list[Gpu]) -> bool:
    """Whether CUDA numbers the cards in PCI order. By default it puts the fastest first, and equals in PCI order."""
    if os.environ.get(ORDER_VARIABLE) == PCI_ORDER or len(cards) < 2:
        return True
    return len({(card.model, card.memory) for card in cards}) == 1 and cards[0].memory > 0


def _ask_cuda(cards: list[Gpu]) -> list[Gpu]:
    """List the GPUs in CUDA's order. A child asks, as a process that starts CUDA holds the driver and cannot fork."""
    import subprocess

    what = "the GPUs here differ, and CuPy cannot tell how CUDA numbers them"
    command = [sys.executable, "-P", "-c", _PRINT_UUIDS]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=ASK_CUDA_TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise DeviceError(
            f"CUDA did not list its devices in {ASK_CUDA_TIMEOUT_S} s. Name them by UUID in {VARIABLE}."
        ) from error
    if child.returncode != 0:
        lines = [line.strip() for line in child.stderr.splitlines() if line.strip("= ")]
        raise cupy_failure(f"{what} ({lines[-1] if lines else f'exit status {child.returncode}'})")
    answers = [line.removeprefix("uuid ") for line in child.stdout.splitlines() if line.startswith("uuid ")]
    return [_card_with_uuid(cards, digits) for digits in answers]


def _card_with_uuid(cards: list[Gpu], digits: str) -> Gpu:
    # CuPy reads the 16 bytes as a C string, so it stops at a zero byte or runs past the end.
    prefix = (digits + "00")[:UUID_DIGITS]
    matches = [
        card
        for card in cards
        if any(gpu.uuid.partition("-")[2].replace("-", "").startswith(prefix) for gpu in _with_slices(card))
    ]
    return matches[0] if len(matches) == 1 else Gpu()
