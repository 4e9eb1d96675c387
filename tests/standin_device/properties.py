"""What the runtime says about a device."""

import uuid

from .context import Device

# cudaDeviceAttr numbers, and the property that each one reads.
PROPERTY_OF_ATTRIBUTE = {
    1: "maxThreadsPerBlock",
    8: "sharedMemPerBlock",
    10: "warpSize",
    16: "multiProcessorCount",
    18: "integrated",
    19: "canMapHostMemory",
    31: "concurrentKernels",
    33: "pciBusID",
    34: "pciDeviceID",
    39: "maxThreadsPerMultiProcessor",
    40: "asyncEngineCount",
    41: "unifiedAddressing",
    50: "pciDomainID",
    75: "major",
    76: "minor",
    88: "pageableMemoryAccess",
    115: "memoryPoolsSupported",
}
MAX_THREADS_PER_BLOCK = 1024
MAX_SHARED_BYTES = 227 << 10  # the most that any card lets a kernel ask for


def properties(device: Device) -> dict[str, object]:
    card = device.card
    return {
        "name": card.name.encode(),
        "uuid": _uuid_bytes(card.uuid),
        "totalGlobalMem": card.memory,
        "major": card.compute_capability[0],
        "minor": card.compute_capability[1],
        "multiProcessorCount": card.multiprocessors,
        "pciDomainID": 0,
        "pciBusID": device.pci_bus,
        "pciDeviceID": 0,
        "maxThreadsPerBlock": MAX_THREADS_PER_BLOCK,
        "maxThreadsPerMultiProcessor": 2048,
        "sharedMemPerBlock": 48 << 10,
        "warpSize": 32,
        "asyncEngineCount": 2,
        "concurrentKernels": 1,
        "canMapHostMemory": 1,
        "unifiedAddressing": 1,
        "integrated": 0,
        "pageableMemoryAccess": 0,
        "memoryPoolsSupported": 0,
    }


def _uuid_bytes(text: str) -> bytes:
    try:
        return uuid.UUID(text[len("GPU-") :]).bytes
    except ValueError:  # tests may use short names such as "GPU-a"
        return uuid.uuid5(uuid.NAMESPACE_OID, text).bytes
