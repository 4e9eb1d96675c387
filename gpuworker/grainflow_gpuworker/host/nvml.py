"""This host's GPUs, as NVML reports them. Nothing here starts CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from grainflow_protocol.errors import DeviceError

DRIVER_NODE = Path("/dev/nvidiactl")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"
UNNAMED = "NVIDIA GPU"
OR_USE_THE_CPU = "or run on the CPU with --device cpu (GRAINFLOW_DEVICE=cpu)."


class Gpu(msgspec.Struct, frozen=True):
    """A card or a MIG slice. A field that NVML does not report keeps its default."""

    uuid: str = ""
    model: str = UNNAMED
    memory: int = 0
    compute_capability: tuple[int, int] | None = None
    slices: tuple[Gpu, ...] | None = None  # None unless MIG is on
    form: str = ""  # as in `WorkerRecord`
    index: int | None = None  # None unless NVML and CUDA, in PCI order, count the same cards


def list_cards() -> list[Gpu]:
    """The cards in PCI order, whatever CUDA_VISIBLE_DEVICES says. A broken driver raises `DeviceError`."""
    with session() as nvml:
        if nvml is None:
            return []
        cards, count = [], nvml.nvmlDeviceGetCount()
        for index in range(count):
            try:
                cards.append(_describe_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
            except nvml.NVMLError_NoPermission:
                pass  # the card belongs to another job, and CUDA does not count it either
            except nvml.NVMLError:
                cards.append(Gpu())
    # CUDA skips a card that is lost or forbidden, and counts in its own way once a card is in MIG mode.
    if len(cards) < count or not all(card.uuid and card.slices is None for card in cards):
        return cards
    return [msgspec.structs.replace(card, index=index) for index, card in enumerate(cards)]


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    with contextlib.suppress(DeviceError), session() as nvml:
        if nvml is not None:
            version = nvml.nvmlSystemGetCudaDriverVersion()
            return version // 1000, version % 1000 // 10
    return None


@contextlib.contextmanager
def session() -> Iterator[Any]:
    """Gives `pynvml`, initialised, or None on a host with no GPU."""
    if not _library_loads():
        if DRIVER_NODE.exists():
            raise DeviceError(
                "the NVIDIA driver is running, but libnvidia-ml.so.1 cannot be loaded. Install the driver's "
                f"libraries (a container needs the `utility` capability), {OR_USE_THE_CPU}"
            )
        yield None
        return

    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A container image made for all kinds of host has the library even where there is no card.
        if error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED or card_is_on_the_bus():
            raise _broken_driver(error) from error
        yield None
        return
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise _broken_driver(error) from error
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _broken_driver(error: Exception) -> DeviceError:
    return DeviceError(
        f"the NVIDIA driver does not answer (NVML: {error}). "
        f"Get nvidia-smi to work (a driver update needs a reboot), {OR_USE_THE_CPU}"
    )


def _library_loads() -> bool:
    """Whether NVML's library loads. It avoids pynvml, whose import takes longer than all the rest of discovery."""
    name = "libnvidia-ml.so.1"
    if sys.platform == "win32":
        name = os.path.join(os.environ.get("WINDIR", "C:/Windows"), "System32", "nvml.dll")
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def card_is_on_the_bus() -> bool:
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS):
                return True
    return False


def _describe_card(nvml: Any, handle: Any) -> Gpu:
    mode = ask(nvml, nvml.nvmlDeviceGetVirtualizationMode, handle)
    guests = {
        nvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH: "passthrough",
        nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU: "vgpu",
    }
    card = _describe(nvml, handle, Gpu(), "" if mode is None else guests.get(mode, "card"))
    mig_mode = ask(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return card
    places = range(ask(nvml, nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    handles = [ask(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places]
    slices = tuple(_describe(nvml, part, card, "mig") for part in handles if part is not None)
    return msgspec.structs.replace(card, slices=slices)


def _describe(nvml: Any, handle: Any, parent: Gpu, form: str) -> Gpu:
    memory = ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    capability = ask(nvml, nvml.nvmlDeviceGetCudaComputeCapability, handle)
    return Gpu(
        uuid=ask(nvml, nvml.nvmlDeviceGetUUID, handle) or "",
        model=ask(nvml, nvml.nvmlDeviceGetName, handle) or parent.model,
        memory=memory.total if memory else 0,
        compute_capability=capability or parent.compute_capability,
        form=form,
    )


def ask(nvml: Any, query: Callable[..., Any], *args: Any) -> Any:
    """Return a query's answer, or `None`. MIG, vGPU, WSL and old drivers each refuse some, with different errors."""
    try:
        return query(*args)
    except (nvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return rubbish for the name
        return None
