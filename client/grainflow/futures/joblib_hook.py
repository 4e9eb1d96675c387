"""Makes `backend="grainflow"` known to joblib, whichever of the two is imported first, without importing it.

joblib has no entry points, and importing it takes several times as long as importing grainflow.
"""

from __future__ import annotations

import sys
from typing import Any

from grainflow_protocol.imports import after_import


def install() -> None:
    if (joblib := sys.modules.get("joblib")) is not None and hasattr(joblib, "register_parallel_backend"):
        _register(joblib)
    else:
        after_import("joblib", _register)


def _register(joblib: Any) -> None:
    if hasattr(joblib, "register_parallel_backend"):  # otherwise the module is a user's own file of that name
        joblib.register_parallel_backend("grainflow", _make_backend)


def _make_backend(**parameters: Any) -> Any:
    from grainflow.futures.joblib_backend import GrainflowBackend

    return GrainflowBackend(**parameters)
