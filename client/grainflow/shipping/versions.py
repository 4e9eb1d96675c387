"""Relates the version of a module that the script has loaded to the one that workers get, which comes from its file."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import logging
import marshal
import os
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from grainflow.shipping.files import Archive
from grainflow_protocol import archives

log = logging.getLogger("grainflow")

_CLOCK_ERROR_S = 2.0  # a process's start is known only to about a second


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def sources_of(archive: Archive) -> dict[str, bytes]:
    """By the name of each module."""
    files = archives.unpack(archive.payload)
    return {module_name(path): content for path, _, content in files if path.endswith(".py")}


def loaded(name: str) -> ModuleType | None:
    """The script's own copy of a module. One that loads lazily is left out, since looking at it would run it."""
    return module if type(module := sys.modules.get(name)) is ModuleType else None


class _Load(NamedTuple):
    spec: object  # every import and reload makes a new one
    code: bytes | CodeType  # what the module ran then, as far as can be told


class StaleModules:
    """Warns when workers get a module whose file has been edited since the script loaded it."""

    def __init__(self) -> None:
        self._loads: dict[str, _Load] = {}
        self._said: dict[str, bytes] = {}  # by module, the source that was last warned of

    def check(self, name: str, module: ModuleType, source: bytes) -> bool:
        """Whether the script has another version of the module than `source`."""
        spec = vars(module).get("__spec__")
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return False  # another loader may rewrite the code, as pytest's does
        load = self._loads.get(name)
        if load is None or load.spec is not spec:
            load = self._loads[name] = _Load(spec, _code_when_loaded(spec.origin, spec.cached, source))
            self._said.pop(name, None)
        if load.code == source:
            return False
        if self._said.get(name) == source:
            return True
        if not _has_other_functions(module, source) and _outline(load.code) == _outline(source):
            self._loads[name] = _Load(spec, source)  # only comments differ, or a tool has patched the functions
            return False
        self._said[name] = source
        log.warning(
            "grainflow: %s has been edited since this script imported it. Workers run the edited version, and the "
            "script still has the old one: call importlib.reload(%s), or restart",
            *(module.__file__, name),
        )
        return True


def _code_when_loaded(path: str, cached: str | None, source: bytes) -> bytes | CodeType:
    with contextlib.suppress(OSError, ValueError, EOFError):
        status = os.stat(path)
        if max(status.st_mtime, status.st_ctime) < _process_start_s() - _CLOCK_ERROR_S:
            return source
        if cached and not sys.dont_write_bytecode:  # the import has read or written this file
            with open(cached, "rb") as file:
                if file.read(16).startswith(importlib.util.MAGIC_NUMBER):
                    code: CodeType = marshal.loads(file.read())
                    return code
    return _compiled(source)  # which leaves only the module's functions to tell by


@functools.cache
def _process_start_s() -> float:
    import psutil

    return psutil.Process().create_time()


@functools.lru_cache(64)
def _compiled(source: bytes) -> CodeType:
    try:
        return compile(source, "<grainflow>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return compile("raise SyntaxError", "<grainflow>", "exec")


def _shape(code: CodeType, *, with_functions: bool) -> object:
    """What the code does, without its line numbers."""
    if not with_functions and code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<"):
        return code.co_name
    line = code.co_firstlineno if "__firstlineno__" in code.co_names else object()  # a class, from Python 3.13
    constants = [
        _shape(each, with_functions=with_functions) if isinstance(each, CodeType) else (type(each), each)
        for each in code.co_consts
        if each != line
    ]
    return code.co_code, code.co_names, code.co_varnames, constants


def _outline(code: bytes | CodeType) -> object:
    """What a module does as it is imported, apart from the bodies of its functions."""
    return _shape(_compiled(code) if isinstance(code, bytes) else code, with_functions=False)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _has_other_functions(module: ModuleType, source: bytes) -> bool:
    """A function that the source lacks does not count, since a reload leaves those behind."""
    written: dict[str, list[object]] = {}
    for code in nested_code(_compiled(source)):
        written.setdefault(code.co_qualname, []).append(_shape(code, with_functions=True))
    return any(
        code.co_qualname in written and _shape(code, with_functions=True) not in written[code.co_qualname]
        for code in _functions_of(module)
    )


def _functions_of(module: ModuleType) -> Iterator[CodeType]:
    members = list(vars(module).values())
    classes = [each for each in members if issubclass(type(each), type) and each.__module__ == module.__name__]
    for member in members + [member for each in classes for member in vars(each).values()]:
        if type(member) in (FunctionType, staticmethod, classmethod, functools._lru_cache_wrapper):
            function = inspect.unwrap(member)
            if type(function) is FunctionType and function.__code__.co_filename == module.__file__:
                yield function.__code__


class _Kept(NamedTuple):
    archive: Archive
    sources: dict[str, bytes]
    specs: dict[str, object]  # of those modules that the script has loaded


class KeptVersions:
    """The versions that an executor's jobs use.

    Its calls may be steps of one computation, so a version changes only when the script reloads the module.
    """

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}  # by top-level name

    def names(self) -> list[str]:
        return list(self._kept)

    def choose(self, name: str, on_disk: Archive | None) -> Archive | None:
        kept = self._kept.get(name)
        if kept is not None and (on_disk is None or on_disk.digest == kept.archive.digest):
            archive, sources = kept.archive, kept.sources
        elif on_disk is None:
            return None
        else:
            archive, sources = on_disk, sources_of(on_disk)
            if kept is not None and not any(_is_reloaded(*each, kept) for each in sources.items()):
                archive, sources = kept.archive, kept.sources
        specs = {each: vars(module).get("__spec__") for each in sources if (module := loaded(each)) is not None}
        self._kept[name] = _Kept(archive, sources, specs)
        return archive


def _is_reloaded(name: str, source: bytes, kept: _Kept) -> bool:
    module, kept_source = loaded(name), kept.sources.get(name)
    if module is None:
        return False
    is_new = vars(module).get("__spec__") is not kept.specs.get(name)
    if source == kept_source:
        return is_new and name in kept.specs  # it may have been reloaded for a data file's sake
    if is_new or kept_source is None:
        return True
    # IPython's autoreload may patch the functions, and leave the module as it is.
    return _has_other_functions(module, kept_source) and not _has_other_functions(module, source)
