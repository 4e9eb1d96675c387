"""Notices when a grain is inside a JIT compiler, so that the time counts as neither slowness nor `timeout`."""

from __future__ import annotations

import errno
import functools
import operator
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from grainflow_gpuworker.run.interruptions import HostTrouble, interrupt
from grainflow_protocol.imports import after_import

# The function through which each library compiles. If a version lacks it, its compile time counts as running time.
_ENTRY_POINTS = {
    "cupy.cuda.compiler": "_compile_module_with_cache",
    "jax._src.compiler": "compile_or_get_cached",
    "numba.core.dispatcher": "Dispatcher.compile",
    "numba.cuda.dispatcher": "CUDADispatcher.compile",
    "torch._dynamo.convert_frame": "_compile",
    "triton.runtime.jit": "JITFunction._do_compile",
}
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}


class _Thread(threading.local):
    around_compile: Callable[[], AbstractContextManager[object]] = nullcontext


_thread = _Thread()


def install() -> None:
    """Wrap each compiler now if it is loaded, or else when the user's code imports it."""
    for name, entry_point in _ENTRY_POINTS.items():
        if name in sys.modules:
            _wrap(entry_point, sys.modules[name])
        else:
            after_import(name, functools.partial(_wrap, entry_point))


def watch_this_thread(around_compile: Callable[[], AbstractContextManager[object]]) -> None:
    """From now on, each compile on the calling thread runs inside `around_compile()`."""
    _thread.around_compile = around_compile


def _wrap(entry_point: str, module: ModuleType) -> None:
    try:
        compile = operator.attrgetter(entry_point)(module)
    except AttributeError:
        return

    @functools.wraps(compile)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with _thread.around_compile():
            try:
                return compile(*args, **kwargs)
            except OSError as error:
                if error.errno in _DISK_ERRORS:
                    interrupt(HostTrouble("It was raised while a compiler wrote to this host's disk."), error)
                raise

    class_name, _, name = entry_point.rpartition(".")
    setattr(getattr(module, class_name) if class_name else module, name, watched)
