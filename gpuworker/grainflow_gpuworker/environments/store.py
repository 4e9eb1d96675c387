"""The host's environments, in a folder with a bound. All of a user's supervisors share it, by file locks.

An environment is complete once its record is written, and is never removed while somebody holds its lock.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import sys
from pathlib import Path

import msgspec

from grainflow_gpuworker.environments.cards import CPU, Target
from grainflow_gpuworker.host.cache import FolderLock, remove
from grainflow_gpuworker.host.installation import find_installation
from grainflow_protocol import settings
from grainflow_protocol.environments.spec import EnvSpec
from grainflow_protocol.environments.uv import run_uv
from grainflow_protocol.errors import BuildError

DEFAULT_LIMIT = "30GiB"

_RECORD = "grainflow.json"
_ENTRY = re.compile(r"[0-9a-f]{24}")
_PACKAGES = ("grainflow", "grainflow_broker", "grainflow_gpuworker", "grainflow_protocol")


class _Record(msgspec.Struct):
    size: int
    notes: list[str]


class Ready:
    """A Python that has the environment and this host's grainflow. It stays until this is closed or dropped."""

    def __init__(self, lock: FolderLock | None = None, notes: list[str] | None = None) -> None:
        """With no lock, it is the Python that is running."""
        self._lock = lock
        self.notes = notes or []  # where it differs from what was asked for; each reads after the host's name
        self.python = sys.executable if lock is None else os.path.join(lock.path, "bin", "python")
        self.variables: dict[str, str] = {}
        if lock is not None:
            path = os.pathsep.join([os.path.dirname(self.python), *os.get_exec_path()])
            self.variables = {"PATH": path, "VIRTUAL_ENV": lock.path, "GRAINFLOW_IMPORT_PATH": ""}

    def hold_across_exec(self) -> None:
        if self._lock is not None:
            os.set_inheritable(self._lock.descriptor, True)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()


def root() -> Path:
    cache = settings.variable("XDG_CACHE_HOME") or "~/.cache"
    home = settings.variable("GRAINFLOW_HOME") or f"{cache}/grainflow"
    return Path(settings.variable("GRAINFLOW_ENV_DIR") or f"{home}/envs").expanduser().absolute()


def find(spec: EnvSpec, target: Target = CPU) -> Ready | None:
    """The environment, if it needs no building. This never waits."""
    if _is_running_in(spec, target):
        return Ready()
    folder = _folder(spec, target)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        lock = FolderLock(str(folder), fcntl.LOCK_SH | fcntl.LOCK_NB)
        ready = Ready(lock, msgspec.json.decode((folder / _RECORD).read_bytes(), type=_Record).notes)
        os.stat(ready.python)  # a link to an interpreter that may since have been removed
        os.utime(folder / _RECORD)
        return ready
    return None


def provide(spec: EnvSpec, target: Target = CPU) -> Ready:
    """Find or build the environment. Raises `BuildError`."""
    if (ready := find(spec, target)) is not None:
        return ready
    folder = _folder(spec, target)
    try:
        limit = settings.parse_size(settings.variable("GRAINFLOW_ENV_CACHE") or DEFAULT_LIMIT, "GRAINFLOW_ENV_CACHE")
        root().mkdir(parents=True, exist_ok=True)
        with (root() / f"{folder.name[:2]}.lock").open("w") as turn:  # few names, so that they need no removing
            fcntl.flock(turn, fcntl.LOCK_EX)
            while (ready := find(spec, target)) is None:
                _build(spec, target, folder)
        _trim(limit)
    except (OSError, ValueError) as error:
        raise BuildError(str(error)) from None
    return ready


def _build(spec: EnvSpec, target: Target, folder: Path) -> None:
    from grainflow_gpuworker.environments.building import build

    remove(str(folder))  # what an interrupted build has left
    folder.mkdir(0o700)
    with contextlib.closing(FolderLock(str(folder))):
        try:
            notes = build(spec, target, folder, _code(), _uv)
            os.stat(folder / "bin" / "python")
            size = sum(os.lstat(f"{parent}/{name}").st_size for parent, _, names in os.walk(folder) for name in names)
            (folder / _RECORD).write_bytes(msgspec.json.encode(_Record(size, notes)))
        except BaseException:
            remove(str(folder))
            raise


def _uv(*arguments: str) -> str:
    return run_uv(*arguments, folder=str(root()), variables={"UV_CACHE_DIR": str(root() / "uv")})


def _trim(limit: int) -> None:
    """Remove unfinished environments, and the least recently used past the limit."""
    entries = []
    for folder in (each for each in root().iterdir() if _ENTRY.fullmatch(each.name)):
        try:
            record = folder / _RECORD
            entries.append(
                (record.stat().st_mtime, msgspec.json.decode(record.read_bytes(), type=_Record).size, folder)
            )
        except (OSError, msgspec.DecodeError):
            entries.append((0.0, 0, folder))
    total = before = sum(size for _, size, _ in entries)
    for used_s, size, folder in sorted(entries):
        if (total > limit or not used_s) and _evict(folder):
            total -= size
    if total < before:  # uv's cache has links to the same files, which would keep their space
        with contextlib.suppress(BuildError):
            variables = {"UV_LOCK_TIMEOUT": "1"}  # it would wait for other builds
            run_uv("cache", "clean", "--cache-dir", str(root() / "uv"), folder=str(root()), variables=variables)


def _evict(folder: Path) -> bool:
    try:
        with (root() / f"{folder.name[:2]}.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.closing(FolderLock(str(folder), fcntl.LOCK_EX | fcntl.LOCK_NB)):
                (folder / _RECORD).unlink(missing_ok=True)
                remove(str(folder))
    except OSError:
        return False
    return True


def _folder(spec: EnvSpec, target: Target) -> Path:
    key = msgspec.msgpack.encode((spec, target, _code(), os.uname().machine))
    return root() / hashlib.sha256(key).hexdigest()[:24]


@functools.cache
def _code() -> list[str]:
    """The folders of grainflow's packages. It is on no index, and a worker must match its supervisor anyway."""
    import importlib.util

    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    return [os.path.realpath(os.path.dirname(spec.origin or "")) for spec in specs]


def _is_running_in(spec: EnvSpec, target: Target) -> bool:
    """Whether the spec is a copy of what this process has, as on the client's own machine."""
    if not spec.is_copy or spec.python != "{}.{}".format(*sys.version_info):
        return False
    found = find_installation()
    have = {f"{name}=={version.partition('+')[0]}" for name, version in found.wheels.items()}
    if not have.issuperset((*spec.requirements, *spec.constraints)) or not found.wheels.keys() >= set(spec.local):
        return False
    if not target.builds:
        return True
    torch = found.wheels.get("torch")
    release = None if torch is None else tuple(map(int, re.findall(r"\d+", torch)[:2]))
    return any(
        build.cuda == found.cupy_cuda
        and (release is None or (build.cuda == found.torch_cuda and build.first <= release < build.before))
        and (torch is None or torch.endswith(build.backend))
        for build in target.builds
    )
