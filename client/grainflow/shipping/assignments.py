"""Warns of values that the script has set on its own modules, as in `config.RATE = 5`. Workers import the source.

It knows only names that the source gives one literal value, and nothing else: any other might differ by design.
"""

from __future__ import annotations

import ast
import contextlib
import logging
import re
import reprlib
import types
from collections.abc import Iterator
from typing import Any

from grainflow.shipping import versions
from grainflow.shipping.files import Archive
from grainflow_protocol import values

log = logging.getLogger("grainflow")

# Parsing a large package would take seconds, so a module is parsed only once one of these lines looks untrue.
_ASSIGNMENT = re.compile(rb"""^\w+ *(?::[^=\n]+)?= *(?:[-+.\d(]|[rb]?["']|True|False|None).*""", re.MULTILINE)
_REFLECTION = {"globals", "locals", "vars", "exec", "__dict__", "modules"}


class Watch:
    """Of one top-level module or package."""

    def __init__(self) -> None:
        self._digest = ""
        self._stale = versions.StaleModules()
        self._sources: dict[str, bytes] = {}  # by module
        self._literals: dict[str, dict[str, Any]] = {}  # by module and name, for those that have been imported here
        self._said: set[tuple[str, str, Any]] = set()  # module, name and literal

    def check(self, archive: Archive) -> None:
        """Against the version that workers get."""
        if archive.digest != self._digest:
            self._digest, self._sources, self._literals = archive.digest, versions.sources_of(archive), {}
        for name, source in self._sources.items():
            if (module := versions.loaded(name)) is not None and not self._stale.check(name, module, source):
                self._check_module(name, vars(module))

    def changed_constants(self) -> dict[tuple[str, str], Any]:
        """By module and name, the values that the script has now for those that it was warned of."""
        return {
            (name, constant): value
            for name, constant, literal in self._said
            if (module := versions.loaded(name)) is not None
            and not _are_equal(value := vars(module).get(constant, literal), literal)
        }

    def _check_module(self, module: str, live: dict[str, Any]) -> None:
        if (literals := self._literals.get(module)) is None:
            literals = self._literals[module] = dict(_literals(self._sources[module]))
        for name, literal in list(literals.items()):
            if _are_equal(value := live.get(name, literal), literal):
                continue
            del literals[name]  # so that the source is parsed once for each version
            if (module, name, literal) in self._said or isinstance(value, types.ModuleType):
                continue
            if _is_bound_once(self._sources[module], name, literal):
                self._said.add((module, name, literal))
                log.warning(
                    "grainflow: %s.%s is %s here, but workers import %s from its source, where it is %s. "
                    "Pass the value to the function, or set it in `setup`",
                    *(module, name, reprlib.repr(value), module, reprlib.repr(literal)),
                )


def _are_equal(value: Any, literal: Any) -> bool:
    return type(value) is type(literal) and values.is_atom(value) and value == literal


def _literal(statement: ast.stmt) -> tuple[str, Any] | None:
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            with contextlib.suppress(ValueError, TypeError):
                if values.is_atom(literal := ast.literal_eval(value)):
                    return name, literal
    return None


def _literals(source: bytes) -> Iterator[tuple[str, Any]]:
    for line in _ASSIGNMENT.finditer(source):
        with contextlib.suppress(SyntaxError, ValueError):
            if pair := _literal(ast.parse(line[0]).body[0]):
                yield pair


def _is_bound_once(source: bytes, name: str, literal: Any) -> bool:
    """Whether the module's own code can give the name no other value."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return (name, literal) in map(_literal, tree.body) and sum(_may_bind(node, name) for node in ast.walk(tree)) == 1


def _may_bind(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Name(found, context) | ast.Attribute(_, found, context):
            return found in _REFLECTION or (found == name and not isinstance(context, ast.Load))
        case ast.alias(found, alias):
            return (alias or found.partition(".")[0]) in (name, "*")
        case _:
            return name in (getattr(node, "name", None), getattr(node, "rest", None))
