"""The memory in which large payloads are joined."""

import sys

import numpy as np
import pytest

from grainflow_protocol.wire import heap
from grainflow_protocol.wire.limits import MIB


@pytest.mark.parametrize("has_numpy", [True, False])
@pytest.mark.parametrize("size", [40_000, 2 * MIB - 1, 2 * MIB, 2 * MIB + 1, 5 * MIB, 17 * MIB])
def test_a_part_is_writable_aligned_and_of_its_size(size, has_numpy, monkeypatch):
    with monkeypatch.context() as patch:
        if not has_numpy:
            patch.delitem(sys.modules, "numpy")
        part = heap.allocate(size)
    part[:] = bytes([7]) * size
    array = np.frombuffer(part, "u1")
    assert (array.size, array.min(), array.flags.writeable, array.ctypes.data % 16) == (size, 7, True, 0)


def test_a_part_that_fills_its_huge_pages_starts_on_one():
    assert np.frombuffer(heap.allocate(6 * MIB - 100), "u1").ctypes.data % (2 * MIB) == 0
