"""What code may use besides the values that it holds, read from its bytecode. It errs on the side of too much."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import msgspec

from grainflow.shipping.versions import nested_code
from grainflow_protocol.script.settings import READ_ARGUMENTS

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_REFLECTING_BUILTINS = {"globals", "locals", "eval", "exec"}
_REFLECTING_ATTRIBUTES = {"__globals__", "__subclasses__", "f_globals"}
_IMPORTERS = {"__import__", "import_module", "resolve_name", "run_module"}
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")


class Uses(msgspec.Struct):
    """Journals store this."""

    names: set[str] = set()  # the globals and attributes that are read
    passed: set[str] = set()  # the names whose value is used as a whole, and not only for an attribute
    modules: set[str] = set()  # full names, of which some may be no modules
    aliases: set[tuple[str, str]] = set()  # a name, and the module that it may stand for
    whole_modules: set[str] = set()  # any of whose names may be used
    whole_packages: set[str] = set()  # top-level names, any of whose modules may be used
    other_packages: set[str] = set()  # top-level names that workers had from earlier jobs
    variables: set[str] = set()  # of the environment
    reflects: bool = False  # it may use any name of any module

    @property
    def reads_arguments(self) -> bool:
        return not READ_ARGUMENTS.isdisjoint(self.names)

    def add(self, other: Uses) -> None:
        for field in self.__struct_fields__:
            ours = getattr(self, field)
            ours |= getattr(other, field)
            setattr(self, field, ours)


class Reads:
    """Of one function, with the functions inside it."""

    def __init__(self) -> None:
        self.uses = Uses()
        self.globals: dict[str, None] = {}  # in the order of their first use
        self.attributes: dict[str, set[str]] = {}  # by the name that they are taken from


@functools.lru_cache(1024)
def reads_of(code: CodeType, package: str) -> Reads:
    """`package` is where relative imports start. Do not change the result."""
    reads = Reads()
    for each in nested_code(code):
        steps = list(_steps(each))
        _note_names(steps, reads)
        _note_imports(steps, package, reads.uses)
        if not {"environ", "getenv"}.isdisjoint(each.co_names):
            reads.uses.variables.update(
                text for text in each.co_consts if type(text) is str and _VARIABLE.fullmatch(text)
            )
    reads.uses.reflects |= "modules" in reads.attributes.get("sys", ()) or not _IMPORTERS.isdisjoint(reads.uses.names)
    return reads


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if "_FAST" in name and isinstance(argument, tuple):  # two instructions in one, from Python 3.13
            yield from zip(re.findall("(?:LOAD|STORE)_FAST", name), argument, strict=True)
        elif name != "EXTENDED_ARG":
            yield name, argument


def _note_names(steps: list[tuple[str, Any]], reads: Reads) -> None:
    uses = reads.uses
    for (step, name), (following, attribute) in itertools.pairwise([*steps, ("", "")]):
        if step in _GLOBAL_LOADS:
            reads.globals[name] = None
            uses.names.add(name)
            uses.reflects |= name in _REFLECTING_BUILTINS
        elif step in _ATTRIBUTE_LOADS:
            uses.names.add(name)
            uses.reflects |= name in _REFLECTING_ATTRIBUTES
        elif not step.startswith(_LOCAL_LOADS):
            continue
        if following in _ATTRIBUTE_LOADS and not attribute.startswith("__"):
            reads.attributes.setdefault(name, set()).add(attribute)
        else:
            uses.passed.add(name)


def _note_imports(steps: list[tuple[str, Any]], package: str, uses: Uses) -> None:
    module = value = ""  # what the current statement imports from, and the module that it is about to bind
    has_names = False
    for at, (step, name) in enumerate(steps):
        if step == "IMPORT_NAME":
            level, names = steps[at - 2][1], steps[at - 1][1]
            module, has_names = name, bool(names)
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level + name, package)
            uses.modules.add(module)
            if names == ("*",):
                uses.whole_modules.add(module)
            value = "" if has_names else module.partition(".")[0]
        elif step == "IMPORT_FROM":
            uses.names.add(name)
            value = f"{module}.{name}" if has_names else module
        elif step.startswith("STORE_") and value:
            uses.aliases.add((name, value))
            value = ""
