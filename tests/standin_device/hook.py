"""Put the stand-in under CuPy. `startup` calls this on either side of CuPy's import."""

import os
import re
import sys
from pathlib import Path
from types import ModuleType

from .cards import NCCL_VARIABLE, Machine
from .status import CudaError

# These need no driver.
LEFT_ALONE = {"check_status", "runtimeGetVersion", "_getCUDAMajorVersion", "get_build_version"}


def before_cupy_import() -> None:
    if Machine.load().broken_cupy:
        raise ImportError("libcudart.so.13: cannot open shared object file: No such file or directory")

    from cupy_backends.cuda.api import driver as cupy_driver
    from cupy_backends.cuda.api import runtime as cupy_runtime

    from . import cub, curand, driver, kernels, precompiled, runtime  # noqa: F401  (`kernels` sets a duration)

    cupy_driver.CUDADriverError.__init__ = _describe_driver_error
    _replace(cupy_runtime, runtime, cupy_runtime.CUDARuntimeError)
    _replace(cupy_driver, driver, cupy_driver.CUDADriverError)
    precompiled.install()
    cub.replace_routines()
    curand.replace_kernels()
    _replace_cublas()
    if library := os.environ.get(NCCL_VARIABLE):
        from . import nccl

        nccl.install(library)


def after_cupy_import() -> None:
    from cupy import cuda

    from . import curand, sources, thrust

    cuda.compiler._compile_module_with_cache = sources.keeping_the_source(cuda.compiler._compile_module_with_cache)
    curand.refuse_other_generators()
    for function in (thrust.sort, thrust.argsort, thrust.lexsort):
        setattr(cuda.thrust, function.__name__, _raising(cuda.runtime.CUDARuntimeError, function))


def _describe_driver_error(error: RuntimeError, status: int) -> None:
    """CuPy would ask libcuda. The driver has names of its own for the errors, but shares the runtime's sentences."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    header = Path(find_nvidia_header_directory("cudart"), "cuda.h").read_text()
    names = {int(number): name for name, number in re.findall(r"\b(CUDA_ERROR_\w+) *= *(\d+)", header)}
    sentence = str(CUDARuntimeError(status)).partition(": ")[2]
    error.status = status
    RuntimeError.__init__(error, f"{names.get(status, 'CUDA_ERROR_UNKNOWN')}: {sentence}")


def _replace(real: ModuleType, standin: ModuleType, error_type: type[Exception]) -> None:
    from . import trampolines

    names = [name for name in trampolines.replaceable_names(real) if name not in LEFT_ALONE]
    functions = {name: getattr(standin, name, None) or _missing(real, name) for name in names}
    trampolines.redirect(real, {name: _raising(error_type, function) for name, function in functions.items()})


def _replace_cublas() -> None:
    """The real module cannot be imported without cuBLAS itself."""
    from cupy_backends.cuda import libs
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    from . import cublas

    def look_up(name: str):
        if name.startswith("_"):
            raise AttributeError(name)
        return _missing(module, name)

    module = ModuleType(f"{libs.__name__}.cublas")
    vars(module).update(cublas.CONSTANTS, __getattr__=look_up)
    for function in (cublas.create, cublas.destroy, cublas.gemmEx):
        setattr(module, function.__name__, _raising(CUDARuntimeError, function))
    libs.cublas = sys.modules[module.__name__] = module


def _missing(module: ModuleType, name: str):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"the stand-in device has no {module.__name__}.{name}")

    return refuse


def _raising(error_type: type[Exception], function):
    """`function`, with the stand-in's errors turned into CuPy's."""

    def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except CudaError as error:
            raise error_type(error.status) from None

    return call
