"""Makes PyTorch share a GPU with CuPy. Nothing here imports PyTorch: that is left to the user's code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from grainflow_protocol.imports import after_import

# PyTorch has an exception type for its own allocator. Allocation failures in CUDA's libraries are RuntimeErrors.
_SHORTAGES = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED", "CUFFT_ALLOC_FAILED")


class Torch:
    """Does nothing until a PyTorch that can use the GPU has been imported."""

    def __init__(self, memory_fraction: float = 1.0) -> None:
        self._memory_fraction = memory_fraction
        self._module: Any = None
        self._cuda: Any = None

    def watch_for_import(self, then: Callable[[], object]) -> None:
        """Call `then` on the thread that imports PyTorch, before its `import` returns."""

        def imported(module: Any) -> None:
            self._adopt(module)
            then()

        after_import("torch", imported)

    @property
    def cuda(self) -> Any:
        """`torch.cuda`, or None."""
        module = sys.modules.get("torch")
        if module is not self._module and module is not None and not getattr(module.__spec__, "_initializing", False):
            self._adopt(module)
        return self._cuda

    def _adopt(self, module: Any) -> None:
        try:
            if module.cuda.is_available():
                module.cuda.init()
                if self._memory_fraction < 1:
                    module.cuda.set_per_process_memory_fraction(self._memory_fraction)
                self._cuda = module.cuda
        except (AttributeError, RuntimeError):
            pass  # it is another module of that name, or the user's first call will meet the same failure
        self._module = module

    def use_stream(self, pointer: int) -> int:
        """Make a stream PyTorch's current one on the calling thread. Returns the previous one."""
        was = self.current_stream()
        if was != pointer:
            self._cuda.set_stream(self._cuda.ExternalStream(pointer))
        return was

    def current_stream(self) -> int:
        return int(self._cuda.current_stream().cuda_stream)

    def is_out_of_memory(self, error: BaseException) -> bool:
        if self.cuda is None or not isinstance(error, RuntimeError):
            return False
        return isinstance(error, self._cuda.OutOfMemoryError) or any(words in str(error) for words in _SHORTAGES)

    def release_memory(self) -> None:
        if self.cuda is not None:
            self._cuda.empty_cache()
