"""The environment "mine": what this Python has installed."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import re
from collections.abc import Iterable, Iterator
from email import message_from_string
from email.message import Message

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from grainflow_protocol.environments.spec import EnvSpec

# Installers, which no grain needs.
_LEFT_OUT = {"grainflow", "pip", "uv", "conda", "mamba", "libmambapy"}
_HEADER = re.compile(r"^(?:Name|Version|Requires-Dist):.*", re.MULTILINE)


def copy_installed(python: str) -> EnvSpec:
    """Only the packages that no other needs are required, since another platform may need other ones under them."""
    lines: dict[str, str] = {}
    needs: dict[str, set[str]] = {}
    seen = set(_LEFT_OUT)
    local = []
    name: str
    for distribution in importlib.metadata.distributions():
        metadata = _headers(distribution)
        if "Name" not in metadata or (name := canonicalize_name(metadata["Name"])) in seen:
            continue
        seen.add(name)
        with contextlib.suppress(InvalidRequirement):  # a system's own packages may have versions that no index has
            if line := _line(name, metadata["Version"] or "", distribution):
                lines[name] = str(Requirement(line))
                needs[name] = set(_needed(metadata.get_all("Requires-Dist") or ()))
            elif not _is_pure(distribution):  # an index may have a stranger's package of that name
                local.append(name)
    needed = set().union(*needs.values())
    roots: set[str] = set()
    reached: set[str] = set()
    for name in sorted(lines, key=lambda name: (name in needed, name)):  # packages in a cycle need a root too
        roots |= {name} - reached
        waiting = {name}
        while waiting := waiting - reached:
            reached |= waiting
            waiting = {each for parent in waiting for each in needs.get(parent, ())}
    required = {line for name, line in lines.items() if name in roots or " @ " in line}
    constraints = set(lines.values()) - required
    return EnvSpec(python, tuple(sorted(required)), tuple(sorted(constraints)), (), True, tuple(sorted(local)))


def _headers(distribution: importlib.metadata.Distribution) -> Message:
    """Most of the file is the package's description, and parsing that would slow every start."""
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    return message_from_string("\n".join(_HEADER.findall(text.partition("\n\n")[0])))


def _line(name: str, version: str, distribution: importlib.metadata.Distribution) -> str:
    """Empty for a package from the client's disk, or a pure one from a URL, which travels as the user's modules do."""
    origin = distribution.read_text("direct_url.json")
    if origin is None or (distribution.read_text("INSTALLER") or "").strip() == "conda":
        return f"{name}=={version.partition('+')[0]}"
    source = json.loads(origin)
    if source["url"].startswith("file:") or _is_pure(distribution):
        return ""
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if (vcs := source.get("vcs_info")) else source["url"]
    return f"{name} @ {url}" + (f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else "")


def _is_pure(distribution: importlib.metadata.Distribution) -> bool:
    return "Root-Is-Purelib: false" not in (distribution.read_text("WHEEL") or "")


def _needed(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if "extra ==" not in line:  # most are for extras, and parsing them would double the time
            with contextlib.suppress(ValueError):
                requirement = Requirement(line)
                if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                    yield canonicalize_name(requirement.name)
