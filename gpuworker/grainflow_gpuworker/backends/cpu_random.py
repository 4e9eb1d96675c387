"""A NumPy generator from a key."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


# Checkpoints that hold a generator name this class by its module, so it must not move or be renamed.
class _KeySequence(ISpawnableSeedSequence):
    """A seed from a key that is already a hash. `SeedSequence` would mix it again, at three times the cost."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(self._key, dtype, n_words)

    def spawn(self, n_children: int) -> Any:
        if self._parent is None:
            self._parent = np.random.SeedSequence(int.from_bytes(self._key))
        return self._parent.spawn(n_children)


def generator(key: bytes) -> np.random.Generator:
    sequence: Any = _KeySequence(key)
    return np.random.Generator(np.random.PCG64(sequence))
