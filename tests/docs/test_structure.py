"""The rules of docs/architecture.md that `lint-imports` cannot check, read from the syntax trees."""

import ast
from collections import Counter
from pathlib import Path

from scipy.sparse import csgraph, lil_array

ROOT = Path(__file__).parents[2]
PATHS = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("broker", "client", "gpuworker", "protocol")
    for path in (ROOT / top).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}
CORE = {name: tree for name, tree in TREES.items() if name.startswith("grainflow_broker.core")}
MUTATORS = {"add", "append", "appendleft", "assign", "clear", "discard", "extend", "extendleft", "insert", "pop"}
MUTATORS |= {"popitem", "popleft", "put", "remove", "setdefault", "sort", "take", "update"}


def imports_of(tree):
    """Those under `TYPE_CHECKING` and inside functions count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in TREES else node.module


def test_the_only_import_cycle_is_between_two_modules_that_checkpoints_name():
    names = list(TREES)
    graph = lil_array((len(names), len(names)))
    for at, name in enumerate(names):
        for imported in set(imports_of(TREES[name])) & TREES.keys():
            graph[at, names.index(imported)] = 1
    _, labels = csgraph.connected_components(graph, connection="strong")
    in_cycles = {name for name, label in zip(names, labels, strict=True) if list(labels).count(label) > 1}
    assert in_cycles == {"grainflow_protocol.current", "grainflow_protocol.grain"}


def written_attributes(tree):
    """Each attribute that is assigned, or whose container is changed in place."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            target = node.func.value
        elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            yield target


def is_on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id == "self"


def test_a_field_of_the_core_is_written_only_in_the_file_that_defines_it():
    written = {name: list(written_attributes(tree)) for name, tree in CORE.items()}
    defined = {name: {each.attr for each in attributes if is_on_self(each)} for name, attributes in written.items()}
    fields = set().union(*defined.values())
    foreign = {(name, each.attr) for name in CORE for each in written[name] if each.attr in fields - defined[name]}
    # These fill in a message of the wire, whose fields have the same names as some of the core's.
    messages = {("grainflow_broker.core.control.lifecycle", "state_bytes")}
    messages |= {("grainflow_broker.core.state.history", name) for name in ("busy_s", "grains")}
    assert foreign == messages


def test_no_folder_has_too_many_modules_to_take_in():
    assert max(Counter(path.parent for path in PATHS.values()).values()) <= 22
    assert not list((ROOT / "tests").glob("test_*.py"))
