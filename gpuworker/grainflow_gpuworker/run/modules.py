"""A client's own modules on a worker. Each version is a namespace, which is in `sys.modules` only while it runs."""

from __future__ import annotations

import contextlib
import filecmp
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from grainflow_gpuworker.host.cache import FolderLock
from grainflow_protocol import archives
from grainflow_protocol.wire.messages import JobEnvironment

Importing = Callable[[], AbstractContextManager[None]]

_IMPORTERS = {"__import__", "import_module", "resolve_name"}


class Namespace:
    def __init__(self, importing: Importing) -> None:
        """Each module's code runs inside `importing()`."""
        self._importing = importing
        self.versions: dict[str, str] = {}  # by top-level name, the digests that its jobs expect
        self.folders: dict[str, FolderLock] = {}  # the modules that have been fetched
        self._names: set[str] = set()
        self._mentions: dict[str, set[str]] = {}  # by top-level name, the words in its code that may name a module
        self._set_aside: dict[str, ModuleType] = {}

    def admits(self, environment: JobEnvironment) -> bool:
        if any(self.versions.get(name, digest) != digest for name, digest in environment.versions.items()):
            return False
        return all(name in environment.versions or environment.has_module(name) for name in self.folders)

    def add(self, name: str, folder: FolderLock) -> None:
        self.folders[name] = folder
        sys.path.append(folder.path)  # for the processes that a grain spawns

    def reached_from(self, names: Iterable[str]) -> dict[str, FolderLock]:
        """These top-level modules, and those that they mention in turn, of all that have been fetched."""
        found: dict[str, FolderLock] = {}
        todo = list(names)
        while todo:
            if (name := todo.pop()) in self.folders and name not in found:
                found[name] = self.folders[name]
                words = self._mentions.get(name, set())
                todo += self.folders if words & _IMPORTERS else words & self.folders.keys()
        return found

    def mentions(self, names: Iterable[str], words: Set[str]) -> bool:
        return any(self._mentions.get(name, set()) & words for name in names)

    def adopt(self, other: Namespace, names: Collection[str]) -> None:
        """Share these modules as another has loaded them. This one must be installed, and must lack them."""
        for name in names:
            self.add(name, other.folders[name])
            self.versions[name], self._mentions[name] = other.versions[name], other._mentions.setdefault(name, set())
        adopted = {name: module for name, module in other._set_aside.items() if name.partition(".")[0] in names}
        self._names.update(adopted)
        sys.modules.update(adopted)

    def install(self) -> None:
        sys.path += [folder.path for folder in self.folders.values()]
        sys.modules.update(self._set_aside)
        self._set_aside = {}

    def uninstall(self) -> None:
        if paths := {folder.path for folder in self.folders.values()}:
            sys.path[:] = [path for path in sys.path if path not in paths]
        self._set_aside = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}

    def holds(self, code: Any) -> bool:
        """Whether this class or function belongs to one of the modules that `uninstall` has set aside."""
        with contextlib.suppress(KeyError, AttributeError):
            return operator.attrgetter(code.__qualname__)(self._set_aside[code.__module__]) is code
        return False

    def spec_for(self, name: str) -> ModuleSpec | None:
        folder = self.folders[top := name.partition(".")[0]].path
        base = os.path.join(folder, *name.split("."))
        package, module = os.path.join(base, "__init__.py"), f"{base}.py"
        if (path := next(filter(os.path.isfile, (package, module)), None)) is not None:
            spec = _source_spec(name, folder, path, self._importing, self._mentions.setdefault(top, set()))
        elif os.path.isdir(base):
            spec = ModuleSpec(name, None, is_package=True)
        else:
            return None
        if path != module:
            spec.submodule_search_locations = [base]
        self._names.add(name)
        return spec


def _source_spec(name: str, folder: str, path: str, importing: Importing, mentions: set[str]) -> ModuleSpec:
    with open(os.path.join(folder, archives.ORIGIN), "rb") as file:
        original = os.fsdecode(file.read()) + path.removeprefix(folder)
    # If this host has the client's own file, `__file__` names that one, since the files around it are there too.
    is_here = os.path.isfile(original) and filecmp.cmp(path, original, shallow=False)
    spec = ModuleSpec(name, _Loader(name, path, original, importing, mentions), origin=original if is_here else path)
    spec.has_location = True
    return spec


class _Loader(SourceFileLoader):
    """Compiles under the client's path, so that tracebacks show the source there."""

    def __init__(self, name: str, path: str, original: str, importing: Importing, mentions: set[str]) -> None:
        super().__init__(name, path)
        self._original, self._importing, self._mentions = original, importing, mentions

    def exec_module(self, module: ModuleType) -> None:
        with self._importing():
            super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self.get_data(self.path), self._original, "exec", dont_inherit=True)
        todo = [code]
        while todo:
            body = todo.pop()
            words = [*body.co_names, *(each for each in body.co_consts if type(each) is str and len(each) < 100)]
            self._mentions.update(word.partition(".")[0] for word in words)
            todo += [each for each in body.co_consts if type(each) is CodeType]
        return code


class Finder:
    """Comes first in `sys.meta_path`, so that the client's version wins over one that the worker has."""

    def __init__(self, namespace_with: Callable[[str, bool], Namespace | None]) -> None:
        self._namespace_with = namespace_with

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        top, dot, _ = name.partition(".")
        namespace = self._namespace_with(top, not dot)
        return None if namespace is None else namespace.spec_for(name)
