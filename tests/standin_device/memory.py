"""Device and pinned memory: both are host memory, with bounds and a budget."""

import bisect
import ctypes
import math
import mmap
import os
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .cards import FOLDER_VARIABLE, USAGE, usage_file
from .locking import locked
from .status import ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, CudaError

ALIGNMENT = 512
RUBBISH = 0xCD  # far from any sensible value, as a float or an integer
RUBBISH_BYTES = 16 << 20  # at each end of a block, since filling gigabytes would take seconds
PINNED = -1  # in place of a device number
NO_ACCESS = 0

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass(frozen=True, eq=False)
class Block:
    address: int
    device: int
    data: np.ndarray


class Memory:
    def __init__(self) -> None:
        self._blocks: list[Block] = []  # by address
        self.bytes_used: Counter[int] = Counter()  # by device
        self._usage = os.open(usage_file(os.environ[FOLDER_VARIABLE], os.getpid()), os.O_WRONLY | os.O_CREAT)
        self._count(PINNED, 0)

    def allocate(self, size: int, device: int, capacity: float) -> int:
        if size == 0:
            return 0
        with locked():
            if self.bytes_used[device] + size > capacity:
                raise CudaError(OUT_OF_MEMORY)
            return self.adopt(_guarded_rubbish(size), device)

    def adopt(self, data: np.ndarray, device: int) -> int:
        block = Block(data.ctypes.data, device, data)
        with locked():
            bisect.insort(self._blocks, block, key=_address_of)
            self._count(device, data.size)
        return block.address

    def release(self, address: int) -> None:
        with locked():
            block = self._block_at(address)
            if block is None or block.address != address:
                raise CudaError(INVALID_VALUE)
            self._blocks.remove(block)
            self._count(block.device, -block.data.size)

    def _count(self, device: int, change: int) -> None:
        self.bytes_used[device] += change
        pinned = self.bytes_used[PINNED]
        os.pwrite(self._usage, USAGE.pack(self.bytes_used.total() - pinned, pinned), 0)

    def device_of(self, address: int) -> int | None:
        """A device number, PINNED, or None for pageable memory."""
        block = self._block_at(address)
        return None if block is None else block.device

    def bytes_from(self, address: int) -> np.ndarray | None:
        """The rest of the block that holds `address`. The view keeps the block alive."""
        block = self._block_at(address)
        return None if block is None else block.data[address - block.address :]

    def view(self, address: int, size: int) -> np.ndarray:
        rest = self.bytes_from(address)
        if rest is None:
            return raw_bytes(address, size)
        if size > rest.size:
            raise CudaError(INVALID_VALUE)
        return rest[:size]

    def array(self, address: int, shape: int | tuple[int, ...], dtype: np.dtype | str) -> np.ndarray:
        """What a kernel would find at `address`, or the fault that it would meet."""
        size = np.dtype(dtype).itemsize * math.prod(np.atleast_1d(shape).tolist())
        if size == 0:
            return np.empty(shape, dtype)
        rest = self.bytes_from(address)
        if rest is None or size > rest.size:
            raise CudaError(ILLEGAL_ADDRESS)
        return rest[:size].view(dtype).reshape(shape)

    def _block_at(self, address: int) -> Block | None:
        with locked():
            position = bisect.bisect_right(self._blocks, address, key=_address_of)
            block = self._blocks[position - 1] if position else None
        return block if block and address < block.address + block.data.size else None


def raw_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _guarded_rubbish(size: int) -> np.ndarray:
    """A forbidden page follows the block, so a kernel that runs off its end faults before it harms the process."""
    guard = size + -size % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, guard + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    if _mprotect(pages.ctypes.data + guard, mmap.PAGESIZE, NO_ACCESS):
        raise CudaError(OUT_OF_MEMORY)
    start = (guard - size) // ALIGNMENT * ALIGNMENT
    data = pages[start : start + size]
    data[:RUBBISH_BYTES] = data[-RUBBISH_BYTES:] = RUBBISH
    return data


def _address_of(block: Block) -> int:
    return block.address
