"""Runs uv."""

from __future__ import annotations

import os
import shutil
import subprocess

from grainflow_protocol import settings
from grainflow_protocol.environments.spec import without_secrets
from grainflow_protocol.errors import BuildError

LIMIT_S = 1800


def run_uv(*arguments: str, folder: str, variables: dict[str, str] | None = None, limit_s: float = LIMIT_S) -> str:
    """Returns its output, or raises `BuildError` with its words."""
    command = [_program(), "--quiet", "--color=never", *arguments]
    # Without the second variable, uv may break a line in the middle of a password, which would then not be hidden.
    environment = (variables or {}) | os.environ | {"UV_NO_WRAP": "1"}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s
        )
    except subprocess.TimeoutExpired:
        raise BuildError(f"uv had not finished after {limit_s / 60:g} minutes") from None
    except OSError as error:
        raise BuildError(f"uv cannot be run: {error}") from None
    if done.returncode:
        words = " ".join(without_secrets(done.stderr.decode(errors="replace")).split())
        words = words if len(words) <= 1500 else f"{words[:700]} ... {words[-800:]}"
        raise BuildError(words.removeprefix("error: ") or f"uv ended with status {done.returncode}")
    return done.stdout.decode()


def _program() -> str:
    if named := settings.variable("GRAINFLOW_UV"):
        return named
    try:
        import uv

        return uv.find_uv_bin()
    except (ImportError, FileNotFoundError):
        return shutil.which("uv") or "uv"
