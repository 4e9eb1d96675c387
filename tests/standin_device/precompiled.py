"""The way from C++ to Python, for the code that is compiled into CuPy and so goes past the hook."""

import ctypes
import traceback
from collections.abc import Callable

from . import compiler
from .context import current
from .status import LAUNCH_FAILURE, CudaError

_functions: dict[str, Callable[..., None]] = {}


def called_from_cpp(function: Callable[..., None]) -> Callable[..., None]:
    """Let `forward_to_python` in include/standin/runtime.h call this by name, with integers."""
    _functions[function.__name__] = function
    return function


def install() -> None:
    handler = ctypes.c_void_p.in_dll(compiler.runtime(), "standin_python_handler")
    handler.value = ctypes.cast(_handle, ctypes.c_void_p).value


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ssize_t), ctypes.c_int)
def _handle(name, arguments, count):
    """CuPy checks none of these calls. A failure becomes a sticky fault, or its output would pass for a result."""
    scheduler = current().scheduler
    try:
        _functions[name.decode()](*arguments[:count])
    except CudaError as error:
        scheduler.fault = scheduler.fault or error.status
    except Exception:
        traceback.print_exc()
        scheduler.fault = scheduler.fault or LAUNCH_FAILURE
