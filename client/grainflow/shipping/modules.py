"""Which modules are the user's own: whatever was not installed from an index."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys

from grainflow.shipping import files
from grainflow_protocol import archives
from grainflow_protocol.wire import limits

OUR_PACKAGES = {"grainflow", "grainflow_broker", "grainflow_gpuworker", "grainflow_protocol"}
_NEVER_SENT = {"__main__", "__mp_main__", *OUR_PACKAGES, *sys.stdlib_module_names}
_PYTHONS = tuple(
    os.path.join(prefix, asset_store, "")
    for prefix in {sys.prefix, sys.base_prefix}
    for asset_store in ("lib", "lib64", "Lib", "DLLs")
)
_COMPILED = (".so", ".pyd")

Found = tuple[list[files.Listed], list[archives.File]]


@functools.lru_cache(256)
def is_installed(path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path:
        return True
    is_versioned = f"python{sys.version_info.major}" in path or sys.platform == "win32"
    return is_versioned and (path + os.sep).startswith(_PYTHONS)


def _names_in(folder: str) -> set[str]:
    with os.scandir(folder) as entries:
        return {entry.name.removesuffix(".py") for entry in entries if entry.name.endswith(".py") or entry.is_dir()}


@functools.cache
def _installed_by_hand(folder: str) -> frozenset[str]:
    """The top-level names of distributions that were installed from a path or a URL."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for info in [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".dist-info")]:
            if os.path.exists(os.path.join(info, "direct_url.json")) and _lines(info, "INSTALLER") != ["conda"]:
                names.update(line.split(",")[0].split("/")[0].removesuffix(".py") for line in _lines(info, "RECORD"))
                names.update(_lines(info, "top_level.txt"))
    return frozenset(names)


def _lines(folder: str, name: str) -> list[str]:
    with contextlib.suppress(OSError), open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
        return file.read().split()
    return []


class Catalogue:
    """The top-level names that a worker should ask this client about. It may list some that are no modules."""

    def __init__(self) -> None:
        self._key: object = None
        self._text = ""
        self._by_hand: set[str] = set()
        self._imported: set[str] = set()
        self._seen: set[str] = set()
        self._found: dict[tuple[object, ...], tuple[files.Stamps, Found]] = {}  # every job asks again

    def text(self) -> str:
        key: list[object] = [len(sys.modules), len(sys.path)]
        for entry in sys.path:
            if type(entry) is str and not is_installed(entry):
                try:
                    key.append(files.stamp(os.stat(entry or ".")))
                except OSError:
                    key.append(None)
        if key != self._key:
            names = {name for name in self._names() if name.isidentifier()} - _NEVER_SENT
            self._key, self._text = key, f" {' '.join(sorted(names))} "
        return self._text

    def _names(self) -> set[str]:
        names: set[str] = set()
        for entry in [entry for entry in sys.path if type(entry) is str]:
            if is_installed(entry):
                self._by_hand |= _installed_by_hand(entry)
            else:
                with contextlib.suppress(OSError):
                    names |= _names_in(entry or ".")
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            # Not `getattr`, which would run a module that loads lazily.
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                if "." not in name and not is_installed(object.__getattribute__(sys.modules[name], "__file__")):
                    self._imported.add(name)
        return names | self._by_hand | self._imported

    def files_of(self, name: str, *, with_compiled: bool = False) -> Found | None:
        """A module's files, and a note of where they are. `None` if a worker must use its own."""
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        if spec is None:
            return None
        paths = list(spec.submodule_search_locations or ()) or [spec.origin or ""]
        key = name, with_compiled, *paths
        if (known := self._found.get(key)) is not None and known[0].hold():
            return known[1]
        if not os.path.exists(paths[0]) or (is_installed(paths[0]) and name not in self._by_hand):
            return None
        stamps = files.Stamps(paths, _is_clutter)
        if spec.submodule_search_locations is None:
            if not paths[0].endswith((".py", *_COMPILED)):
                return None
            listed = files.walk(name + os.path.splitext(paths[0])[1], paths[0], _is_clutter)
        else:
            found = {each[0]: each for path in reversed(paths) for each in files.walk(name, path, _is_clutter)}
            listed = list(found.values())
        if not with_compiled and any(path.endswith(_COMPILED) for _, path, _ in listed):
            return None  # it was built for this machine, and could not be loaded twice
        origin = os.fsencode(os.path.dirname(os.path.abspath(paths[0])))
        self._found[key] = stamps, (_code_and_small_data(listed), [(archives.ORIGIN, False, origin)])
        return self._found[key][1]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _code_and_small_data(listed: list[files.Listed]) -> list[files.Listed]:
    chosen, room = [], limits.PACKAGE_DATA_BYTES
    for name, path, status in sorted(listed, key=lambda each: (each[2].st_size, each[0])):
        is_code = name.endswith((".py", *_COMPILED))
        room -= 0 if is_code else status.st_size
        if room >= 0 or is_code:
            chosen.append((name, path, status))
    return chosen
