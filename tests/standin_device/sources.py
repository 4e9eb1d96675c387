"""Catches each source that CuPy compiles, for g++ to build."""

import contextlib
import functools
import re

from .build import exclusively, folder_for
from .compiler import CUPY_HEADERS
from .context import started
from .driver import Module

_CUPYS_KERNEL = re.compile(r"__global__ void (cupyx?_\w+)\(")
# A cubin has a bank of constants for each kernel, and PTX has an entry. A name with _Z is mangled.
_UNMANGLED_KERNEL = re.compile(rb"(?:\.nv\.constant0\.|\.entry )(?!_Z)(\w+)")


def keeping_the_source(compile_module):
    """Wraps CuPy's `_compile_module_with_cache`."""

    @functools.wraps(compile_module)
    def compile_and_keep(source, options=(), **keywords):
        cupys_kernels = _CUPYS_KERNEL.findall(source) if source.startswith(CUPY_HEADERS) else []
        # NVRTC checks that a kernel is valid CUDA. CuPy's own need no such check, and some would take seconds.
        # An empty source still tries NVRTC, the card's architecture and CuPy's cache.
        checked = "" if cupys_kernels else source
        # CuPy starts NVRTC anew for each set of options, and macros mean nothing to an empty source.
        checked_options = tuple(option for option in options if checked or not option.startswith("-D"))
        with exclusively(folder_for("nvrtc", checked)):
            compiled = compile_module(checked, checked_options, **keywords)
        if keywords.get("to_ltoir"):
            return compiled
        module = started().lookup(compiled.ptr, Module)
        names = cupys_kernels or [name.decode() for name in _UNMANGLED_KERNEL.findall(module.image)]
        templates = {name: expression for expression, name in (compiled.mapping or {}).items()}
        module.source, module.options = source, options
        module.kernels = {name: name for name in names} | templates
        with contextlib.suppress(NotImplementedError):  # which is raised again if one of its kernels is asked for
            module.library  # noqa: B018  (g++ runs now, since a worker excuses the time that a compile takes)
        return compiled

    return compile_and_keep
