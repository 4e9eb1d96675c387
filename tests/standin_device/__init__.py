"""A strict stand-in for the CUDA runtime and NVML, under the real CuPy and pynvml wheels.

Start a process on it; its descendants inherit it, and need not know::

    if reason := standin_device.unavailable_reason():
        pytest.skip(reason)
    cards = [Card(name="Fast", memory=64 << 20), Card(name="Slow", speed=0.5)]
    subprocess.run(command, env=os.environ | standin_device.environment(tmp_path, cards))
    standin_device.memory_of(tmp_path, pid)   # device and pinned bytes, seen from outside

Or run any command on it, such as the tests that want a real GPU::

    PYTHONPATH=tests uv run python -m standin_device pytest -m gpu

Inside such a process::

    from standin_device import control, kernels

    kernels.fill(array, 1.5, seconds=0.1)   # also add(a, b, out) and scale(array, factor)
    control.timeline()                      # every copy, memset and kernel, with its modelled times
    control.counters()                      # device synchronises, device bytes, pinned bytes
    control.inject_fault(700)               # sticky, once the current stream gets there
    control.set_kernel_seconds("cupy_add", 0.01)

Work runs as late as is legal, so a missing wait gives a wrong answer. A query says "not yet" one to
three times, by seed, before it runs the work. Memory is finite and starts as rubbish. Durations are
zero unless set; each card has one compute engine and one copy engine per direction.

Kernels compute from their own source, which g++ builds over the headers in include/ and the CPU runs.
So does `cupy.random.Generator` with Philox. NVRTC also compiles every kernel but CuPy's own, to check it.
A bad pointer, an overrun past an allocation's last page, a failed `assert` and a trap are sticky faults.
Builds are cached in .build_cache.

- Computed in NumPy, since they ship only as GPU code: CUB's routines over whole arrays, Thrust's sorts,
  and cuBLAS's product of two matrices. The scan along an axis has a faster twin: see `batch_scan`.
- Raise NotImplementedError: XORWOW, MRG32k3a, the rest of cuBLAS, and kernels with inline PTX or with
  a function that include/ lacks. cuFFT, cuSOLVER, cuSPARSE and cuRAND's host API, which is behind
  `cupy.random.rand`, fail to import or to start.
- Not modelled: a GPU's rounding, the bits of cuRAND's normals, and races between threads. Threads run one
  at a time, so one that spins until another writes never ends.

Each process has a card's memory and engines to itself. The timings are a model's, never a GPU's.

`environment(nccl=True)` adds NCCL, under CuPy's own binding: see `nccl`.

`standin_device.nvrtc.compile_cubin(source)` compiles a kernel in any process, with no stand-in.
"""

from . import nvrtc
from .cards import Card, MigSlice
from .host import environment, memory_of, unavailable_reason

__all__ = ["Card", "MigSlice", "environment", "memory_of", "nvrtc", "unavailable_reason"]
