"""The kernels of `cupy.random.Generator`. They are compiled into CuPy, but its wheel has their source too."""

import ctypes
import re

from . import compiler
from .launch import Kernel, launch
from .precompiled import called_from_cpp

PHILOX = 2  # in CuPy's numbering of the generators
_LAUNCH = re.compile(r"(?P<kernel>(?P<name>\w+)<[\w, ]+>)<<<bpg, tpb, 0, _stream>>>[^;]*;")
_HOST_LAUNCH = r'standin::launch("\g<name>", bpg, tpb, _stream, [=] { \g<kernel>(args...); });'


def replace_kernels() -> None:
    """Call this before CuPy loads its own."""
    folder = compiler.cupy_folder() / "random"
    source = _LAUNCH.sub(_HOST_LAUNCH, (folder / "cupy_distributions.cu").read_text())
    source = source.replace("#include <iostream>", "")  # it is unused, and slow to compile
    compiler.load_globally("random.so", source, "-includestandin/host_launch.h", f"-I{folder}")


def refuse_other_generators() -> None:
    """XORWOW and MRG32k3a are seeded through tables that only cuRAND's own wheel has."""
    from cupy.random import _generator_api

    seed_states = _generator_api.init_curand

    def init_curand(generator, *arguments):
        if generator != PHILOX:
            raise NotImplementedError("the stand-in device has no XORWOW or MRG32k3a: use cupy.random.Philox4x3210")
        seed_states(generator, *arguments)

    _generator_api.init_curand = init_curand


@called_from_cpp
def launch_from_host(name, kernel, blocks, threads, stream, arguments):
    shapes = (blocks, 1, 1), (threads, 1, 1)
    launch(ctypes.string_at(name).decode(), Kernel.from_address(kernel), *shapes, stream, arguments)
