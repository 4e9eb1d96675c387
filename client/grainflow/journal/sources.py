"""The part of the user's modules that a job can reach, in the version that its workers get.

A module's import runs all its statements. So all count, but for plain definitions of names that no code which counts
ever mentions. An edit to the function that draws the plots therefore leaves a checkpoint valid.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator

from grainflow.journal.fingerprint import digest_of
from grainflow.journal.uses import Uses, reads_of
from grainflow.shipping.files import Archive
from grainflow.shipping.versions import module_name
from grainflow_protocol import archives
from grainflow_protocol.wire import limits

_PARSED_BYTES = limits.MIB  # a package with more source would take many seconds to read, so all of it counts
_IMPORT = re.compile(rb"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)
# Text that a library may look up, as in "Config", "models:Net" or a table's query "x > @LIMIT".
_NAMED = re.compile(r"(?:^|(?<=[.:]))\w+$|(?<=@)\w+")
_HARMLESS_CALLS = {"dataclass", "field", "cache", "lru_cache", "cached_property"}
_HARMLESS_CALLS |= {"property", "staticmethod", "classmethod"}


class Package:
    """A top-level module or package."""

    def __init__(self, archive: Archive) -> None:
        self.files = {path: content for path, _, content in archives.unpack(archive.payload)}
        del self.files[archives.ORIGIN]
        self.paths = {module_name(path): path for path in sorted(self.files, key=len) if path.endswith(".py")}
        self.is_large = sum(len(self.files[path]) for path in self.paths.values()) > _PARSED_BYTES


class _Statement:
    def __init__(self, node: ast.stmt, package: str) -> None:
        self.names = _defined_by(node)
        """Empty if it may do more than define them."""
        self.digest = digest_of(ast.dump(node).encode())
        self._node, self._package = node, package

    @functools.cached_property
    def uses(self) -> Uses:
        texts = [each.value for each in ast.walk(self._node) if isinstance(each, ast.Constant)]
        uses = Uses({name for text in texts if type(text) is str for name in _NAMED.findall(text)})
        with contextlib.suppress(SyntaxError):  # workers cannot import the module either
            code = compile(ast.Module([self._node], []), "", "exec", dont_inherit=True)
            uses.add(reads_of(code, self._package).uses)
        return uses


class Reach:
    """Follows imports and names from `start`, until no more are found."""

    def __init__(self, start: Uses, find: Callable[[str], Package | None]) -> None:
        self.uses = Uses()  # with those of the modules' own code
        self.uses.add(start)
        self.packages: dict[str, Package] = {}
        self.modules: dict[str, list[_Statement]] = {}
        self._find = find
        self._counted: set[_Statement] = set()
        while self._add_modules() | self._add_statements():
            pass

    def parts(self) -> dict[str, str]:
        """Digests, each under a phrase that names it."""
        parts: dict[str, bytes] = {}
        for module, statements in self.modules.items():
            outline = []
            for statement in filter(self._counted.__contains__, statements):
                outline.append(digest_of(repr(statement.names).encode()) if statement.names else statement.digest)
                for name in statement.names:
                    parts[f"{module}.{name}"] = digest_of(parts.get(f"{module}.{name}", b""), statement.digest)
            parts[f"the module {module}"] = digest_of(*outline)
        return {name: digest.hex() for name, digest in parts.items()}

    def _add_modules(self) -> bool:
        uses, count = self.uses, len(self.modules) + len(self.packages)
        entire = uses.whole_packages | (uses.other_packages if uses.reflects else set())
        for top in {name.partition(".")[0] for name in uses.modules | entire} - self.packages.keys():
            if (package := self._find(top)) is not None:
                self.packages[top] = package
                if package.is_large:
                    sources = b"\n".join(package.files[path] for path in package.paths.values())
                    uses.whole_packages.update(name.decode() for name in _IMPORT.findall(sources))
        imported = {parent for name in uses.modules for parent in _with_parents(name)}
        for package in self.packages.values():
            for name, path in () if package.is_large else package.paths.items():
                if name not in self.modules and self._is_reached(name, imported):
                    self.modules[name] = _statements(path, package.files[path])
        return len(self.modules) + len(self.packages) > count

    def _is_reached(self, module: str, imported: set[str]) -> bool:
        """A package's modules are also its attributes."""
        parent, _, last = module.rpartition(".")
        if module in imported or not parent:
            return True
        return self._is_reached(parent, imported) and (last in self.uses.names or self._is_whole(parent))

    def _is_whole(self, module: str) -> bool:
        uses, parent = self.uses, module.rpartition(".")[0]
        if uses.reflects or module in uses.whole_modules or module in uses.whole_packages:
            return True
        names = {module.rpartition(".")[2], *(alias for alias, other in uses.aliases if other == module)}
        return not uses.passed.isdisjoint(names) or (bool(parent) and self._is_whole(parent))

    def _add_statements(self) -> bool:
        count = len(self._counted)
        for module, statements in self.modules.items():
            is_whole = self._is_whole(module)
            for statement in statements:
                is_used = is_whole or not statement.names or not self.uses.names.isdisjoint(statement.names)
                if is_used and statement not in self._counted:
                    self._counted.add(statement)
                    self.uses.add(statement.uses)
        return len(self._counted) > count


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


@functools.lru_cache(256)
def _statements(path: str, source: bytes) -> list[_Statement]:
    package = path.rpartition("/")[0].replace("/", ".")
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        body = [ast.Assert(ast.Constant(source, lineno=1, col_offset=0), lineno=1, col_offset=0)]
    return [_Statement(each, package) for node in body for each in _on_import(node)]


def _on_import(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), _, otherwise):
            return otherwise
        case _:
            return [node]


def _defined_by(node: ast.stmt) -> list[str]:
    """The names that a statement defines, if it does nothing else."""
    names: list[str] = []
    match node:
        case ast.Expr(ast.Constant()):
            return ["__doc__"]
        case ast.Import(aliases) | ast.ImportFrom(_, aliases, 0):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in aliases]
            if all(module.partition(".")[0] in sys.stdlib_module_names - {"__future__"} for module in modules):
                names = [each.asname or each.name.partition(".")[0] for each in aliases]
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
            names = [name]
        case ast.Assign([ast.Name(name)]):
            names = [name]
    # Python itself looks for names such as a module's `__getattr__`.
    is_special = any(name == "*" or name.startswith("__") for name in names)
    return [] if is_special or not _is_harmless(node) else names


def _is_harmless(node: ast.AST) -> bool:
    """Whether running this part of a statement calls none of the user's code, and changes nothing."""
    called: list[ast.expr] = getattr(node, "decorator_list", [])
    inner = list(ast.iter_child_nodes(node))
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            inner = [node.args, *called]
        case ast.Lambda(arguments):
            inner = [arguments]
        case ast.Call(function):
            called = [function]
        case ast.ClassDef(_, bases, keywords) if bases or keywords:  # a base may keep a list of its subclasses
            return False
        case ast.NamedExpr() | ast.Global() | ast.AugAssign():
            return False
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return False
    return _HARMLESS_CALLS.issuperset(map(_called_name, called)) and all(map(_is_harmless, inner))


def _called_name(node: ast.expr) -> str:
    match node:
        case ast.Call(function):
            return _called_name(function)
        case ast.Name(name) | ast.Attribute(ast.Name("dataclasses" | "functools"), name):
            return name
        case _:
            return ""
