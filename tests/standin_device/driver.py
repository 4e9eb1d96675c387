"""Replacements for `cupy_backends.cuda.api.driver`, under CuPy's names."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import compiler
from .context import healthy, started
from .launch import Kernel, launch
from .properties import MAX_SHARED_BYTES, MAX_THREADS_PER_BLOCK
from .status import INVALID_VALUE, NOT_FOUND, CudaError

ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0


@dataclass
class Module:
    """The CPU cannot run `image`, so `sources` fills in what it was compiled from."""

    image: bytes
    source: str | None = None
    options: Sequence[str] = ()
    kernels: Mapping[str, str] = field(default_factory=dict)  # the C++ expression for each name

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        return compiler.load_kernels(self.source, self.options, self.kernels)


@dataclass
class Function:
    name: str
    kernel: Kernel


def ctxGetCurrent():
    return started().thread.device + 1


def ctxGetDevice():
    return started().thread.device


def moduleLoadData(image):
    return healthy().register(Module(bytes(image)))


def moduleUnload(module):
    started().forget(module)


def moduleGetFunction(module, name):
    context = healthy()
    loaded = context.lookup(module, Module)
    if name not in loaded.kernels:
        if name.encode() + b"\0" in loaded.image or loaded.source is None:
            raise NotImplementedError(f"the stand-in device cannot run {name}, since it cannot find it in a source")
        raise CudaError(NOT_FOUND)
    return context.register(Function(name, Kernel.in_dll(loaded.library, f"standin_kernel_{name}")))


def funcGetAttribute(attribute, function):
    return MAX_THREADS_PER_BLOCK if attribute == ATTRIBUTE_MAX_THREADS_PER_BLOCK else 0


def funcSetAttribute(function, attribute, value):
    healthy().lookup(function, Function)


def launchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra):
    launched = healthy().lookup(function, Function)
    if shared_bytes > MAX_SHARED_BYTES:
        raise CudaError(INVALID_VALUE)
    launch(launched.name, launched.kernel, (grid_x, grid_y, grid_z), (block_x, block_y, block_z), stream, arguments)
