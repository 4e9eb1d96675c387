"""Writes docs/api.md from the docstrings of `grainflow.__all__`: uv run python docs/reference.py"""

import ast
import inspect
import itertools
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import grainflow as gf

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- reference.py writes this page from the docstrings. Edit those, and run it again. -->

This is all of `import grainflow as gf`. Clients, clusters, jobs and executors are context managers.
"""
# A name that is not placed here goes under "Errors" if it is an exception, and otherwise under "More".
SECTIONS = {
    "Clients": "Client add LocalCluster SSHCluster",
    "Options": "Options Needs",
    "Rounds": "Job RoundHandle Round WorkerTimes",
    "Staged grains": "Grain",
    "Inside a grain": "rng seed device Device Buffer",
    "Shared data and files": "Broadcast File files output command",
    "Models and experiments": "keep report Report failure Failure replay",
    "Flows": "Flow",
    "Futures and asyncio": "Executor AsyncClient AsyncJob AsyncRoundHandle AsyncFlow AsyncStream",
    "Gangs": "GangOptions Comm Request ANY_SOURCE ANY_TAG PROC_NULL",
    "Status": "WorkerRecord KeptRecord JobRecord",
    "More": "",
    "Errors": "",
}
BUILT_BY_USERS = {"Client", "LocalCluster", "SSHCluster", "Needs", "File"}
FOR_GRAINFLOW_ITSELF = {"Device.generator", "Broadcast.digest", "Broadcast.nbytes", "Broadcast.payload"}
VARIABLES = {"RoundHandle": "handle", "Broadcast": "shared", "SSHCluster": "ssh_cluster"}


class Entry(NamedTuple):
    name: str
    usage: str
    doc: str | None


def parameters(function: object) -> str:
    """Without `self` and annotations."""
    listed = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in listed if each.name != "self"]))
    text = text.replace(f"source={gf.ANY_SOURCE}", "source=ANY_SOURCE").replace(f"tag={gf.ANY_TAG}", "tag=ANY_TAG")
    return text.replace("Ellipsis", "...").replace("'", '"')


def fields(owner: type) -> dict[str, str | None]:
    """The attributes that a class or its `__init__` assigns, each with the text that stands below it."""
    body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body
    init = next((node.body for node in body if getattr(node, "name", "") == "__init__"), [])
    found: dict[str, str | None] = {}
    for block, prefix in (body, ""), (init, "self."):
        for node, following in itertools.pairwise([*block, None]):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                target = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
                if name := re.fullmatch(rf"{prefix}(\w+)", target):
                    is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
                    found[name[1]] = following.value.value if is_text else found.get(name[1])
    return found


def members(name: str) -> list[Entry]:
    """The public attributes and methods of a class, in the order of its source."""
    value, found = getattr(gf, name), {}
    if not inspect.isclass(value):
        return []
    variable = VARIABLES.get(name) or re.findall("[A-Z][a-z]*", name)[-1].lower()
    prefix = "" if name.endswith(("Options", "Record", "Times", "Needs")) else f"{variable}."
    for owner in reversed([each for each in value.__mro__ if each.__module__.startswith("grainflow")]):
        if issubclass(owner, BaseException):
            continue
        for field, doc in fields(owner).items():
            found[field] = Entry(f"{name}.{field}", prefix + field, doc)
        for attribute, member in vars(owner).items():
            function = getattr(value, attribute, None)
            if isinstance(member, property) or inspect.isfunction(function):
                usage = prefix + attribute + ("" if isinstance(member, property) else parameters(function))
                if function.__doc__ or not any(hasattr(base, attribute) for base in owner.__bases__):
                    found[attribute] = Entry(f"{name}.{attribute}", usage, function.__doc__)
    return [entry for key, entry in found.items() if key[0] != "_" and entry.name not in FOR_GRAINFLOW_ITSELF]


def exported(name: str) -> Entry:
    value = getattr(gf, name)
    usage = f"gf.{name}" + (parameters(value) if inspect.isfunction(value) or name in BUILT_BY_USERS else "")
    doc = value.__doc__ if callable(value) else None
    return Entry(name, usage, None if doc and doc.startswith(f"{name}(") else doc)  # a dataclass makes one up


def bullet(text: str, depth: int) -> list[str]:
    indent = "  " * depth
    text = re.sub(r"`[^`]{1,60}`|`[^`]+`", lambda span: span[0].replace(" ", "\0" if len(span[0]) < 63 else " "), text)
    lines = textwrap.wrap(
        text, 120, initial_indent=f"{indent}- ", subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )
    return [line.replace("\0", " ") for line in lines]


def listing(entries: list[Entry], depth: int) -> list[str]:
    """Those with no docstring, such as `name`, share one line."""
    lines = []
    for entry in entries:
        if entry.doc:
            lines += bullet(f"`{entry.usage}`: {' '.join(entry.doc.split())}", depth)
            if depth == 0 and not entry.name.startswith("Async"):  # those repeat the blocking classes
                lines += listing(members(entry.name), 1)
    if plain := [f"`{entry.usage}`" for entry in entries if not entry.doc]:
        lines += bullet(f"Also {', '.join(plain)}.", depth)
    return lines


def page() -> str:
    sections = {title: names.split() for title, names in SECTIONS.items()}
    for name in gf.__all__:
        if not any(name in names for names in sections.values()):
            is_error = inspect.isclass(value := getattr(gf, name)) and issubclass(value, BaseException)
            sections["Errors" if is_error else "More"].append(name)
    parts = [(title, "\n".join(listing([exported(name) for name in names], 0))) for title, names in sections.items()]
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}\n" for title, text in parts)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    PAGE.write_text(page(), encoding="utf-8")
