"""Files built by gcc and g++, cached by content. Of the processes that want one, one builds it and the rest wait."""

import contextlib
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CACHE = PACKAGE / ".build_cache"


class BuildError(Exception):
    """Carries the compiler's log."""


def shared_library(name: str, source: str) -> Path:
    """From C."""
    return built(name, source, ["gcc", "-shared", "-fPIC", "-Wall", f"-Wl,-soname,{name}", "-xc"])


def built(name: str, source: str, command: Sequence[str], depends_on: str = "") -> Path:
    """The output of `command` for `source`, which is kept beside it for the compiler's messages to point into."""
    folder = folder_for(name, source, *command, depends_on)
    output = folder / name
    if output.exists():
        return output
    with exclusively(folder):
        if not output.exists():
            source_file = folder / output.stem
            source_file.write_text(source)
            # A compiler can outlive a process that is killed, so each process has a draft of its own.
            draft = folder / f"draft-{os.getpid()}"
            compiler = subprocess.run([*command, source_file, "-o", draft], capture_output=True, text=True)
            if compiler.returncode:
                raise BuildError(compiler.stderr)
            draft.replace(output)
    return output


def folder_for(*key: str) -> Path:
    return CACHE / hashlib.sha256(repr((os.uname().machine, key)).encode()).hexdigest()[:16]


@contextlib.contextmanager
def exclusively(folder: Path):
    """Keeps out other threads and other processes. The lock goes with its process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
