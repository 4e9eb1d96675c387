"""Builds CUDA C++ with g++, over the headers in include/."""

import ctypes
import functools
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import batch_scan
from .build import PACKAGE, BuildError, built
from .properties import MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK

INCLUDE = PACKAGE / "include"
FLAGS = [
    *("-std=c++17", "-O1", "-fPIC", "-pipe", "-w", "-fmax-errors=1"),
    *("-fwrapv", "-fno-strict-aliasing"),  # kernels let integers overflow, and read one type as another
    "-ffp-contract=off",  # without fused multiply-adds, every CPU rounds as NumPy does
]
# CuPy starts every kernel that it generates with these.
CUPY_HEADERS = "".join(
    f"#include <cupy/{name}>\n" for name in ("complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h")
)
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?P<type>[^;\[]+?)\s*\b(?P<name>\w+)\s*\[\s*\]\s*;")


@functools.cache
def runtime() -> ctypes.CDLL:
    """Loaded globally, since every other library takes its symbols from it."""
    limits = f"-DMAX_SHARED_BYTES={MAX_SHARED_BYTES}", f"-DMAX_THREADS_PER_BLOCK={MAX_THREADS_PER_BLOCK}"
    return ctypes.CDLL(_library("runtime.so", (PACKAGE / "runtime.cpp").read_text(), *limits), ctypes.RTLD_GLOBAL)


def load_globally(name: str, source: str, *flags: str) -> None:
    """The library's functions take the place of their namesakes in whatever is loaded later."""
    runtime()
    ctypes.CDLL(_library(name, source, *flags), ctypes.RTLD_GLOBAL)


def load_kernels(source: str, options: Sequence[str], kernels: Mapping[str, str]) -> ctypes.CDLL:
    """`options` are NVRTC's. `kernels` gives the C++ expression for each name that the library is to export."""
    source = batch_scan.with_twin(source)
    source = _DYNAMIC_SHARED.sub(r"\g<type>* const \g<name> = (\g<type>*)standin::dynamic_shared_memory;", source)
    source += "".join(f"\nSTANDIN_EXPORT_KERNEL({name}, {expression})" for name, expression in kernels.items())
    header = _precompiled_cupy_headers() if source.startswith(CUPY_HEADERS) else "standin/cuda.h"
    preprocessor = [option for option in options if option.startswith(("-D", "-U", "-I"))]
    runtime()
    try:
        # With -fwhole-program, g++ drops the functions in CuPy's headers that the kernel does not call.
        flags = "-fwhole-program", f"-include{header}", *preprocessor
        return ctypes.CDLL(_library("kernels.so", source.removeprefix(CUPY_HEADERS), *flags))
    except (BuildError, OSError) as error:
        raise NotImplementedError(
            f"the stand-in device cannot run {', '.join(kernels)}, since g++ cannot build it. "
            f"Add what is missing to {INCLUDE}, or skip the test on the stand-in.\n{error}"
        ) from None


def cupy_folder() -> Path:
    return Path(sys.modules["cupy"].__file__).parent


@functools.cache
def _precompiled_cupy_headers() -> Path:
    source = '#include "standin/cuda.h"\n' + CUPY_HEADERS
    return _built("cupy.h.gch", source, "-xc++-header").with_suffix("")


def _library(name: str, source: str, *flags: str) -> str:
    return str(_built(name, source, "-shared", *flags, "-xc++"))


def _built(name: str, source: str, *flags: str) -> Path:
    command = ["g++", *FLAGS, f"-I{INCLUDE}", f"-I{cupy_folder() / '_core' / 'include'}", *flags]
    return built(name, source, command, depends_on=_headers())


@functools.cache
def _headers() -> str:
    """Changes whenever a header does. CuPy's version stands for its own."""
    files = [cupy_folder() / "_version.py", *sorted(path for path in INCLUDE.rglob("*") if path.is_file())]
    return "".join(path.read_text() for path in files)
